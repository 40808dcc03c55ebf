"""Markers: what a module calls instead of working, while its model is traced.

MLX's export hands over its own primitives. Whatever holds weights or state leaves a marker among them, which is an
empty Metal kernel that never runs. The marker's number leads back to the operation that it stands for.
"""

import contextlib
import contextvars
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.core.fast import metal_kernel

from .nodes import Attention, RecurrentState, Shape


class Marker(NamedTuple):
    """The operation and the setting of the node that a marker stands for."""

    operation: str
    setting: Any


@dataclass
class Recording:
    """The markers of one trace.

    mlx-lm reads a recurrent layer's state from its cache, calls the operation, and writes the new state back. The
    operation's marker is never told which cache that was, so the recording keeps track.
    """

    markers: list[Marker] = field(default_factory=list)
    layer_last_read: int = 0
    slot_last_read: int = 0
    unexplained_state_writes: int = 0  # States that the model wrote, less those that a marker stands for.

    def marker_named(self, kernel_name: str) -> Marker | None:
        """The marker that an exported kernel of this name stands for, if it is one."""
        number = re.search(r"marker(\d+)_", kernel_name)
        return self.markers[int(number[1])] if number else None

    def claim_state(self, shape: Shape) -> RecurrentState:
        """Take the state that the model last read as the one that the next marker updates."""
        self.unexplained_state_writes -= 1
        return RecurrentState(self.layer_last_read, self.slot_last_read, shape)


_recording: contextvars.ContextVar[Recording] = contextvars.ContextVar("recording")


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """Within this, modules that this thread calls leave markers."""
    token = _recording.set(Recording())
    try:
        yield _recording.get()
    finally:
        _recording.reset(token)


def current_recording() -> Recording:
    """The recording of the trace that this thread is making."""
    return _recording.get()


def is_tracing() -> bool:
    """Whether a module should leave a marker instead of working."""
    return _recording.get(None) is not None


def mark(
    operation: str, inputs: Sequence[mx.array], shape: Shape, setting: Any = None, dtype: mx.Dtype = mx.float32
) -> mx.array:
    """An array that stands for the result of one of the graph's operations."""
    markers = _recording.get().markers
    input_names = [f"input{index}" for index in range(len(inputs))]
    kernel: Any = metal_kernel(f"marker{len(markers)}_", input_names, ["output"], source="")
    markers.append(Marker(operation, setting))
    one_thread = (1, 1, 1)
    (result,) = kernel(
        inputs=inputs, output_shapes=[shape], output_dtypes=[dtype], grid=one_thread, threadgroup=one_thread
    )
    return result


def convolution(x: mx.array, taps: np.ndarray) -> mx.array:
    """Mark a causal convolution. x: `[batch, earlier rows and then the tokens, channels]`. taps: `[rows, channels]`."""
    batch, rows, channels = x.shape
    earlier_rows = len(taps) - 1
    state = _recording.get().claim_state((earlier_rows, channels))
    return mark("convolution", [x], (batch, rows - earlier_rows, channels), (state, taps), x.dtype)


def recurrence(queries: mx.array, keys: mx.array, values: mx.array, *decay_and_rate: mx.array) -> mx.array:
    """Mark the delta rule if a rate follows the decay, and otherwise a state-space scan."""
    state = _recording.get().claim_state((*values.shape[2:], keys.shape[-1]))
    return mark("recurrence", [queries, keys, values, *decay_and_rate], values.shape, (state,), values.dtype)


def attention(queries: mx.array, keys: mx.array, values: mx.array, setting: Attention) -> mx.array:
    """Mark attention over the keys and values that a traced cache has returned."""
    shape = (*queries.shape[:-1], values.shape[-1])
    return mark("attention", [queries, keys, values], shape, setting, queries.dtype)


def layer_output(hidden: mx.array) -> mx.array:
    """Note that this is the hidden state after the next layer. It adds no operation to the graph."""
    return mark("layer_output", [hidden], hidden.shape, dtype=hidden.dtype)
