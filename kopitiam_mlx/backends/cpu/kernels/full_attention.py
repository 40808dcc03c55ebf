"""Attention with no mask and no cache, as among an image's patches.

As in `attention.py`, each query of a task has one lane of a vector, and the task goes through the keys in blocks.
Here they are float32 and contiguous already, so they are read in place.
"""

from typing import NamedTuple

from ....jit.compiler import Float, Rest
from ....jit.vectors import F32, Address, Code, Value, Variable, exp
from ..instruction_sets import InstructionSet
from .attention import MASKED, softmax_weight

_COPIED = 32  # floats at a time
_KEY_BLOCK = 128  # A block's scores then stay in the first level of the CPU's cache.


class FullAttentionSpec(NamedTuple):
    """What `attend_to_all` is compiled for."""

    isa: InstructionSet
    head_size: int  # a multiple of 8

    @property
    def lanes(self) -> int:
        """The number of queries in a task."""
        return self.isa.panel_rows

    @property
    def sums(self) -> int:
        """The number of accumulators. Each takes two registers, and together they fill half of them."""
        return self.isa.registers // 4


def attend_to_all(
    code: Code,
    spec: FullAttentionSpec,
    task: Value,
    thread: Value,
    *,
    first_task: Value,
    queries: Address,
    keys: Address,
    values: Address,
    out: Address,
    heads: Value,
    length: Value,
    scale: Float,
) -> None:
    """Attend for some queries of one head.

    queries, keys, values: `[heads, length, size]`. out: `[length, heads, size]`.
    """
    lanes = spec.lanes
    size = spec.head_size
    head_tasks = (length + lanes - 1) // lanes
    head = (first_task + task) // head_tasks
    first_query = (first_task + task) % head_tasks * lanes

    def row_of(array: Address, index: Value) -> Address:
        """Past the end, the last row repeats. That changes no maximum, and nothing else uses its results."""
        return array + (head * length + index.at_most(length - 1)) * (4 * size)

    own_queries = code.stack(4 * size * lanes)  # `[size, lanes]`, like the totals
    totals = code.stack(4 * size * lanes)
    scores = code.stack(4 * _KEY_BLOCK * lanes)
    with code.range(lanes) as lane, code.range(size) as dim:
        own_queries.store_at(dim * lanes + lane, row_of(queries, first_query + lane).load_at(dim, F32) * scale)
        totals.store_at(dim * lanes + lane, code.constant(0, F32))

    peak = code.variable(code.constant(MASKED, F32, lanes))
    total_weight = code.zeros(lanes)
    with code.range(length, step=_KEY_BLOCK) as block:
        key_count = (length - block).at_most(_KEY_BLOCK)
        earlier_peak = peak.value
        with code.range(key_count, step=spec.sums) as key:
            sums = [code.zeros(lanes) for _ in range(spec.sums)]
            key_rows = [row_of(keys, block + key + index) for index in range(spec.sums)]
            _add_products(sums, own_queries, code.integer(size), key_rows, stride=1, unroll=4)
            for index, score in enumerate(sums):
                scores.store_at((key + index) * lanes, score.value)
                peak.value = peak.value.at_least(score.value)

        rescale = exp(earlier_peak - peak.value)
        total_weight.value *= rescale
        with code.range(key_count) as key:
            weight = softmax_weight(scores.load_at(key * lanes, F32, lanes), peak.value)
            scores.store_at(key * lanes, weight)
            total_weight.value += weight

        with code.range(size, step=spec.sums) as first_dim:
            dims = [first_dim + index for index in range(spec.sums)]
            sums = [code.variable(totals.load_at(dim * lanes, F32, lanes) * rescale) for dim in dims]
            _add_products(
                sums, scores, key_count, [row_of(values, block) + 4 * dim for dim in dims], stride=size, unroll=1
            )
            for dim, total in zip(dims, sums, strict=True):
                totals.store_at(dim * lanes, total.value)

    inverse_weight = 1.0 / total_weight.value
    with code.range((length - first_query).at_most(lanes)) as lane:
        factor = inverse_weight.lane(lane)
        target = out + ((first_query + lane) * heads + head) * (4 * size)
        with code.range(size) as dim:
            target.store_at(dim, totals.load_at(dim * lanes + lane, F32) * factor)


def _add_products(
    sums: list[Variable], vectors: Address, count: Value, scalars: list[Address], stride: int, unroll: int
) -> None:
    """`sums[i] += vectors[j] * scalars[i][j * stride]`, for each j up to `count`, which `unroll` must divide."""
    lanes = sums[0].value.lanes
    with vectors.code.range(count, step=unroll) as first:
        for offset in range(unroll):
            term = first + offset
            vector = vectors.load_at(term * lanes, F32, lanes)
            for total, own_scalars in zip(sums, scalars, strict=True):
                total.value = vector.fma(own_scalars.load_at(term * stride, F32), total.value)


def copy_heads(code: Code, size: int, token: Value, thread: Value, *, heads: Value, operands: Rest) -> None:
    """Copy one token's `[heads, size]` floats.

    `operands` has three words for the target and then for the source: an address, and the strides of tokens and heads.
    """
    with code.range(heads) as head:
        target, source = (
            code.address(operands.word(first) + token * operands.word(first + 1) + head * operands.word(first + 2))
            for first in (0, 3)
        )
        tail = size % _COPIED
        with code.range(size - tail, step=_COPIED) as index:
            target.store_at(index, source.load_at(index, F32, _COPIED))
        if tail:
            target.store_at(size - tail, source.load_at(size - tail, F32, tail))
