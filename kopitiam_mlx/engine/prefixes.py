"""Sequences that have ended, kept for prompts that start as they did."""

from typing import NamedTuple

import numpy as np

from ..models.stepping.base import TokenSequence

MOST_ENTRIES = 64
OPENING = 16  # tokens at a prompt's end that a template may write differently in the next turn


class Entry(NamedTuple):
    tokens: np.ndarray
    prompt_length: int
    sequence: TokenSequence
    room: int
    charge: int


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


class PrefixCache:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.bytes = most_bytes, 0
        self.entries: list[Entry] = []  # the least recently used first

    def add(self, entry: Entry) -> None:
        if entry.charge <= self.most_bytes and len(entry.tokens):
            for other in [old for old in self.entries if np.array_equal(old.tokens, entry.tokens)]:
                self.remove(other)
            self.entries.append(entry)
            self.bytes += entry.charge
            self.shrink_to(self.most_bytes)

    def remove(self, entry: Entry) -> None:
        self.entries = [other for other in self.entries if other is not entry]
        self.bytes -= entry.charge

    def shrink_to(self, size: int) -> None:
        while self.entries and (self.bytes > size or len(self.entries) > MOST_ENTRIES):
            self.remove(self.entries[0])
