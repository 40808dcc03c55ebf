"""Planning the launches of our Metal kernels. Each kernel's `.metal` file describes its data layout and its loop.

A plan is made for one shape and dtype of x. Calling it adds one operation to MLX's graph, and does nothing else.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ...graph.nodes import Shape
from ...support.arithmetic import ceil_div, round_up
from ..base import Operation
from ..mlx.compiling import compiled_for_ever
from ..mlx.packed import STRIP, PackedMatrix
from ..mlx.recurrence import RecurrenceInputs, RecurrenceResult
from ..mlx.stage import CallShape, Stage, StagePlan
from . import variants
from .variants import MATRIX_ROLES, KernelVariant, MatrixVariant

SIMD_WIDTH = 32  # threads in a simdgroup
SIMD_MATRIX_SIZE = 8  # A simdgroup's matrices are 8x8.

# A "row sum" accumulates one row of one matrix. A gated stage has two for each row of its result: gate's and up's.
MATVEC_TOKENS = 4  # the most that it takes, unless they are routed
MATVEC_SIMDGROUPS = 2
MATVEC_ROW_SUMS = 4  # for each team of lanes
MATVEC_TEAM_SIZES = (32, 16, 8)
MATVEC_BUSY_SHARE = 0.9  # A larger team reads longer runs of memory, which is worth a few idle lanes.

TILE_TOKENS = 32  # the most that it takes
TILE_SIMDGROUPS = 4  # They split the columns, which keeps a large GPU full when there are few rows.
TILE_ROW_SUMS = 32  # for each threadgroup

# `gemm.metal` is written for exactly these sizes of a threadgroup.
GEMM_TOKENS = 32
GEMM_ROW_SUMS = 64
GEMM_THREADS = 128

RECURRENCE_SIMDGROUPS = 4


class _LaunchGrid(NamedTuple):
    """How many threadgroups a launch has along x and along y, and the threads in each."""

    groups_x: int
    groups_y: int
    threads: int


class _SizesInput(NamedTuple):
    """The `sizes` that every kernel with weights takes first."""

    rows: int  # of one expert
    strips: int  # in a row
    tokens: int
    tokens_per_x_row: int  # more than 1 where all of a token's experts share its row of x
    lanes: int  # that share a row in `matvec`


def team_lanes(stage: Stage) -> int:
    """How many of a simdgroup's lanes share each row in `matvec`. A lane takes one strip of the row in each pass."""
    if not stage.expert_count:
        return SIMD_WIDTH
    strips = ceil_div(stage.columns, STRIP)
    return max(MATVEC_TEAM_SIZES, key=lambda lanes: min(strips / round_up(strips, lanes), MATVEC_BUSY_SHARE))


def simdgroup_rows(stage: Stage) -> int:
    """How many rows of the result a simdgroup of `matvec` takes."""
    return MATVEC_ROW_SUMS // len(stage.matrices) * SIMD_WIDTH // team_lanes(stage)


def matvec(stage: Stage, call: CallShape) -> StagePlan:
    """Plan `matvec.metal`, for at most `MATVEC_TOKENS` tokens or any number of routed ones."""
    team_rows = MATVEC_ROW_SUMS // len(stage.matrices)
    threadgroup_tokens = 1 if stage.expert_count else call.tokens  # Routed tokens each need other weights.
    grid = _LaunchGrid(
        groups_x=ceil_div(stage.rows, simdgroup_rows(stage) * MATVEC_SIMDGROUPS),
        groups_y=call.tokens // threadgroup_tokens,
        threads=SIMD_WIDTH * MATVEC_SIMDGROUPS,
    )
    tiling = {"SIMDGROUPS": MATVEC_SIMDGROUPS, "ROWS": team_rows, "TOKENS": threadgroup_tokens}
    return _plan_product("matvec", stage, call, grid, tiling)


