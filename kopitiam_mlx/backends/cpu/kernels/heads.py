"""What happens to one token's heads before attention: RoPE, and storing keys and values."""

from typing import NamedTuple

from ....jit.compiler import Rest
from ....jit.vectors import F32, I8, Address, Code, Value
from ..instruction_sets import InstructionSet
from .maps import row

# A row of the table of sequences, in words. Positions before `SEEN_FROM`, or from `REAL_UNTIL` on, are padding.
FIRST_TOKEN, LENGTH, PAST, SEEN_FROM, REAL_UNTIL, SEQUENCE_WORDS = range(6)
# Each sequence's cache of one store is `[heads, capacity, size]`. Position `p` is in row `p % capacity`.
ADDRESS, CAPACITY, CACHE_WORDS = range(3)
KEEP_SHARES = 2  # tasks for each sequence


class Stored(NamedTuple):
    """One token's keys, or its values, as a cache holds them."""

    isa: InstructionSet
    heads: int
    size: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        return self.size * (4 if self.dtype == "float32" else 2)


def rotate(
    code: Code, spec: tuple[int, tuple[int, ...]], token: Value, thread: Value, *, factors: Address, rows: Rest
) -> None:
    """factors: float32 `[tokens, 2, size]`, of each element and of its partner."""
    (heads, partners), (out, x) = spec, (row(rows, index, token, thread) for index in range(2))
    size = len(partners)
    own, partner = (factors + token * 8 * size).load(F32, 2 * size).split(2)
    with code.range(4 * size * heads, step=4 * size) as at:
        values = (x + at).load(F32, size)
        (out + at).store(values.fma(own, values.pick(partners) * partner))


def store(code: Code, stored: Stored, token: Value, thread: Value, *, new: Address, room: Value, rows: Rest) -> None:
    """new: `[heads, room, size]`, for the tokens of this step."""
    x = row(rows, 0, token, thread)
    with code.range(stored.heads) as head:
        values = (x + head * 4 * stored.size).load(F32, stored.size)
        stored.isa.store_floats(new + (head * room + token) * stored.row_bytes, stored.dtype, values)


def keep(
    code: Code,
    stored: Stored,
    index: Value,
    thread: Value,
    *,
    new: Address,
    room: Value,
    sequences: Address,
    caches: Address,
) -> None:
    """Copy a share of one sequence's new rows into its cache, once nothing needs those that they replace."""
    number = index // KEEP_SHARES
    sequence, cache = sequences + number * 8 * SEQUENCE_WORDS, caches + number * 8 * CACHE_WORDS
    first, length, capacity = sequence.word(FIRST_TOKEN), sequence.word(LENGTH), cache.word(CAPACITY)
    with code.range(stored.heads, index % KEEP_SHARES, KEEP_SHARES) as head, code.range(length) as token:
        place = head * capacity + (sequence.word(PAST) + token) % capacity
        values = (new + (head * room + first + token) * stored.row_bytes).load(I8, stored.row_bytes)
        code.address(cache.word(ADDRESS) + place * stored.row_bytes).store(values)
