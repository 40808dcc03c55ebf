"""The tables of 64-bit words through which kernels find a token's row, its sequence and that sequence's caches."""

from typing import NamedTuple

from ....jit.vectors import Address, Value

# The table of sequences has a row of these words for each one in the batch. They are the fields of `SequenceEntry`.
FIRST_TOKEN, LENGTH, PAST, SEEN_FROM, REAL_UNTIL, TWO_WAY, SEQUENCE_WORDS = range(7)
# Each KV buffer and each recurrent state has a table with a row of these words for each sequence.
# A KV buffer is `[heads, capacity, head size]`, with position `p` in row `p % capacity`.
ADDRESS, CAPACITY, CACHE_WORDS = range(3)
_OPERAND_WORDS = 3


class SequenceEntry(NamedTuple):
    """One sequence's tokens in a batch."""

    first_token: Value  # the index of its first token among all of the batch's
    length: Value  # the number of its tokens in the batch
    past: Value  # the number of tokens that its cache holds already
    seen_from: Value  # Positions before this are padding.
    two_way: Value  # the flags of a `TwoWay`

    @classmethod
    def load(cls, entry: Address) -> "SequenceEntry":
        """Read a row of the table of sequences."""
        return cls(*map(entry.word, (FIRST_TOKEN, LENGTH, PAST, SEEN_FROM, TWO_WAY)))

    def last_seen(self, position: Value, layer_kind: Value) -> Value:
        """The last position that the token at `position` attends to, in a layer that has this flag of `TwoWay`."""
        is_causal = (self.two_way & layer_kind).equals(0)
        at_least = is_causal.where(self.past, self.past + self.length - 1)
        return position.at_least(at_least.to(position.element))


def sequence_entry(sequences: Address, sequence: Value) -> Address:
    """A sequence's row in the table of sequences."""
    return sequences + sequence * 8 * SEQUENCE_WORDS


def cache_entry(caches: Address, sequence: Value) -> Address:
    """A sequence's row in the table of one KV buffer."""
    return caches + sequence * 8 * CACHE_WORDS


def operand_row(rows: Address, operand: int, token: Value, thread: Value) -> Address:
    """The floats of one operand for this token.

    A kernel's `rows` has three words for its result and then for each input: an address, the stride between tokens,
    and the stride between threads. A value that lives only within a task has a row for each thread.
    """
    start, token_stride, thread_stride = (rows.word(_OPERAND_WORDS * operand + word) for word in range(_OPERAND_WORDS))
    return rows.code.address(start + token * token_stride + thread * thread_stride)


def operand_rows(rows: Address, count: int, token: Value, thread: Value) -> list[Address]:
    """The floats of the first `count` operands for this token."""
    return [operand_row(rows, operand, token, thread) for operand in range(count)]
