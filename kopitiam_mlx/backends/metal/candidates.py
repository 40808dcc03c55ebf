"""The ways to do a stage on a Mac's GPU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ..base import Shape
from ..mlx import operations, slabs
from ..mlx.operations import SORTED_FROM, Stage
from . import kernels

Plan = Callable[..., mx.array]  # of x, and each token's expert if the stage is routed
GEMM_FROM = 17  # tokens; with fewer, half of its simdgroups would have none


@dataclass(frozen=True)
class Candidate:
    name: str
    applies: Callable[[Stage, int], bool]  # to this many tokens
    plan: Callable[[Stage, Shape, Shape], Plan]  # for these shapes of x and of the result, less their last dimensions
    precision: Callable[[Stage], Any] = lambda stage: mx.float32
    is_stock: bool = False  # whether it hands MLX the weights as they are, if MLX can read them
    is_kernel: bool = False  # whether a kernel of ours does all of it

    def extra_bytes(self, stage: Stage) -> int:
        """The memory that it would take beyond what the matrices hold now."""
        if self.is_stock and stage.is_readable(self.precision(stage)):
            return sum(matrix.unkept_bytes(self.precision(stage)) for matrix in stage.matrices)
        return 0 if self.is_kernel else slabs.MOST_LIVE_BYTES

    def prepare(self, stage: Stage) -> None:
        """On a short call, expanding the scales for stock would take as long as the product."""
        if self.is_stock and stage.is_readable(self.precision(stage)):
            for matrix in stage.matrices:
                matrix.keep_affine(self.precision(stage))


def _by_mlx(
    name: str, applies: Callable[[Stage, int], bool], precision: Callable[[Stage], Any], rows: Any = None
) -> Candidate:
    def plan(stage: Stage, x_rows: Shape, tokens: Shape) -> Plan:
        return operations.plan(stage, precision(stage), tokens, rows)

    return Candidate(name, applies, plan, precision, is_stock=rows is None)


def _gemm_with_gradient(stage: Stage, x_rows: Shape, tokens: Shape) -> Plan:
    """Training runs long inputs, and MLX can't see into a kernel, so its own operations give the gradient."""
    run: Any = mx.custom_function(kernels.gemm(stage, x_rows, tokens))

    @run.vjp
    def backwards(primals: Any, cotangent: mx.array, output: mx.array) -> Any:
        x, *experts = primals if stage.expert_count else (primals,)
        by_mlx = operations.plan(stage, mx.float32, tokens)
        (gradient,) = mx.vjp(lambda x: by_mlx(x, *experts), [x], [cotangent])[1]
        return (gradient, *map(mx.zeros_like, experts)) if experts else gradient

    return run


def _matvec_applies(stage: Stage, tokens: int) -> bool:
    """Routed, it reads an expert again for each of its tokens."""
    return tokens < max(SORTED_FROM, 4 * stage.expert_count) if stage.expert_count else tokens <= kernels.MATVEC_TOKENS


def _is_long(stage: Stage, tokens: int) -> bool:
    return tokens > kernels.TILE_TOKENS and not stage.expert_count


_ours = functools.partial(Candidate, is_kernel=True)
STOCK = _by_mlx("stock", lambda stage, tokens: True, lambda stage: mx.float32)
STOCK16 = _by_mlx(
    "stock16", lambda stage, tokens: bool(stage.half and stage.is_readable(stage.half)), lambda stage: stage.half
)

# In order of preference, where timing can't tell them apart: those that keep no more memory come first.
CANDIDATES = {
    candidate.name: candidate
    for candidate in (
        _ours("matvec", _matvec_applies, kernels.matvec),
        _ours("tile", lambda stage, tokens: 1 < tokens <= kernels.TILE_TOKENS and not stage.expert_count, kernels.tile),
        _ours("gemm", lambda stage, n: n >= (SORTED_FROM if stage.expert_count else GEMM_FROM), _gemm_with_gradient),
        _by_mlx(
            "dequant16",
            lambda stage, n: bool(stage.half) and _is_long(stage, n),
            lambda stage: mx.float16,
            kernels.lookup,
        ),
        _by_mlx("dequant", _is_long, lambda stage: mx.float32, kernels.lookup),
        STOCK16,
        STOCK,
    )
}


def fitting(stage: Stage, tokens: int) -> list[Candidate]:
    """Those that could win. Stock can't where it has to expand the weights by operations."""
    return [
        c for c in CANDIDATES.values() if c.applies(stage, tokens) and (c is not STOCK or stage.is_readable(mx.float32))
    ]


def untimed_order(stage: Stage, tokens: int) -> list[Candidate]:
    """What mlx-lm runs comes first, unless a guard would add dispatches to a short call. Then our kernels."""
    found = fitting(stage, tokens)
    if STOCK16 in found and (tokens > kernels.TILE_TOKENS or not stage.needs_guard(STOCK16.precision(stage))):
        found.sort(key=lambda candidate: candidate is not STOCK16)
    return found
