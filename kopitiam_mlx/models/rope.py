"""Reading a file's RoPE, and applying it in mlx-lm's layers."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from ..graph import tracing
from ..graph.nodes import Rope
from .settings import Settings

_is_long: contextvars.ContextVar[Sequence[bool]] = contextvars.ContextVar("is_long", default=(True,))


@contextlib.contextmanager
def with_long_factors(is_long: Sequence[bool]) -> Iterator[None]:
    """For each row of the batch, whether LongRoPE gives it the long factors."""
    earlier = _is_long.set(is_long)
    try:
        yield
    finally:
        _is_long.reset(earlier)


class MlxRope:
    """Stands in for the `rope` of mlx-lm's attention modules."""

    def __init__(self, rope: Rope, dtype: mx.Dtype, may_be_traced: bool) -> None:
        self._rope, self._dims, self._may_be_traced = rope, 2 * len(rope.periods), may_be_traced
        self._periods, self._long_periods = (
            None if periods is None else mx.array(periods, mx.float32) for periods in (rope.periods, rope.long_periods)
        )
        magnitudes = np.where(np.arange(rope.head_size) < self._dims, rope.magnitude, 1)
        self._magnitudes = None if rope.magnitude == 1 else mx.array(magnitudes, dtype)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        if self._may_be_traced and tracing.is_tracing():
            return tracing.mark(
                "rope", [x, mx.array(offset) if isinstance(offset, int) else offset], x.shape, self._rope
            )
        x = x if self._magnitudes is None else x * self._magnitudes
        if self._long_periods is None or not any(is_long := _is_long.get()):
            return self._turned(x, offset, self._periods)
        long = self._turned(x, offset, self._long_periods)
        if all(is_long):
            return long
        return mx.where(mx.array(list(is_long))[:, None, None, None], long, self._turned(x, offset, self._periods))

    def _turned(self, x: mx.array, offset: int | mx.array, periods: mx.array | None) -> mx.array:
        adjacent = self._rope.adjacent_pairs
        return mx.fast.rope(x, self._dims, traditional=adjacent, base=None, scale=1.0, offset=offset, freqs=periods)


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
    periods = _plain_periods(base, dims)[None]  # and then LongRoPE's long ones, if the context can reach them
    if settings.has_tensor("rope_freqs.weight"):
        periods *= settings.vector("rope_freqs.weight", dims // 2)
    elif settings.has_tensor("rope_factors_long.weight"):
        factors = [settings.vector(f"rope_factors_{kind}.weight", dims // 2) for kind in ("short", "long")]
        periods = periods * factors[: 1 + (context > trained)]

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
    long = (periods[1], trained) if len(periods) > 1 else (None, None)
    return Rope(periods[0], adjacent_pairs, head_size, magnitude, *long)
