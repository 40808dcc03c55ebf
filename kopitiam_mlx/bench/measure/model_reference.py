"""A whole model with every product taken by the float64 reference, inside mlx-lm's own layers. Slow, and lean."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ... import reference
from ...backends.base import Backend, Linear, Planner, RoutedOperation, always
from ...formats.matrix import QuantizedMatrix


class _ReferenceLinear(Linear):
    def __init__(self, matrix: QuantizedMatrix) -> None:
        super().__init__(matrix, always(lambda x: mx.array(reference.linear(reference.as_float64(x), matrix), x.dtype)))

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        rows = [reference.dequantize(self.source.rows(row, row + 1)) for row in np.asarray(ids).ravel().tolist()]
        return mx.array(np.concatenate(rows) * self.source.scale, dtype).reshape(*ids.shape, -1)


class ReferenceBackend(Backend[_ReferenceLinear]):
    name = "reference"

    def linear(self, matrix: QuantizedMatrix) -> _ReferenceLinear:
        return _ReferenceLinear(matrix)

    def block(self, gate: Linear, up: Linear, down: Linear, activation: str) -> Planner:
        return always(lambda x: self.run_once(x, [gate.source, up.source, down.source], activation))

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        blocks = list(zip(*(stack.split(count) for stack in stacks), strict=True))

        def run(x: mx.array, experts: mx.array) -> mx.array:
            choices = zip(x.flatten(0, -2), np.asarray(experts).reshape(-1, experts.shape[-1]), strict=True)
            results = [self.run_once(row, blocks[expert], activation) for row, chosen in choices for expert in chosen]
            return mx.stack(results).reshape(*experts.shape, -1)

        return run

    def held_bytes(self, matrix: QuantizedMatrix) -> int:
        return 0

    def run_once(self, x: mx.array, weights: Sequence[Any], activation: str) -> mx.array:
        return mx.array(reference.swiglu_mlp(x, *weights, activation=activation), x.dtype)
