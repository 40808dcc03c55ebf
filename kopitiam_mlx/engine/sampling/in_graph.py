"""Sampling as a part of MLX's graph, so that the host needn't wait for the logits."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .base import BANNED, NEGLIGIBLE, Logprobs, Sampler


def _weights(gaps: mx.array) -> mx.array:
    return mx.exp(mx.maximum(gaps, -NEGLIGIBLE))


def _crossing(weights: mx.array, share: float) -> mx.array:
    """Where the running sum passes this share. A GPU's may rise a little even at a weight of zero."""
    sums = weights.cumsum()
    return mx.argmax((sums > min(share, 1 - 1e-6) * sums[-1]) & (weights > 0))


class GraphSampler(Sampler):
    def choose(self, logits: Any, history: Sequence[int], position: int, allowed: Any = None) -> tuple[Any, Any]:
        changed, check = self._penalised(logits, history), mx.logsumexp(logits)  # MLX's maximum may pass over NaN.
        changed = changed if allowed is None else mx.where(mx.array(allowed), changed, -math.inf)
        if self._is_greedy:
            return changed.argmax(), check
        options, (excludes_top, *shares), gaps = self._options, self.chances(position), changed - changed.max()
        floor: Any = self._floor
        if self._count < self._vocabulary or options.top_p < 1:
            ranked = mx.sort(gaps)[::-1]
            floor = mx.maximum(least := ranked[self._count - 1], floor)
            if options.top_p < 1:
                floor = mx.maximum(ranked[_crossing(_weights(ranked) * (ranked >= least), options.top_p)], floor)
        if excludes_top:  # Of those over the threshold, only the least likely stays.
            weights = _weights(gaps) * (gaps >= floor)
            ceiling = mx.where((weights >= options.xtc_threshold * weights.sum()) & (gaps >= floor), gaps, 0).min()
            gaps, floor = mx.where(gaps <= ceiling, gaps - ceiling, -math.inf), floor - ceiling
        return _crossing(_weights(gaps / options.temperature) * (gaps >= floor), shares[allowed is not None]), check

    def _penalised(self, logits: mx.array, history: Sequence[int]) -> mx.array:
        logits = logits.at[mx.array(self._biased)].add(mx.array(self._biases)) if len(self._biased) else logits
        for window, scale, once, each in self.penalties if history else ():
            counts = collections.Counter(history[-window:])
            old = logits[tokens := mx.array(list(counts))]
            new = mx.where(old > 0, old / scale, old * scale) - once - each * mx.array(list(counts.values()))
            logits = mx.put_along_axis(logits, tokens, new, axis=0)
        return logits

    def logprobs(self, logits: Any, token: Any) -> Logprobs:
        count, total = self._options.top_logprobs, mx.logsumexp(logits)
        best = mx.argsort(-logits)[:count] if count else mx.zeros(0, mx.uint32)
        return Logprobs(logits[token] - total, best, mx.maximum(logits[best] - total, BANNED))
