"""A region: a part of the graph that one kernel computes."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ....graph.nodes import RECURRENT, Node, ancestors


class Pattern(enum.StrEnum):
    """The kinds of region."""

    PRODUCTS = "products"  # products of one x, each with any norm before it and any elementwise operations after it
    RECURRENCE = "recurrence"  # a recurrence, with its convolution and the operations on either side
    ROWS = "rows"  # operations that have neither matrices nor state, such as head norms with RoPE, or a router's choice


@dataclass(frozen=True, eq=False)
class Region:
    """All the nodes between some inputs and some outputs. The first input is never an array of whole numbers."""

    pattern: Pattern
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Its nodes in order, with its constants and without its inputs."""
        return self.needed_for(self.outputs)

    @functools.cached_property
    def recurrent(self) -> list[Node]:
        """Its nodes that have a state. Any convolution comes before the recurrence."""
        return [node for node in self.nodes if node.operation in RECURRENT]

    def needed_for(self, outputs: Iterable[Node]) -> list[Node]:
        """Those of its nodes that these need."""
        return ancestors(outputs, self.inputs)[len(self.inputs) :]


class Contracted:
    """A graph in which each region's outputs come straight from its inputs."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node], regions: Iterable[Region]) -> None:
        self.region_of = {output: region for region in regions for output in region.outputs}
        self.nodes = ancestors(outputs, inputs, self.inputs_of)[len(inputs) :]

    def inputs_of(self, node: Node) -> Sequence[Node]:
        """What has to be computed before this node."""
        return self.region_of.get(node, node).inputs


def size_of(node: Node) -> int:
    """The numbers that a node has for each token."""
    return math.prod(node.shape)


def is_one_row(node: Node) -> bool:
    """Whether all of a token's numbers are along the last axis."""
    return size_of(node) == node.shape[-1]


def is_float(node: Node) -> bool:
    """Whether the node has floats, and not indices or positions."""
    return "float" in node.dtype
