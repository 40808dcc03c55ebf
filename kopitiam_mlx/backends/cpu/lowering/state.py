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
from ..runtime.memory import aligned_zeros, own_pages

FIRST_CAPACITY = 256


class Store(NamedTuple):
    """The keys, or the values, of one layer."""

    layer: int
    part: int  # 0 for keys, 1 for values
    stored: Stored
    window: int | None  # the widest that any reader has


class _Mark(NamedTuple):
    """Copies of all that later tokens overwrite."""

    reached: int
    rings: dict[int, np.ndarray]  # by store
    memories: list[np.ndarray]


class SequenceState:
    seen_from, real_until = 0, sys.maxsize  # It has no padding.

    def __init__(self, stores: Sequence[Store], memories: Sequence[Memory], longest_draft: int | None) -> None:
        """A windowed layer keeps its window and `longest_draft` more, or everything if that is None."""
        self.length = 0
        self.marks: dict[int, _Mark] = {}  # by length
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

    def _hold(self, memories: list[np.ndarray]) -> None:
        self._memories = memories
        self.table[len(self._stores) :, ADDRESS] = [memory.ctypes.data for memory in memories]

    def bytes_for(self, tokens: int, overwritten: bool = False) -> int:
        """With room for this many. `overwritten` counts only what a mark copies."""
        rows = (min(tokens, limit) if limit else tokens * (not overwritten) for limit in self._limits)
        sizes = (count * cache.shape[0] * cache.shape[2] for count, cache in zip(rows, self._caches, strict=True))
        return sum(sizes) + sum(memory.nbytes for memory in self._memories)

    def mark(self) -> None:
        """Be able to go back to this length, whatever follows."""
        rings = {at: self._caches[at][:, : self._reached].copy() for at, limit in enumerate(self._limits) if limit}
        self.marks[self.length] = _Mark(self._reached, rings, [memory.copy() for memory in self._memories])

    def nearest(self, length: int) -> int:
        """The greatest length that it can go back to, up to this one."""
        return length if self._still_holds(length) else max((at for at in self.marks if at <= length), default=0)

    def _still_holds(self, length: int) -> bool:
        if length == self.length or self._memories:
            return length == self.length
        limited = zip(self._stores, self._limits, strict=True)
        lapped = [(store.window or 0, limit) for store, limit in limited if limit and limit < self._reached]
        return all(length >= self._reached - limit + window - 1 for window, limit in lapped)

    def reserve(self, tokens: int) -> None:
        if self.length + tokens > self._capacity:
            self.make_room(max(2 * (self.length + tokens), FIRST_CAPACITY))

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self._reached = max(self._reached, self.length)

    def go_back_to(self, length: int) -> None:
        if not 0 <= length <= self.length or self.nearest(length) != length:
            raise InputError(f"a sequence of {self.length} can't go back to {length} tokens")
        if not length:
            self._reached = 0
            self._hold([aligned_zeros(memory.shape, np.float32) for memory in self._memories])
        elif not self._still_holds(length):
            self._reached, rings, memories = self.marks[length]
            self._hold([memory.copy() for memory in memories])
            for index, ring in rings.items():
                self._move(index, ring, self._caches[index].shape[1])
        self.length, self.marks = length, {at: mark for at, mark in self.marks.items() if at <= length}

    def saved(self, length: int, capacity: int = 0) -> "SequenceState":
        """A copy as it was at this length. They share only marks, which never change."""
        twin = copy.copy(self)
        twin.table, twin._caches = self.table.copy(), list(self._caches)
        twin._hold([memory.copy() for memory in self._memories])
        twin.go_back_to(length)
        twin.make_room(max(capacity, length, KEY_BLOCK), always=True)
        return twin

    def make_room(self, capacity: int, always: bool = False) -> None:
        """For this many tokens in all. A cache reaches its limit before it laps, so its rows keep their places."""
        if capacity > self._capacity or always:
            capacity = max(capacity, KEY_BLOCK)
            for index, (old, limit) in enumerate(zip(self._caches, self._limits, strict=True)):
                rows = min(max(capacity, self._reached), limit) if limit else capacity
                if rows != old.shape[1] or always:
                    self._move(index, old[:, : self._reached if limit else self.length], rows)
            self._capacity = capacity

    def _move(self, index: int, kept: np.ndarray, rows: int) -> None:
        rows = max(rows, kept.shape[1])
        self._caches[index] = new = own_pages((len(kept), rows, kept.shape[2]))
        new[:, : kept.shape[1]] = kept
        self.table[index] = new.ctypes.data, rows
