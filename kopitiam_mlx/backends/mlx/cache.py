"""A sequence's cache in MLX arrays.

MLX updates a slice in place as long as nothing else refers to the buffer. A slice keeps its whole buffer alive, so
whatever outlives a step here is a copy.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import mlx.core as mx
import numpy as np

from ...runner.cache import Checkpoint, SequenceCache
from ...runner.layout import MAX_DRAFT, CacheLayout
from .overlap import Milestones
from .recurrence import RecurrenceResult
from .tails import SharedTails, Tail


class RecurrentLayer(NamedTuple):
    """What a cache needs in order to hold one recurrent layer's state, and to update it."""

    state_shape: tuple[int, ...]
    state_dtype: mx.Dtype
    run: Callable[[Sequence[mx.array], mx.array], RecurrenceResult]  # of the tokens' inputs, and the state


class _SavedWindow(NamedTuple):
    first_position: int
    rows: mx.array


def own_copy(array: mx.array) -> mx.array:
    """Copy an array into a buffer of its own size. `mx.contiguous` would keep a somewhat larger one."""
    return mx.concatenate([array, array[:0]])


class MlxCache(SequenceCache):
    """One sequence's KV cache and recurrent states.

    Each KV buffer is `[1, heads, rows, size]`, in the order of the tokens. When a window's buffer fills, the tokens
    that it still needs move back to the start of a new one. While the cache has a `tail`, its latest tokens are
    there, and whatever else needs them must call `release_tail` first.
    """

    def __init__(
        self, layout: CacheLayout, empty_buffers: Sequence[mx.array], recurrent_layers: Sequence[RecurrentLayer]
    ) -> None:
        super().__init__(layout)
        self._buffers = list(empty_buffers)
        self._recurrent_layers = recurrent_layers
        self._first_positions: list[int] = []  # the position in the sequence of each buffer's first row
        self._states: list[mx.array] = []
        self.tail: Tail | None = None
        self.latest_step: Milestones | None = None  # of any runner
        self._clear()

    def append_kv(self, index: int, rows: mx.array) -> mx.array:
        """Append a segment's keys or values, `[1, heads, tokens, size]`, and return all that the buffer holds."""
        if self.tail:
            self.release_tail()
        return self.write_kv(index, self.length, rows)

    def write_kv(self, index: int, position: int, rows: mx.array) -> mx.array:
        """Write keys or values from this position on, and return all that the buffer holds up to their end."""
        buffer = self._buffers[index]
        buffer_rows = buffer.shape[2]
        count = rows.shape[2]
        start = position - self._first_positions[index]
        if start + count > buffer_rows or count == buffer_rows:
            return self._append_in_new_buffer(index, mx.concatenate([buffer[:, :, :start], rows], axis=2))
        buffer[:, :, start : start + count] = rows
        return buffer[:, :, : start + count]

    @property
    def buffers(self) -> Sequence[mx.array]:
        """The whole KV buffers, for a kernel to read. They lack any tokens that are in the tail."""
        return self._buffers

    def first_position(self, index: int) -> int:
        """The position in the sequence of a buffer's first row."""
        return self._first_positions[index]

    def take_tail(self, shared: SharedTails) -> None:
        """Keep the next tokens in a free slot of these tails."""
        self.release_tail()
        slot = next(slot for slot in range(shared.slots) if slot not in shared.holders)
        shared.holders[slot] = self
        self.tail = Tail(shared, slot, self.length)

    def release_tail(self) -> None:
        """Move any tokens in the tail to the cache's own buffers, and give up its slot."""
        tail = self.tail
        if tail is None:
            return
        self.tail = None
        del tail.shared.holders[tail.slot]
        if self.length > tail.start:
            for index in range(len(self._buffers)):
                self.write_kv(index, tail.start, tail.rows(index, self.length))

    def truncate(self, length: int) -> None:
        super().truncate(length)
        if self.tail:
            self.tail.start = min(self.tail.start, length)

    def resume_at(self, length: int, checkpoint: Sequence[np.ndarray] = ()) -> None:
        self.release_tail()
        super().resume_at(length, checkpoint)

    def fork(self, length: int, capacity: int) -> Self:
        self.release_tail()
        return super().fork(length, capacity)

    def _append_in_new_buffer(self, index: int, tokens: mx.array) -> mx.array:
        """Replace a window that overflows, or a buffer that one update fills, which MLX would turn into a view."""
        buffer_rows = self._buffers[index].shape[2]
        window = self.layout.kv_shapes[index].window
        dropped = 0
        if window and tokens.shape[2] > buffer_rows:
            dropped = tokens.shape[2] - window - MAX_DRAFT  # The window stays, with enough before it to undo a draft.
        self._first_positions[index] += dropped
        self._buffers[index] = _padded(tokens[:, :, dropped:], buffer_rows)
        return tokens

    def recur(self, index: int, inputs: Sequence[mx.array]) -> mx.array:
        """Take one recurrent layer through a segment's inputs, each `[tokens, ...]`, and return its output."""
        if self.undo_log:
            self.undo_log.inputs[-1][index] = [own_copy(rows) for rows in inputs]
        output, self._states[index] = self._recurrent_layers[index].run(inputs, self._states[index])
        return output

    def state(self, index: int) -> mx.array:
        """One recurrent layer's state."""
        return self._states[index]

    def replace_state(self, index: int, state: mx.array, inputs: list[mx.array]) -> None:
        """Keep a state that was computed elsewhere, from these inputs of a short segment."""
        if self.undo_log:
            self.undo_log.inputs[-1][index] = inputs
        self._states[index] = state

    def begin_segment(self, tokens: int, has_drafts: bool) -> None:
        super().begin_segment(tokens, has_drafts)
        if self.undo_log:
            self.undo_log.inputs.append({})

    def arrays(self, has_decoded: bool = False) -> list[mx.array]:
        """The arrays that a step may have changed, which the runner must have MLX compute.

        A decoded token's logits depend on the KV buffers themselves. Naming those too would hold them until the step's
        end, and the next step, which overlaps it, would have to copy them instead of updating them in place.
        """
        arrays = list(self._states) if self.tail or has_decoded else [*self._buffers, *self._states]
        if self.undo_log:
            arrays += [rows for inputs in self.undo_log.inputs[-1].values() for rows in inputs]
        return arrays

    def filled(self, index: int) -> mx.array:
        """All the keys or values that one buffer holds."""
        self.release_tail()
        return self._buffers[index][:, :, : self.length - self._first_positions[index]]

    def _reallocate(self, capacity: int, copies_all: bool = False) -> None:
        self.release_tail()
        for index, shape in enumerate(self.layout.kv_shapes):
            rows = shape.rows(capacity)
            if copies_all or rows != self._buffers[index].shape[2]:
                self._buffers[index] = _padded(self.filled(index), rows)
                if self.capacity and not copies_all:  # One at a time, so that a growing cache is never held twice.
                    mx.eval(self._buffers[index])
        mx.eval(self._buffers)

    def _unshare(self) -> None:
        self._buffers = list(self._buffers)
        self._first_positions = list(self._first_positions)
        self._states = list(self._states)  # A state is replaced, and never changed in place.

    def _clear(self) -> None:
        self._first_positions = [0] * len(self._buffers)
        self._states = [mx.zeros(layer.state_shape, layer.state_dtype) for layer in self._recurrent_layers]

    def _saved_windows(self) -> dict[int, _SavedWindow]:
        self.release_tail()  # It may move a window's first position.
        windowed = self.layout.windowed_buffers
        saved = {index: _SavedWindow(self._first_positions[index], own_copy(self.filled(index))) for index in windowed}
        mx.eval([window.rows for window in saved.values()])
        return saved

    def _restore_windows(self, saved: dict[int, _SavedWindow]) -> None:
        for index, window in saved.items():
            self._first_positions[index] = window.first_position
            self._buffers[index] = _padded(window.rows, self._buffers[index].shape[2])

    def _saved_states(self) -> list[mx.array]:
        return list(self._states)

    def _restore_states(self, saved: list[mx.array]) -> None:
        self._states = list(saved)

    def _replay(self, inputs: list[dict[int, list[mx.array]]], tokens: int) -> None:
        for index, layer in enumerate(self._recurrent_layers):
            by_input = zip(*(segment[index] for segment in inputs), strict=True)
            accepted = [mx.concatenate(list(parts))[:tokens] for parts in by_input]
            self._states[index] = layer.run(accepted, self._states[index]).state

    def settle(self) -> None:
        self.release_tail()
        mx.eval(self._buffers, self._states)
        self.latest_step = None

    def export_full_kv(self) -> list[np.ndarray]:
        self.release_tail()
        buffers = _as_bytes([self._buffers[index] for index in self.layout.full_buffers])
        return [buffer[0, :, : self.length] for buffer in buffers]

    def import_full_kv(self, start: int, parts: Sequence[np.ndarray]) -> None:
        self.release_tail()
        for index, rows in zip(self.layout.full_buffers, parts, strict=True):
            buffer = self._buffers[index]
            buffer[:, :, start : start + rows.shape[1]] = _from_bytes(rows[None], buffer.dtype)
        mx.eval(self._buffers)

    def _exported_windows_and_states(self, checkpoint: Checkpoint) -> list[np.ndarray]:
        windows = checkpoint.windows.values()
        first_positions = np.array([window.first_position for window in windows], np.int64).view(np.uint8)
        return [first_positions, *_as_bytes([*(window.rows for window in windows), *checkpoint.states])]

    def _import_windows_and_states(self, arrays: Sequence[np.ndarray]) -> None:
        first_positions = arrays[0].view(np.int64).tolist()
        remaining = iter(arrays[1:])
        windows = {
            index: _SavedWindow(first_position, _from_bytes(next(remaining), self._buffers[index].dtype))
            for index, first_position in zip(self.layout.windowed_buffers, first_positions, strict=True)
        }
        self._restore_windows(windows)
        self._states = [_from_bytes(next(remaining), layer.state_dtype) for layer in self._recurrent_layers]
        self.settle()


def _as_bytes(arrays: Sequence[mx.array]) -> list[np.ndarray]:
    """Views of the arrays' own memory, which any thread may read. NumPy has no bfloat16, so they are bytes."""
    views = [array.view(mx.uint8) for array in arrays]
    mx.eval(views)
    return [np.asarray(view) for view in views]


def _from_bytes(data: np.ndarray, dtype: mx.Dtype) -> mx.array:
    return mx.array(np.ascontiguousarray(data)).view(dtype)


def _padded(tokens: mx.array, rows: int) -> mx.array:
    """A new buffer with this many rows, which starts with the tokens."""
    _, heads, count, size = tokens.shape
    return mx.concatenate([tokens, mx.zeros((1, heads, rows - count, size), tokens.dtype)], axis=2)
