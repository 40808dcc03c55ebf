"""Translating the primitives that MLX exports into the graph's nodes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .interpreter import FUNCTIONS, constant_value
from .markers import Marker, Recording
from .nodes import VIEWS, Node, Shape, UnlowerableError
from .rewriting import elementwise, reduced

ExportRecord = dict[str, Any]  # what `mx.export_function` passes to its callback

RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")
IDENTITIES = ("StopGradient", "Contiguous", "Copy", "Full")
_REDUCTIONS = {2: "sum", 5: "max"}  # by MLX's numbers for them
_FOLDED = ("map", "cast", "concatenate")  # On constants, these are computed as the graph is read.
# Cached keys and values, ids and positions aren't ordinary rows of numbers. Only these operations may take them.
_SPECIAL_INPUTS = {
    "attention": ["kv_append", "kv_append"],
    "lookup": ["token"],
    "hidden_input": ["token"],
    "rope": ["position"],
}


class _ExportedArray(NamedTuple):
    name: str
    shape: Shape
    dtype: mx.Dtype

    @property
    def is_float(self) -> bool:
        return mx.issubdtype(self.dtype, mx.floating)


class Translation(NamedTuple):
    """The nodes of an exported function's results."""

    outputs: list[Node]
    layer_outputs: tuple[Node, ...]


def translated(records: list[ExportRecord], recording: Recording, arguments: Sequence[Node]) -> Translation:
    """Translate an exported function, whose arguments these nodes stand for."""
    header: dict[str, Any] = {record["type"]: record.get(record["type"]) for record in records}
    translator = _Translator(recording)
    nodes = {_ExportedArray(*fields).name: node for fields, node in zip(header["inputs"], arguments, strict=True)}
    for name, values in header["constants"]:
        nodes[name] = translator.constant(np.array(values.astype(mx.float32)), _name_of(values.dtype))
    for record in records:
        if record["type"] == "primitive":
            inputs = tuple(nodes[_ExportedArray(*fields).name] for fields in record["inputs"])
            outputs = [_ExportedArray(*fields) for fields in record["outputs"]]
            results = translator.translate(record["name"], inputs, record["arguments"], outputs)
            nodes.update(zip((output.name for output in outputs), results, strict=True))
    results = [nodes[_ExportedArray(*fields).name] for fields in header["outputs"]]
    return Translation(results, tuple(translator.layer_outputs))


