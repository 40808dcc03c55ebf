"""All that the engine holds for one sequence of tokens: the model's cache, and any drafter's."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..runner.cache import SequenceCache
from ..runner.interface import Runner
from .drafting.drafter import DraftCache, Drafter


@dataclass(eq=False)
class SequenceState:
    """A sequence's two caches, which change together. The drafter's may lag behind, and catches up."""

    cache: SequenceCache
    draft: DraftCache | None
    long_rope: bool  # whether its keys have LongRoPE's long factors

    @property
    def length(self) -> int:
        return self.cache.length

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes + (self.draft.nbytes if self.draft else 0)

    def reserve(self, capacity: int) -> None:
        """Make space for this many tokens in all."""
        self.cache.reserve(capacity)
        if self.draft:
            self.draft.cache.reserve(capacity)

    def checkpoint(self) -> None:
        """Take a checkpoint of each cache at its present length."""
        self.cache.checkpoint()
        if self.draft:
            self.draft.cache.checkpoint()

    def keep_checkpoints(self, lengths: Collection[int]) -> None:
        """Free the checkpoints at any other lengths."""
        self.cache.keep_checkpoints(lengths)
        if self.draft:
            self.draft.cache.keep_checkpoints(lengths)

    @property
    def checkpoints(self) -> set[int]:
        return {*self.cache.checkpoints, *(self.draft.cache.checkpoints if self.draft else ())}

    def truncate(self, length: int) -> None:
        """Drop the tokens from `length` on."""
        self.cache.truncate(length)
        if self.draft:
            self.draft.truncate(length)

    def fork(self, length: int, capacity: int) -> "SequenceState":
        """A copy of the first `length` tokens, with space for `capacity`."""
        self.settle()  # Work that the two shared could otherwise fail in a step that only one of them is in.
        draft = self.draft.fork(length, capacity) if self.draft else None
        return SequenceState(self.cache.fork(length, capacity), draft, self.long_rope)

    def settle(self) -> None:
        """Finish any work that was left for the next step."""
        self.cache.settle()
        if self.draft:
            self.draft.cache.settle()


@dataclass
class SequenceFactory:
    """Makes sequences' states for a model and its drafter, and says what they will take."""

    runner: Runner
    drafter: Drafter | None = None

    def new(self, long_rope: bool) -> SequenceState:
        """An empty state, with no capacity yet."""
        draft = self.drafter.new_cache() if self.drafter else None
        return SequenceState(self.runner.new_cache(), draft, long_rope)

    def idle_work(self) -> Iterator[None]:
        """The model's `Runner.idle_work`, and then the drafter's."""
        yield from self.runner.idle_work()
        if self.drafter:
            for runner in self.drafter.runners:
                yield from runner.idle_work()

    def bytes_for(self, capacity: int) -> int:
        """For a sequence with this capacity, and no checkpoints."""
        draft_bytes = self.drafter.cache_bytes(capacity) if self.drafter else 0
        return self.runner.cache_layout.cache_bytes(capacity) + draft_bytes

    def checkpoint_bytes(self, length: int) -> int:
        """For one checkpoint at this length."""
        draft_bytes = self.drafter.runner.cache_layout.checkpoint_bytes(length) if self.drafter else 0
        return self.runner.cache_layout.checkpoint_bytes(length) + draft_bytes

    @property
    def needs_checkpoints(self) -> bool:
        return self.checkpoint_bytes(1) > 0
