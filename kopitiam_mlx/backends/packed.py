"""The layout of a matrix in MLX arrays, which MLX's operations and the Metal kernels share."""

import functools

import mlx.core as mx
import numpy as np

from ..formats.bits import span
from ..formats.form import E2M1_DOUBLED, Coded, Dense, Parts, scale_table
from ..formats.matrix import QuantizedMatrix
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
        self._fields: dict[str, slice] = {}
        side_bytes = 0
        if isinstance(self.form, Coded):
            for name, (dtype, shared_by) in self.form.side_fields.items():
                start, side_bytes = side_bytes, side_bytes + self.columns // shared_by * dtype.itemsize
                self._fields[name] = slice(start, side_bytes)
        dense = isinstance(self.form, Dense)
        code_dtype = FLOAT_DTYPES[self.form.dtype] if isinstance(self.form, Dense) else mx.uint32
        self.flat_codes, self.codes = _zeros(self.rows, self.padded_columns * self.form.bits // 8, code_dtype)
        self.flat_side, self.side = _zeros(self.rows, side_bytes, mx.uint8)
        factor = 1.0 if isinstance(self.form, Dense) else self.form.factor
        bias = np.zeros(0) if matrix.bias is None else matrix.bias
        self.finish = mx.array(np.concatenate([[matrix.scale * factor], bias, np.zeros(LEAST_ELEMENTS)]), mx.float32)
        # An array that hasn't been evaluated can't be used from another thread.
        mx.eval(self.codes, self.side, self.flat_codes, self.flat_side)
        codes = _writable(self.flat_codes, self.rows, self.codes.nbytes)
        side = _writable(self.flat_side, self.rows, self.side.nbytes)

        def store(first_row: int, parts: Parts) -> None:
            rows = slice(first_row, first_row + len(parts.codes))
            stream = parts.codes.view(np.uint8) if dense else _bit_stream(parts.codes, self.form.bits)
            codes[rows, : stream.shape[1]] = stream
            for name, place in self._fields.items():
                side[rows, place] = getattr(parts, name).view(np.uint8)

        matrix.unpack_slabs(store)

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


def _writable(array: mx.array, rows: int, size: int) -> np.ndarray:
    """The array's own memory. Filling it in place avoids holding the weights twice."""
    return np.frombuffer(array, np.uint8, size).reshape(rows, size // rows)  # type: ignore[call-overload]


def _bit_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """Close the gaps between codes, two neighbours at a time, until each word holds whole bytes."""
    words, width = codes, bits
    while width % 8:
        pairs = words.view(f"u{2 * words.itemsize}")
        merged = pairs >> 8 * words.itemsize - width
        merged &= (2**width - 1) << width
        merged |= pairs & 2**width - 1
        width *= 2
        words = merged.astype(words.dtype) if width <= 8 * words.itemsize else merged
    if width == 8 * words.itemsize:
        return words.view(np.uint8)
    return span(words.view(np.uint8).reshape(-1, words.itemsize), 0, width // 8).reshape(len(codes), -1)
