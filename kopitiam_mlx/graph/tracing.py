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
from .nodes import VIEWS, Attention, Map, Memory, Node, Shape, UnlowerableError

Forward = Callable[[mx.array, list[Any]], mx.array]  # from ids and a cache for each layer to logits

_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")
_IDENTITIES = ("StopGradient", "Contiguous", "Copy", "Full", "AsType")
_REDUCTIONS = {2: "sum", 5: "max"}  # by MLX's numbers for them
_SPECIAL_INPUTS = {"attention": ["store"] * 2, "lookup": ["token"], "carried": ["token"], "rope": ["position"]}
_patching = threading.Lock()


class _Thread(threading.local):
    markers: list[tuple[str, Any]] | None = None  # while this thread traces
    place = 0, 0  # the layer and slot of the recurrent array that was last read
    unmarked_writes = 0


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


class _MarkedArrays:
    """The same for a recurrent layer's cache. It looks empty, and its markers stand for what it would hold."""

    lengths = None

    def __init__(self, layer: int) -> None:
        self.layer = layer

    def __getitem__(self, slot: int) -> None:
        _thread.place = self.layer, slot

    def __setitem__(self, slot: int, value: Any) -> None:
        _thread.unmarked_writes += 1

    def make_mask(self, length: int) -> None: ...

    def advance(self, length: int) -> None: ...


def _memory(shape: Shape) -> Memory:
    _thread.unmarked_writes -= 1
    return Memory(*_thread.place, shape)


def convolution(x: mx.array, taps: np.ndarray) -> mx.array:
    """x: `[batch, earlier rows and then the tokens, channels]`. taps: `[rows, channels]`."""
    earlier, (batch, rows, channels) = len(taps) - 1, x.shape
    return mark("convolution", [x], (batch, rows - earlier, channels), (_memory((earlier, channels)), taps))


def recurrence(queries: mx.array, keys: mx.array, values: mx.array, *decay_and_rate: mx.array) -> mx.array:
    memory = _memory((*values.shape[2:], keys.shape[-1]))
    return mark("recurrence", [queries, keys, values, *decay_and_rate], values.shape, (memory,))


def attention(queries: mx.array, keys: mx.array, values: mx.array, setting: Attention) -> mx.array:
    return mark("attention", [queries, keys, values], (*queries.shape[:-1], values.shape[-1]), setting)


def _attention(q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: Any = None) -> mx.array:
    if not isinstance(mask, _Mask):
        raise UnlowerableError("attention with a mask of its own")
    sinks = None if sinks is None else np.array(sinks.astype(mx.float32))
    return attention(q, k, v, Attention(scale, mask.window, sinks=sinks))


def _rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    """Spelled out, since on a GPU it would arrive as one primitive."""
    normed = x * mx.rsqrt(mx.square(x).sum(axis=-1, keepdims=True) * (1 / x.shape[-1]) + eps)
    return normed if weight is None else normed * weight


