"""Graphs of functions from some rows to others, which have no ids, no positions and no cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from .nodes import Node, Shape
from .primitives import translated
from .tracing import exported_call


class RowGraph(NamedTuple):
    """What a function computes for one row of each input. An "input" node's setting is its index."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]


def trace_rows(function: Callable[..., list[mx.array]], shapes: Sequence[Shape]) -> RowGraph:
    """Trace a function of float32 arrays with these shapes."""
    inputs = [Node("input", (), shape, index) for index, shape in enumerate(shapes)]
    export = exported_call(function, [mx.zeros(shape) for shape in shapes])
    return RowGraph(inputs, translated(export.records, export.recording, inputs).outputs)
