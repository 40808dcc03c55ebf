"""Rewriting a graph: joining elementwise nodes, and parting the work that every token needs from the rest."""

import itertools
import math
from collections import Counter
from dataclasses import replace

from .nodes import STATEFUL, VIEWS, Expression, Node, ancestors

MOST_INPUTS = 6  # of one fused node


def fused(output: Node) -> Node:
    """An elementwise node with one reader becomes a part of that reader's expression."""
    nodes = ancestors([output])
    readers = Counter(source for node in nodes for source in set(node.inputs))
    new: dict[Node, Node] = {}
    for node in nodes:
        if node.operation != "map":
            new[node] = replace(node, inputs=tuple(new[source] for source in node.inputs))
            continue
        inputs: dict[Node, int] = {}
        arguments: list[Expression] = []
        for index, source in enumerate(node.inputs):
            inner, room = new[source], MOST_INPUTS - len(inputs) - (len(node.inputs) - index - 1)
            joins = inner.operation == "map" and not inner.setting.reduction and readers[source] == 1
            parts, expression = (
                (inner.inputs, inner.setting.expression) if joins and len(inner.inputs) <= room else ((inner,), 0)
            )
            arguments.append(_substituted(expression, [inputs.setdefault(part, len(inputs)) for part in parts]))
        setting = node.setting._replace(expression=_substituted(node.setting.expression, arguments))
        new[node] = Node("map", tuple(inputs), node.shape, setting)
    return new[output]


def _substituted(expression: Expression, arguments: list[Expression] | list[int]) -> Expression:
    if isinstance(expression, int):
        return arguments[expression]
    return (expression[0], *(_substituted(argument, arguments) for argument in expression[1:]))


def body_and_head(output: Node) -> tuple[Node, Node]:
    """The body ends with the last use of state, and gives one flat row. The head takes that row as its `input`.

    Later tokens need only the body, so the head is run just for those whose logits are wanted.
    """
    nodes = ancestors([output])
    body = set(ancestors(node for node in nodes if node.operation in (*STATEFUL, "lookup", "rope")))
    for node in nodes:  # Constants, and views of them, are free to both.
        if node.operation == "constant" or (node.operation in VIEWS and node.inputs[0] not in body):
            body.discard(node)
    later = [node for node in nodes if node not in body]
    carried = list(dict.fromkeys(n for n in (*(s for node in later for s in node.inputs), output) if n in body))
    sizes = [math.prod(node.shape) for node in carried]
    flat = tuple(Node("reshape", (node,), (size,), (size,)) for node, size in zip(carried, sizes, strict=True))
    row, new = Node("input", (), (sum(sizes),)), {}
    for node, size, end in zip(carried, sizes, itertools.accumulate(sizes), strict=True):
        part = Node("slice", (row,), (size,), (slice(end - size, end),))
        new[node] = Node("reshape", (part,), node.shape, node.shape)
    for node in later:
        new[node] = replace(node, inputs=tuple(new[source] for source in node.inputs))
    return Node("concatenate", flat, row.shape, 0), new[output]


def from_node(output: Node, start: Node) -> Node:
    """The graph with one of its nodes as the `input`."""
    row = Node("input", (), (math.prod(start.shape),))
    new = {start: Node("reshape", (row,), start.shape, start.shape)}
    for node in ancestors([output]):
        if node not in new:
            new[node] = replace(node, inputs=tuple(new[source] for source in node.inputs))
    return new[output]
