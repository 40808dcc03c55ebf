"""Lowering a graph onto MLX's operations and the backend's products, as a list of calls to replay for each step."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from ...graph.interpreter import constant_value
from ...graph.nodes import QUANTIZED, VIEWS, Expression, Map, Node, Rope, Shape, UnlowerableError, ancestors
from ...runner.layout import CacheNodes
from ...support import host
from ..base import Planner
from ..plans import plan_cache
from .attention_layer import AttentionLayer, HeadLayout
from .compiling import fused_on_gpu
from .overlap import milestone_after
from .rope import MlxRope
from .step import Held, Step
from .tape import Tape

STEP = 0  # A program's first input is the `Step`.
_OPERATORS = {"Add": operator.add, "Subtract": operator.sub, "Multiply": operator.mul, "Divide": operator.truediv}


class StepProgram(Protocol):
    """The part of a graph between some inputs and some outputs, lowered."""

    def __call__(self, step: Step | None, *inputs: mx.array) -> list[mx.array]:
        """Add the program's operations to MLX's graph. Only one that uses caches, ids or positions needs a step."""

    def warm_up(self) -> None:
        """Compile and check any kernels of its own that one token needs."""


ProgramMaker = Callable[[Sequence[Node], Sequence[Node], CacheNodes | None], StepProgram]


def cast_as_map(node: Node) -> Node:
    """Rewrite a cast as a map whose function is named for the dtype, so that it fuses with its neighbours."""
    if node.operation == "cast":
        return replace(node, operation="map", setting=Map((node.dtype, 0)))
    return node


class TapeValue(NamedTuple):
    """A node's array on the tape. Its shape is `[tokens, *shape]`, and may be any reshape of the node's own."""

    number: int
    shape: Shape


class MlxProgram:
    """Runs the part of a graph between some inputs and some outputs. The method `_x` lowers the operation "x".

    A step pays Python's time for every call, so none is spent on a view that nothing needs. A reshape happens only
    where an operation wants another shape than its input has, and a map's broadcasts are left to MLX.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], caches: CacheNodes | None = None) -> None:
        self._caches = caches
        self._tape = Tape(input_count=1 + len(inputs))
        self._call = self._tape.call
        self._constants: set[Node] = set()
        self._values = {node: TapeValue(number, squeezed(node.shape)) for number, node in enumerate(inputs, 1)}
        self._reshaped: dict[TapeValue, int] = {}
        self._ropes: dict[tuple[Rope, str], MlxRope] = {}
        for node in self._in_order(inputs, outputs):
            self._lower(node)
        self._replay = self._tape.replayer([self._shaped(node, squeezed(node.shape)) for node in outputs])

    def __call__(self, step: Step | None, *inputs: mx.array) -> list[mx.array]:
        return self._replay(step, *inputs)

    def warm_up(self) -> None:
        """Do nothing, since it has no kernels of its own."""

    def _in_order(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
        return ancestors(outputs, inputs)[len(inputs) :]

    def _lower(self, node: Node) -> None:
        if node.operation == "constant" or (node.operation in VIEWS and node.inputs[0] in self._constants):
            self._constants.add(node)
        elif node.operation not in ("broadcast", "token", "position"):  # The nodes that read these lower them.
            self._values[node] = getattr(self, f"_{node.operation}")(node, *node.inputs)

    # What the operations' methods are built from.

    def _constant(self, node: Node, shape: Shape) -> mx.array:
        """The node's value in this shape, which has no axis for tokens."""
        values = mx.array(np.ascontiguousarray(constant_value(node), np.float32).reshape(shape))
        values = values.astype(getattr(mx, node.dtype))
        mx.eval(values)  # Another thread can't use an array that is still to be computed.
        return values

    def _value(self, node: Node) -> TapeValue:
        """The node on the tape. A constant or a broadcast gets a row for each token only when a reader asks here."""
        if node not in self._values:
            if node in self._constants:
                source = self._tape.constant(self._constant(node, node.shape))
            else:
                source = self._shaped(node.inputs[0], _with_rank(node.inputs[0].shape, len(node.shape)))
            rows = next(iter(self._values.values())).number  # Any value that has a row for each token will do.
            number = self._call(lambda x, rows: mx.broadcast_to(x, (len(rows), *node.shape)), source, rows)
            self._values[node] = TapeValue(number, node.shape)
        return self._values[node]

    def _shaped(self, node: Node, shape: Shape) -> int:
        """The tape's number for this node as `[tokens, *shape]`."""
        value = self._value(node)
        if value.shape == shape:
            return value.number
        wanted = TapeValue(value.number, shape)
        if wanted not in self._reshaped:
            self._reshaped[wanted] = self._call(mx.reshape, value.number, self._tape.constant((-1, *shape)))
        return self._reshaped[wanted]

    def _on_last_axes(self, function: Callable[..., mx.array], node: Node, *inputs: Node) -> TapeValue:
        """Lower an operation whose inputs and result have the same rank, and which counts axes from the last."""
        rank = max(len(squeezed(each.shape)) for each in (node, *inputs))
        arguments = [self._shaped(source, _with_rank(source.shape, rank)) for source in inputs]
        return TapeValue(self._call(function, *arguments), _with_rank(node.shape, rank))

    # Views.

    def _reshape(self, node: Node, x: Node) -> TapeValue:
        return self._value(x)

    def _transpose(self, node: Node, x: Node) -> TapeValue:
        moved = [axis for axis in node.setting if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self._value(x)
        axes = (0, *(axis + 1 for axis in node.setting))
        return TapeValue(self._call(lambda x: mx.transpose(x, axes), self._shaped(x, x.shape)), node.shape)

    def _slice(self, node: Node, x: Node) -> TapeValue:
        whole = slice(None)
        unsliced_axes = len(x.shape) - len(node.setting)
        every_axis = (*node.setting, *[whole] * unsliced_axes)
        rank = len(squeezed(x.shape))
        index = (whole, *every_axis[-rank:])  # The first axis is the tokens.
        return self._on_last_axes(operator.itemgetter(index), node, x)

    # Operations on each token's row.

    def _map(self, node: Node, *inputs: Node) -> TapeValue:
        setting: Map = node.setting
        shape = squeezed(inputs[0].shape)
        sources = [_before_broadcast(source) for source in inputs]
        if np.broadcast_shapes(*(_with_rank(source.shape, len(shape)) for source in sources)) != shape:
            sources = list(inputs)  # MLX's own broadcasting wouldn't reach the whole shape.
        operands = [self._map_operand(source, len(shape)) for source in sources]
        if isinstance(setting.expression, int):
            number = operands[setting.expression]
        else:
            number = self._call(_elementwise_function(setting.expression, len(operands)), *operands)
        if setting.reduction:
            axis = setting.axis - len(node.shape)
            number = self._call(functools.partial(getattr(mx, setting.reduction), axis=axis, keepdims=True), number)
        return TapeValue(number, _with_rank(node.shape, len(shape)))

    def _map_operand(self, node: Node, rank: int) -> int:
        shape = _with_rank(node.shape, rank)
        if node in self._constants:
            return self._tape.constant(self._constant(node, shape))
        return self._shaped(node, shape)

    def _rms_norm(self, node: Node, x: Node, weight: Node | None = None) -> TapeValue:
        if weight is not None and weight not in self._constants:
            raise UnlowerableError("a norm whose weights depend on the token")
        weights = None if weight is None else self._constant(weight, weight.shape)
        weights_number = self._tape.constant(weights)
        epsilon = self._tape.constant(node.setting)
        shape = self._value(x).shape
        if shape[-1] != x.shape[-1]:  # Any shape with the right last axis will do, and saves a reshape.
            shape = squeezed(x.shape)
        return TapeValue(self._call(mx.fast.rms_norm, self._shaped(x, shape), weights_number, epsilon), shape)

    def _softmax(self, node: Node, x: Node) -> TapeValue:
        return self._on_last_axes(functools.partial(mx.softmax, axis=-1, precise=True), node, x)

    def _argsort(self, node: Node, x: Node) -> TapeValue:
        return self._on_last_axes(mx.argsort, node, x)

    def _take(self, node: Node, x: Node, indices: Node) -> TapeValue:
        return self._on_last_axes(functools.partial(mx.take_along_axis, axis=-1), node, x, indices)

    def _concatenate(self, node: Node, *parts: Node) -> TapeValue:
        axis = node.setting - len(node.shape)
        return self._on_last_axes(lambda *parts: mx.concatenate(list(parts), axis), node, *parts)

    def _rope(self, node: Node, x: Node, position: Node) -> TapeValue:
        """The tokens are RoPE's batch, so that each can have any position."""
        key = (node.setting, node.dtype)
        if key not in self._ropes:
            self._ropes[key] = MlxRope(node.setting, getattr(mx, node.dtype))
        rotate = self._ropes[key].rotate
        shape = _as_heads(x.shape)

        def on_first_axis(step: Step, x: mx.array) -> mx.array:
            return rotate(x, step.positions, step.long_rope)

        def on_another_axis(step: Step, x: mx.array) -> mx.array:
            return rotate(x, step.positions_on_axis(node.setting), step.long_rope)

        function = on_another_axis if node.setting.axis else on_first_axis
        return TapeValue(self._call(function, STEP, self._shaped(x, shape)), shape)

    def _hadamard(self, node: Node, x: Node) -> TapeValue:
        shape = (math.prod(x.shape) // node.setting, node.setting)
        return TapeValue(self._call(mx.hadamard_transform, self._shaped(x, shape)), shape)

    # Operations with weights. All the tokens of a step share each one.

    def _lookup(self, node: Node, token: Node) -> TapeValue:
        rows_at = node.setting.rows_at
        dtype = getattr(mx, node.dtype)
        return TapeValue(self._call(lambda step: rows_at(step.ids(), dtype), STEP), node.shape[-1:])

    def _hidden_input(self, node: Node, token: Node) -> TapeValue:
        dtype = getattr(mx, node.dtype)
        return TapeValue(self._call(lambda step: step.hidden_input().astype(dtype), STEP), node.shape[-1:])

    def _product(self, node: Node, x: Node) -> TapeValue:
        planner: Planner = node.setting
        dtype = getattr(mx, x.dtype)
        plan = plan_cache(lambda shape: planner(shape, dtype))
        return self._on_last_axes(lambda x: plan(x.shape)(x), node, x)

    _block = _product

    def _per_head(self, node: Node, x: Node) -> TapeValue:
        return TapeValue(self._call(node.setting, self._shaped(x, x.shape[-2:])), node.shape[-2:])

    def _experts(self, node: Node, x: Node, chosen: Node) -> TapeValue:
        if math.prod(x.shape) != x.shape[-1]:
            raise UnlowerableError("experts on several rows of one token")
        number = self._call(node.setting.run, self._shaped(x, x.shape[-1:]), self._shaped(chosen, chosen.shape[-1:]))
        return TapeValue(number, node.shape[-2:])

    # Operations with a cache. The step decides how it takes its sequences.

    def _kv_append(self, node: Node, x: Node) -> TapeValue:
        """Append to the KV cache. The result is for the step's attention alone."""
        assert self._caches
        index = self._caches.kv_nodes.index(node)
        rows = self._shaped(x, _as_heads(x.shape))
        if node.dtype == QUANTIZED:
            return TapeValue(self._call(lambda step, rows: step.append_quantized_kv(index, rows), STEP, rows), ())
        return TapeValue(self._call(lambda step, rows: step.append_kv(index, rows), STEP, rows), ())

    def _kv_borrow(self, node: Node) -> TapeValue:
        borrow = Step.borrow_quantized_kv if node.dtype == QUANTIZED else Step.borrow_kv
        return TapeValue(self._call(borrow, STEP, self._tape.constant(node.setting)), ())

    def _after(self, node: Node, x: Node, *stored: Node) -> TapeValue:
        return self._value(x)

    def _previous(self, node: Node, x: Node) -> TapeValue:
        value = self._value(x)
        return TapeValue(self._call(Step.previous, STEP, value.number), value.shape)

    def _attention(self, node: Node, queries: Node, keys: Node, values: Node) -> TapeValue:
        layer = AttentionLayer(node.setting, HeadLayout.of(node))
        kv_nodes = self._caches.kv_nodes if self._caches else []
        is_midpoint = bool(kv_nodes) and kv_nodes[(len(kv_nodes) - 1) // 2] in (keys, values)

        def attend(step: Step, queries: mx.array, keys: Held, values: Held) -> mx.array:
            result = step.attend(layer, queries, keys, values)
            if is_midpoint:
                step.midpoint = milestone_after([result])
            return result

        query_heads = self._shaped(queries, _as_heads(queries.shape))
        cached_keys = self._values[keys].number
        cached_values = self._values[values].number
        number = self._call(attend, STEP, query_heads, cached_keys, cached_values)
        return TapeValue(number, _as_heads(node.shape))

    def _recurrence(self, node: Node, *inputs: Node) -> TapeValue:
        """The traced shapes start with a batch and a length of one."""
        assert self._caches
        index = self._caches.recurrent.index(node)
        arguments = [self._shaped(source, source.shape[2:]) for source in inputs]
        return TapeValue(self._call(Step.recur, STEP, self._tape.constant(index), *arguments), node.shape[2:])

    _convolution = _recurrence


def squeezed(shape: Shape) -> Shape:
    """Drop the leading axes of one, which stood for the batch and the length. The last axis always stays."""
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape or (1,)


def _with_rank(shape: Shape, rank: int) -> Shape:
    """Add or drop leading axes of one, so that the shape has this rank."""
    return ((1,) * rank + shape)[-rank:]


def _as_heads(shape: Shape) -> Shape:
    """`[heads, 1, size]`, in which the 1 is the length that RoPE and attention expect."""
    return (math.prod(shape[:-1]), 1, shape[-1])


def _before_broadcast(node: Node) -> Node:
    while node.operation == "broadcast":
        node = node.inputs[0]
    return node


def _elementwise_function(expression: Expression, input_count: int) -> Callable[..., mx.array]:
    assert isinstance(expression, tuple)
    name, *arguments = expression
    if arguments == list(range(input_count)):  # One function of the inputs has nothing to fuse.
        return _function_named(name)
    return fused_on_gpu(_evaluator(expression), host.current.gpu_is_default())


@functools.cache
def _function_named(name: str) -> Callable[..., mx.array]:
    found = _OPERATORS.get(name) or getattr(mx, name.lower())
    return operator.methodcaller("astype", found) if isinstance(found, mx.Dtype) else found


@functools.cache
def _evaluator(expression: Expression) -> Callable[..., mx.array]:
    """All the layers share one function for each expression, so that MLX compiles it once."""
    if isinstance(expression, int):
        return lambda *inputs: inputs[expression]
    function = _function_named(expression[0])
    arguments = [_evaluator(argument) for argument in expression[1:]]
    return lambda *inputs: function(*(argument(*inputs) for argument in arguments))
