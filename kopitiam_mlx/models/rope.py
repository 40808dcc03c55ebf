"""Rotary position embedding, with every kind of scaling reduced to a period for each pair and one magnitude."""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from .settings import Settings


@dataclass(frozen=True, eq=False)
class Rope:
    periods: np.ndarray  # Pair `i` turns by `position / periods[i]` radians.
    adjacent_pairs: bool
    head_size: int
    magnitude: float = 1.0

    @property
    def pairs(self) -> np.ndarray:
        """`[2, pairs]`: where each pair's two elements are in a head."""
        places = np.arange(2 * len(self.periods))
        return places.reshape(-1, 2).T if self.adjacent_pairs else places.reshape(2, -1)

    @property
    def partners(self) -> tuple[int, ...]:
        partners = np.arange(self.head_size)
        partners[self.pairs] = self.pairs[::-1]
        return tuple(partners.tolist())

    def fill(self, factors: np.ndarray, positions: np.ndarray) -> None:
        """factors: `[tokens, 2, head_size]`, such that a head turns into `head * first + head[partners] * second`."""
        angles, (first, second) = positions[:, None] / self.periods, self.pairs
        factors[:] = [[1], [0]]
        factors[:, 0, first] = factors[:, 0, second] = np.cos(angles) * self.magnitude
        factors[:, 1, second] = sines = np.sin(angles) * self.magnitude
        factors[:, 1, first] = -sines


class MlxRope:
    """Stands in for the `rope` of mlx-lm's attention modules."""

    def __init__(self, rope: Rope, dtype: mx.Dtype) -> None:
        self._dims, self._adjacent = 2 * len(rope.periods), rope.adjacent_pairs
        self._periods = mx.array(rope.periods, mx.float32)
        magnitudes = np.where(np.arange(rope.head_size) < self._dims, rope.magnitude, 1)
        self._magnitudes = None if rope.magnitude == 1 else mx.array(magnitudes, dtype)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        x = x if self._magnitudes is None else x * self._magnitudes
        return mx.fast.rope(
            x, self._dims, traditional=self._adjacent, base=None, scale=1.0, offset=offset, freqs=self._periods
        )


def _plain_periods(base: float, dims: int) -> np.ndarray:
    return base ** (np.arange(0, dims, 2) / dims)


def window_rope(settings: Settings, head_size: int, adjacent_pairs: bool) -> Rope:
    """For layers that see only a window, where nothing is scaled."""
    base = settings.positive("rope.freq_base_swa", float, 10_000.0)
    return Rope(_plain_periods(base, head_size), adjacent_pairs, head_size)


def read_rope(settings: Settings, head_size: int, adjacent_pairs: bool, context: int) -> Rope:
    file = settings.file
    dims = settings.positive("rope.dimension_count", int, head_size)
    if dims % 2 or dims > head_size:
        raise file.error(f"RoPE turns {dims} dimensions, which doesn't suit heads of {head_size}")
    base = settings.positive("rope.freq_base", float, 10_000.0)
    trained = settings.positive("rope.scaling.original_context_length", int, settings.positive("context_length", int))
    periods = _plain_periods(base, dims)
    if settings.has_tensor("rope_freqs.weight"):
        periods *= settings.vector("rope_freqs.weight", dims // 2)
    elif settings.has_tensor("rope_factors_long.weight"):
        short, long = (settings.vector(f"rope_factors_{kind}.weight", dims // 2) for kind in ("short", "long"))
        periods *= long if context > trained else short

    kind = settings.get("rope.scaling.type", str, "linear")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0)) or 1.0
    magnitude = settings.positive("rope.scaling.attn_factor", float, 1.0)
    if kind not in ("none", "linear", "longrope", "yarn"):
        raise file.unsupported(f"RoPE scaling of type {kind!r} isn't supported")
    if not (0 < factor < math.inf and base > 1 and np.all(periods > 0)):
        raise file.error("RoPE's base or scaling factors are out of range")
    if kind == "yarn":
        turns = (
            settings.positive("rope.scaling.yarn_beta_fast", float, 32.0),
            settings.positive("rope.scaling.yarn_beta_slow", float, 1.0),
        )
        fast, slow = (dims * math.log(trained / (count * 2 * math.pi)) / (2 * math.log(base)) for count in turns)
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), dims - 1)
        stretched = np.clip((np.arange(dims // 2) - low) / max(high - low, 0.001), 0, 1)
        periods /= 1 - stretched + stretched / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    elif kind != "none":
        periods *= factor
    return Rope(periods, adjacent_pairs, head_size, magnitude)