def tile(stage: Stage, call: CallShape) -> StagePlan:
    """Plan `tile.metal`, for at most `TILE_TOKENS` tokens."""
    threadgroup_rows = TILE_ROW_SUMS // len(stage.matrices)
    grid = _LaunchGrid(
        groups_x=ceil_div(stage.rows, threadgroup_rows), groups_y=1, threads=SIMD_WIDTH * TILE_SIMDGROUPS
    )
    tiling = {
        "SIMDGROUPS": TILE_SIMDGROUPS,
        "ROW_TILES": threadgroup_rows // SIMD_MATRIX_SIZE,
        "TOKEN_TILES": ceil_div(call.tokens, SIMD_MATRIX_SIZE),
    }
    return _plan_product("tile", stage, call, grid, tiling)


def gemm(stage: Stage, call: CallShape) -> StagePlan:
    """Plan `gemm.metal`, for any number of tokens. Routed ones must be sorted by expert, each with its own row of x."""
    threadgroup_rows = GEMM_ROW_SUMS // len(stage.matrices)
    grid = _LaunchGrid(
        groups_x=ceil_div(stage.rows, threadgroup_rows),
        groups_y=stage.expert_count or ceil_div(call.tokens, GEMM_TOKENS),
        threads=GEMM_THREADS,
    )
    dtype = gemm_weight_dtype(stage)
    tiling = {"HALF_WEIGHTS": int(dtype == mx.float16), "BFLOAT_WEIGHTS": int(dtype == mx.bfloat16)}
    return _plan_product("gemm", stage, call, grid, tiling)


def gemm_weight_dtype(stage: Stage) -> mx.Dtype:
    """The dtype of `gemm`'s tile of weights: 16 bits if that is precise enough, and one such dtype suits them all."""
    dtypes = {matrix.narrowest_dtype for matrix in stage.matrices}
    return dtypes.pop() if stage.half_dtype and len(dtypes) == 1 else mx.float32


def plan_lookup(matrix: PackedMatrix, count: int, dtype: mx.Dtype) -> Operation:
    """Plan `dequantize.metal`, as a function from `count` ids to the rows `W[ids] * scale`: `[count, columns]`."""
    stage = Stage((matrix,), activation=None, x_dtype=dtype, result_dtype=dtype)
    grid = _LaunchGrid(groups_x=ceil_div(matrix.padded_columns, STRIP * SIMD_WIDTH), groups_y=count, threads=SIMD_WIDTH)
    run = _plan_launch("dequantize", stage, CallShape.of(count), ["ids"], matrix.padded_columns, grid, tiling={})
    if matrix.padded_columns == matrix.columns:
        return lambda ids: run(ids.astype(mx.uint32))
    return lambda ids: run(ids.astype(mx.uint32))[:, : matrix.columns]


