"""The layout of a matrix in MLX arrays, which MLX's operations and the Metal kernels share."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ...formats.form import E2M1_DOUBLED, Coded, Dense, Form, Parts, scale_table
from ...formats.lattice import Lattice
from ...formats.loading import load_into
from ...formats.matrix import QuantizedMatrix
from ...jit.vectors import I8, I16, I32, I64, Address, Value, concatenated, interleaved
from ...support.arithmetic import round_up
from ..base import FLOAT_DTYPES

STRIP = 32  # A kernel decodes this many weights of a row at a time. Dense rows are padded to a multiple of it.
MLX_GROUP_SIZE = 32  # The weights that share a scale and a bias, in the operands that we give MLX's quantized products.
MIN_BUFFER_ELEMENTS = 8  # MLX hands a smaller array to a Metal kernel in another address space.
_NIBBLE_COLUMNS = tuple(range(8))  # Nibble `n` of a word holds column `n` of its eight.


class GroupFactors(NamedTuple):
    """Arrays of `[rows, groups]`, such that `weight = scale * number + offset`.

    The number is the weight's code, or that code's entry in the codebook. MLX calls the offsets biases.
    """

    scales: mx.array
    offsets: mx.array


class PackedMatrix:
    """A matrix that is loaded into MLX arrays. `buffers` has those that a Metal kernel takes, by name:

    - `codes` has a little-endian bit stream for each row, as `mx.quantized_matmul` reads it, or dense weights.
    - `side` has a row of bytes for each row: each block's scale and any minimum, then the same for any groups.
      Dense weights have none.
    - `finish` has 32-bit words: any lattice's points, the factor for each row's sum, and then any bias. It is left out
      if it would change nothing.
    """

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self.format = matrix.format
        self.form = matrix.format.form
        self.lattice = self.form.lattice if isinstance(self.form, Coded) else None
        self.rows, self.columns = matrix.shape
        self.padded_columns = round_up(self.columns, STRIP)
        self.scale = None if matrix.scale == 1 else mx.array(matrix.scale, mx.float32)
        self.bias = None if matrix.bias is None else mx.array(matrix.bias)
        self.biased = matrix.bias is not None
        self._side_layout = _side_layout(self.form, self.columns)

        weight_buffers = self._empty_weight_buffers()
        finish = _finish_buffer(matrix, self.lattice)
        self._set_buffers(weight_buffers if finish is None else weight_buffers | {"finish": finish})
        # Filling the arrays' own memory avoids holding the weights twice.
        load_into(matrix, _PackedSink(self.form), *map(_writable_bytes, weight_buffers.values()))

    def _empty_weight_buffers(self) -> dict[str, mx.array]:
        rows = max(self.rows, MIN_BUFFER_ELEMENTS)
        code_dtype = FLOAT_DTYPES[self.form.dtype] if isinstance(self.form, Dense) else mx.uint32
        code_bytes = _code_bytes(self.form, self.padded_columns)
        buffers = {"codes": mx.zeros((rows, code_bytes // code_dtype.size), code_dtype)}
        if self._side_layout.row_bytes:
            buffers["side"] = mx.zeros((rows, self._side_layout.row_bytes), mx.uint8)
        return buffers

    def _set_buffers(self, buffers: dict[str, mx.array]) -> None:
        self.buffers = buffers
        self.codes = buffers["codes"][: self.rows]
        self.side = buffers.get("side", mx.zeros((0, 0)))[: self.rows]
        self.kept_affine: dict[mx.Dtype, GroupFactors] = {}  # the results of `keep_affine`
        self.kept_bytes = 0  # the size of those results
        # An array that hasn't been evaluated can't be used from another thread.
        mx.eval(buffers, self.codes, self.side)

    def copy(self, rows: int) -> "PackedMatrix":
        """Copy the first rows into memory of their own."""
        twin = copy.copy(self)
        twin.rows = rows
        twin.bias = None if self.bias is None else self.bias[:rows]
        ids = mx.arange(max(rows, MIN_BUFFER_ELEMENTS))  # A gather allocates, where a slice would share the memory.
        twin._set_buffers({name: array if name == "finish" else array[ids] for name, array in self.buffers.items()})
        return twin

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.side.nbytes

    @property
    def is_mxfp4(self) -> bool:
        return _is_mxfp4(self.form)

    @property
    def narrowest_dtype(self) -> mx.Dtype:
        """The narrowest float that has the range of these weights, before `scale`."""
        if isinstance(self.form, Dense):
            return self.codes.dtype
        # A scale of 8 exponent bits can be far outside float16's range, and its weights fit bfloat16 exactly.
        return mx.bfloat16 if self.form.encoding == "e8m0" else mx.float16

    def is_readable(self, precision: mx.Dtype) -> bool:
        """Whether MLX has a product in this dtype that reads the weights as they are."""
        return _is_affine(self.form) or self.is_mxfp4 or self.codes.dtype == precision

    def code_rows(self, ids: mx.array) -> mx.array:
        """Some rows of `codes`. A lattice's indices are decoded into the same kind of bit stream."""
        lattice = self.lattice
        if not lattice:
            return self.codes[ids]
        by_strip = self.codes[ids].reshape(len(ids), -1, lattice.words)
        stored_words = [by_strip[..., word] for word in range(lattice.words)]
        rests = self._lattice_rests(self.side[ids])
        look_up_points = self.buffers["finish"].__getitem__
        words = [lattice.codes(word, stored_words, rests, look_up_points, shift=16) for word in range(4)]
        return mx.stack(words, axis=-1).flatten(1)

    def group_factors(self, side: mx.array) -> GroupFactors:
        """Decode some rows of `side` into a float32 scale and offset for each group."""
        form = self.form
        assert isinstance(form, Coded)

        def section(place: slice, dtype: mx.Dtype) -> mx.array:
            """`[rows, blocks or groups, fields]`. The fields are the scale and any minimum."""
            return mx.contiguous(side[:, place]).view(dtype).reshape(len(side), -1, _field_count(form))

        if form.encoding == "f16":
            block_factors = section(self._side_layout.blocks, mx.float16).astype(mx.float32)
        else:
            block_factors = _scale_table(form)[section(self._side_layout.blocks, mx.uint8)]
        factors = mx.repeat(block_factors, form.block // form.group, axis=1)

        if form.lattice:
            rests = self._lattice_rests(side)
            group_scales = [form.lattice.scale(rests, group) for group in range(form.lattice.groups)]
            factors = factors * mx.stack(group_scales, axis=-1).reshape(len(side), -1, 1)
        elif form.grouped:
            factors = factors * section(self._side_layout.groups, mx.int8)

        scales = factors[..., 0] * form.factor
        offsets = -factors[..., 1] if form.has_min else scales * -form.zero
        return GroupFactors(scales, offsets)

    def _lattice_rests(self, side: mx.array) -> mx.array:
        """Each strip's little-endian rest, as `[rows, strips]`. `formats/lattice.py` says what a rest holds."""
        rest_bytes = side[:, self._side_layout.groups].reshape(len(side), self.columns // STRIP, -1).astype(mx.uint32)
        shifts = 8 * mx.arange(rest_bytes.shape[-1], dtype=mx.uint32)
        return (rest_bytes << shifts).sum(axis=-1)

    def affine(self, dtype: mx.Dtype) -> GroupFactors:
        """The scales and biases that `mx.quantized_matmul` takes."""
        if dtype in self.kept_affine:
            return self.kept_affine[dtype]
        scales, offsets = self.group_factors(self.side)
        return GroupFactors(scales.astype(dtype), offsets.astype(dtype))

    def unkept_bytes(self, dtype: mx.Dtype) -> int:
        """The memory that `keep_affine` would add."""
        if dtype in self.kept_affine:
            return 0
        return affine_bytes(self.form, (self.rows, self.columns), dtype)

    def keep_affine(self, dtype: mx.Dtype) -> None:
        """Spend memory on keeping the result of `affine`, so that each call needn't compute it."""
        added_bytes = self.unkept_bytes(dtype)
        if added_bytes:
            factors = self.affine(dtype)
            mx.eval(*factors)
            self.kept_bytes += added_bytes
            self.kept_affine[dtype] = factors


def is_expanded_in_slabs(form: Form) -> bool:
    """Whether MLX has no float32 product that reads such weights as they are."""
    is_float32 = isinstance(form, Dense) and form.dtype == "float32"
    return not (_is_affine(form) or _is_mxfp4(form) or is_float32)


def affine_bytes(form: Form, shape: tuple[int, int], dtype: mx.Dtype) -> int:
    """The size of the scales and biases that `mx.quantized_matmul` needs for a matrix, if it needs any."""
    if not _is_affine(form):
        return 0
    rows, columns = shape
    return 2 * dtype.size * rows * columns // MLX_GROUP_SIZE


def _is_affine(form: Form) -> bool:
    """Whether `mx.quantized_matmul` can read the codes in its affine mode."""
    return isinstance(form, Coded) and form.group == MLX_GROUP_SIZE and not form.codebook


def _is_mxfp4(form: Form) -> bool:
    return isinstance(form, Coded) and form.codebook == E2M1_DOUBLED and form.encoding == "e8m0" and form.block == 32


@functools.cache
def _scale_table(form: Coded) -> mx.array:
    return mx.array(scale_table(form.encoding))


def _writable_bytes(array: mx.array) -> np.ndarray:
    return np.frombuffer(array, np.uint8)  # type: ignore[call-overload]


def _finish_buffer(matrix: QuantizedMatrix, lattice: Lattice | None) -> mx.array | None:
    form = matrix.format.form
    factor = matrix.scale * form.factor if isinstance(form, Coded) else matrix.scale
    if factor == 1 and matrix.bias is None and not lattice:
        return None
    bias = np.zeros(0) if matrix.bias is None else matrix.bias
    padding = np.zeros(MIN_BUFFER_ELEMENTS)
    words = np.concatenate([[factor], bias, padding]).astype(np.float32).view(np.uint32)
    if lattice:
        words = np.concatenate([lattice.table(_NIBBLE_COLUMNS), words])
    return mx.array(words)


# The loader's compiled code shares the next few functions, so a size there is either an int or a `Value`.


def _code_bytes(form: Form, weights: Any) -> Any:
    """The bytes of `codes` that hold this many weights. `form.words` is also the bits for each weight."""
    return weights * form.words // 8


def _field_count(form: Coded) -> int:
    return 2 if form.has_min else 1


class _SideLayout(NamedTuple):
    """Where the blocks' factors and the groups' factors are, in a row of `side`."""

    blocks: slice
    groups: slice

    @property
    def row_bytes(self) -> Any:
        return self.groups.stop


def _side_layout(form: Form, columns: Any) -> _SideLayout:
    if not isinstance(form, Coded):
        return _SideLayout(blocks=slice(0, 0), groups=slice(0, 0))

    def section_bytes(name: str) -> Any:
        field = form.side_fields[name]
        return columns // field.shared_by * field.dtype.itemsize * _field_count(form)

    blocks_end = section_bytes("scales")
    groups_end = blocks_end + section_bytes("group_scales") if form.grouped else blocks_end
    return _SideLayout(blocks=slice(0, blocks_end), groups=slice(blocks_end, groups_end))


@dataclass(frozen=True)
class _PackedSink:
    """Emits the loader's code that writes one block of the file into `codes` and `side`."""

    form: Form

    def store(self, parts: Parts, row: Value, column: Value, columns: Value, targets: Sequence[Address]) -> None:
        codes, side = targets
        padded_columns = (columns + STRIP - 1) // STRIP * STRIP
        first_weight = row * padded_columns + column
        (codes + _code_bytes(self.form, first_weight)).store(self._stream(parts))
        if not isinstance(self.form, Coded):
            return

        layout = _side_layout(self.form, columns)
        file_block = column // parts.codes.lanes

        def store_factors(section: slice, scales: Value | None, mins: Value | None, factor_bytes: int) -> None:
            assert scales is not None
            # A scale and its minimum lie side by side, so that one load gets both.
            factors = scales if mins is None else interleaved([scales, mins], factor_bytes)
            (side + (row * layout.row_bytes + section.start + file_block * factors.lanes)).store(factors)

        store_factors(layout.blocks, parts.scales, parts.mins, factor_bytes=2)
        if self.form.grouped:
            store_factors(layout.groups, parts.group_scales, parts.group_mins, factor_bytes=1)

    def _stream(self, parts: Parts) -> Value:
        if isinstance(self.form, Dense):
            return parts.codes
        if self.form.lattice and parts.indices is not None:
            return concatenated(self.form.lattice.stored(parts.indices, parts.codes, _NIBBLE_COLUMNS))
        return _bit_stream(parts.codes, self.form.bits)


def _bit_stream(codes: Value, bits: int) -> Value:
    """Close the gaps between codes of one byte each: in pairs, then fours, then eights, which fill `bits` bytes."""
    words = codes
    filled_bits = bits
    for pair_type in (I16, I32, I64):
        pairs = words.view(pair_type)
        half_width = pair_type.width // 2
        low = pairs & (2**half_width - 1)
        high = pairs >> half_width
        words = low | (high << filled_bits)
        filled_bits *= 2
    return words.view(I8).pick([byte for byte in range(codes.lanes) if byte % 8 < bits])
