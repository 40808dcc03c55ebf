"""The `cpu` backend: vector kernels, compiled by Numba, on all cores."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...errors import InputError
from ...formats.matrix import QuantizedMatrix
from ..base import Backend, Linear, Planner, RoutedOperation, Weight, always
from . import instruction_sets
from .linear import PanelMatrix, block_waves, product_waves
from .panels import STEP
from .rows import RowFunction
from .runtime.bridge import as_matrix, to_numpy, without_gradient
from .runtime.programs import Program, lock


class CpuLinear(Linear):
    def __init__(self, matrix: QuantizedMatrix) -> None:
        panels = PanelMatrix(matrix, instruction_sets.chosen())
        function = RowFunction([panels], lambda x, tile, out: product_waves(x, tile, [panels], [out]))
        super().__init__(matrix, always(function))
        self.panels, self.function = panels, function

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        return mx.array(self.rows_at(to_numpy(ids).ravel()).reshape(*ids.shape, self.panels.columns), dtype)

    def rows_at(self, ids: np.ndarray) -> np.ndarray:
        panels = self.panels
        if ids.size and not 0 <= ids.min() <= ids.max() < panels.rows:
            raise InputError(f"ids run from {ids.min()} to {ids.max()}, but there are only {panels.rows} rows")
        out = np.empty((len(ids), panels.steps * STEP), np.float32)
        with lock:
            Program([panels.lookup(ids.astype(np.int64), out)]).run()
        return out[:, : panels.columns]


class CpuBackend(Backend[CpuLinear]):
    name = "cpu"

    def linear(self, matrix: QuantizedMatrix) -> CpuLinear:
        return CpuLinear(matrix)

    def block(self, gate: CpuLinear, up: CpuLinear, down: CpuLinear, activation: str) -> Planner:
        return always(_block([gate.panels, up.panels, down.panels], activation))

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        isa = instruction_sets.chosen()
        experts = zip(*(stack.split(count) for stack in stacks), strict=True)
        return Experts([_block([PanelMatrix(matrix, isa) for matrix in expert], activation) for expert in experts])

    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        def run(x: mx.array, *_: mx.array) -> mx.array:
            linears = (self.linear(as_matrix(w)) if isinstance(w, mx.array) else self.loaded(w) for w in weights)
            return _block([linear.panels for linear in linears], activation)(x)

        # The arrays are passed so that a gradient with respect to them is refused too.
        return without_gradient(run)(x, *(weight for weight in weights if isinstance(weight, mx.array)))


def _block(matrices: Sequence[PanelMatrix], activation: str) -> RowFunction:
    return RowFunction(matrices, lambda x, tile, out: block_waves(x, tile, matrices, activation, out))


class Experts:
    def __init__(self, blocks: Sequence[RowFunction]) -> None:
        self.blocks = blocks

    def __call__(self, x: mx.array, experts: mx.array) -> mx.array:
        def run(x: mx.array, experts: mx.array) -> mx.array:
            rows, chosen = (to_numpy(array).reshape(-1, array.shape[-1]) for array in (x.astype(mx.float32), experts))
            return mx.array(self.run(rows, chosen).reshape(*experts.shape, -1), x.dtype)

        return without_gradient(run)(x, experts)

    def run(self, x: np.ndarray, experts: np.ndarray) -> np.ndarray:
        """Each expert runs once, on all the tokens that chose it."""
        result = np.empty((*experts.shape, x.shape[1]), np.float32)
        with lock:
            for expert in np.unique(experts):
                tokens, slots = np.nonzero(experts == expert)
                result[tokens, slots] = self.blocks[expert].run(x[tokens])
        return result
