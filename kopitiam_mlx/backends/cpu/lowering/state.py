"""What one sequence remembers, in memory that the CPU's kernels write themselves."""

import copy
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....errors import InputError
from ....graph.nodes import Memory
from ..kernels.attention import KEY_BLOCK
from ..kernels.heads import ADDRESS, CACHE_WORDS, Stored
from ..runtime.memory import aligned_zeros

FIRST_CAPACITY = 256


class Store(NamedTuple):
    """The keys, or the values, of one layer."""

    layer: int
    part: int  # 0 for keys, 1 for values
    stored: Stored
    window: int | None  # the widest that any reader has


class SequenceState:
    seen_from, real_until = 0, sys.maxsize  # It has no padding.

    def __init__(self, stores: Sequence[Store], memories: Sequence[Memory], longest_draft: int | None) -> None:
        """A windowed layer keeps its window and `longest_draft` more, or everything if that is None."""
        self.length = 0
        self._stores = stores
        self._limits = [
            None if not store.window or longest_draft is None else max(store.window + longest_draft, KEY_BLOCK)
            for store in stores
        ]
        self._reached = 0  # the greatest length so far
        self._capacity = 0  # of a cache that has no limit
        self._caches = [np.empty((store.stored.heads, 0, store.stored.row_bytes), np.uint8) for store in stores]
        self.table = np.zeros((len(stores) + len(memories), CACHE_WORDS), np.int64)
        self._hold([aligned_zeros(memory.shape, np.float32) for memory in memories])
        self._mark: tuple[int, list[np.ndarray]] = 0, []  # a length, and the memories as they were then

    def _hold(self, memories: list[np.ndarray]) -> None:
        self._memories = memories
        self.table[len(self._stores) :, ADDRESS] = [memory.ctypes.data for memory in memories]

    def mark(self) -> None:
        """Recurrent layers can go back only to the last length at which this was called."""
        self._mark = self.length, [memory.copy() for memory in self._memories]

    def nearest(self, length: int) -> int:
        """The greatest length that it can go back to, up to this one."""
        if self._memories and length < self.length:
            length = self._mark[0] if self._mark[0] <= length else 0
        return length if length >= self.earliest else 0

    @property
    def nbytes(self) -> int:
        """What has been written. The rest of a cache takes no memory until it is."""
        return sum(cache[:, : self._reached].nbytes for cache in self._caches) + sum(m.nbytes for m in self._memories)

    @property
    def earliest(self) -> int:
        """The least length that it can go back to, other than zero."""
        lapped = [
            (s, limit) for s, limit in zip(self._stores, self._limits, strict=True) if limit and limit < self._reached
        ]
        return max((self._reached - limit + (store.window or 0) - 1 for store, limit in lapped), default=0)

    def reserve(self, tokens: int) -> None:
        if self.length + tokens > self._capacity:
            self._move_to(max(2 * (self.length + tokens), FIRST_CAPACITY))

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self._reached = max(self._reached, self.length)

    def roll_back(self, tokens: int) -> None:
        length = self.length - tokens
        if tokens < 0 or length < 0 or self.nearest(length) != length:
            nearest = self.nearest(max(length, 0)) or self.earliest
            raise InputError(f"a sequence of {self.length} can go back to {nearest} tokens, but not to {length}")
        if not length:
            self._reached, self._mark = 0, (0, [])
        for index, memory in enumerate(self._memories if tokens or not length else ()):
            memory[:] = self._mark[1][index] if length else 0
        self.length = length

    def saved(self, position: int | None = None) -> "SequenceState":
        """A copy that shares nothing, as it was after `position` tokens."""
        twin = copy.copy(self)
        twin.table, twin._caches = self.table.copy(), list(self._caches)
        twin._hold([memory.copy() for memory in self._memories])
        twin.roll_back(0 if position is None else self.length - position)
        twin._move_to(max(self._reached, KEY_BLOCK), always=True)
        return twin

    def _move_to(self, capacity: int, always: bool = False) -> None:
        """A cache reaches its limit before it laps, so its rows keep their places."""
        for index, (old, limit) in enumerate(zip(self._caches, self._limits, strict=True)):
            if (rows := min(capacity, limit or capacity)) != old.shape[1] or always:
                self._caches[index] = new = np.empty((len(old), rows, old.shape[2]), np.uint8)
                kept = min(self._reached, old.shape[1])
                new[:, :kept] = old[:, :kept]
                self.table[index] = new.ctypes.data, rows
        self._capacity = capacity
