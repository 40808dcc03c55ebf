"""Where the sequences that decode together keep their latest keys and values.

A kernel of ours can't write in place, and each of MLX's updates changes one array. So appending to every sequence's own
buffers would take a dispatch for each. Instead, one scatter appends a step's rows to an array that they all share, and
a sequence moves its rows to its own buffers only when its slot there is nearly full.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

TAIL_ROWS = 32  # in one sequence's slot


def most_slots(sequences: int) -> int:
    """The most slots that are held while this many sequences decode together."""
    return sequences + sequences // 2


class SharedTails:
    """For each KV buffer, an array of `[slots * TAIL_ROWS, heads, 1, size]`. Only its holders keep it alive."""

    def __init__(self, like: Sequence[mx.array], sequences: int) -> None:
        """`like` has any sequence's own buffers. Some slots are spare, so that others can join later."""
        self.slots = sequences + sequences // 4
        rows = self.slots * TAIL_ROWS
        self.buffers = [mx.zeros((rows, buffer.shape[1], 1, buffer.shape[3]), buffer.dtype) for buffer in like]
        self.holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # caches, by slot

    def suits(self, sequences: int) -> bool:
        """Whether it has enough slots for this many sequences, and not too many."""
        return sequences <= self.slots <= most_slots(sequences)


@dataclass(slots=True)
class Tail:
    """One sequence's slot. It has the tokens from position `start` on, and the sequence's own buffers have the rest."""

    shared: SharedTails
    slot: int
    start: int

    @property
    def first_row(self) -> int:
        return self.slot * TAIL_ROWS

    def rows(self, index: int, end: int) -> mx.array:
        """A view of one buffer's tokens before position `end`, as `[1, heads, tokens, size]`."""
        return self.shared.buffers[index][self.first_row : self.first_row + end - self.start].swapaxes(0, 2)
