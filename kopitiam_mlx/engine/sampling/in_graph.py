"""Sampling as a part of MLX's graph, so that the host needn't wait for the logits."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .base import BANNED, HASH_LAST_SHIFT, HASH_STEPS, MOST_UNIFORM, NEGLIGIBLE, UNIFORM_SCALE, Logprobs, Noise, Sampler


class GraphSampler(Sampler):
    """Each filter becomes a floor under the gaps, which are the logits less the greatest of them."""

    def choose(self, logits: Any, history: Sequence[int], position: int, allowed: Any = None) -> tuple[Any, Any]:
        check = mx.logsumexp(logits)  # MLX's maximum may pass over NaN.
        logits = self._penalised(self._biased(logits), history)
        if allowed is not None:
            logits = mx.where(mx.array(allowed), logits, -math.inf)
        if self._is_greedy:
            return logits.argmax(), check
        noise = self.noise(position)
        gaps = logits - logits.max()
        floor = self._floor_under(gaps)
        if noise.applies_xtc:
            ceiling = self._xtc_ceiling(gaps, floor)
            gaps = mx.where(gaps <= ceiling, gaps - ceiling, -math.inf)
            floor = floor - ceiling
        weights = _weights(gaps / self._options.temperature, gaps >= floor)
        return mx.argmax(weights / _exponential_samples(self._vocabulary, noise)), check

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
    return mx.argmax((sums > min(fraction, 1 - 1e-6) * sums[-1]) & (weights > 0))
