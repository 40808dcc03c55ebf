"""Turning one call of a model into a graph. This is the only module that knows MLX's export API.

MLX hands over its primitives. Whatever holds weights or state calls `mark` instead of working: an empty Metal kernel,
which is never run, stands for it among them.
"""

import contextlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .interpreter import FUNCTIONS, constant_value
from .nodes import VIEWS, Attention, Map, Node, Shape, UnlowerableError

Forward = Callable[[mx.array, list[Any]], mx.array]  # from ids and a cache for each layer to logits

_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")
_IDENTITIES = ("StopGradient", "Contiguous", "Copy", "Full", "AsType")
_REDUCTIONS = {2: "sum", 5: "max"}  # by MLX's numbers for them
_patching = threading.Lock()


class _Thread(threading.local):
    markers: list[tuple[str, Any]] | None = None  # while this thread traces


_thread = _Thread()


def is_tracing() -> bool:
    return _thread.markers is not None


def mark(operation: str, inputs: Sequence[mx.array], shape: Shape, setting: Any = None) -> mx.array:
    assert _thread.markers is not None
    names, one = [f"input{index}" for index in range(len(inputs))], (1, 1, 1)
    kernel: Any = mx.fast.metal_kernel(f"marker{len(_thread.markers)}_", names, ["output"], source="")
    _thread.markers.append((operation, setting))
    return kernel(inputs=inputs, output_shapes=[shape], output_dtypes=[mx.float32], grid=one, threadgroup=one)[0]


class _Mask(NamedTuple):
    window: int | None


class _MarkedCache:
    """As much of mlx-lm's cache as a model uses. The offset is traced, since a number would become a constant."""

    def __init__(self, layer: int, position: mx.array) -> None:
        self.layer, self.offset = layer, position

    def make_mask(self, length: int, window_size: int | None = None, return_array: bool = False) -> _Mask:
        return _Mask(window_size)

    def update_and_fetch(self, *keys_and_values: mx.array) -> list[mx.array]:
        return [mark("store", [row], row.shape, (self.layer, part)) for part, row in enumerate(keys_and_values)]


def _attention(q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: Any = None) -> mx.array:
    if not isinstance(mask, _Mask) or sinks is not None:
        raise UnlowerableError("attention with sinks, or with a mask of its own")
    return mark("attention", [q, k, v], (*q.shape[:-1], v.shape[-1]), Attention(scale, mask.window))


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    """Spelled out, since on a GPU it would arrive as one primitive."""
    normed = x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) * (1 / x.shape[-1]) + eps)
    return normed if weight is None else normed * weight


