"""Keys and values in 8 bits, in the affine form that MLX's quantized products read as it is.

Those products would copy an operand whose rows aren't contiguous, so codes, scales and biases have a buffer each.
"""

import math
from typing import NamedTuple

import mlx.core as mx

from ...support.arithmetic import round_up

_BITS = 8
_SMALLEST_GROUP = 32  # MLX has none smaller, so a head is padded with zeros to a multiple of this.
_LARGEST_GROUP = 64
BUFFER_DTYPES = (mx.uint32, mx.float32, mx.float32)  # of the codes, the scales and the biases


def head_bytes(size: int) -> tuple[int, ...]:
    """What a head of this size takes in each of its three buffers."""
    padded_size = round_up(size, _SMALLEST_GROUP)
    factor_bytes = padded_size // group_size(padded_size) * mx.float32.size
    return padded_size, factor_bytes, factor_bytes


class BufferForm(NamedTuple):
    """How one KV buffer holds a head."""

    width: int
    dtype: mx.Dtype

    def empty(self, heads: int) -> mx.array:
        """The buffer before it has any rows."""
        return mx.zeros((1, heads, 0, self.width), self.dtype)


def buffer_forms(size: int, dtype: mx.Dtype | None) -> list[BufferForm]:
    """The buffers that hold heads of this size in this dtype, or in 8 bits if it is None."""
    if dtype:
        return [BufferForm(size, dtype)]
    parts = zip(head_bytes(size), BUFFER_DTYPES, strict=True)
    return [BufferForm(part_bytes // part_dtype.size, part_dtype) for part_bytes, part_dtype in parts]


class QuantizedRows(NamedTuple):
    """Some tokens' keys or values. Each array has the tokens, the heads, and last a head's words or groups."""

    codes: mx.array
    scales: mx.array
    biases: mx.array

    @classmethod
    def of(cls, rows: mx.array) -> "QuantizedRows":
        """Quantize float32 heads, which lie along the last axis."""
        rows = _padded_heads(rows)
        return cls(*mx.quantize(rows, group_size(rows.shape[-1]), _BITS))

    def latest(self, tokens: int) -> "QuantizedRows":
        """The last of the tokens, from arrays that are `[1, heads, tokens, ...]`."""
        return QuantizedRows(*(part[:, :, -tokens:] for part in self))

    def scores(self, queries: mx.array) -> mx.array:
        """`queries @ keys.T`, from `[1, heads, batch, queries, size]` to `[1, heads, batch, queries, tokens]`."""
        return self._product(_padded_heads(queries), transpose=True)

    def weighted_sums(self, weights: mx.array) -> mx.array:
        """`weights @ values`, from `[1, heads, batch, queries, tokens]` to `[..., queries, padded size]`."""
        return self._product(weights, transpose=False)

    def expanded(self) -> mx.array:
        """The numbers that the codes stand for, with any padding."""
        return mx.dequantize(*self, self._group_size, _BITS)

    @property
    def _group_size(self) -> int:
        return group_size(self.codes.shape[-1] * self.codes.itemsize)

    def _product(self, x: mx.array, transpose: bool) -> mx.array:
        codes, scales, biases = (mx.expand_dims(part, 2) for part in self)
        return mx.quantized_matmul(x, codes, scales, biases, transpose, self._group_size, _BITS)


def group_size(padded_size: int) -> int:
    """How many of a head's numbers share a scale and a bias."""
    return math.gcd(padded_size, _LARGEST_GROUP)


def _padded_heads(rows: mx.array) -> mx.array:
    padding = -rows.shape[-1] % _SMALLEST_GROUP
    if not padding:
        return rows
    return mx.concatenate([rows, mx.zeros((*rows.shape[:-1], padding), rows.dtype)], axis=-1)
