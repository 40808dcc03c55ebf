"""Launching `attention.metal`, which serves several short sequences at once."""

from collections.abc import Sequence

import mlx.core as mx

from ..mlx import quantized
from ..mlx.attention_layer import AttentionLayer, HeadLayout
from ..mlx.packed import MIN_BUFFER_ELEMENTS
from ..mlx.shared_step import KeyRanges
from . import variants
from .kernels import SIMD_WIDTH
from .launching import MOST_BUFFERS, kernel_from

_SIMDGROUPS = 8
_QUAD = 4  # A lane reads this many neighbouring numbers, which are one word of an 8-bit cache.
_MOST_VALUE_SIZE = 512  # Each simdgroup's sums go through threadgroup memory, and these take half of it.
_OTHER_INPUTS = ("queries", "numbers", "table")


def has_kernel(heads: HeadLayout) -> bool:
    """Whether the kernel can take heads of these sizes."""
    has_whole_quads = not (heads.key_size % _QUAD or heads.value_size % _QUAD)
    is_in_device_memory = heads.query_count * heads.key_size >= MIN_BUFFER_ELEMENTS
    return has_whole_quads and is_in_device_memory and heads.value_size <= _MOST_VALUE_SIZE


class AttentionKernel:
    """The `SharedAttention` for one layout of heads. It is given whole buffers, since MLX would copy a slice of one."""

    def __init__(self, heads: HeadLayout) -> None:
        self._heads = heads
        parts = len(quantized.BUFFER_DTYPES) if heads.is_quantized else 1
        sources = (MOST_BUFFERS - len(_OTHER_INPUTS) - 1) // (2 * parts)  # The result is a buffer too.
        self.most_sequences = sources - 1  # One source is the tails.
        keys = [[f"k{source}_{part}" for part in range(parts)] for source in range(sources)]
        values = [[f"v{source}_{part}" for part in range(parts)] for source in range(sources)]
        buffers = [name for own_keys, own_values in zip(keys, values, strict=True) for name in own_keys + own_values]
        self._buffer_count = len(buffers)
        self._buffers_per_source = 2 * parts
        body = _declarations(heads) + _list_of("KmKeys all_keys", keys) + _list_of("KmValues all_values", values)
        self._kernel = kernel_from("attention", [*_OTHER_INPUTS, *buffers], ["y"], variants.source("cached_rows"), body)

    def table(self, ranges: Sequence[KeyRanges]) -> mx.array:
        """The counts of heads are in each row, so that one variant serves any."""
        return mx.array([[self._heads.query_count, self._heads.key_count, *each] for each in ranges], mx.uint32)

    def __call__(
        self, layer: AttentionLayer, queries: mx.array, table: mx.array, buffers: Sequence[mx.array]
    ) -> mx.array:
        """Spare inputs repeat the tails, so that one variant serves any number of sequences."""
        heads = self._heads
        tokens = len(table)
        spare_sources = (self._buffer_count - len(buffers)) // self._buffers_per_source
        threads = _SIMDGROUPS * SIMD_WIDTH
        return self._kernel(
            inputs=[
                queries,
                layer.numbers,
                table,
                *buffers,
                *list(buffers[: self._buffers_per_source]) * spare_sources,
            ],
            output_shapes=[(tokens, heads.query_count, 1, heads.value_size)],
            output_dtypes=[heads.dtype],
            grid=(heads.query_count * threads, tokens, 1),
            threadgroup=(threads, 1, 1),
        )[0]


def _declarations(heads: HeadLayout) -> str:
    # A team is as small as keeps about 16 of a key's numbers in each lane, so that many keys are read at once.
    team = next((lanes for lanes in (8, 16) if heads.key_size <= 16 * lanes), SIMD_WIDTH)
    return f"""
using KmNumber = {variants.METAL_TYPES[heads.dtype]};
using KmKeys = {_rows_type(heads, heads.key_size)};
using KmValues = {_rows_type(heads, heads.cached_value_size)};
constexpr uint KEY_SIZE = {heads.key_size};
constexpr uint VALUE_SIZE = {heads.value_size};
constexpr uint TEAM = {team};
constexpr uint SIMDGROUPS = {_SIMDGROUPS};
constexpr uint TABLE_COLUMNS = {2 + len(KeyRanges._fields)};
"""


def _rows_type(heads: HeadLayout, size: int) -> str:
    if not heads.is_quantized:
        return f"KmPlainRows<KmNumber, {size}>"
    padded_size = quantized.head_bytes(size)[0]
    return f"KmQuantizedRows<{padded_size}, {quantized.group_size(padded_size)}>"


def _list_of(declaration: str, sources: Sequence[Sequence[str]]) -> str:
    items = ", ".join("{" + ", ".join(names) + "}" for names in sources)
    return f"const {declaration}[] = {{{items}}};\n"