@contextlib.contextmanager
def _replaced(owner: Any, name: str, while_tracing: Callable[..., Any]) -> Iterator[None]:
    """The patch is the whole process's, so other threads are passed through."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (while_tracing if is_tracing() else original)(*args, **options))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _exported(forward: Forward, layers: int, shape: Shape) -> tuple[list[Any], list[tuple[str, Any]]]:
    def call(ids: mx.array, position: mx.array) -> mx.array:
        return forward(ids, [_MarkedCache(layer, position) for layer in range(layers)])

    records: list[Any] = []
    markers: list[tuple[str, Any]] = []
    with (
        _patching,
        _replaced(mx.fast, "scaled_dot_product_attention", _attention),
        _replaced(mx.fast, "rms_norm", _rms_norm),
    ):
        _thread.markers = markers
        try:
            mx.export_function(records.append, call, mx.zeros(shape, mx.uint32), mx.array(0))
        except UnlowerableError:
            raise
        except Exception as error:  # A user's module may do anything, such as look at its input's values.
            raise UnlowerableError(f"a step that can't be traced ({type(error).__name__}: {error})") from error
        finally:
            _thread.markers = None
    return records, markers


def trace(forward: Forward, layers: int, doubtful: bool = False) -> Node:
    """The logits of one token. If `doubtful`, the model may hold code that treats several tokens otherwise."""
    records, markers = _exported(forward, layers, (1, 1))
    output = _Reader(records, markers).output
    if doubtful:
        ignored = (*_RESHAPES, *_IDENTITIES, "Broadcast", "Transpose")
        one, several = (
            [record["name"] for record in found if record["type"] == "primitive" and record["name"] not in ignored]
            for found in (records, _exported(forward, layers, (2, 3))[0])
        )
        if one != several:
            differing = next((b for a, b in zip(one, several, strict=False) if a != b), "a step")
            raise UnlowerableError(f"{differing} across tokens")
    return output


class _Reader:
    """From the export's records to nodes."""

    def __init__(self, records: list[Any], markers: list[tuple[str, Any]]) -> None:
        header = {record["type"]: record.get(record["type"]) for record in records}
        (token, *_), (position, *_) = header["inputs"]
        self._markers, self._fixed = markers, set[Node]()  # Fixed nodes depend on no input.
        nodes = {token: Node("token", (), (1, 1)), position: Node("position", (), ())}
        nodes |= {name: self._constant(np.array(values.astype(mx.float32))) for name, values in header["constants"]}
        for record in (record for record in records if record["type"] == "primitive"):
            inputs, outputs = tuple(nodes[name] for name, *_ in record["inputs"]), record["outputs"]
            results = self._translated(record["name"], inputs, record["arguments"], outputs)
            nodes |= {name: node for (name, *_), node in zip(outputs, results, strict=True)}
        self.output = nodes[header["outputs"][0][0]]

    def _constant(self, values: np.ndarray) -> Node:
        self._fixed.add(node := Node("constant", (), values.shape, values))
        return node

    def _node(self, operation: str, inputs: tuple[Node, ...], shape: Shape, setting: Any = None) -> Node:
        # Stored keys stand for a whole history, and ids and positions aren't numbers in a row.
        special = [source.operation for source in inputs if source.operation in ("store", "token", "position")]
        if special != {"attention": ["store"] * 2, "lookup": ["token"], "rope": ["position"]}.get(operation, []):
            raise UnlowerableError(f"{operation} with an unusual use of ids, positions or the cache")
        node = Node(operation, inputs, tuple(shape), setting)
        if operation in (*VIEWS, "map", "concatenate") and self._fixed.issuperset(inputs):
            self._fixed.add(node)
            return node if operation in VIEWS else self._constant(constant_value(node).astype(np.float32))
        return node

    def _map(self, name: str, *inputs: Node) -> Node:
        return self._node("map", inputs, inputs[0].shape, Map((name, *range(len(inputs)))))

    def _reduced(self, kind: str, x: Node, axis: int) -> Node:
        return self._node("map", (x,), (*x.shape[:axis], 1, *x.shape[axis + 1 :]), Map(0, kind, axis))

    def _translated(self, name: str, inputs: tuple[Node, ...], arguments: list[Any], outputs: list[Any]) -> list[Node]:
        x, (_, shape, dtype), last = inputs[0] if inputs else None, outputs[0], len(outputs[0][1]) - 1
        if name == "CustomKernel" and (number := re.search(r"marker(\d+)_", arguments[0])):
            operation, setting = self._markers[int(number[1])]
            return [self._node(operation, inputs, shape, setting)]
        if x is None or (name == "AsType" and not mx.issubdtype(dtype, mx.floating)):
            raise UnlowerableError(f"the operation {name}")
        if name in _IDENTITIES:  # Everything is float32, which holds an index exactly.
            return [x]
        if name in _RESHAPES or name == "Broadcast":
            return [self._node("broadcast" if name == "Broadcast" else "reshape", inputs, shape, shape)]
        if name == "Transpose":
            return [self._node("transpose", inputs, shape, tuple(arguments[0]))]
        if name == "Slice" and min(arguments[2]) > 0:
            return [self._node("slice", inputs, shape, tuple(map(slice, *arguments)))]
        if name == "Split":
            (cuts, axis), whole = arguments, (slice(None),)
            spans = map(slice, (0, *cuts), (*cuts, None))
            return [
                self._node("slice", inputs, out[1], whole * axis + (s,)) for s, out in zip(spans, outputs, strict=True)
            ]
        if name == "Concatenate":
            return [self._node("concatenate", inputs, shape, arguments[0])]
        if name in FUNCTIONS and mx.issubdtype(dtype, mx.floating):
            return [self._map("Rsqrt" if name == "Sqrt" and arguments[0] else name, *inputs)]
        if name == "Reduce" and arguments[0] in _REDUCTIONS:
            for axis in (axis for axis in arguments[1] if x.shape[axis] > 1):
                x = self._reduced(_REDUCTIONS[arguments[0]], x, axis)
            return [x]
        if name == "Softmax":
            spread = lambda row: self._node("broadcast", (row,), shape, shape)  # noqa: E731
            powers = self._map("Exp", self._map("Subtract", x, spread(self._reduced("max", x, last))))
            return [self._map("Divide", powers, spread(self._reduced("sum", powers, last)))]
        if name in ("ArgPartition", "ArgSort", "GatherAxis") and arguments[-1] == last and math.prod(shape[:-1]) == 1:
            return [self._node("take" if name == "GatherAxis" else "argsort", inputs, shape)]
        raise UnlowerableError(f"the operation {name}")
