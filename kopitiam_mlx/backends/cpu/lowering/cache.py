"""A sequence's cache, in memory that the CPU's kernels write themselves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ....runner.cache import Checkpoint, SequenceCache
from ..kernels.tables import ADDRESS, CACHE_WORDS
from ..runtime.memory import aligned_zeros, own_pages

if TYPE_CHECKING:
    from .body import Body


class CpuCache(SequenceCache):
    """One sequence's KV buffers and recurrent states.

    A KV buffer is `[heads, rows, bytes]`, with position `p` in row `p % rows`. So a sliding window's buffer is a ring.
    """

    def __init__(self, body: "Body") -> None:
        super().__init__(body.cache_layout)
        self._body = body
        self._buffers = [np.empty((kv_format.heads, 0, kv_format.row_bytes), np.uint8) for kv_format in body.kv_formats]
        # For the kernels: the address and the rows of each buffer, and then the address of each recurrent state.
        self.table = np.zeros((len(body.kv_formats) + len(body.states), CACHE_WORDS), np.int64)
        self._clear()

    def last_row(self, index: int) -> np.ndarray:
        """The latest token's keys or values in one buffer, as `[heads, bytes]`."""
        buffer = self._buffers[index]
        return buffer[:, (self.length - 1) % buffer.shape[1]]

    def _reallocate(self, capacity: int, copies_all: bool = False) -> None:
        # A ring has its full size before it wraps round, so a row keeps its place in a buffer of another size.
        for index, shape in enumerate(self.layout.kv_shapes):
            rows = shape.rows(capacity)
            if copies_all or rows != self._buffers[index].shape[1]:
                self._replace_buffer(index, rows, self._buffers[index][:, : self.length])

    def _replace_buffer(self, index: int, rows: int, contents: np.ndarray) -> None:
        heads, filled_rows, row_bytes = contents.shape
        buffer = own_pages((heads, rows, row_bytes))
        buffer[:, :filled_rows] = contents
        self._buffers[index] = buffer
        self.table[index] = buffer.ctypes.data, rows

    def _unshare(self) -> None:
        self.table = self.table.copy()
        self._buffers = list(self._buffers)
        self._restore_states(self._states)

    def _clear(self) -> None:
        self._states = [aligned_zeros(state.shape, np.float32) for state in self._body.states]
        self.table[len(self._buffers) :, ADDRESS] = [state.ctypes.data for state in self._states]

    def _saved_windows(self) -> dict[int, np.ndarray]:
        return {index: self._buffers[index][:, : self.length].copy() for index in self.layout.windowed_buffers}

    def _restore_windows(self, saved: dict[int, np.ndarray]) -> None:
        for index, ring in saved.items():
            self._replace_buffer(index, self._buffers[index].shape[1], ring)

    def _saved_states(self) -> list[np.ndarray]:
        return [state.copy() for state in self._states]

    def _restore_states(self, saved: list[np.ndarray]) -> None:
        self._clear()
        for state, values in zip(self._states, saved, strict=True):
            state[:] = values

    def _replay(self, inputs: list[np.ndarray], tokens: int) -> None:
        self._body.replay(self.table, np.concatenate(inputs)[:tokens])

    def export_full_kv(self) -> list[np.ndarray]:
        return [self._buffers[index][:, : self.length] for index in self.layout.full_buffers]

    def import_full_kv(self, start: int, parts: Sequence[np.ndarray]) -> None:
        for index, rows in zip(self.layout.full_buffers, parts, strict=True):
            self._buffers[index][:, start : start + rows.shape[1]] = rows

    def _exported_windows_and_states(self, checkpoint: Checkpoint) -> list[np.ndarray]:
        return [*checkpoint.windows.values(), *(state.view(np.uint8) for state in checkpoint.states)]

    def _import_windows_and_states(self, arrays: Sequence[np.ndarray]) -> None:
        windowed = self.layout.windowed_buffers
        self._restore_windows(dict(zip(windowed, arrays[: len(windowed)], strict=True)))
        self._restore_states([state.view(np.float32) for state in arrays[len(windowed) :]])
