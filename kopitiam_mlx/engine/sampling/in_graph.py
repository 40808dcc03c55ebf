"""Sampling as a part of MLX's graph, so that the host needn't wait for the logits."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ...runner.drawing import (
    HASH_LAST_SHIFT,
    HASH_STEPS,
    MOST_TOP_P,
    MOST_UNIFORM,
    NEGLIGIBLE,
    UNIFORM_SCALE,
    DrawRule,
    RowDrawer,
    RowToDraw,
)
from ..options import Options
from .base import BANNED, Draw, DrawSource, Logprobs, Noise, Sampler


class PendingDraw(NamedTuple):
    """A draw that has had its biases, penalties and mask, and waits to be made with the rest of its step's."""

    sampler: "GraphSampler"
    source: DrawSource
    adjusted: RowToDraw
    noise: Noise | None  # A greedy draw has none.


def choose_together(pending: Sequence[PendingDraw]) -> list[tuple[mx.array, mx.array]]:
    """Each draw's token and its check. The backend's kernel makes all that it can, and MLX's operations the rest."""
    numbers = [number for number, each in enumerate(pending) if not (each.noise and each.noise.applies_xtc)]
    is_lone_argmax = len(pending) == 1 and not pending[0].noise  # MLX needs no more dispatches for it than the kernel.
    draw_rows = pending[0].sampler.draw_rows if numbers and not is_lone_argmax else None
    drawn = draw_rows([pending[number].adjusted for number in numbers]) if draw_rows else None
    by_kernel = dict(zip(numbers, drawn, strict=True)) if drawn else {}

    chosen = []
    for number, (sampler, source, adjusted, noise) in enumerate(pending):
        row = by_kernel.get(number)
        token = row.token if row else sampler.by_operations(adjusted.logits[adjusted.row], noise)
        # The check is of the model's own logits, since a mask may hide a NaN. MLX's maximum may pass over one too.
        is_unchanged = adjusted.logits is source.logits
        check = row.log_total if row and is_unchanged else mx.logsumexp(source.logits[source.row])
        chosen.append((token, check))
    return chosen


def draw_together(pending: Sequence[PendingDraw]) -> list[Draw]:
    """Make the draws, with any log-probabilities that their requests ask for."""
    draws = []
    for (sampler, source, _, _), (token, check) in zip(pending, choose_together(pending), strict=True):
        logprobs = sampler.logprobs(source.logits[source.row], token) if sampler.wants_logprobs else None
        draws.append(Draw(token, check, logprobs))
    return draws


