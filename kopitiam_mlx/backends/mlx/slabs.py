"""Products with weights that MLX can't read as they are.

The weights are expanded to floats a *slab* of rows at a time, so that the whole matrix is never held expanded.
"""

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx

from ...formats.form import Coded
from ...support import host
from ...support.arithmetic import ceil_div
from .packed import MLX_GROUP_SIZE, PackedMatrix

# A function with the arguments and the result of `lookup`.
RowLookup = Callable[[PackedMatrix, mx.array, mx.Dtype], mx.array]

SLAB_BYTES = 16 << 20
# A slab of a stack has some rows of every expert, and each slab reads all of x again. So these are larger, and fewer.
STACK_SLAB_BYTES = 64 << 20
MATMUL_TILE_ROWS = 64  # MLX's matmul is fastest on whole tiles of this many rows.
# `lookup` holds up to four float32 temporaries for each weight, so its slabs have fewer rows than a kernel's.
_LOOKUP_BYTES_PER_WEIGHT = 4 * mx.float32.size

# MLX allocates each result as it queues the work, and waits only when over ten command buffers are in flight. On Metal
# it ends a command buffer once the arrays that it refers to have over 50 Mi elements, so 2 GB of slabs could be live.
# Each slab therefore refers to a shared "ballast" array of that size, which gives it a command buffer of its own.
_BALLAST_ELEMENTS = 51 << 20
_MOST_LIVE_SLABS = 13  # Eleven command buffers can be in flight, and this leaves a margin of two.
MOST_LIVE_BYTES = _MOST_LIVE_SLABS * SLAB_BYTES + _BALLAST_ELEMENTS


def live_bytes(shapes: Sequence[tuple[int, int]]) -> int:
    """The most memory that the slabs of matrices with these shapes take at once."""
    weights = sum(rows * columns for rows, columns in shapes)
    return min(weights * _LOOKUP_BYTES_PER_WEIGHT, MOST_LIVE_BYTES)


