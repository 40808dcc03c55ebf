"""Where each value of a graph lies in memory."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....graph.nodes import Shape
from ....support.arithmetic import round_up
from ....support.threads import MAX_THREADS
from ..linear import ROOM
from ..panels import STEP
from ..runtime.memory import scratch


@dataclass(eq=False)
class Buffer:
    """A row of floats for each token, or one row for all of them if it is constant."""

    width: int
    rounds: set[int] = field(default_factory=set)  # of the program, in which it is written or read
    per_token: bool = False  # whether a kernel addresses it by token, whatever its lifetime
    rows: np.ndarray | None = None  # `[tokens, width]`, or `[threads, width]` if it never outlives a task
    steps: tuple[int, int] = (0, 0)  # the bytes from one token to the next, and from one thread to the next


@dataclass(frozen=True, eq=False)
class View:
    """`places` holds each element's index in a row. NumPy's own views of it then work out ours."""

    buffer: Buffer
    places: np.ndarray

    @classmethod
    def new(cls, shape: Shape, padded_last: bool = False) -> "View":
        """`padded_last` leaves room for a kernel that writes whole steps along the last dimension."""
        whole = (*shape[:-1], round_up(shape[-1], STEP)) if padded_last else shape
        places = np.arange(math.prod(whole)).reshape(whole)
        return cls(Buffer(round_up(places.size, STEP)), places[..., : shape[-1]] if padded_last else places)

    @classmethod
    def of_constant(cls, values: np.ndarray) -> "View":
        buffer = Buffer(values.size, rows=np.ascontiguousarray(values, np.float32).reshape(1, -1))
        return cls(buffer, np.arange(values.size).reshape(values.shape))

    @property
    def strides(self) -> Shape:
        return tuple(stride // self.places.itemsize for stride in self.places.strides)

    @property
    def is_contiguous(self) -> bool:
        return self.places.flags.c_contiguous

    def array(self) -> np.ndarray:
        """The rows, from this view's first element on."""
        assert self.buffer.rows is not None
        return self.buffer.rows[:, self.places.flat[0] :]

    def words(self) -> list[Any]:
        """As a kernel's `rows` takes it."""
        return [self.array(), *self.buffer.steps]


def allocate(buffers: Sequence[Buffer]) -> None:
    """A value that one task makes and uses up stays in its thread's cache. The others share rows once they are dead."""
    places: dict[Buffer, int] = {}
    local, local_ends, end = set(), defaultdict[int, int](int), 0
    earlier = defaultdict[int, list[Buffer]](list)  # by width, the latest owner of each place
    for buffer in sorted((buffer for buffer in buffers if buffer.rows is None), key=lambda buffer: min(buffer.rounds)):
        born = min(buffer.rounds)
        if len(buffer.rounds) == 1 and not buffer.per_token:
            local.add(buffer)
            places[buffer], local_ends[born] = local_ends[born], local_ends[born] + buffer.width
            continue
        if dead := next((owner for owner in earlier[buffer.width] if max(owner.rounds) < born), None):
            earlier[buffer.width].remove(dead)
            places[buffer] = places[dead]
        else:
            places[buffer], end = end, end + ROOM * buffer.width
        earlier[buffer.width].append(buffer)
    by_token, by_thread = (
        scratch("rows", (end,)),
        scratch("threads' rows", (MAX_THREADS, max([0, *local_ends.values()]))),
    )
    for buffer, start in places.items():
        if buffer in local:
            buffer.rows, buffer.steps = by_thread[:, start : start + buffer.width], (0, by_thread.strides[0])
        else:
            buffer.rows, buffer.steps = by_token[start:][: ROOM * buffer.width].reshape(ROOM, -1), (4 * buffer.width, 0)
