"""The first use of each kernel variant: a small random input, compared with MLX's own operations on the CPU."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ... import accuracy
from ...formats.synthetic import random_matrix
from .. import stock
from ..base import dtype_name
from ..packed import STEP, PackedMatrix
from . import kernels
from .candidates import STOCK, Candidate, Job

# No tile divides the rows, and the columns take every loop round more than once and end part of the way.
SAMPLE_ROWS, SAMPLE_COLUMNS = 21, 1280  # and one more block
SAMPLE_EXPERTS = 3
FLOAT32_LIMIT = 1e-4  # Ten times rounding, so that a fast `exp` can't raise a false alarm. A real fault is near 1.

results: dict[str, str | None] = {}  # for each variant that was checked, what is wrong with it


def describe(job: Job) -> str:
    types = "+".join(matrix.format.name + " with bias" * matrix.biased for matrix in job.matrices)
    return " ".join(filter(None, (types, job.activation, "routed" if job.expert_count else "")))


def passes(candidate: Candidate, job: Job, tokens: int, dtype: mx.Dtype) -> bool:
    """Whether the candidate is right on inputs of this dtype, and as many tokens."""
    if candidate is STOCK:
        return True

    def error_and_limit() -> tuple[float, float]:
        experts = job.expert_count and SAMPLE_EXPERTS
        matrices = _samples(job.matrices)
        sample = replace(job, matrices=matrices, expert_count=experts)
        x, chosen = random_input(sample, min(tokens, kernels.MAX_TILE_TOKENS + 1), dtype)
        result = candidate.run(sample, x, chosen)
        with mx.stream(mx.cpu):
            expected = STOCK.run(replace(sample, dtype=mx.float32), x, chosen)
        limit = max(_limit(job.dtype), _limit(candidate.precision))
        tf32 = candidate.uses_matmul and accuracy.uses_tf32()
        return accuracy.row_errors(result, expected).max(), accuracy.TF32_LIMIT if tf32 else limit

    return _checked(variant_name(candidate, job, tokens, dtype), error_and_limit)


def variant_name(candidate: Candidate, job: Job, tokens: int, dtype: mx.Dtype) -> str:
    size = f" x{-(-tokens // 8) * 8}" if candidate.name == "tile" else ""
    return f"{candidate.name}{size} {describe(job)} {dtype_name(dtype)}>{dtype_name(job.dtype)}"


def lookup_passes(matrix: PackedMatrix, dtype: mx.Dtype) -> bool:
    def error_and_limit() -> tuple[float, float]:
        (sample,), ids = _samples((matrix,)), mx.array([20, 0, 7])
        with mx.stream(mx.cpu):
            expected = stock.lookup(sample, ids, mx.float32)
        return accuracy.row_errors(kernels.lookup(sample, ids, dtype), expected).max(), _limit(dtype)

    return _checked(f"lookup {matrix.format.name} {dtype_name(dtype)}", error_and_limit)


def random_input(job: Job, tokens: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array | None]:
    """x and its experts. NumPy draws them, so that MLX's random state stays as the user seeded it."""
    rng = np.random.default_rng(0)
    x = mx.array(rng.standard_normal((tokens, job.matrices[0].columns), np.float32), dtype)
    return x, mx.array(rng.integers(job.expert_count, size=tokens), mx.uint32) if job.expert_count else None


def _limit(dtype: mx.Dtype) -> float:
    return FLOAT32_LIMIT if dtype == mx.float32 else accuracy.float_limit(dtype)


def _samples(likes: tuple[PackedMatrix, ...]) -> tuple[PackedMatrix, ...]:
    shape = SAMPLE_ROWS, SAMPLE_COLUMNS + max(STEP, *(like.format.block_weights for like in likes))
    bias = np.linspace(-1, 1, SAMPLE_ROWS, dtype=np.float32)
    return tuple(
        PackedMatrix(
            replace(random_matrix(like.format.name, shape, seed), scale=0.75, bias=bias if like.biased else None)
        )
        for seed, like in enumerate(likes)
    )


def _checked(variant: str, error_and_limit: Callable[[], tuple[float, float]]) -> bool:
    if variant not in results:
        try:
            error, limit = error_and_limit()
        except (RuntimeError, ValueError) as failure:
            reject(variant, str(failure))
        else:
            results[variant] = None
            if not error <= limit:
                reject(variant, f"its relative error is {error:.1e}, over the limit of {limit:.0e}")
    return results[variant] is None


def reject(variant: str, reason: str) -> None:
    results[variant] = " ".join(reason.split())[:300]
    warnings.warn(
        f"The Metal kernel '{variant}' failed its check, so MLX's own operations replace it: {results[variant]}. "
        "Please report this, with the output of `kopitiam-mlx doctor`.",
        RuntimeWarning,
        stacklevel=2,
    )
