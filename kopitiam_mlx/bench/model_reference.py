"""A whole model with every product taken by the float64 reference, inside mlx-lm's own layers. Slow, and lean."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from .. import reference
from ..backends.base import Backend, Linear, Operation, RoutedOperation
from ..formats.matrix import QuantizedMatrix


class _ReferenceLinear(Linear):
    def product(self, x: mx.array) -> mx.array:
        return mx.array(reference.linear(reference.as_float64(x), self.source), x.dtype)

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        rows = [reference.dequantize(self.source.rows(row, row + 1)) for row in np.asarray(ids).ravel().tolist()]
        return mx.array(np.concatenate(rows) * self.source.scale, dtype).reshape(*ids.shape, -1)


class ReferenceBackend(Backend[_ReferenceLinear]):
    name = "reference"

    def linear(self, matrix: QuantizedMatrix) -> _ReferenceLinear:
        return _ReferenceLinear(matrix)

    def block(self, gate: Linear, up: Linear, down: Linear, activation: str) -> Operation:
        return lambda x: self.run_once(x, [gate.source, up.source, down.source], activation)

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        blocks = list(zip(*(stack.split(count) for stack in stacks), strict=True))

        def run(x: mx.array, experts: mx.array) -> mx.array:
            choices = zip(x, np.asarray(experts), strict=True)
            return mx.stack(
                [mx.stack([self.run_once(row, blocks[e], activation) for e in chosen]) for row, chosen in choices]
            )

        return run

    def run_once(self, x: mx.array, weights: Sequence[Any], activation: str) -> mx.array:
        return mx.array(reference.swiglu_mlp(x, *weights, activation=activation), x.dtype)
