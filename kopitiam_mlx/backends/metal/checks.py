"""Checking each kernel variant on its first use: a small random input, compared with the float64 reference."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ... import reference
from ...formats.matrix import QuantizedMatrix
from ...formats.synthetic import random_matrix
from ...reference import accuracy
from ...support.arithmetic import round_up
from ...support.capacity import is_out_of_memory
from ..base import dtype_name
from ..mlx.packed import MIN_BUFFER_ELEMENTS, STRIP, PackedMatrix
from ..mlx.stage import MIN_SORTED_CHOICES, CallShape, Stage
from . import kernels
from .candidates import MATVEC, TILE, Candidate

SAMPLE_ROWS = 67  # No tile divides this.
# A sample has these columns and one more block, which takes every loop round more than once and ends it part way.
SAMPLE_COLUMNS = 1280
SAMPLE_SCALE = 0.75
# Of a routed sample's three experts, one gets more than a tile of tokens, one gets none, and one gets less than a tile.
EXPERT_PROBABILITIES = (0.7, 0.0, 0.3)
# Ten times rounding, so that a fast `exp` can't raise a false alarm. The error of a real fault is near 1.
FLOAT32_LIMIT = 1e-4
_MOST_REASON_CHARACTERS = 300  # A compiler's error can run to pages.

results: dict[str, str | None] = {}  # For each variant that was checked, its fault, or None if it passed.


class Measured(NamedTuple):
    """The worst relative error of a sample's rows, and the most that is allowed."""

    error: float
    limit: float


def lookup_passes(matrix: PackedMatrix, count: int, dtype: mx.Dtype) -> bool:
    """Whether the kernel that looks up `count` rows of this matrix is right."""
    stage = Stage((matrix,), activation=None, x_dtype=dtype, result_dtype=dtype)
    name = f"lookup{_few_suffix(count)} {describe(stage)}"
    return checked(name, lambda: _measure_lookup(matrix, count, dtype))


def reject(variant: str, reason: str) -> None:
    """Record a variant's fault, so that it is never used, and warn about it."""
    results[variant] = " ".join(reason.split())[:_MOST_REASON_CHARACTERS]
    warnings.warn(
        f"The Metal kernel '{variant}' failed its check, so another way replaces it: {results[variant]}. "
        "Please report this, with the output of `kopitiam-mlx doctor`.",
        RuntimeWarning,
        stacklevel=2,
    )


def checked(variant: str, measure: Callable[[], Measured]) -> bool:
    """Whether the variant is right. It is measured only once in a process."""
    if variant not in results:
        mx.synchronize()  # An error from work that is still running must reach its owner, and not count as ours.
        try:
            error, allowed = measure()
        except (RuntimeError, ValueError) as failure:
            if is_out_of_memory(failure):  # That is no fault of the variant's, so its next use checks it again.
                raise
            reject(variant, str(failure))
        else:
            if error <= allowed:
                results[variant] = None
            else:
                reject(variant, f"its relative error is {error:.1e}, over the limit of {allowed:.0e}")
    return results[variant] is None


# The names of variants. Two uses with the same name share one check.


def describe(stage: Stage) -> str:
    """Name a stage by all but its sizes, as in "Q4_K+Q4_K silu float16>float32"."""
    words = ["+".join(map(_describe_matrix, stage.matrices))]
    if stage.activation:
        words.append(stage.activation)
    if stage.expert_count:
        words.append("routed")
    words.append(f"{dtype_name(stage.x_dtype)}>{dtype_name(stage.result_dtype)}")
    return " ".join(words)


def _describe_matrix(matrix: PackedMatrix) -> str:
    description = matrix.format.name
    if matrix.scale is not None:
        description += " scaled"
    if matrix.biased:
        description += " with bias"
    return description


def variant_name(candidate: Candidate, stage: Stage, tokens: int) -> str:
    """Name the variant that a candidate runs for this stage and this many tokens."""
    if candidate is TILE:
        detail = f" x{round_up(tokens, kernels.SIMD_MATRIX_SIZE)}"
    elif candidate is MATVEC:
        detail = _few_suffix(tokens) if stage.expert_count else f" x{tokens}"
    else:
        detail = f" in {dtype_name(candidate.precision(stage))}"
    return f"{candidate.name}{detail} {describe(stage)}"


