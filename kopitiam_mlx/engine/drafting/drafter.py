"""What the engine asks of any model that drafts, and what it keeps for one."""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...runner.cache import SequenceCache
from ...runner.interface import Array, Runner, Tokens
from ...runner.layout import MAX_DRAFT

MAX_LAG = 64  # tokens that a drafter may fall behind while it isn't asked for drafts
MOST_HIDDEN_ROWS = MAX_LAG + 2 * MAX_DRAFT  # that wait between steps


@dataclass
class HiddenStates:
    """The target model's hidden states that a draft layer has still to take in. They start at position `start`."""

    start: int = 0
    parts: list[Any] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + sum(map(len, self.parts))

    def add(self, position: int, rows: Array) -> None:
        """Keep the rows for the tokens from this position on. After a gap, the earlier rows are dropped."""
        if position != self.end:
            self.start = position
            self.parts = []
        self.parts = [*self.parts, rows]

    def before(self, position: int) -> "HiddenStates":
        """The same states, up to this position."""
        parts = []
        wanted = position - self.start
        for part in self.parts:
            if wanted > 0:
                parts.append(part if wanted >= len(part) else part[:wanted])
            wanted -= len(part)
        return HiddenStates(self.start, parts)

    def take(self, start: int, stop: int, zeros: Any, library: Any) -> Array:
        """The rows from `start` to `stop`, which are then dropped. One that is missing only makes a guess poorer."""
        missing = min(max(self.start - start, 0), stop - start)
        held = library.concatenate([zeros[:0], *self.parts])
        found = held[max(start - self.start, 0) : max(stop - self.start, 0)]
        padding = (library.repeat(zeros, count, 0) for count in (missing, stop - start - missing - len(found)))
        rows = library.concatenate([next(padding), found, next(padding)])
        if stop > self.start:  # Joining makes a copy, where a slice would keep a whole chunk alive.
            self.parts = [library.concatenate([zeros[:0], held[stop - self.start :]])]
            self.start = stop
        return rows


@dataclass(eq=False)
class DraftCache:
    """A drafter's memory of one sequence. It holds only real tokens between steps, and never its own guesses."""

    cache: SequenceCache
    takes_hidden: bool
    scratch_bytes: int  # for hidden states that wait, and for undoing guesses
    hidden: HiddenStates = field(default_factory=HiddenStates)
    long_rope: bool = False

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + self.scratch_bytes

    def truncate(self, length: int) -> None:
        """Go back to this length, or to the nearest earlier one that can be restored."""
        self.cache.truncate(self.cache.restorable_length(length))
        self.hidden = self.hidden.before(length)

    def fork(self, length: int, capacity: int) -> "DraftCache":
        """A copy that has been truncated in the same way."""
        cache = self.cache.fork(self.cache.restorable_length(length), capacity)
        return replace(self, cache=cache, hidden=self.hidden.before(length))


class DraftRequest(NamedTuple):
    """One sequence's request for guesses."""

    draft: DraftCache
    tokens: Sequence[int]  # the whole sequence so far
    guesses: int  # the most that are wanted
    sample: Callable[[Array, int], Any]  # from a row of logits, and how many guesses came before, to a token
    wants_more: Callable[[], bool] = lambda: True  # whether another guess would pay, after those sampled so far


class Drafter(abc.ABC):
    """Guesses the target model's next tokens."""

    runner: Runner
    takes_hidden: bool  # whether it needs the target's hidden states
    max_guesses: int  # for one sequence in one step

    @abc.abstractmethod
    def new_cache(self) -> DraftCache:
        """An empty cache for one sequence."""

    @abc.abstractmethod
    def cache_bytes(self, capacity: int) -> int:
        """What it holds for a sequence of this capacity, without checkpoints."""

    @abc.abstractmethod
    def follow(
        self, draft: DraftCache, tokens: Sequence[int], end: int, most: int, checkpoints: Collection[int]
    ) -> None:
        """Prefill up to `most` more of the tokens before `end`, and take a checkpoint at any of those lengths."""

    @abc.abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        """Each request's guesses, of which there is at least one. An asynchronous runner may still be at work."""
