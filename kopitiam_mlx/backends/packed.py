"""The layout of a matrix in MLX arrays, which MLX's operations and the Metal kernels share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..formats.form import E2M1_DOUBLED, Coded, Dense, Form, Parts, scale_table
from ..formats.loading import load_into
from ..formats.matrix import QuantizedMatrix
from ..jit.vectors import I8, I16, I32, I64, Address, Value
from .base import FLOAT_DTYPES

STEP = 32  # Dense rows are padded to whole steps. Coded rows are whole already.
LEAST_ELEMENTS = 8  # MLX hands a smaller array to a Metal kernel in another address space.


class PackedMatrix:
    """`codes` has a little-endian bit stream for each row, as `mx.quantized_matmul` reads it, or dense weights.

    `side` has a row of bytes for each row: the scales, then any minimums, group scales and group minimums.
    `finish` is the constant that the sums are multiplied by, followed by the bias if there is one.
    """

    def __init__(self, matrix: QuantizedMatrix) -> None:
        self.format, self.form = matrix.format, matrix.format.form
        self.rows, self.columns = matrix.shape
        self.padded_columns = -(-self.columns // STEP) * STEP
        self.scale, self.biased = matrix.scale, matrix.bias is not None
        self.kept_affine: dict[mx.Dtype, tuple[mx.array, mx.array]] = {}
        self._fields, side_bytes = _side_layout(self.form, self.columns)
        code_dtype = FLOAT_DTYPES[self.form.dtype] if isinstance(self.form, Dense) else mx.uint32
        self.flat_codes, self.codes = _zeros(self.rows, self.padded_columns * self.form.bits // 8, code_dtype)
        self.flat_side, self.side = _zeros(self.rows, side_bytes, mx.uint8)
        factor = 1.0 if isinstance(self.form, Dense) else self.form.factor
        bias = np.zeros(0) if matrix.bias is None else matrix.bias
        self.finish = mx.array(np.concatenate([[matrix.scale * factor], bias, np.zeros(LEAST_ELEMENTS)]), mx.float32)
        # An array that hasn't been evaluated can't be used from another thread.
        mx.eval(self.codes, self.side, self.flat_codes, self.flat_side)
        # Filling the arrays' own memory avoids holding the weights twice.
        load_into(matrix, _Rows(self.form), _memory(self.flat_codes), _memory(self.flat_side))

    @property
    def bias(self) -> mx.array:
        return self.finish[1 : 1 + self.rows]

    @property
    def is_affine(self) -> bool:
        """Whether `mx.quantized_matmul` can read the codes in its affine mode."""
        return isinstance(self.form, Coded) and self.form.group == 32 and not self.form.codebook

    @property
    def is_mxfp4(self) -> bool:
        form = self.form
        return isinstance(form, Coded) and (form.codebook, form.encoding, form.block) == (E2M1_DOUBLED, "e8m0", 32)

    def group_factors(self, side: mx.array) -> tuple[mx.array, mx.array]:
        """For rows of `side`, each group's float32 `scale` and `offset`: `weight = scale * number + offset`.

        The number is the code, or its entry in the codebook.
        """
        form = self.form
        assert isinstance(form, Coded)

        def factor(name: str) -> mx.array:
            raw = side[:, self._fields[name]]
            halves = form.encoding == "f16"
            blocks = mx.contiguous(raw).view(mx.float16).astype(mx.float32) if halves else _table(form)[raw]
            blocks = mx.repeat(blocks, form.block // form.group, axis=1)
            return blocks * side[:, self._fields[f"group_{name}"]].astype(mx.int8) if form.grouped else blocks

        scales = factor("scales") * form.factor
        return scales, -factor("mins") if form.has_min else scales * -form.zero

    def affine(self, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
        """The scales and biases that `mx.quantized_matmul` takes."""
        if dtype in self.kept_affine:
            return self.kept_affine[dtype]
        scales, offsets = self.group_factors(self.side)
        return scales.astype(dtype), offsets.astype(dtype)

    def keep_affine(self, dtype: mx.Dtype) -> None:
        """Spend memory on expanded scales, so that calls needn't make them."""
        if self.is_affine and dtype not in self.kept_affine:
            expanded = self.affine(dtype)
            mx.eval(expanded)
            self.kept_affine[dtype] = expanded


@functools.cache
def _table(form: Coded) -> mx.array:
    return mx.array(scale_table(form.encoding))


def _zeros(rows: int, row_bytes: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """One buffer, seen flat and as rows."""
    width = row_bytes // dtype.size
    if rows * width >= LEAST_ELEMENTS:  # Not flattened, since a dimension can't pass 2**31.
        whole = mx.zeros((rows, width), dtype)
        return whole, whole
    flat = mx.zeros((LEAST_ELEMENTS,), dtype)
    return flat, flat[: rows * width].reshape(rows, width)


def _memory(array: mx.array) -> np.ndarray:
    return np.frombuffer(array, np.uint8)  # type: ignore[call-overload]


def _side_layout(form: Form, columns: Any) -> tuple[dict[str, slice], Any]:
    """Each field's bytes in a row of `side`, and the row's length. `columns` is an int, or a kernel's value."""
    fields, end = {}, 0
    for name, (dtype, shared_by) in form.side_fields.items() if isinstance(form, Coded) else ():
        start, end = end, end + columns // shared_by * dtype.itemsize
        fields[name] = slice(start, end)
    return fields, end


@dataclass(frozen=True)
class _Rows:
    form: Form

    def store(self, parts: Parts, row: Value, column: Value, columns: Value, targets: Sequence[Address]) -> None:
        codes, side = targets
        padded = (columns + STEP - 1) // STEP * STEP
        stream = parts.codes if isinstance(self.form, Dense) else _bit_stream(parts.codes, self.form.bits)
        (codes + (row * padded + column) * self.form.bits // 8).store(stream)
        fields, row_bytes = _side_layout(self.form, columns)
        for name, place in fields.items():
            values = getattr(parts, name)
            (side + (row * row_bytes + place.start + column // parts.codes.lanes * values.lanes)).store(values)


def _bit_stream(codes: Value, bits: int) -> Value:
    """Close the gaps between codes: in pairs, then fours, then eights, which fill `bits` bytes."""
    words, width = codes, bits
    for pair_type in (I16, I32, I64):
        pairs, half = words.view(pair_type), pair_type.width // 2
        words, width = pairs & 2**half - 1 | pairs >> half << width, 2 * width
    return words.view(I8).pick([byte for byte in range(codes.lanes) if byte % 8 < bits])
