"""The ways to compute one product, or gate and up with the activation, on a Mac's GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .. import stock
from ..packed import PackedMatrix
from . import kernels

MATVEC_TOKENS = 4  # It reads the weights again for each token.
DEQUANTIZED_SLAB = 1 << 26  # Weights: a whole matrix of an 8B model, and 256 MB in float32.


@dataclass(frozen=True)
class Job:
    """One matrix, or a gate and an up with their activation. They may each be a stack of experts."""

    matrices: tuple[PackedMatrix, ...]
    activation: str | None
    dtype: mx.Dtype  # of the result
    allows_half: bool = False  # whether the caller works in 16 bits anyway
    expert_count: int | None = None

    @property
    def stock_holds(self) -> bool:
        return all(map(stock.holds_exactly, self.matrices))


@dataclass(frozen=True)
class Candidate:
    name: str
    applies: Callable[[Job, int], bool]  # to this many tokens
    run: Callable[[Job, mx.array, mx.array | None], mx.array]  # on x `[tokens, columns]` and each token's expert
    precision: mx.Dtype = mx.float32
    is_stock: bool = False
    uses_matmul: bool = True


def _unfused(job: Job, x: mx.array, product: Callable[[PackedMatrix, mx.array], mx.array]) -> mx.array:
    result = product(job.matrices[0], x)
    if job.activation:
        # Where weights are dequantized, up waits for gate, so that only one is expanded at a time.
        x = stock.after(x, result) if len(x) > kernels.MAX_TILE_TOKENS else x
        result = stock.activate(result, product(job.matrices[1], x), job.activation)
    return result.astype(job.dtype)


def _stock(precision: mx.Dtype, job: Job, x: mx.array, experts: mx.array | None) -> mx.array:
    if experts is not None and job.expert_count:
        return _unfused(job, x, functools.partial(stock.routed_product, experts=experts, count=job.expert_count))
    return _unfused(job, x, functools.partial(stock.product, precision=precision))


def _dequantizing(precision: mx.Dtype, job: Job, x: mx.array, experts: mx.array | None) -> mx.array:
    multiply = functools.partial(stock.slab_product, rows=kernels.lookup, slab_weights=DEQUANTIZED_SLAB)
    return _unfused(job, x, functools.partial(stock.product, precision=precision, multiply=multiply))


def _is_long(job: Job, tokens: int) -> bool:
    return tokens > kernels.MAX_TILE_TOKENS and not job.expert_count


STOCK = Candidate("stock", lambda job, tokens: True, functools.partial(_stock, mx.float32), is_stock=True)

# In order of preference, where timing can't tell them apart.
CANDIDATES = {
    candidate.name: candidate
    for candidate in (
        Candidate(
            "tile",
            lambda job, tokens: 1 < tokens <= kernels.MAX_TILE_TOKENS and not job.expert_count,
            lambda job, x, experts: kernels.tile(job.matrices, job.activation, x, job.dtype),
            uses_matmul=False,
        ),
        Candidate(
            "matvec",
            lambda job, tokens: tokens <= MATVEC_TOKENS or bool(job.expert_count),
            lambda job, x, experts: kernels.matvec(
                job.matrices, job.activation, x, job.dtype, experts, job.expert_count or 1
            ),
            uses_matmul=False,
        ),
        Candidate("dequant", _is_long, functools.partial(_dequantizing, mx.float32)),
        Candidate(
            "dequant16",
            lambda job, tokens: job.allows_half and _is_long(job, tokens),
            functools.partial(_dequantizing, mx.float16),
            mx.float16,
        ),
        STOCK,
        Candidate(
            "stock16",
            lambda job, tokens: job.allows_half and job.stock_holds and not job.expert_count,
            functools.partial(_stock, mx.float16),
            mx.float16,
            is_stock=True,
        ),
    )
}