def _few_suffix(elements: int) -> str:
    """A small input arrives in constant memory, for which MLX compiles another variant."""
    return " (few)" if elements < MIN_BUFFER_ELEMENTS else ""


# Measuring errors on samples.


def random_input(stage: Stage, tokens: int) -> mx.array:
    """A random x of `[tokens, columns]`. NumPy draws it, so that MLX's random state stays as the user seeded it."""
    values = np.random.default_rng(0).standard_normal((tokens, stage.columns), np.float32)
    return mx.array(values, stage.x_dtype)


def measure_stage(candidate: Candidate, stage: Stage, tokens: int) -> Measured:
    """Run a candidate on small random matrices of the stage's types."""
    # All longer calls run the same variant, so the sample needs only to be one token past the threshold.
    if stage.expert_count:
        expert_count = len(EXPERT_PROBABILITIES)
        tokens = min(tokens, MIN_SORTED_CHOICES + 1)
        experts = np.sort(np.random.default_rng(0).choice(expert_count, tokens, p=EXPERT_PROBABILITIES))
        routing = [mx.array(experts, mx.uint32)]
    else:
        expert_count = None
        tokens = min(tokens, kernels.TILE_TOKENS + 1)
        experts = np.zeros(tokens, int)
        routing = []

    stacks = _sample_matrices(stage.matrices, expert_count or 1)
    sample = replace(stage, matrices=tuple(map(PackedMatrix, stacks)), expert_count=expert_count)
    x = random_input(sample, tokens)
    result = candidate.plan(sample, CallShape.of(tokens))(x, *routing)
    expected = _expected_result(stacks, stage.activation, x, experts)
    return Measured(accuracy.row_errors(result, expected).max(), _stage_limit(candidate, stage))


def _expected_result(
    stacks: Sequence[QuantizedMatrix], activation: str | None, x: mx.array, experts: np.ndarray
) -> np.ndarray:
    tokens = len(x)
    products = []
    for stack in stacks:
        by_expert = reference.linear(reference.as_float64(x), stack).reshape(tokens, -1, SAMPLE_ROWS)
        products.append(by_expert[np.arange(tokens), experts])
    if activation:
        gate, up = products
        return reference.gated(gate, up, activation)
    return products[0]


def _stage_limit(candidate: Candidate, stage: Stage) -> float:
    precision = candidate.precision(stage)
    uses_mlxs_float32_matmul = not candidate.is_kernel and precision == mx.float32
    if uses_mlxs_float32_matmul and accuracy.uses_tf32():
        return accuracy.TF32_LIMIT
    return max(limit(stage.result_dtype), limit(precision))


def _measure_lookup(matrix: PackedMatrix, count: int, dtype: mx.Dtype) -> Measured:
    (sample,) = _sample_matrices([matrix], expert_count=1)
    id_count = min(count, MIN_BUFFER_ELEMENTS)
    ids = SAMPLE_ROWS - 1 - 9 * np.arange(id_count)  # They run back from the last row, across the whole sample.
    result = kernels.lookup(PackedMatrix(sample), mx.array(ids), dtype)
    expected = reference.dequantize(sample)[ids] * sample.scale
    return Measured(accuracy.row_errors(result, expected).max(), limit(dtype))


def limit(dtype: mx.Dtype) -> float:
    """The most error that a check allows in a result of this dtype."""
    return FLOAT32_LIMIT if dtype == mx.float32 else accuracy.float_limit(dtype)


def _sample_matrices(likes: Sequence[PackedMatrix], expert_count: int) -> list[QuantizedMatrix]:
    """Small random matrices of the same types as these, which have a scale or a bias where these do."""
    rows = expert_count * SAMPLE_ROWS
    longest_block = max(STRIP, *(like.format.block_weights for like in likes))
    shape = (rows, SAMPLE_COLUMNS + longest_block)
    bias = np.linspace(-1, 1, rows, dtype=np.float32)
    return [
        replace(
            random_matrix(like.format.name, shape, seed),
            scale=1.0 if like.scale is None else SAMPLE_SCALE,
            bias=bias if like.biased else None,
        )
        for seed, like in enumerate(likes)
    ]