class GraphSampler(Sampler):
    """Samples logits that a GPU may still be computing. `draw_rows` is the backend's way to do so for many rows."""

    def __init__(
        self,
        options: Options,
        vocabulary: int,
        endings: Collection[int],
        choice: int,
        banned: Collection[int] = (),
        draw_rows: RowDrawer | None = None,
    ) -> None:
        super().__init__(options, vocabulary, endings, choice, banned)
        self.draw_rows = draw_rows

    def choose(self, logits: Any, history: Sequence[int], position: int, allowed: Any = None) -> tuple[Any, Any]:
        return choose_together([self.pending(DrawSource(logits[None], 0, history, position, allowed))])[0]

    def pending(self, source: DrawSource) -> PendingDraw:
        """Do the part of a draw that is this reply's alone. The source's history may change afterwards."""
        noise = None if self._is_greedy else self.noise(source.position)
        rule = self._rule(noise)
        if not (len(self._biased_tokens) or self.penalties or source.allowed is not None):
            return PendingDraw(self, source, RowToDraw(source.logits, source.row, rule), noise)
        logits = self._penalised(self._biased(source.logits[source.row]), source.history)
        if source.allowed is not None:
            logits = mx.where(mx.array(source.allowed), logits, -math.inf)
        return PendingDraw(self, source, RowToDraw(logits[None], 0, rule), noise)

    def _rule(self, noise: Noise | None) -> DrawRule:
        if noise is None:
            return DrawRule()
        top_k = self._top_k if self._top_k < self._vocabulary else 0
        options = self._options
        return DrawRule(options.temperature, top_k, options.top_p, -self._floor, noise.first_key, noise.second_key)

    def by_operations(self, logits: mx.array, noise: Noise | None) -> mx.array:
        """The token for one adjusted row. Each filter is a floor under the gaps: the logits less their greatest."""
        if noise is None:
            return logits.argmax()
        gaps = logits - logits.max()
        floor = self._floor_under(gaps)
        if noise.applies_xtc:
            ceiling = self._xtc_ceiling(gaps, floor)
            gaps = mx.where(gaps <= ceiling, gaps - ceiling, -math.inf)
            floor = floor - ceiling
        weights = _weights(gaps / self._options.temperature, gaps >= floor)
        return mx.argmax(weights / _exponential_samples(self._vocabulary, noise))

    def logprobs(self, logits: Any, token: Any) -> Logprobs:
        count = self._options.top_logprobs
        log_total = mx.logsumexp(logits)
        top_tokens = mx.argsort(-logits)[:count] if count else mx.zeros(0, mx.uint32)
        return Logprobs(logits[token] - log_total, top_tokens, mx.maximum(logits[top_tokens] - log_total, BANNED))

    def wait_for(self, results: Sequence[Logprobs]) -> None:
        mx.eval(results)

    def _biased(self, logits: mx.array) -> mx.array:
        if not len(self._biased_tokens):
            return logits
        return logits.at[mx.array(self._biased_tokens)].add(mx.array(self._biases))

    def _penalised(self, logits: mx.array, history: Sequence[int]) -> mx.array:
        for penalty in self.penalties:
            counts = collections.Counter(history[-penalty.window :])
            tokens = mx.array(list(counts), mx.uint32)
            old = logits[tokens]
            scaled = mx.where(old > 0, old / penalty.scale, old * penalty.scale)
            lowered = scaled - penalty.once - penalty.each * mx.array(list(counts.values()))
            logits = mx.put_along_axis(logits, tokens, lowered, axis=0)
        return logits

    def _floor_under(self, gaps: mx.array) -> mx.array | float:
        """The least gap that top-k, top-p and min-p keep."""
        top_p = self._options.top_p
        if self._top_k == self._vocabulary and top_p == 1:
            return self._floor
        ranked = mx.sort(gaps)[::-1]
        floor = ranked[self._top_k - 1]
        if top_p < 1:
            floor = ranked[_crossing(_weights(ranked, ranked >= floor), top_p)]
        return mx.maximum(floor, self._floor)

    def _xtc_ceiling(self, gaps: mx.array, floor: mx.array | float) -> mx.array:
        """Of the candidates over XTC's threshold, only the least likely stays."""
        weights = _weights(gaps, gaps >= floor)
        is_likely = (weights >= self._options.xtc_threshold * weights.sum()) & (gaps >= floor)
        return mx.where(is_likely, gaps, 0).min()


def _weights(gaps: mx.array, is_kept: mx.array) -> mx.array:
    return mx.where(is_kept, mx.exp(mx.maximum(gaps, -NEGLIGIBLE)), 0)


def _exponential_samples(vocabulary: int, noise: Noise) -> mx.array:
    hashes = mx.arange(vocabulary, dtype=mx.uint32)
    for key in (noise.first_key, noise.second_key):
        hashes ^= mx.array(key, mx.uint32)
        for shift, factor in HASH_STEPS:
            hashes = (hashes ^ (hashes >> shift)) * factor
        hashes ^= hashes >> HASH_LAST_SHIFT
    uniform = ((hashes >> 1) | 1).astype(mx.float32) * UNIFORM_SCALE
    return -mx.log1p(-mx.minimum(uniform, MOST_UNIFORM))


def _crossing(weights: mx.array, fraction: float) -> mx.array:
    """Where the running sum passes this fraction of the total. A GPU's may rise a little even at a weight of zero."""
    sums = weights.cumsum()
    return mx.argmax((sums > min(fraction, MOST_TOP_P) * sums[-1]) & (weights > 0))
