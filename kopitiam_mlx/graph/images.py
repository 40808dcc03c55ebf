"""The graph for steps that have image rows. Steps of only text run the traced graph, and pay nothing for any of this.

Each token brings a hidden input: a flag that is 1 for text, then its image row, then any deepstack features. A text
token's row and features are zeros.
"""

import functools
from dataclasses import replace

import numpy as np

from .nodes import STATEFUL, Graph, Node, Rope, ancestors
from .rewriting import elementwise

_MROPE_AXES = 3  # time, row and column


def with_image_rows(graph: Graph, deepstack_layers: int) -> Graph:
    """The graph in which a token's embedding may be an image's row, and in which M-RoPE has all of its axes."""
    nodes = ancestors([graph.logits, *graph.layer_outputs])
    lookup, embedding = _lookup_and_embedding(nodes)
    width = embedding.shape[-1]
    new: dict[Node, Node] = {}
    token = lookup.inputs[0]
    new[token] = token
    given = Node("hidden_input", (token,), (1 + (1 + deepstack_layers) * width,))

    def given_part(start: int, size: int, like: Node) -> Node:
        part = Node("slice", (given,), (size,), (slice(start, start + size),))
        cast = Node("cast", (part,), (size,), dtype=like.dtype)
        return Node("broadcast", (cast,), like.shape, like.shape, like.dtype)

    receivers = [embedding, *graph.layer_outputs[:deepstack_layers]]
    ropes_by_axis = functools.cache(_ropes_by_axis)  # Layers that share a `Rope` share its factors.
    for node in nodes:
        if node is token:
            continue
        result = replace(node, inputs=tuple(new[source] for source in node.inputs))
        if node is embedding:
            result = elementwise("Multiply", result, given_part(0, 1, like=node))
        if node in receivers:
            result = elementwise("Add", result, given_part(1 + receivers.index(node) * width, width, like=node))
        if node.operation == "rope" and node.setting.pair_axes is not None:
            result, position = result.inputs
            for rope in ropes_by_axis(node.setting):
                result = replace(node, inputs=(result, position), setting=rope)
        new[node] = result
    return Graph(new[graph.logits], tuple(new[output] for output in graph.layer_outputs))


def hidden_input_for(is_image: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """What that graph takes beside the ids. is_image: `[tokens]`. `rows` has one for each token that is an image's."""
    given = np.zeros((len(is_image), 1 + rows.shape[1]), np.float32)
    given[:, 0] = ~is_image
    given[is_image, 1:] = rows
    return given


def _lookup_and_embedding(nodes: list[Node]) -> tuple[Node, Node]:
    """The lookup that the first layer needs, and what that layer takes: its result, after any scaling."""
    first_stateful = next(node for node in nodes if node.operation in STATEFUL)
    lookup = next(node for node in ancestors([first_stateful]) if node.operation == "lookup")
    embedding = lookup
    while True:
        readers = [node for node in nodes if embedding in node.inputs]
        if len(readers) > 1:  # They are the first layer's norm and its residual connection.
            return lookup, embedding
        embedding = readers[0]


def _ropes_by_axis(rope: Rope) -> list[Rope]:
    """M-RoPE as one rotation for each axis. A pair of another axis has an infinite period, so it stays as it is."""
    return [
        replace(
            rope,
            periods=np.where(rope.pair_axes == axis, rope.periods, np.inf),
            magnitude=rope.magnitude if axis == 0 else 1.0,
            pair_axes=None,
            axis=axis,
        )
        for axis in range(_MROPE_AXES)
    ]
