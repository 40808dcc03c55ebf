"""The `cpu` backend: vector kernels, compiled by LLVM, on all cores."""

import functools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...formats.matrix import QuantizedMatrix
from ...graph import markers
from ...graph.nodes import Graph, Node
from ..base import Backend, Linear, Planner, RoutedOperation, Weight, always, check_ids, dtype_name
from . import instruction_sets, prefetching
from .encoder import CpuEncoder
from .kernels.heads import quantized_head_bytes
from .linear import BULK_FROM, PanelMatrix
from .lowering import LoweredModel
from .lowering.section import Section
from .panels import STRIP
from .rows import RowFunction
from .runner import CpuRunner
from .runtime.bridge import as_matrix, to_numpy
from .runtime.gradients import without_gradient
from .runtime.programs import Program, Wave, lock


def _packed(matrix: QuantizedMatrix, experts: int = 1) -> PanelMatrix:
    panels = PanelMatrix(matrix, instruction_sets.chosen(), experts)
    prefetching.note_loaded(panels)
    return panels


class CpuLinear(Linear):
    """One matrix, packed in panels for the CPU's kernels."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        panels = _packed(matrix)
        super().__init__(matrix, always(RowFunction([panels])))
        self.panels = panels

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        panels = self.panels
        if markers.is_tracing():
            return markers.mark("lookup", [ids], (*ids.shape, panels.columns), panels)
        flat = to_numpy(ids).ravel().astype(np.int64)
        out = np.empty((ids.size, panels.strips * STRIP), np.float32)
        check_ids(flat, panels.rows)
        with lock:
            Program([Wave(len(flat), [panels.lookup(flat, out)])]).run()
        return mx.array(out[:, : panels.columns].reshape(*ids.shape, panels.columns), dtype)


class CpuBackend(Backend[CpuLinear]):
    """The backend that runs our own kernels on the CPU. It computes at once, outside MLX's lazy graph."""

    name = "cpu"
    linear_type = CpuLinear
    can_lower = True

    def linear(self, matrix: QuantizedMatrix) -> CpuLinear:
        return CpuLinear(matrix)

    def block(self, gate: CpuLinear, up: CpuLinear, down: CpuLinear, activation: str) -> Planner:
        return always(RowFunction([gate.panels, up.panels, down.panels], activation))

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        setting = tuple(_packed(stack, count) for stack in stacks), activation
        hidden = stacks[0].shape[1]

        @functools.cache
        def section(choices: int) -> Section:
            """Outside a model's program, this is a graph of one node. Its input is x and then the choices."""
            row = Node("input", (), (hidden + choices,))
            x = Node("slice", (row,), (hidden,), (slice(0, hidden),))
            chosen = Node("slice", (row,), (choices,), (slice(hidden, hidden + choices),))
            return Section(Node("experts", (x, chosen), (choices, hidden), setting))

        @without_gradient
        def run(x: mx.array, experts: mx.array) -> mx.array:
            rows = to_numpy(mx.concatenate([x.astype(mx.float32), experts.astype(mx.float32)], axis=-1))
            rows = rows.reshape(-1, rows.shape[-1])
            results = section(experts.shape[-1]).apply(rows, in_bulk=len(rows) >= BULK_FROM)
            return mx.array(results.reshape(*experts.shape, hidden), x.dtype)

        def operation(x: mx.array, experts: mx.array) -> mx.array:
            if markers.is_tracing():
                return markers.mark("experts", [x, experts], (*experts.shape, hidden), setting)
            return run(x, experts)

        return operation

    def lower(self, graph: Graph, cache_dtype: mx.Dtype, hidden_layers: Sequence[int] = ()) -> CpuRunner:
        return CpuRunner(LoweredModel(graph, dtype_name(cache_dtype), hidden_layers))

    def encoder(self) -> CpuEncoder:
        return CpuEncoder()

    def quantized_head_bytes(self, size: int) -> Sequence[int]:
        return quantized_head_bytes(size)

    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        def run(x: mx.array, *_: mx.array) -> mx.array:
            return RowFunction([self._panels_of(weight) for weight in weights], activation)(x)

        # The arrays are passed so that a gradient with respect to them is refused too.
        return without_gradient(run)(x, *(weight for weight in weights if isinstance(weight, mx.array)))

    def _panels_of(self, weight: Weight) -> PanelMatrix:
        if isinstance(weight, mx.array):
            return self.linear(as_matrix(weight)).panels
        return self.loaded(weight).panels
