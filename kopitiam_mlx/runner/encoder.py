"""What a vision tower asks of a backend: programs on each patch's row, and attention among an image's patches."""

from collections.abc import Generator, Sequence
from typing import Protocol, TypeVar

from ..graph.row_graphs import RowGraph
from .interface import Array

Result = TypeVar("Result")
Sliced = Generator[None, None, Result]  # Work that yields after each short slice, so that other work can go between.


class RowProgram(Protocol):
    """A lowered `RowGraph`."""

    def __call__(self, inputs: Sequence[Array], /) -> Sliced[list[Array]]:
        """Compute the outputs for any number of rows. Each array is float32 `[rows, *its node's shape]`."""


class Encoder(Protocol):
    """Runs a transformer that has no cache and no mask. It takes NumPy's arrays, and any that it has given."""

    slice_rows: int  # the most rows that a program has temporary values for at once

    def lower(self, graph: RowGraph) -> RowProgram:
        """Make a program of a graph that was traced on this backend."""

    def attend(self, queries: Array, keys: Array, values: Array, scale: float) -> Sliced[Array]:
        """Let every row attend to every row. From `[rows, heads, head size]` to `[rows, heads * head size]`."""
