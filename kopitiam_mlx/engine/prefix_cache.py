"""The prefix cache: the states of sequences that have ended, kept for prompts that start as they did."""

import time
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .images.prompt import outside_images
from .sequence import SequenceState

MOST_ENTRIES = 256  # Every admission is compared with them all, and each takes a memory mapping for each layer.


@dataclass(eq=False)
class Prefix:
    """Some tokens, and a state that holds them."""

    tokens: np.ndarray  # An image's are its keys.
    state: SequenceState
    scope: Hashable  # Only requests in the same scope may share it.
    prompt_length: int
    nbytes: int = 0
    used_at: float = 0  # on the monotonic clock
    saving: Future[None] | None = None  # Until it is done, another thread is reading the state.

    @property
    def is_being_saved(self) -> bool:
        return self.saving is not None and not self.saving.done()


class Match(NamedTuple):
    """What a prompt can take from earlier sequences."""

    source: Prefix | None = None
    length: int = 0  # the tokens that can be taken from the source
    longest_shared: int = 0  # with any prefix, even one whose state can't be rolled back that far


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens the two have in common at their start."""
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


class PrefixCache:
    """The states of finished sequences, within a limit in bytes. The least recently used is evicted first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self.entries: list[Prefix] = []  # the least recently used first

    def match(self, tokens: np.ndarray, scope: Hashable, long_rope: bool, running: Iterable[Prefix] = ()) -> Match:
        """The entry, or else the running sequence, that saves the most prefill for these tokens."""
        best = Match()
        longest_shared = 0
        for prefix in (*running, *self.entries):
            if prefix.scope == scope and prefix.state.long_rope == long_rope:
                shared = outside_images(tokens, shared_length(prefix.tokens, tokens))
                usable = prefix.state.cache.restorable_length(shared)
                longest_shared = max(longest_shared, shared)
                if usable and usable >= best.length:
                    best = Match(prefix, usable)
        return best._replace(longest_shared=longest_shared)

    def insert(self, entry: Prefix) -> None:
        """Add an entry as the most recently used, in place of any with the same tokens."""
        entry.nbytes = entry.state.nbytes
        for other in self.entries.copy():
            if other.scope == entry.scope and np.array_equal(other.tokens, entry.tokens):
                self.remove(other)
        entry.used_at = time.monotonic()
        self.entries.append(entry)
        self.nbytes += entry.nbytes
        self.trim()

    def mark_used(self, entry: Prefix) -> None:
        """Make an entry the most recently used."""
        self.entries.remove(entry)
        entry.used_at = time.monotonic()
        self.entries.append(entry)

    def remove(self, entry: Prefix) -> None:
        """Take an entry out. If it is being saved to disk, this waits, since it may then be changed or freed."""
        if entry.saving:
            entry.saving.result()
        self.entries.remove(entry)
        self.nbytes -= entry.nbytes

    def trim(self) -> None:
        """Come within the limits, without waiting. An entry that is being saved stays, and isn't counted yet."""
        if self.nbytes <= self.limit and len(self.entries) <= MOST_ENTRIES:
            return
        space = self.limit
        kept = 0
        for entry in reversed([entry for entry in self.entries if not entry.is_being_saved]):
            if entry.nbytes <= self.limit:  # One that could never fit mustn't push the others out.
                space -= entry.nbytes
                kept += 1
            if entry.nbytes > self.limit or space < 0 or kept > MOST_ENTRIES:
                self.remove(entry)

    def evict_down_to(self, nbytes: int) -> None:
        """Evict entries until at most this many bytes are held."""
        while self.entries and self.nbytes > nbytes:
            self.remove(self.entries[0])


def evict_together(caches: Sequence[PrefixCache], nbytes: int) -> None:
    """Evict the least recently used entries of several caches, until they hold at most this many bytes in all."""
    while sum(cache.nbytes for cache in caches) > max(nbytes, 0):
        oldest = min((cache for cache in caches if cache.entries), key=lambda cache: cache.entries[0].used_at)
        oldest.remove(oldest.entries[0])
