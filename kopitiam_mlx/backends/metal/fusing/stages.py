"""Rewriting a graph's products, blocks and experts as "stage" nodes, so that each stage can join its own neighbours."""

from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from ....graph.nodes import Node, ancestors
from ...base import dtype_name
from ...mlx.packed import STRIP
from ...mlx.stage import Staged
from .regions import is_one_row


def with_stage_nodes(inputs: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, Node]:
    """Each node's counterpart in the rewritten graph. The inputs stay as they are."""
    new = {node: node for node in inputs}
    for node in ancestors(outputs, inputs)[len(inputs) :]:
        new[node] = _as_stages(replace(node, inputs=tuple(new[source] for source in node.inputs)))
    return new


def _as_stages(node: Node) -> Node:
    """A stage node takes x, and each token's chosen experts if it is routed. Its setting is the `Stage`."""
    if not isinstance(node.setting, Staged):
        return node
    x, *chosen = node.inputs
    stages = node.setting.stages(getattr(mx, x.dtype))
    is_ungated_block = len(stages) > 1 and not stages[0].activation
    has_padded_rows = any(stage.columns % STRIP for stage in stages)
    has_signed_ids = any(ids.dtype != "uint32" for ids in chosen)
    if is_ungated_block or has_padded_rows or has_signed_ids or not is_one_row(x):
        return node
    for stage in stages:
        x = Node("stage", (x, *chosen), (*node.shape[:-1], stage.rows), stage, dtype_name(stage.result_dtype))
    return x