def lookup(matrix: PackedMatrix, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """Expand the rows `W[ids] * scale` with MLX's operations. The result is `[len(ids), columns]`."""
    form = matrix.form
    rows = _dequantized_rows(matrix, form, ids) if isinstance(form, Coded) else matrix.code_rows(ids)
    rows = rows[:, : matrix.columns]
    if matrix.scale is not None:
        rows = rows.astype(mx.float32) * matrix.scale
    return rows.astype(dtype)


def _dequantized_rows(matrix: PackedMatrix, form: Coded, ids: mx.array) -> mx.array:
    numbers = _unpacked_codes(matrix.code_rows(ids), form.bits)
    if form.codebook:
        codebook = mx.array(form.codebook, mx.float32)
        numbers = codebook[numbers.astype(mx.uint8)]
    scales, offsets = matrix.group_factors(matrix.side[ids])
    by_group = numbers.reshape(*scales.shape, form.group)
    return (by_group * scales[..., None] + offsets[..., None]).flatten(1)


def _unpacked_codes(words: mx.array, bits: int) -> mx.array:
    """From each row's bit stream to one number for each code."""
    if bits == 1:  # `mx.dequantize` needs at least two bits.
        shifts = mx.arange(32, dtype=mx.uint32)
        return ((words[..., None] >> shifts) & 1).flatten(1)
    groups = words.shape[1] // bits
    scales = mx.ones((len(words), groups))
    return mx.dequantize(words, scales, mx.zeros_like(scales), group_size=MLX_GROUP_SIZE, bits=bits)


def product(matrix: PackedMatrix, x: mx.array, lookup_kernel: RowLookup | None = None) -> mx.array:
    """`x @ W.T * scale` in x's dtype. x: `[..., columns]`. Any `lookup_kernel` does the work of `lookup`."""
    expand = lookup_kernel or lookup
    bytes_per_weight = x.dtype.size if lookup_kernel else _LOOKUP_BYTES_PER_WEIGHT
    slab_rows = _rows_in_slab(bytes_per_weight * matrix.padded_columns, SLAB_BYTES)
    results = []
    previous = x
    for start in range(0, matrix.rows, slab_rows):
        stop = min(start + slab_rows, matrix.rows)
        ids = _queued_after(mx.arange(start, stop, dtype=mx.uint32), previous)
        previous = x @ expand(matrix, ids, x.dtype).T
        results.append(previous)
    return mx.concatenate(results, axis=-1)


def routed_product(matrix: PackedMatrix, expert_count: int, x: mx.array, experts: mx.array) -> mx.array:
    """Multiply each row of x by the matrix of its expert. The experts' matrices are stacked along the rows.

    x is broadcast to `[*experts.shape, columns]`, and the result is `[*experts.shape, rows of one expert]`.
    """
    expert_rows = matrix.rows // expert_count
    choices = experts.flatten()
    x = mx.broadcast_to(x, (*experts.shape, matrix.columns)).reshape(-1, 1, matrix.columns)
    slab_rows = _rows_in_slab(_LOOKUP_BYTES_PER_WEIGHT * matrix.padded_columns, SLAB_BYTES)
    choices_in_slab = max(slab_rows // expert_rows, 1)
    results = []
    previous = x
    for start in range(0, len(x), choices_in_slab):
        stop = start + choices_in_slab
        chosen = _queued_after(choices[start:stop], previous)
        ids = chosen[:, None] * expert_rows + mx.arange(expert_rows)
        weights = lookup(matrix, ids.flatten(), x.dtype).reshape(len(chosen), expert_rows, -1)
        previous = x[start:stop] @ weights.swapaxes(1, 2)
        results.append(previous)
    return mx.concatenate(results).reshape(*experts.shape, expert_rows)


def sorted_product(
    matrix: PackedMatrix, expert_count: int, lookup_kernel: RowLookup, x: mx.array, experts: mx.array
) -> mx.array:
    """A `routed_product` for many choices, which expands each weight once. x: `[choices, columns]`, sorted by expert.

    Only the GPU knows where one expert's choices end. So a slab has the same few rows of every expert, and gives those
    columns of every result. `mx.gather_mm` uses an M5's tensor units when it is told that the choices are sorted.
    """
    expert_rows = matrix.rows // expert_count
    row_bytes = expert_count * matrix.padded_columns * x.dtype.size
    slab_rows = min(_rows_in_slab(row_bytes, STACK_SLAB_BYTES), expert_rows)
    command_buffers = _command_buffers_for_each(slab_rows * row_bytes)
    first_rows = mx.arange(0, matrix.rows, expert_rows, dtype=mx.uint32)[:, None]
    x = mx.expand_dims(x, -2)
    results = []
    previous = x
    for start in range(0, expert_rows, slab_rows):
        stop = min(start + slab_rows, expert_rows)
        ids = (first_rows + mx.arange(start, stop, dtype=mx.uint32)).flatten()
        for _ in range(command_buffers):
            ids = _queued_after(ids, previous)
        weights = lookup_kernel(matrix, ids, x.dtype).reshape(expert_count, stop - start, -1)
        previous = mx.gather_mm(x, weights.swapaxes(1, 2), rhs_indices=experts, sorted_indices=True)
        results.append(previous)
    return mx.concatenate(results, axis=-1).squeeze(-2)


def _command_buffers_for_each(slab_bytes: int) -> int:
    """How many command buffers a slab must take up, so that those in flight hold no more than small slabs would."""
    most_live = max(_MOST_LIVE_SLABS * SLAB_BYTES // slab_bytes, 2)
    return ceil_div(_MOST_LIVE_SLABS - 1, most_live - 1)


def _rows_in_slab(row_bytes: int, slab_bytes: int) -> int:
    rows = max(slab_bytes // row_bytes, 1)
    if rows < MATMUL_TILE_ROWS:
        return rows
    return rows - rows % MATMUL_TILE_ROWS


def _queued_after(ids: mx.array, earlier: mx.array) -> mx.array:
    """The same ids, which MLX computes after `earlier`, and on Metal in a later command buffer."""
    ids = mx.depends(ids, mx.stop_gradient(earlier))
    if not host.current.metal:
        return ids
    zero = _ballast()[ids[:1] * 0]
    return ids + zero


@functools.cache
def _ballast() -> mx.array:
    zeros = mx.zeros((_BALLAST_ELEMENTS,), mx.uint8)
    mx.eval(zeros)
    return zeros