@contextlib.contextmanager
def replaced(owner: Any, name: str, while_tracing: Callable[..., Any]) -> Iterator[None]:
    """The patch is the whole process's, so other threads are passed through."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (while_tracing if is_tracing() else original)(*args, **options))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _exported(forward: Forward, recurrent: Sequence[bool], shape: Shape) -> tuple[list[Any], list[tuple[str, Any]]]:
    def call(ids: mx.array, position: mx.array) -> mx.array:
        return forward(
            ids, [_MarkedArrays(i) if kind else _MarkedCache(i, position) for i, kind in enumerate(recurrent)]
        )

    records: list[Any] = []
    markers: list[tuple[str, Any]] = []
    with (
        _patching,
        replaced(mx.fast, "scaled_dot_product_attention", _attention),
        replaced(mx.fast, "rms_norm", _rms_norm),
    ):
        _thread.markers, _thread.unmarked_writes = markers, 0
        try:
            mx.export_function(records.append, call, mx.zeros(shape, mx.uint32), mx.array(0))
        except UnlowerableError:
            raise
        except Exception as error:  # A user's module may do anything, such as look at its input's values.
            raise UnlowerableError(f"a step that can't be traced ({type(error).__name__}: {error})") from error
        finally:
            _thread.markers = None
    if _thread.unmarked_writes:  # It would trace cleanly, as a first token for ever.
        raise UnlowerableError("a recurrent layer of an unknown kind")
    return records, markers


def trace(forward: Forward, recurrent: Sequence[bool], doubtful: bool = False) -> Node:
    """The logits of one token. `recurrent` has an entry for each cache.

    If `doubtful`, the model may hold code that treats several tokens otherwise.
    """
    records, markers = _exported(forward, recurrent, (1, 1))
    output = _Reader(records, markers).output
    if doubtful:
        ignored = (*_RESHAPES, *_IDENTITIES, "Broadcast", "Transpose")
        one, several = (
            [record["name"] for record in found if record["type"] == "primitive" and record["name"] not in ignored]
            for found in (records, _exported(forward, recurrent, (2, 3))[0])
        )
        if one != several:
            differing = next((b for a, b in zip(one, several, strict=False) if a != b), "a step")
            raise UnlowerableError(f"{differing} across tokens")
    return output


def _is_float(dtype: mx.Dtype) -> bool:
    return mx.issubdtype(dtype, mx.floating)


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
            if record["name"] == "AsType" and _is_float(record["inputs"][0][2]) and not _is_float(outputs[0][2]):
                raise UnlowerableError("the operation AsType, to whole numbers")
            results = self._translated(record["name"], inputs, record["arguments"], outputs)
            nodes |= {name: node for (name, *_), node in zip(outputs, results, strict=True)}
        self.output = nodes[header["outputs"][0][0]]

    def _constant(self, values: np.ndarray) -> Node:
        self._fixed.add(node := Node("constant", (), values.shape, values))
        return node

    def _node(self, operation: str, inputs: tuple[Node, ...], shape: Shape, setting: Any = None) -> Node:
        # Stored keys stand for a whole history, and ids and positions aren't numbers in a row.
        special = [source.operation for source in inputs if source.operation in ("store", "token", "position")]
        if special != _SPECIAL_INPUTS.get(operation, []):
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

    def _power(self, x: Node, exponent: float) -> Node:
        if exponent not in (2, 3):
            raise UnlowerableError(f"a power of {exponent:g}")
        return self._map("Square", x) if exponent == 2 else self._map("Multiply", self._map("Square", x), x)

    def _translated(self, name: str, inputs: tuple[Node, ...], arguments: list[Any], outputs: list[Any]) -> list[Node]:
        x, (_, shape, dtype), last = inputs[0] if inputs else None, outputs[0], len(outputs[0][1]) - 1
        if name == "CustomKernel" and (number := re.search(r"marker(\d+)_", arguments[0])):
            operation, setting = self._markers[int(number[1])]
            if operation == "convolution":  # The model has put an empty history before the token's row.
                if inputs[0].operation != "concatenate" or inputs[0].inputs[0] not in self._fixed:
                    raise UnlowerableError("a convolution with an unusual history")
                inputs = inputs[0].inputs[1:]
            return [self._node(operation, inputs, shape, setting)]
        if x is None:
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
        if name in FUNCTIONS and _is_float(dtype):
            return [self._map("Rsqrt" if name == "Sqrt" and arguments[0] else name, *inputs)]
        if name == "Power" and inputs[1] in self._fixed and len(powers := np.unique(constant_value(inputs[1]))) == 1:
            return [self._power(x, powers[0])]
        if name == "Gather" and len(x.shape) == 1 and math.prod(shape) == math.prod(inputs[1].shape):
            indices = self._node("reshape", inputs[1:], (math.prod(shape),), (math.prod(shape),))
            return [self._node("reshape", (self._node("take", (x, indices), indices.shape),), shape, shape)]
        if name == "Reduce" and arguments[0] in _REDUCTIONS:
            for axis in (axis for axis in arguments[1] if x.shape[axis] > 1):
                x = self._reduced(_REDUCTIONS[arguments[0]], x, axis)
            return [x]
        if name == "Softmax":
            spread = lambda row: self._node("broadcast", (row,), shape, shape)  # noqa: E731
            shares = self._map("Exp", self._map("Subtract", x, spread(self._reduced("max", x, last))))
            return [self._map("Divide", shares, spread(self._reduced("sum", shares, last)))]
        if name in ("ArgPartition", "ArgSort", "GatherAxis") and arguments[-1] == last:
            return [self._node("take" if name == "GatherAxis" else "argsort", inputs, shape)]
        raise UnlowerableError(f"the operation {name}")
