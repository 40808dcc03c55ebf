"""Choosing a token, in llama.cpp's order: biases, penalties, top-k, top-p, min-p, XTC and then temperature.

The same code works on NumPy's arrays, and on MLX's without waiting for them.
"""

import collections
import math
import random
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import InputError
from .arrays import InGraph, OnHost
from .options import Options

BANNED = -1e30  # Finite, so that a grammar which allows nothing else still has a choice.
_LEAST_TEMPERATURE = 1e-5
_NEGLIGIBLE = 80  # A weight of exp(-80) is never drawn, and smaller ones would be slow subnormal numbers.


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any option has changed it."""

    chosen: Any
    tokens: Any  # the likeliest
    values: Any


class Draw(NamedTuple):
    token: Any
    peak: Any  # It is finite if the logits can be trusted.
    logprobs: Logprobs | None


class Sampler:
    def __init__(
        self, options: Options, vocabulary: int, endings: Collection[int], is_lazy: bool, choice: int = 0
    ) -> None:
        """Each `choice` of one request has its own chances."""
        if not all(0 <= token < vocabulary for token in options.logit_bias):
            raise InputError(f"logit_bias: the vocabulary has only {vocabulary:,} tokens")
        self._options, self._vocabulary, self._arrays = options, vocabulary, InGraph if is_lazy else OnHost
        biases = {token: BANNED if bias is False else bias for token, bias in options.logit_bias.items()}
        biases |= dict.fromkeys(endings if options.ignore_eos else (), BANNED)
        self._biased, self._biases = np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32)
        self._random = random.Random(None if options.seed in (None, -1) else (options.seed or 0) + (choice << 64))
        self._chances: list[tuple[float, ...]] = []
        penalties = (
            (options.repetition_penalty not in (0, 1), options.repetition_context_size, "repetition"),
            (options.presence_penalty, options.presence_context_size, "presence"),
            (options.frequency_penalty, options.frequency_context_size, "frequency"),
        )
        self._penalties = [(penalty, window, kind) for penalty, window, kind in penalties if penalty and window]
        self._is_greedy = options.temperature < _LEAST_TEMPERATURE or options.top_k == 1 or not options.top_p

    @property
    def has_penalties(self) -> bool:
        return bool(self._penalties)

    def draw(self, logits: Any, history: Sequence[int], position: int, allowed: np.ndarray | None = None) -> Draw:
        """The token at this position of the reply. Its chances depend only on the seed and the position."""
        if self._arrays is InGraph:  # MLX's maximum may pass over NaN.
            token = self.choose(logits, history, position, allowed)
            return Draw(token, mx.logsumexp(logits), self.logprobs(logits, token))
        if not math.isfinite(logits[best := logits.argmax()]):
            return Draw(0, math.nan, None)
        token = self.choose(logits, history, position, allowed, best)
        return Draw(token, 0.0, self.logprobs(logits, token))

    def choose(self, logits: Any, history: Sequence[int], position: int, allowed: Any = None, best: Any = None) -> Any:
        xp, changed = self._arrays.xp, self._penalised(logits, history)
        if allowed is not None:
            changed = xp.where(xp.array(allowed), changed, -math.inf)
        best = changed.argmax() if best is None or changed is not logits else best
        if self._is_greedy:
            return best
        while len(self._chances) <= position:
            self._chances.append((self._random.random(), self._random.random(), self._random.random()))
        xtc, *chances = self._chances[position]
        return self._sampled(changed, changed[best], chances[allowed is not None], xtc < self._options.xtc_probability)

    def logprobs(self, logits: Any, token: Any) -> Logprobs | None:
        if (count := self._options.top_logprobs) is None:
            return None
        xp, peak, best = self._arrays.xp, logits.max(), self._arrays.best(logits, max(count, 1))[:count]
        total = peak + xp.log(self._weights(logits - peak).sum())
        return Logprobs(logits[token] - total, best, xp.maximum(logits[best] - total, BANNED))

    def _penalised(self, logits: Any, history: Sequence[int]) -> Any:
        options, xp, given = self._options, self._arrays.xp, logits
        changes: list[tuple[np.ndarray, Any]] = [(self._biased, self._biases)] if len(self._biased) else []
        for penalty, window, kind in self._penalties:
            counts = collections.Counter(history[-window:] if window > 0 else history)
            times = np.fromiter(counts.values(), np.float32) if kind == "frequency" else np.float32(1)
            changes.append((np.fromiter(counts, np.int32), None if kind == "repetition" else -penalty * times))
        for tokens, added in changes:
            logits, places, factor = (
                xp.array(logits) if logits is given else logits,
                xp.array(tokens),
                options.repetition_penalty,
            )
            old = logits[places]
            logits[places] = xp.where(old > 0, old / factor, old * factor) if added is None else old + xp.array(added)
        return logits

    def _weights(self, gaps: Any) -> Any:
        return self._arrays.xp.exp(self._arrays.xp.maximum(gaps, -_NEGLIGIBLE))

    def _sampled(self, logits: Any, peak: Any, chance: float, excludes_top: bool) -> Any:
        options, arrays, xp = self._options, self._arrays, self._arrays.xp
        count = options.top_k if 0 < options.top_k < self._vocabulary else self._vocabulary
        floor = max(math.log(options.min_p) if options.min_p else -math.inf, -_NEGLIGIBLE * options.temperature)
        if count == self._vocabulary and options.top_p == 1 and not excludes_top:  # Then order doesn't matter.
            return arrays.crossing(self._tempered(logits - peak, floor), chance)
        total, unneeded = None, -math.inf if options.top_p < 1 else floor
        if count == self._vocabulary and options.top_p < 1:
            # All tokens further down than this weigh less, together, than top-p drops.
            total, unneeded = self._weights(logits - peak).sum(), max(math.log((1 - options.top_p) / count), floor)
        ranked, token_at = arrays.ranked(logits, count, unneeded)
        gaps = ranked - peak
        if options.top_p < 1:
            floor = xp.maximum(gaps[arrays.crossing(self._weights(gaps), options.top_p, total)], floor)
        if excludes_top:  # Of those over the threshold, only the least likely stays.
            shares = xp.where(gaps >= floor, self._weights(gaps), 0)
            first = xp.maximum(((shares >= options.xtc_threshold * shares.sum()) & (shares > 0)).sum(), 1) - 1
            ceiling = gaps[first]
            gaps, floor = xp.where(xp.arange(len(gaps)) >= first, gaps - ceiling, -math.inf), floor - ceiling
        return token_at(arrays.crossing(self._tempered(gaps, floor), chance))

    def _tempered(self, gaps: Any, floor: Any) -> Any:
        xp = self._arrays.xp
        return xp.exp(xp.maximum(gaps, floor) * (1 / self._options.temperature)) * (gaps >= floor)
