"""One sequence's KV cache and recurrent state. This file has the rules, and each backend's subclass has the arrays."""

import abc
import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from ..errors import InputError
from .layout import MAX_DRAFT, CacheLayout


class Checkpoint(NamedTuple):
    """All that later tokens overwrite. It never changes, so forks of a cache share it."""

    peak_length: int
    windows: Any
    states: Any


@dataclass
class UndoLog:
    """How to take drafts back out of recurrent layers: replay only the recurrence, on the inputs that it had."""

    start: int  # the cache's length when the states were saved
    states: Any
    inputs: list[Any] = field(default_factory=list)  # an entry for each segment since


class SequenceCache(abc.ABC):
    """What a model remembers of one sequence. It is updated in place, and belongs to no batch.

    Full attention can be truncated to any length. A window can drop its latest `MAX_DRAFT` tokens, and a recurrent
    layer those of segments that had drafts. To go back further, both need a checkpoint.
    """

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.rules = layout  # of where it can go back to. A part of a split model's cache has those of the whole.
        self.length = 0
        self.capacity = 0
        self.checkpoints: dict[int, Checkpoint] = {}  # by length
        self.undo_log: UndoLog | None = None
        self._peak_length = 0  # A window has lost what lies too far behind the longest that the cache has been.

    @property
    def nbytes(self) -> int:
        return self.layout.cache_bytes(self.capacity) + sum(map(self.layout.checkpoint_bytes, self.checkpoints))

    def reserve(self, capacity: int) -> None:
        """Make space for this many tokens in all."""
        if capacity > self.capacity:
            self._reallocate(capacity)
            self.capacity = capacity

    def checkpoint(self) -> None:
        """Be able to return to the present length, whatever follows."""
        if self.rules.needs_checkpoints:
            self.checkpoints[self.length] = Checkpoint(self._peak_length, self._saved_windows(), self._saved_states())

    def keep_checkpoints(self, lengths: Collection[int]) -> None:
        """Free the checkpoints at any other lengths."""
        self.checkpoints = {length: saved for length, saved in self.checkpoints.items() if length in lengths}

    def restorable_length(self, limit: int) -> int:
        """The greatest length, up to this limit, to which the cache can be truncated."""
        limit = min(limit, self.length)
        if self._can_rewind(limit):
            return limit
        return max((length for length in self.checkpoints if length <= limit), default=0)

    def truncate(self, length: int) -> None:
        """Drop the tokens from `length` on. Any drafts before that are no longer drafts."""
        if length < 0 or self.restorable_length(length) != length:
            raise InputError(f"a sequence of {self.length} can't go back to {length} tokens")
        if length < self.length:
            self._go_back(length)
            self.length = length
            self.keep_checkpoints(range(length + 1))
        self.undo_log = None

    def fork(self, length: int, capacity: int) -> Self:
        """A copy of the first `length` tokens, with space for `capacity`."""
        twin = copy.copy(self)
        twin._unshare()
        twin.truncate(length)
        twin.capacity = max(capacity, length)
        twin._reallocate(twin.capacity, copies_all=True)
        return twin

    def settle(self) -> None:  # noqa: B027
        """Finish any work that `truncate` left for the next step, because the cache won't have one for a while."""

    # For the prefix cache on disk. Arrays are uint8, and those that are exported are views of the cache's own memory.

    def export_full_kv(self) -> list[np.ndarray]:
        """The keys and values of each buffer that has no window, as `[heads, length, bytes]`."""
        raise NotImplementedError

    def import_full_kv(self, start: int, parts: Sequence[np.ndarray]) -> None:
        """Write exported rows past the cache's length, from `start` on. They count once `resume_at` covers them."""
        raise NotImplementedError

    def export_checkpoint(self, length: int) -> list[np.ndarray]:
        """The checkpoint at this length."""
        checkpoint = self.checkpoints[length]
        peak_length = np.array([checkpoint.peak_length], np.int64).view(np.uint8)
        return [peak_length, *self._exported_windows_and_states(checkpoint)]

    def resume_at(self, length: int, checkpoint: Sequence[np.ndarray] = ()) -> None:
        """Take on the imported rows, up to this length. Windows and recurrent layers need a checkpoint there."""
        self.undo_log = None
        self.length = length
        self._peak_length = length
        if checkpoint:
            self._peak_length = checkpoint[0].view(np.int64).item()
            self._import_windows_and_states(checkpoint[1:])

    def _exported_windows_and_states(self, checkpoint: Checkpoint) -> list[np.ndarray]:
        raise NotImplementedError

    def _import_windows_and_states(self, arrays: Sequence[np.ndarray]) -> None:
        raise NotImplementedError

    # A runner calls these two around each segment.

    def begin_segment(self, tokens: int, has_drafts: bool) -> None:
        """Check that this many more tokens fit, and if they include drafts, prepare to undo them."""
        if self.length + tokens > self.capacity:
            raise InputError(f"a cache with space for {self.capacity} tokens can't hold {self.length + tokens}")
        if not has_drafts:
            self.undo_log = None
        elif self.rules.recurrent_numbers and self.undo_log is None:
            self.undo_log = UndoLog(self.length, self._saved_states())

    def advance(self, tokens: int) -> None:
        """Count the tokens that a step has added."""
        self.length += tokens
        self._peak_length = max(self._peak_length, self.length)

    def _can_rewind(self, length: int) -> bool:
        """Whether it can be truncated to this length without a checkpoint."""
        if length == self.length:
            return True
        window = self.rules.narrowest_window
        if window and self._peak_length > window + MAX_DRAFT and length < self._peak_length - MAX_DRAFT:
            return False
        return not self.rules.recurrent_numbers or (self.undo_log is not None and length >= self.undo_log.start)

    def _go_back(self, length: int) -> None:
        if length == 0:
            self._peak_length = 0
            self._clear()
        elif not self._can_rewind(length):
            checkpoint = self.checkpoints[length]
            self._peak_length = checkpoint.peak_length
            self._restore_windows(checkpoint.windows)
            self._restore_states(checkpoint.states)
        elif self.undo_log and self.layout.recurrent_numbers:
            self._restore_states(self.undo_log.states)
            if length > self.undo_log.start:
                self._replay(self.undo_log.inputs, length - self.undo_log.start)

    # What a backend provides.

    @abc.abstractmethod
    def _reallocate(self, capacity: int, copies_all: bool = False) -> None:
        """Move the keys and values to buffers of this capacity. Only `copies_all` moves one of that size."""

    @abc.abstractmethod
    def _unshare(self) -> None:
        """After a shallow copy, make sure that truncating this cache won't change the original."""

    @abc.abstractmethod
    def _clear(self) -> None:
        """Return windows and recurrent states to how they were before the first token."""

    @abc.abstractmethod
    def _saved_windows(self) -> Any: ...

    @abc.abstractmethod
    def _restore_windows(self, saved: Any) -> None: ...

    @abc.abstractmethod
    def _saved_states(self) -> Any: ...

    @abc.abstractmethod
    def _restore_states(self, saved: Any) -> None: ...

    @abc.abstractmethod
    def _replay(self, inputs: list[Any], tokens: int) -> None:
        """Advance the recurrent states through the first `tokens` of an undo log's inputs."""
