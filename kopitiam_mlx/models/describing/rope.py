"""Reading a file's RoPE. Every kind of scaling is reduced to a period for each pair of dimensions, and a magnitude."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...graph.nodes import Rope, Temperature
from .settings import Settings

DEFAULT_BASE = 10_000.0
_SCALING_TYPES = ("none", "linear", "longrope", "yarn")


class YarnOptions(NamedTuple):
    """The ways in which a family's YaRN differs from the usual."""

    truncate: bool = True  # the default for a file that has no `yarn_truncate`
    log_multiplier: float | None = None  # transformers' `mscale_all_dim`
    magnitude: float | None = None  # in place of the one that the scaling factor implies


USUAL_YARN = YarnOptions()


def read_rope(
    settings: Settings, head_size: int, context: int, *, adjacent_pairs: bool, yarn: YarnOptions = USUAL_YARN
) -> Rope:
    """The file's RoPE for heads of this size. It has LongRoPE's long factors only if `context` can reach them."""
    file = settings.file
    dims = settings.positive("rope.dimension_count", int, head_size)
    if dims % 2 or dims > head_size:
        raise file.error(f"RoPE turns {dims} dimensions, which doesn't suit heads of {head_size}")
    base = settings.positive("rope.freq_base", float, DEFAULT_BASE)
    longest_context = settings.positive("context_length", int)
    original_context = settings.positive("rope.scaling.original_context_length", int, longest_context)
    periods = _plain_periods(base, dims) * _pair_factors(settings, dims // 2, with_long=context > original_context)

    scaling = settings.get("rope.scaling.type", str, "linear")
    factor = _scaling_factor(settings)
    magnitude = settings.positive("rope.scaling.attn_factor", float, 1.0)
    if scaling not in _SCALING_TYPES:
        raise file.unsupported(f"RoPE scaling of type {scaling!r} isn't supported")
    if not (0 < factor < math.inf and base > 1 and np.all(periods > 0)):
        raise file.error("RoPE's base or scaling factors are out of range")
    if scaling == "yarn":
        extrapolation = _yarn_extrapolation(settings, dims, base, original_context, yarn.truncate)
        periods /= extrapolation + (1 - extrapolation) / factor
        magnitude *= _yarn_attention_factor(settings, yarn)
    elif scaling != "none":
        periods *= factor

    if len(periods) == 1:
        return Rope(periods[0], adjacent_pairs, head_size, magnitude)
    short, long = periods
    return Rope(short, adjacent_pairs, head_size, magnitude, long_periods=long, short_range=original_context)


def with_mrope_axes(settings: Settings, rope: Rope) -> Rope:
    """The RoPE with any interleaved M-RoPE: pairs take time, row and column in turn, until a section is used up."""
    key = "rope.dimension_sections"
    if not settings.is_list(key):
        settings.ignore(key)
        return rope
    pairs = np.arange(len(rope.periods))
    axes = pairs % 3
    section_sizes = np.array([settings.get(key, int, layer=axis) for axis in range(3)])
    return replace(rope, pair_axes=np.where(pairs // 3 < section_sizes[axes], axes, 0))


def read_window_rope(settings: Settings, head_size: int) -> Rope:
    """The RoPE of Gemma's sliding-window layers, which has its own base and no scaling."""
    base = settings.positive("rope.freq_base_swa", float, DEFAULT_BASE)
    settings.expect("rope.dimension_count_swa", head_size)
    return Rope(_plain_periods(base, head_size), adjacent_pairs=False, head_size=head_size)


def temperature_alone(temperature: Temperature, head_size: int) -> Rope:
    """A RoPE that rotates nothing, and only scales queries by their position."""
    return Rope(np.empty(0), adjacent_pairs=True, head_size=head_size, temperature=temperature)


def yarn_mscale(settings: Settings, multiplier: float = 1.0) -> float:
    """YaRN's `mscale`: how much queries and keys grow to make up for the stretched context."""
    return 1 + 0.1 * multiplier * math.log(max(_scaling_factor(settings), 1))


def _plain_periods(base: float, dims: int) -> np.ndarray:
    return base ** (np.arange(0, dims, 2) / dims)


def _scaling_factor(settings: Settings) -> float:
    older_spelling = settings.get("rope.scale_linear", float, 0.0)
    return settings.get("rope.scaling.factor", float, older_spelling) or 1.0


def _pair_factors(settings: Settings, pairs: int, with_long: bool) -> np.ndarray:
    """What the file multiplies each period by: `[1, pairs]`, or `[2, pairs]` for LongRoPE's short and long factors."""
    if settings.has_tensor("rope_freqs.weight"):
        return np.array([settings.vector("rope_freqs.weight", pairs)])
    if settings.has_tensor("rope_factors_long.weight"):
        short = settings.vector("rope_factors_short.weight", pairs)
        long = settings.vector("rope_factors_long.weight", pairs)
        return np.array([short, long] if with_long else [short])
    return np.ones((1, pairs))


def _yarn_extrapolation(
    settings: Settings, dims: int, base: float, original_context: int, truncates_by_default: bool
) -> np.ndarray:
    """`[pairs]`: 1 for the fast pairs, which keep their frequency, falling to 0 for the slow ones, which are scaled."""

    def pair_that_turns(rotations: float) -> float:
        """The index of the pair that rotates this many times over the original context."""
        return dims * math.log(original_context / (rotations * 2 * math.pi)) / (2 * math.log(base))

    beta_fast = settings.positive("rope.scaling.yarn_beta_fast", float, 32.0)
    beta_slow = settings.positive("rope.scaling.yarn_beta_slow", float, 1.0)
    ramp_start = pair_that_turns(beta_fast)
    ramp_end = pair_that_turns(beta_slow)
    if settings.get("rope.scaling.yarn_truncate", bool, truncates_by_default):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, dims - 1)
    ramp = np.clip((np.arange(dims // 2) - ramp_start) / max(ramp_end - ramp_start, 0.001), 0, 1)

    ext_factor = settings.get("rope.scaling.yarn_ext_factor", float, 1.0)
    if not 0 <= ext_factor <= 1:
        raise settings.file.error("YaRN's ext_factor must be from 0 to 1")
    return (1 - ramp) * ext_factor


def _yarn_attention_factor(settings: Settings, yarn: YarnOptions) -> float:
    usual = yarn.magnitude or yarn_mscale(settings) / yarn_mscale(settings, yarn.log_multiplier or 0)
    given = settings.optional("rope.scaling.yarn_attn_factor", float)
    if given is None:
        return usual
    # One key holds transformers' `attention_factor`, which replaces the usual magnitude, and vLLM's `attn_factor`,
    # which multiplies it. Only the second makes sense below 1.
    return given if given >= 1 else given * usual