def lookup(matrix: PackedMatrix, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """Expand the rows `W[ids] * scale` in one dispatch."""
    return plan_lookup(matrix, len(ids), dtype)(ids)


def recurrence(inputs: RecurrenceInputs, state: mx.array) -> RecurrenceResult:
    """Run the delta rule or a state-space scan in one dispatch, for any sizes and any number of tokens."""
    heads, value_size, key_size = state.shape
    tokens, key_heads, _ = inputs.keys.shape
    is_delta = inputs.rate is not None
    rate = inputs.rate if is_delta else inputs.decay  # A scan never reads it, so any array will do.
    output, new_state = _recurrence_kernel()(
        inputs=[inputs.queries, inputs.keys, inputs.values, inputs.decay, rate, state, mx.array(tokens, mx.uint32)],
        template=[
            ("Out", inputs.values.dtype),
            ("IS_DELTA", is_delta),
            ("HEADS", heads),
            ("KEY_HEADS", key_heads),
            ("KEY_SIZE", key_size),
            ("VALUE_SIZE", value_size),
        ],
        grid=(SIMD_WIDTH, round_up(heads * value_size, RECURRENCE_SIMDGROUPS), 1),
        threadgroup=(SIMD_WIDTH, RECURRENCE_SIMDGROUPS, 1),
        output_shapes=[inputs.values.shape, state.shape],
        output_dtypes=[inputs.values.dtype, mx.float32],
    )
    return RecurrenceResult(output, new_state)


@functools.cache
def _recurrence_kernel() -> Any:
    inputs = ["queries", "keys", "values", "decay", "rate", "state", "tokens"]
    return mx.fast.metal_kernel("kopitiam_recurrence", inputs, ["y", "new_state"], variants.source("recurrence"))


def _plan_product(name: str, stage: Stage, call: CallShape, grid: _LaunchGrid, tiling: dict[str, int]) -> StagePlan:
    inputs = ["x", "experts"] if stage.expert_count else ["x"]
    run = _plan_launch(name, stage, call, inputs, stage.rows, grid, tiling)
    missing_columns = stage.matrices[0].padded_columns - stage.columns
    if not missing_columns:
        return run
    padding = [(0, 0)] * len(call.x_rows) + [(0, missing_columns)]
    return lambda x, *experts: run(mx.pad(x, padding), *experts)


def _plan_launch(
    name: str,
    stage: Stage,
    call: CallShape,
    inputs: Sequence[str],
    result_width: int,
    grid: _LaunchGrid,
    tiling: dict[str, int],
) -> Callable[..., mx.array]:
    """Bind a kernel to the stage's weights. The result is a function of the arrays that `inputs` names."""
    weights = weight_buffers(stage)
    variant = KernelVariant(
        name=name,
        inputs=("sizes", *weights, *inputs),
        matrices=tuple(map(matrix_variant, stage.matrices)),
        activation=stage.activation,
        x_dtype=stage.x_dtype,
        result_dtype=stage.result_dtype,
        tiling=tuple(tiling.items()),
    )
    sizes = _SizesInput(
        rows=stage.rows,
        strips=stage.matrices[0].padded_columns // STRIP,
        tokens=call.tokens,
        tokens_per_x_row=call.tokens // math.prod(call.x_rows),
        lanes=team_lanes(stage),
    )
    make_launcher = _compiled_launcher if sizes.tokens <= TILE_TOKENS else _launcher
    launch = make_launcher(variant, (*call.result_rows, result_width), sizes, grid)
    return functools.partial(launch, *weights.values())


def weight_buffers(stage: Stage) -> dict[str, mx.array]:
    """The arrays that hold a stage's matrices, by the names that `opening.metal` knows them by."""
    return {
        f"{role}_{part}": array
        for role, matrix in zip(MATRIX_ROLES, stage.matrices, strict=False)
        for part, array in matrix.buffers.items()
    }


def matrix_variant(matrix: PackedMatrix) -> MatrixVariant:
    """What a kernel must be compiled to know about this matrix."""
    return MatrixVariant(matrix.form, is_scaled="finish" in matrix.buffers, is_biased=matrix.biased)


def _launcher(
    variant: KernelVariant, result_shape: Shape, sizes: _SizesInput, grid: _LaunchGrid
) -> Callable[..., mx.array]:
    """A function of all the variant's inputs that follow `sizes`."""
    kernel = variants.kernel(variant)
    sizes_array = mx.array(list(sizes), mx.uint32)
    all_threads = (grid.groups_x * grid.threads, grid.groups_y, 1)
    threadgroup = (grid.threads, 1, 1)

    def launch(*arrays: mx.array) -> mx.array:
        return kernel(
            inputs=[sizes_array, *arrays],
            output_shapes=[result_shape],
            output_dtypes=[variant.result_dtype],
            grid=all_threads,
            threadgroup=threadgroup,
        )[0]

    return launch


@functools.cache
def _compiled_launcher(
    variant: KernelVariant, result_shape: Shape, sizes: _SizesInput, grid: _LaunchGrid
) -> Callable[..., mx.array]:
    """MLX writes out a kernel's whole source at each launch, unless it is replaying a compiled function.

    That matters only to short calls, whose shapes are also few enough to keep for ever. All the layers share these.
    """
    return compiled_for_ever(_launcher(variant, result_shape, sizes, grid))
