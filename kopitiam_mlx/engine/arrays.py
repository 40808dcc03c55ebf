"""The few operations on a row of logits that NumPy and MLX do best in different ways."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

_GROUPS = 256
Ranked = tuple[Any, Callable[[Any], Any]]  # values from the greatest down, and the token at a rank


class OnHost:
    xp: Any = np

    @staticmethod
    def ranked(logits: np.ndarray, count: int, floor: float = -np.inf) -> Ranked:
        """The greatest `count`. Any that lie more than `floor` under the greatest of all may be left out."""
        tokens, values = None, logits
        if len(logits) >= 8 * _GROUPS and (count <= _GROUPS or floor > -np.inf):
            # At least `count` logits are no less than that many groups' greatest.
            peaks = np.sort(logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0))
            tokens = (logits >= max(peaks[-count] if count <= _GROUPS else -np.inf, peaks[-1] + floor)).nonzero()[0]
            values = logits[tokens]
        ranked = np.sort(values)[: -count - 1 : -1]

        def token_at(rank: int) -> int:
            places = (values == ranked[rank]).nonzero()[0]
            place = places[0] if len(places) == 1 else places[rank - np.count_nonzero(values > ranked[rank])]
            return place if tokens is None else tokens[place]

        return ranked, token_at

    @staticmethod
    def crossing(weights: np.ndarray, share: float, total: Any = None) -> int:
        """Where the running sum passes this share of the total, or else the last weight that isn't zero."""
        start, before = 0, 0.0
        if len(weights) > 4 * _GROUPS:
            sums = np.add.reduceat(weights, np.arange(0, len(weights), _GROUPS)).cumsum(dtype=np.float64)
            total = sums[-1] if total is None else total
            group = sums.searchsorted(min(share * total, sums[-1] * (1 - 1e-12)), "right")
            start, before = group * _GROUPS, sums[group - 1] if group else 0.0
            weights = weights[start : start + _GROUPS]
        sums = weights.cumsum(dtype=np.float64)
        target = share * (sums[-1] if total is None else total) - before
        return start + sums.searchsorted(min(target, sums[-1] * (1 - 1e-12)), "right")

    @staticmethod
    def best(logits: np.ndarray, count: int) -> np.ndarray:
        ranked, token_at = OnHost.ranked(logits, count)
        return np.array([token_at(rank) for rank in range(len(ranked))], np.int64)


class InGraph:
    xp: Any = mx

    @staticmethod
    def ranked(logits: mx.array, count: int, floor: float = -np.inf) -> Ranked:
        tokens = InGraph.best(logits, count)
        return logits[tokens], tokens.__getitem__

    @staticmethod
    def crossing(weights: mx.array, share: float, total: Any = None) -> mx.array:
        sums = weights.cumsum()
        target = mx.minimum(share * (sums[-1] if total is None else total), sums[-1] * (1 - 1e-6))
        # A GPU adds in another order, so a running sum may rise a little even at a weight of zero.
        return mx.argmax((sums > target) & (weights > 0))

    @staticmethod
    def best(logits: mx.array, count: int) -> mx.array:
        return mx.argsort(-logits)[:count]
