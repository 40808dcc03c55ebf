"""The candidates: the ways to run a stage on a Mac's GPU. In a routed stage, a "token" is one choice of an expert."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from ..mlx import operations, slabs
from ..mlx.stage import MIN_SORTED_CHOICES, CallShape, Stage, StagePlan, StagePlanner
from . import kernels

MIN_GEMM_TOKENS = 17  # With fewer, half of its simdgroups would have no token.
# Routed, matvec reads an expert's weights again for each of its tokens, so it suits only a few for each expert.
MATVEC_TOKENS_PER_EXPERT = 4

_Applies = Callable[[Stage, int], bool]
_Precision = Callable[[Stage], mx.Dtype]


def _in_float32(stage: Stage) -> mx.Dtype:
    return mx.float32


def _in_float16(stage: Stage) -> mx.Dtype:
    return mx.float16


def _in_half_dtype(stage: Stage) -> mx.Dtype:
    assert stage.half_dtype is not None
    return stage.half_dtype


@dataclass(frozen=True)
class Candidate:
    """One way to run a stage."""

    name: str
    applies: _Applies  # whether it can run a stage on this many tokens
    plan: StagePlanner
    precision: _Precision = _in_float32  # the dtype that it multiplies in, or that a kernel rounds its weights to
    is_stock: bool = False  # whether it hands MLX the weights as they are, if MLX can read them
    is_kernel: bool = False  # whether a kernel of ours does all of it

    def extra_bytes(self, stage: Stage) -> int:
        """The memory that it would take beyond what the matrices hold already."""
        if self._hands_weights_to_mlx(stage):
            return sum(matrix.unkept_bytes(self.precision(stage)) for matrix in stage.matrices)
        return 0 if self.is_kernel else slabs.MOST_LIVE_BYTES

    def prepare(self, stage: Stage) -> None:
        """Keep any expanded scales that it needs. On a short call, expanding them takes as long as the product."""
        if self._hands_weights_to_mlx(stage):
            for matrix in stage.matrices:
                matrix.keep_affine(self.precision(stage))

    def is_differentiable(self, stage: Stage) -> bool:
        """Whether MLX finds the right gradient of its plan.

        MLX can't see into a kernel. Behind the guard against overflow, a row's gradient is multiplied by the row's
        peak in float16, so it overflows for a large row and vanishes for a small one.
        """
        return not self.is_kernel and not stage.needs_guard(self.precision(stage))

    def _hands_weights_to_mlx(self, stage: Stage) -> bool:
        return self.is_stock and stage.is_readable(self.precision(stage))


def _by_mlx(
    name: str, applies: _Applies, precision: _Precision, lookup_kernel: slabs.RowLookup | None = None
) -> Candidate:
    """A candidate whose products are MLX's. With a `lookup_kernel`, that first expands the weights in slabs."""

    def plan(stage: Stage, call: CallShape) -> StagePlan:
        return operations.plan(stage, call, precision(stage), lookup_kernel)

    return Candidate(name, applies, plan, precision, is_stock=lookup_kernel is None)


def _matvec_applies(stage: Stage, tokens: int) -> bool:
    if stage.expert_count:
        return tokens < max(MIN_SORTED_CHOICES, MATVEC_TOKENS_PER_EXPERT * stage.expert_count)
    return tokens <= kernels.MATVEC_TOKENS


def _tile_applies(stage: Stage, tokens: int) -> bool:
    return 1 < tokens <= kernels.TILE_TOKENS and not stage.expert_count


def _gemm_applies(stage: Stage, tokens: int) -> bool:
    return tokens >= (MIN_SORTED_CHOICES if stage.expert_count else MIN_GEMM_TOKENS)


def _dequant_applies(stage: Stage, tokens: int) -> bool:
    if stage.expert_count:  # It expands every expert, chosen or not, and needs sorted choices.
        return not _matvec_applies(stage, tokens)
    return tokens > kernels.TILE_TOKENS


def _dequant16_applies(stage: Stage, tokens: int) -> bool:
    return stage.half_dtype is not None and _dequant_applies(stage, tokens)


def _stock16_applies(stage: Stage, tokens: int) -> bool:
    return stage.half_dtype is not None and stage.is_readable(stage.half_dtype)


def _stock_applies(stage: Stage, tokens: int) -> bool:
    return True


MATVEC = Candidate("matvec", _matvec_applies, kernels.matvec, is_kernel=True)
TILE = Candidate("tile", _tile_applies, kernels.tile, is_kernel=True)
GEMM = Candidate("gemm", _gemm_applies, kernels.gemm, kernels.gemm_weight_dtype, is_kernel=True)
DEQUANT16 = _by_mlx("dequant16", _dequant16_applies, _in_float16, kernels.lookup)
DEQUANT = _by_mlx("dequant", _dequant_applies, _in_float32, kernels.lookup)
STOCK16 = _by_mlx("stock16", _stock16_applies, _in_half_dtype)
STOCK = _by_mlx("stock", _stock_applies, _in_float32)

# In order of preference, where timing can't tell them apart: those that keep no more memory come first.
CANDIDATES = {candidate.name: candidate for candidate in (MATVEC, TILE, GEMM, DEQUANT16, DEQUANT, STOCK16, STOCK)}


def fitting(stage: Stage, tokens: int) -> list[Candidate]:
    """The candidates that could win for this stage, in order of preference."""
    found = [candidate for candidate in CANDIDATES.values() if candidate.applies(stage, tokens)]
    if not stage.is_readable(mx.float32):
        found.remove(STOCK)  # It would expand the weights with MLX's operations, which is too slow to win.
    return found


def untimed_order(stage: Stage, tokens: int) -> list[Candidate]:
    """Rank the candidates without timing them.

    What mlx-lm runs comes first, unless its guard against overflow would add dispatches to a short call.
    """
    found = fitting(stage, tokens)
    if STOCK16 not in found:
        return found
    is_short = tokens <= kernels.TILE_TOKENS
    if is_short and stage.needs_guard(STOCK16.precision(stage)):
        return found
    found.remove(STOCK16)
    return [STOCK16, *found]