def _name_of(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _is_orthonormal(size: int, scale: float) -> bool:
    return size.bit_count() == 1 and math.isclose(scale, size**-0.5, rel_tol=1e-6)


class _Translator:
    def __init__(self, recording: Recording) -> None:
        self.layer_outputs: list[Node] = []
        self._recording = recording
        self._constants: set[Node] = set()  # nodes that depend on no input

    def constant(self, values: np.ndarray, dtype: str) -> Node:
        node = Node("constant", (), values.shape, values, dtype)
        self._constants.add(node)
        return node

    def translate(
        self, name: str, inputs: tuple[Node, ...], arguments: list[Any], outputs: list[_ExportedArray]
    ) -> list[Node]:
        """A node for each of the primitive's outputs."""
        if name == "Split":
            cuts, axis = arguments
            spans = map(slice, (0, *cuts), (*cuts, None))
            earlier_axes = (slice(None),) * axis
            return [
                self._node("slice", inputs, output, (*earlier_axes, span))
                for span, output in zip(spans, outputs, strict=True)
            ]
        marker = self._recording.marker_named(arguments[0]) if name == "CustomKernel" else None
        if marker:
            return [self._marked(marker, inputs, outputs[0])]
        node = self._primitive(name, inputs, arguments, outputs[0]) if inputs else None
        if node is None:
            raise UnlowerableError(f"the operation {name}")
        return [node]

    def _marked(self, marker: Marker, inputs: tuple[Node, ...], output: _ExportedArray) -> Node:
        if marker.operation == "layer_output":
            self.layer_outputs.append(inputs[0])
            return inputs[0]
        if marker.operation == "convolution":  # The model has put an empty history before the token's row.
            (rows,) = inputs
            if rows.operation != "concatenate" or rows.inputs[0] not in self._constants:
                raise UnlowerableError("a convolution with an unusual history")
            inputs = rows.inputs[1:]
        return self._node(marker.operation, inputs, output, marker.setting)

    def _primitive(
        self, name: str, inputs: tuple[Node, ...], arguments: list[Any], output: _ExportedArray
    ) -> Node | None:
        x = inputs[0]
        last_axis = len(output.shape) - 1
        match name:
            case _ if name in IDENTITIES:
                return x
            case _ if name in RESHAPES:
                return self._node("reshape", inputs, output, output.shape)
            case "Broadcast":
                return self._node("broadcast", inputs, output, output.shape)
            case "Transpose":
                return self._node("transpose", inputs, output, tuple(arguments[0]))
            case "Slice" if min(arguments[2]) > 0:  # Its arguments are the starts, the stops and the strides.
                return self._node("slice", inputs, output, tuple(map(slice, *arguments)))
            case "Concatenate":
                return self._node("concatenate", inputs, output, arguments[0])
            case "AsType" if x.dtype == _name_of(output.dtype):  # This is how MLX copies an array.
                return x
            case "AsType" if "float" in x.dtype and not output.is_float:
                raise UnlowerableError("the operation AsType, to whole numbers")
            case "AsType":
                return self._node("cast", inputs, output)
            case "Sqrt" if arguments[0]:  # Its argument asks for the reciprocal.
                return self._checked(elementwise("Rsqrt", x))
            case _ if name in FUNCTIONS and output.is_float:
                return self._checked(elementwise(name, *inputs))
            case "Power" if inputs[1] in self._constants:
                return self._power(x, np.unique(constant_value(inputs[1])).tolist())
            case "Reduce" if arguments[0] in _REDUCTIONS:
                for axis in arguments[1]:
                    if x.shape[axis] > 1:
                        x = self._checked(reduced(_REDUCTIONS[arguments[0]], x, axis))
                return x
            case "Hadamard" if _is_orthonormal(x.shape[-1], scale=arguments[0]):
                return self._node("hadamard", inputs, output, x.shape[-1])
            case "Softmax":
                return self._node("softmax", inputs, output)
            case "ArgPartition" | "ArgSort" if arguments[-1] == last_axis:
                return self._node("argsort", inputs, output)
            case "GatherAxis" if arguments[-1] == last_axis:
                return self._node("take", inputs, output)
            case "Gather" if len(x.shape) == 1 and math.prod(output.shape) == math.prod(inputs[1].shape):
                return self._table_lookup(x, inputs[1], output)
        return None

    def _power(self, x: Node, exponents: list[float]) -> Node:
        square = self._checked(elementwise("Square", x))
        if exponents == [2]:
            return square
        if exponents == [3]:
            return self._checked(elementwise("Multiply", square, x))
        raise UnlowerableError(f"a power of {exponents[-1]:g}")

    def _table_lookup(self, table: Node, indices: Node, output: _ExportedArray) -> Node:
        flat_shape = (math.prod(output.shape),)
        flat_indices = self._checked(Node("reshape", (indices,), flat_shape, flat_shape, indices.dtype))
        taken = self._checked(Node("take", (table, flat_indices), flat_shape, dtype=table.dtype))
        return self._node("reshape", (taken,), output, output.shape)

    def _node(self, operation: str, inputs: tuple[Node, ...], output: _ExportedArray, setting: Any = None) -> Node:
        return self._checked(Node(operation, inputs, tuple(output.shape), setting, _name_of(output.dtype)))

    def _checked(self, node: Node) -> Node:
        """Refuse a node that misuses a special input, and fold one whose inputs are all constants."""
        special = [source.operation for source in node.inputs if source.operation in ("kv_append", "token", "position")]
        if special != _SPECIAL_INPUTS.get(node.operation, []):
            raise UnlowerableError(f"{node.operation} with an unusual use of ids, positions or the cache")
        if self._constants.issuperset(node.inputs):
            if node.operation in _FOLDED:
                return self.constant(constant_value(node).astype(np.float32), node.dtype)
            if node.operation in VIEWS:
                self._constants.add(node)
        return node
