"""Rewriting a graph for a lowering: replacing nodes, spelling out compound ones, and cutting off its head."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from .nodes import RECURRENT, STATEFUL, VIEWS, Map, Node, ancestors


def rewritten(outputs: Sequence[Node], rewrite: Callable[[Node], Node]) -> list[Node]:
    """The outputs of a graph in which `rewrite` has replaced each node. It sees inputs that are already replaced."""
    new: dict[Node, Node] = {}
    for node in ancestors(outputs):
        inputs = tuple(new[source] for source in node.inputs)
        new[node] = rewrite(replace(node, inputs=inputs))
    return [new[output] for output in outputs]


def elementwise(function: str, *inputs: Node) -> Node:
    """A node that applies one of the interpreter's `FUNCTIONS` to inputs of one shape."""
    first = inputs[0]
    return Node("map", inputs, first.shape, Map((function, *range(len(inputs)))), first.dtype)


def reduced(reduction: str, x: Node, axis: int) -> Node:
    """A node that takes the "sum" or the "max" along an axis, and keeps the axis."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return Node("map", (x,), shape, Map(0, reduction, axis), x.dtype)


def as_float32_maps(node: Node) -> Node:
    """Rewrite a node for a lowering that has only float32 maps: drop casts, and spell out norms and softmax."""
    match node.operation:
        case "cast":  # float32 holds an index exactly.
            return node.inputs[0]
        case "rms_norm":
            return _spelled_rms_norm(node.setting, *node.inputs)
        case "softmax":
            return _spelled_softmax(*node.inputs)
    return node


def _spelled_rms_norm(epsilon: float, x: Node, weight: Node | None = None) -> Node:
    sum_of_squares = reduced("sum", elementwise("Square", x), len(x.shape) - 1)
    mean_square = elementwise("Multiply", sum_of_squares, _number(1 / x.shape[-1], like=sum_of_squares))
    factor = elementwise("Rsqrt", elementwise("Add", mean_square, _number(epsilon, like=mean_square)))
    normed = elementwise("Multiply", x, _broadcast(factor, like=x))
    return normed if weight is None else elementwise("Multiply", normed, _broadcast(weight, like=x))


def _spelled_softmax(x: Node) -> Node:
    last_axis = len(x.shape) - 1
    peak = _broadcast(reduced("max", x, last_axis), like=x)
    weights = elementwise("Exp", elementwise("Subtract", x, peak))
    return elementwise("Divide", weights, _broadcast(reduced("sum", weights, last_axis), like=x))


def _number(value: float, like: Node) -> Node:
    return _broadcast(Node("constant", (), (), np.array(value, np.float32)), like)


def _broadcast(x: Node, like: Node) -> Node:
    return Node("broadcast", (x,), like.shape, like.shape, x.dtype)


def cache_sources(outputs: Sequence[Node]) -> set[Node]:
    """The nodes that write to a sequence's cache, and all that they need. A token with no wanted output needs no more.

    That leaves out the last layer's queries and attention, and the whole of any last layers that share earlier keys.
    """
    writers = (node for node in ancestors(outputs) if node.operation in ("kv_append", *RECURRENT))
    return set(ancestors(writers))


def body_outputs(outputs: Sequence[Node]) -> list[Node]:
    """The values that pass from a graph's body to its head.

    The body ends with the last use of a cache, and every token has to run through it. The head is all that follows,
    and runs only for the tokens whose outputs are wanted.
    """
    nodes = ancestors(outputs)
    body = set(ancestors(node for node in nodes if node.operation in (*STATEFUL, "lookup", "hidden_input", "rope")))
    for node in nodes:  # Constants, and views of them, are free to both parts.
        if node.operation == "constant" or (node.operation in VIEWS and node.inputs[0] not in body):
            body.discard(node)
    read_by_head = [source for node in nodes if node not in body for source in node.inputs]
    return list(dict.fromkeys(node for node in (*read_by_head, *outputs) if node in body))
