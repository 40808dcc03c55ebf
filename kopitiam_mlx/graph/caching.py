"""Rewrites that change how a graph uses its KV cache."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from .nodes import QUANTIZED, Graph, Node, ancestors
from .rewriting import rewritten

_LARGEST_ROTATION = 64  # It spreads an outlier over a whole group of the numbers that share a scale.


def with_latents_stored_once(graph: Graph) -> Graph:
    """The graph in which attention whose values are the start of its keys reads them there."""

    def rewrite(node: Node) -> Node:
        if node.operation != "attention":
            return node
        queries, keys, values = node.inputs
        if not _starts_with(keys.inputs[0], values.inputs[0]):
            return node
        return replace(node, inputs=(queries, keys, keys), setting=node.setting._replace(value_size=node.shape[-1]))

    return _rewritten_graph(graph, rewrite)


def with_quantized_cache(graph: Graph) -> Graph:
    """The graph in which keys and values are rotated, and then cached in 8 bits.

    A few channels of a head are far larger than the rest, and would set the scale for all. A Hadamard rotation evens
    them out. Queries get the keys' rotation, which keeps the scores. It is its own inverse, so the values' rotation is
    undone by applying it again to attention's result.
    """

    @functools.cache  # Layers that share a cache must go on sharing one node.
    def quantized(kv_node: Node, block: int) -> Node:
        return replace(kv_node, inputs=(_rotated(kv_node.inputs[0], block),), dtype=QUANTIZED)

    def rewrite(node: Node) -> Node:
        if node.operation != "attention":
            return node
        queries, keys, values = node.inputs
        # No block may straddle the end of a latent, because the latent is read by itself as the value.
        block = math.gcd(keys.shape[-1], node.shape[-1], _LARGEST_ROTATION)
        inputs = (_rotated(queries, block), quantized(keys, block), quantized(values, block))
        attention = replace(node, inputs=inputs, dtype="float32")
        return _cast(_rotated(attention, block), node.dtype)

    return _rewritten_graph(graph, rewrite)


def only_storing(graph: Graph) -> Graph:
    """The part of the graph that fills its KV cache. It needs an output, so its logits are the embedding."""
    nodes = ancestors([graph.logits])
    embedding = next(node for node in nodes if node.operation == "lookup")
    stored = [node for node in nodes if node.operation == "kv_append"]
    return Graph(replace(embedding, operation="after", inputs=(embedding, *stored), setting=None))


def with_borrowed_cache(graph: Graph, lenders_layers: Sequence[int]) -> Graph:
    """The graph that stores nothing, and reads the cache of a segment's `lender`.

    `lenders_layers` has the one that each layer reads, counted among those of the lender that have keys and values.
    """

    def rewrite(node: Node) -> Node:
        if node.operation != "kv_append":
            return node
        layer, part = node.setting
        return replace(node, operation="kv_borrow", inputs=(), setting=2 * lenders_layers[layer] + part)

    return _rewritten_graph(graph, rewrite)


def _rewritten_graph(graph: Graph, rewrite: Callable[[Node], Node]) -> Graph:
    logits, *layer_outputs = rewritten([graph.logits, *graph.layer_outputs], rewrite)
    return Graph(logits, tuple(layer_outputs))


def _starts_with(whole: Node, part: Node) -> bool:
    joins_last_axis = whole.operation == "concatenate" and whole.setting == len(whole.shape) - 1
    return joins_last_axis and whole.inputs[0] is part


def _rotated(x: Node, block: int) -> Node:
    """It is in float32, because rounding to bfloat16 again would lose about as much as the 8 bits do."""
    return Node("hadamard", (_cast(x, "float32"),), x.shape, block)


def _cast(x: Node, dtype: str) -> Node:
    return x if x.dtype == dtype else Node("cast", (x,), x.shape, dtype=dtype)
