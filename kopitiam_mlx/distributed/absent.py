"""Stand-ins for the weights that other processes hold, with which a process can still trace the whole model."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ..formats.matrix import BlockWeights, QuantizedMatrix
from ..graph import markers
from ..graph.nodes import Node
from ..models.describing.description import Description
from ..models.describing.parts import Built, Experts, PerHead, Table, matrices_of

_Weights = QuantizedMatrix | BlockWeights | Table | Experts | PerHead


def holding_only(description: Description, held: Collection[QuantizedMatrix], dtype: mx.Dtype) -> Description:
    """The same model, with stand-ins for all other matrices. `dtype` is that of a row from an embedding."""

    def replaced(part: object) -> object:
        if isinstance(part, Built):
            return replace(part, arguments=tuple(map(replaced, part.arguments)))
        if isinstance(part, _Weights) and not all(matrix in held for matrix in matrices_of(part)):
            return Built(functools.partial(AbsentWeights, part, dtype))
        return part

    parts = {path: replaced(part) for path, part in description.parts.items()}
    return replace(description, parts=parts)  # type: ignore[arg-type]


def absent_matrices(nodes: Iterable[Node]) -> set[QuantizedMatrix]:
    """The matrices that these nodes need, and that were traced as stand-ins."""
    stand_ins = (node.setting for node in nodes if isinstance(node.setting, AbsentWeights))
    return {matrix for stand_in in stand_ins for matrix in matrices_of(stand_in.part)}


class AbsentWeights(nn.Module):
    """A module that can only be traced. It leaves a marker of the shape that its part's result would have."""

    def __init__(self, part: _Weights, dtype: mx.Dtype) -> None:
        super().__init__()
        self.part = part
        self.dtype = dtype

    def __call__(self, x: mx.array, chosen_experts: mx.array | None = None) -> mx.array:
        match self.part:
            case Table(matrix):
                return markers.mark("lookup", [x], (*x.shape, matrix.shape[1]), self, self.dtype)
            case Experts():
                assert chosen_experts is not None
                shape = (*chosen_experts.shape, x.shape[-1])
                return markers.mark("experts", [x, chosen_experts], shape, self, x.dtype)
            case BlockWeights():
                return self._marked("block", x, x.shape[-1])
            case PerHead(stack, heads):
                return self._marked("per_head", x, stack.shape[0] // heads)
        return self.as_linear(x)

    def as_linear(self, x: mx.array) -> mx.array:
        """Multiply by the part's one matrix, as mlx-lm's tied models do with their embedding."""
        (matrix,) = matrices_of(self.part)
        return self._marked("product", x, matrix.shape[0])

    def _marked(self, operation: str, x: mx.array, rows: int) -> mx.array:
        return markers.mark(operation, [x], (*x.shape[:-1], rows), self, x.dtype)
