"""What happens to a token's heads around attention: rotations, and adding its keys and values to the KV cache.

New keys and values first go to a staging buffer that the whole batch shares, where attention reads them. They reach
the caches only at the end of the program, because in a sliding window they overwrite rows that attention still needs.
"""

import functools
import math
from typing import NamedTuple

from ....graph.nodes import QUANTIZED
from ....jit.compiler import Rest
from ....jit.vectors import F32, I8, I32, Address, Code, Value, concatenated, rounded
from ..instruction_sets import InstructionSet
from .tables import ADDRESS, CAPACITY, FIRST_TOKEN, LENGTH, PAST, cache_entry, operand_row, operand_rows, sequence_entry

APPEND_TASKS = 2  # `append_to_cache` has this many tasks for each sequence, which take the heads in turn.
_GROUP = 64  # In 8 bits, this many numbers share a scale. A head that it doesn't divide is one group.
_LEAST_PEAK = 0x08000000  # 2**-111 as bits: the smallest peak whose reciprocal, times an int16, is finite


def quantized_head_bytes(size: int) -> tuple[int]:
    """What a head takes in its one buffer: an int8 code for each number, and then a float32 scale for each group."""
    return (size + 4 * (size // _group_size(size)),)


def _group_size(size: int) -> int:
    return size if size % _GROUP else _GROUP


def magnitude_bits(values: Value) -> Value:
    """Integers in the order of the floats' magnitudes. NaN is the greatest, so it reaches a scale and is noticed."""
    return (values.view(I32) & 0x7FFFFFFF).at_least(_LEAST_PEAK)


def peak_magnitude(values: Value) -> Value:
    """The greatest magnitude among any number of lanes, as a number that is safe to divide by."""
    parts = magnitude_bits(values).split(values.lanes // math.gcd(values.lanes, _GROUP))
    return functools.reduce(Value.at_least, parts).max().view(F32)


class KvFormat(NamedTuple):
    """The form of one token's keys, or of its values, in the KV cache: `[heads, size]` of a dtype."""

    isa: InstructionSet
    heads: int
    size: int
    dtype: str
    unread: int = 0  # the numbers that follow these in each stored head, as RoPE's part of a key follows a latent

    @property
    def is_quantized(self) -> bool:
        return self.dtype == QUANTIZED

    @property
    def item_bytes(self) -> int:
        if self.is_quantized:
            return 1
        return 4 if self.dtype == "float32" else 2

    @property
    def row_bytes(self) -> int:
        """The bytes of one head."""
        stored_size = self.size + self.unread
        return quantized_head_bytes(stored_size)[0] if self.is_quantized else stored_size * self.item_bytes

    @property
    def group(self) -> int:
        """In 8 bits, how many of these numbers share a scale."""
        return min(_group_size(self.size + self.unread), self.size)

    def first(self, size: int) -> "KvFormat":
        """The form of only the first numbers of each of these heads."""
        return self._replace(size=size, unread=self.unread + self.size - size)

    def scale_address(self, row: Address, group: Value | int) -> Address:
        """Where a group's scale is, in a quantized head that starts at `row`."""
        return row + (4 * group + self.size + self.unread)

    def load(self, row: Address) -> Value:
        """One head, as float32."""
        if not self.is_quantized:
            return self.isa.load_floats(row, self.dtype, self.size)
        groups = []
        for group, start in enumerate(range(0, self.size, self.group)):
            codes = (row + start).load(I8, min(self.group, self.size - start))
            groups.append(codes.to(I32).to(F32) * self.scale_address(row, group).load(F32))
        return concatenated(groups)

    def store(self, row: Address, values: Value) -> None:
        """Round one head from float32, and store it."""
        if not self.is_quantized:
            self.isa.store_floats(row, self.dtype, values)
            return
        for group, numbers in enumerate(values.split(self.size // self.group)):
            peak = peak_magnitude(numbers)
            (row + group * self.group).store(rounded(numbers, 127.0 / peak).to(I8))
            self.scale_address(row, group).store(peak * (1 / 127))


class RotationSpec(NamedTuple):
    """What `rotate` is compiled for."""

    heads: int
    partners: tuple[int, ...]  # for each element of a head, the other element of its pair


def rotate(code: Code, spec: RotationSpec, token: Value, thread: Value, *, factors: Address, rows: Rest) -> None:
    """RoPE for one token: each head becomes `head * cosines + head[partners] * sines`.

    factors: float32 `[tokens, 2, head size]`, the cosines and then the signed sines.
    """
    out, x = operand_rows(rows, 2, token, thread)
    size = len(spec.partners)
    cosines, sines = (factors + token * 8 * size).load(F32, 2 * size).split(2)
    with code.range(4 * size * spec.heads, step=4 * size) as offset:
        head = (x + offset).load(F32, size)
        (out + offset).store(head.fma(cosines, head.pick(spec.partners) * sines))


_MOST_IN_REGISTERS = 64  # numbers, which take half of AVX2's or Neon's registers


class HadamardSpec(NamedTuple):
    """What `hadamard` is compiled for."""

    width: int  # the numbers of one token
    block: int  # a power of two


def hadamard(code: Code, spec: HadamardSpec, token: Value, thread: Value, *, rows: Rest) -> None:
    """The orthonormal Walsh-Hadamard transform of each block of one token's numbers."""
    out, x = operand_rows(rows, 2, token, thread)
    run = min(spec.block, _MOST_IN_REGISTERS)
    lanes = range(run)
    with code.range(spec.width, step=run) as first:
        values = x.load_at(first, F32, run)
        distance = 1
        while distance < run:  # Each pair of lanes this far apart becomes its sum and its difference.
            signs = code.constant([-1 if lane & distance else 1 for lane in lanes], F32)
            values = values.fma(signs, values.pick([lane ^ distance for lane in lanes]))
            distance *= 2
        out.store_at(first, values * spec.block**-0.5)
    while distance < spec.block:  # Pairs that are further apart are in different runs.
        with code.range(spec.width, step=2 * distance) as start, code.range(distance, step=run) as offset:
            lower = out.load_at(start + offset, F32, run)
            upper = out.load_at(start + offset + distance, F32, run)
            out.store_at(start + offset, lower + upper)
            out.store_at(start + offset + distance, lower - upper)
        distance *= 2


def stage(
    code: Code, kv_format: KvFormat, token: Value, thread: Value, *, staged: Address, staged_capacity: Value, rows: Rest
) -> None:
    """Round one token's keys or values to the cache's dtype. staged: `[heads, staged_capacity, head size]`."""
    x = operand_row(rows, 0, token, thread)
    with code.range(kv_format.heads) as head:
        values = (x + head * 4 * kv_format.size).load(F32, kv_format.size)
        kv_format.store(staged + (head * staged_capacity + token) * kv_format.row_bytes, values)


def append_to_cache(
    code: Code,
    kv_format: KvFormat,
    task: Value,
    thread: Value,
    *,
    staged: Address,
    staged_capacity: Value,
    sequences: Address,
    caches: Address,
) -> None:
    """Copy some heads of one sequence's staged rows into its KV buffer."""
    number = task // APPEND_TASKS
    sequence = sequence_entry(sequences, number)
    cache = cache_entry(caches, number)
    first_token = sequence.word(FIRST_TOKEN)
    length = sequence.word(LENGTH)
    capacity = cache.word(CAPACITY)
    with code.range(kv_format.heads, start=task % APPEND_TASKS, step=APPEND_TASKS) as head, code.range(length) as token:
        cache_row = head * capacity + (sequence.word(PAST) + token) % capacity
        staged_row = head * staged_capacity + first_token + token
        values = (staged + staged_row * kv_format.row_bytes).load(I8, kv_format.row_bytes)
        code.address(cache.word(ADDRESS) + cache_row * kv_format.row_bytes).store(values)
