"""Layers that carry a memory from token to token. A task takes a share of one sequence's memory through its tokens.

Each takes `rows` for its result and then its inputs. A padding token leaves the memory as it was.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....jit.compiler import Rest
from ....jit.vectors import F32, Address, Code, Value, folded
from .heads import ADDRESS, CACHE_WORDS, FIRST_TOKEN, LENGTH, PAST, REAL_UNTIL, SEEN_FROM, SEQUENCE_WORDS
from .maps import LANES, row

_LEAST_DECAY = 1e-15  # Less counts as zero, which keeps slow subnormal numbers out of the state.


@contextlib.contextmanager
def _tokens(sequences: Address, number: Value) -> Iterator[tuple[Value, Value]]:
    """Each token's row, and whether it is real."""
    sequence = sequences + number * 8 * SEQUENCE_WORDS
    with sequences.code.range(sequence.word(LENGTH)) as index:
        position = sequence.word(PAST) + index
        is_real = (position >= sequence.word(SEEN_FROM)) & (position < sequence.word(REAL_UNTIL))
        yield sequence.word(FIRST_TOKEN) + index, is_real


class Filter(NamedTuple):
    taps: int
    channels: int

    @property
    def shares(self) -> int:
        return self.channels // math.gcd(self.channels, 512)


def convolve(
    code: Code,
    spec: Filter,
    task: Value,
    thread: Value,
    *,
    sequences: Address,
    memories: Address,
    taps: Address,
    rows: Rest,
) -> None:
    """taps: `[taps, channels]`. The memory has the rows before this token's."""
    number, width, stride = task // spec.shares, spec.channels // spec.shares, 4 * spec.channels
    memory, lanes = code.address(memories.word(number * CACHE_WORDS + ADDRESS)), min(width, LANES)
    start = task % spec.shares * 4 * width
    with _tokens(sequences, number) as (token, is_real), code.range(start + 4 * width, start, 4 * lanes) as at:
        out, x = (row(rows, index, token, thread) + at for index in range(2))
        seen = [*((memory + (at + tap * stride)).load(F32, lanes) for tap in range(spec.taps - 1)), x.load(F32, lanes)]
        total = code.constant(0, F32, lanes)
        for tap, values in enumerate(seen):
            total = values.fma((taps + (at + tap * stride)).load(F32, lanes), total)
        out.store(total)
        with code.when(is_real):
            for tap, values in enumerate(seen[1:]):
                (memory + (at + tap * stride)).store(values)


class Recurrence(NamedTuple):
    heads: int
    value_size: int
    key_size: int
    key_heads: int
    is_delta: bool
    lanes: int  # in a register


def recur(
    code: Code, spec: Recurrence, task: Value, thread: Value, *, sequences: Address, memories: Address, rows: Rest
) -> None:
    """One task for each head. Its state is `[value size, key size]`, of which a few rows are taken at a time."""
    number, head, size = task // spec.heads, task % spec.heads, spec.key_size
    state = code.address(memories.word(number * CACHE_WORDS + ADDRESS)) + head * 4 * spec.value_size * size
    lanes, together = math.gcd(size, spec.lanes), math.gcd(spec.value_size, size, spec.lanes, 8)
    with _tokens(sequences, number) as (token, is_real):
        out, queries, keys, values, *scalars = (row(rows, index, token, thread) for index in range(5 + spec.is_delta))
        queries, keys = (start + head // (spec.heads // spec.key_heads) * 4 * size for start in (queries, keys))
        decay, *rates = ((start + 4 * head).load(F32) for start in scalars)
        decay = is_real.where((decay < _LEAST_DECAY).where(decay * 0.0, decay), 1.0)
        rate = is_real.where(rates[0] if rates else code.constant(1, F32), 0.0)
        with code.range(spec.value_size, step=together) as first:
            place, block = 4 * (head * spec.value_size + first), state + first * 4 * size
            added = (values + place).load(F32, together)
            if spec.is_delta:
                sums = [code.zeros(lanes) for _ in range(together)]
                with code.range(4 * size, step=4 * lanes) as at:
                    key = (keys + at).load(F32, lanes)
                    for line, total in enumerate(sums):
                        total.value = (block + (at + line * 4 * size)).load(F32, lanes).fma(key, total.value)
                added -= folded([total.value for total in sums], lanes, 1) * decay
            added *= rate
            sums, each = [code.zeros(lanes) for _ in range(together)], [added.lane(i) for i in range(together)]
            with code.range(4 * size, step=4 * lanes) as at:
                key, query = ((start + at).load(F32, lanes) for start in (keys, queries))
                for line, total in enumerate(sums):
                    target = block + (at + line * 4 * size)
                    target.store(updated := key.fma(each[line], target.load(F32, lanes) * decay))
                    total.value = updated.fma(query, total.value)
            (out + place).store(folded([total.value for total in sums], lanes, 1))
