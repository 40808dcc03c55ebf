"""Attention with no mask and no cache, as among an image's patches.

As in `attention.py`, each query of a task has one lane of a vector, and the task goes through the keys in blocks.
Here they are float32 and contiguous already, so they are read in place.
"""

from typing import NamedTuple

from ....jit.compiler import Float, Rest
from ....jit.vectors import F32, Address, Code, Value, exp
from ..instruction_sets import InstructionSet
from .attention import MASKED, softmax_weight
from .lanes import LaneArray, accumulator_count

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

    own_queries = LaneArray(code, size, lanes)
    own_queries.read_rows(lambda lane: row_of(queries, first_query + lane), scale)
    totals = LaneArray(code, size, lanes, zeroed=True)
    scores = LaneArray(code, _KEY_BLOCK, lanes)
    peak = code.variable(code.constant(MASKED, F32, lanes))
    total_weight = code.zeros(lanes)
    offsets = range(accumulator_count(spec.isa))

    with code.range(length, step=_KEY_BLOCK) as block:
        key_count = (length - block).at_most(_KEY_BLOCK)
        earlier_peak = peak.value
        with code.range(key_count, step=len(offsets)) as key:
            sums = [code.zeros(lanes) for _ in offsets]
            own_queries.accumulate(sums, [row_of(keys, block + key + offset) for offset in offsets], stride=1)
            for offset, score in enumerate(sums):
                scores.vector(key + offset).store(score.value)
                peak.value = peak.value.at_least(score.value)

        rescale = exp(earlier_peak - peak.value)
        total_weight.value *= rescale
        with code.range(key_count) as key:
            weight = softmax_weight(scores.vector(key).load(F32, lanes), peak.value)
            scores.vector(key).store(weight)
            total_weight.value += weight

        with code.range(size, step=len(offsets)) as first_dim:
            dims = [first_dim + offset for offset in offsets]
            sums = [code.variable(totals.vector(dim).load(F32, lanes) * rescale) for dim in dims]
            scores.accumulate(sums, [row_of(values, block) + 4 * dim for dim in dims], stride=size, count=key_count)
            for dim, total in zip(dims, sums, strict=True):
                totals.vector(dim).store(total.value)

    def result_row(lane: Value) -> Address:
        """A lane past the last query repeats it, and so writes the same result again."""
        return out + ((first_query + lane).at_most(length - 1) * heads + head) * (4 * size)

    totals.write_rows(result_row, factors=1.0 / total_weight.value)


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
