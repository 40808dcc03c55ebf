"""Cutting a graph between two layers, so that each side can run on another machine.

All that crosses a cut becomes one float32 row for each token: the "logits" of one side, and the other's hidden input.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from .nodes import VIEWS, Graph, Node, ancestors


def nodes_before(graph: Graph, layer: int) -> list[Node]:
    """All that runs before this layer starts. The final norm counts as a part of the last layer."""
    if layer == 0:
        return []
    return ancestors([graph.final_hidden if layer == len(graph.layer_outputs) else graph.layer_outputs[layer - 1]])


def crossing(graph: Graph, layer: int) -> list[Node]:
    """The values that this layer and later ones need from earlier ones. Usually there is only the hidden state."""
    earlier = set(nodes_before(graph, layer))
    needed = (source for node in ancestors([graph.logits]) if node not in earlier for source in node.inputs)
    return [node for node in dict.fromkeys(needed) if node in earlier and not _is_known_everywhere(node)]


def can_cut_before(graph: Graph, layer: int) -> bool:
    """Whether no layer from this one on reads an earlier layer's KV cache."""
    return all(node.operation != "kv_append" for node in crossing(graph, layer))


def layers_of(graph: Graph, layers: range) -> Graph:
    """The graph of only these layers. The first layer comes with the embedding."""
    return _between(crossing(graph, layers.start), _as_one_row(crossing(graph, layers.stop)))


def output_layer_of(graph: Graph) -> Graph:
    """The graph of all that follows the last layer."""
    return _between(crossing(graph, len(graph.layer_outputs)), graph.logits)


def _is_known_everywhere(node: Node) -> bool:
    if node.operation in VIEWS:
        return _is_known_everywhere(node.inputs[0])
    return node.operation in ("constant", "token", "position")


def _as_one_row(nodes: Sequence[Node]) -> Node:
    parts = []
    for node in nodes:
        shape = (math.prod(node.shape),)
        flat = Node("reshape", (node,), shape, shape, node.dtype)
        parts.append(Node("cast", (flat,), shape))
    return Node("concatenate", tuple(parts), (sum(part.shape[0] for part in parts),), 0)


def _between(given: Sequence[Node], output: Node) -> Graph:
    """The graph of an output, in which the `given` nodes come side by side as the hidden input."""
    token = Node("token", (), (1, 1), dtype="uint32")
    row = Node("hidden_input", (token,), _as_one_row(given).shape)
    new: dict[Node, Node] = {}
    start = 0
    for node in given:
        size = math.prod(node.shape)
        part = Node("slice", (row,), (size,), (slice(start, start + size),))
        cast = Node("cast", (part,), (size,), dtype=node.dtype)
        new[node] = Node("reshape", (cast,), node.shape, node.shape, node.dtype)
        start += size
    for node in ancestors([output], given):
        if node not in new:
            new[node] = replace(node, inputs=tuple(new[source] for source in node.inputs))
    return Graph(new[output])
