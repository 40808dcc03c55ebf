"""Checking a fused kernel on its own weights and random inputs, against the graph's interpreter in float64."""

import functools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from .... import reference
from ....graph.interpreter import OPERATIONS, rotated
from ....graph.nodes import Node
from ....reference import accuracy
from ...mlx import slabs
from ...mlx.packed import PackedMatrix
from ...mlx.stage import Stage
from .. import checks
from .kernel import FusedKernel
from .regions import Region, is_float
from .writing import constant_array, without_casts

FIRST_POSITION = 37  # Far enough along for RoPE to turn many pairs, and near enough for float32 to hold their angles.


def random_inputs(region: Region, tokens: int, seed: int = 0) -> list[mx.array]:
    """An array of `[tokens, *shape]` for each of the region's inputs."""
    random = np.random.default_rng(seed)
    experts = [node.setting.expert_count for node in region.nodes if node.operation == "stage"]
    table_sizes = [node.inputs[0].shape[-1] for node in region.nodes if node.operation == "take"]
    index_bound = min(filter(None, experts + table_sizes), default=2)

    def values(node: Node) -> np.ndarray:
        if node.operation == "position":
            return FIRST_POSITION + np.arange(tokens)
        shape = (tokens, *node.shape)
        if not is_float(node):
            return random.integers(index_bound, size=shape)
        # Each token has its own size, which isn't 1, so that a missing norm or another token's factor shows.
        sizes = np.linspace(2, 0.5, tokens)
        return (random.standard_normal(shape).T * sizes).T

    return [mx.array(values(node), getattr(mx, node.dtype)) for node in region.inputs]


def measure(kernel: FusedKernel, tokens: int) -> checks.Measured:
    """The worst error among all that the kernel writes."""
    region = kernel.region
    inputs = random_inputs(region, tokens)
    random = np.random.default_rng(1)
    state_outputs = [output for output in kernel.code.outputs if output.is_state]
    states = [mx.array(random.uniform(-1, 1, output.shape), output.dtype) for output in state_outputs]
    results = kernel.plan(tokens)(*inputs, *states)

    expected_states = list(map(reference.as_float64, states))
    values = _interpreted(region, list(map(reference.as_float64, inputs)), expected_states)
    replayed = region.recurrent[-1].inputs if region.recurrent else ()
    expected = [values[node] for node in (*region.outputs, *replayed)] + expected_states
    errors = [_error(result, wanted) for result, wanted in zip(results, expected, strict=True)]
    dtypes = [getattr(mx, node.dtype) for node in (*region.outputs, *replayed) if is_float(node)]
    return checks.Measured(max(errors), max(map(checks.limit, dtypes), default=0))


def _error(result: mx.array, expected: np.ndarray) -> float:
    """Indices must be exact. Floats are compared where the reference has one that their dtype can hold."""
    found = reference.as_float64(result).ravel()
    expected = expected.ravel()
    if not mx.issubdtype(result.dtype, mx.floating):
        return float(np.any(found != expected))
    is_known = np.abs(expected) < mx.finfo(result.dtype).max / 2
    return float(accuracy.row_errors(found[is_known], expected[is_known]))


def _interpreted(region: Region, inputs: Sequence[np.ndarray], states: Sequence[np.ndarray]) -> dict[Node, np.ndarray]:
    """Each node's values for all the tokens. The states are updated in place."""
    tokens = len(inputs[0])
    values = dict(zip(region.inputs, inputs, strict=True))
    state_of = dict(zip(region.recurrent, states, strict=True))
    for node in region.nodes:
        match node.operation:
            case "constant":
                compute = functools.partial(reference.as_float64, constant_array(node))
            case "stage":
                compute = functools.partial(_sampled_stage, node.setting)
            case "map":
                setting = node.setting._replace(expression=without_casts(node.setting.expression))
                compute = functools.partial(OPERATIONS["map"], setting)
            case "rope":
                compute = functools.partial(rotated, node.setting, is_long=False)
            case operation:
                state = [state_of[node]] if node in state_of else []
                compute = functools.partial(OPERATIONS[operation], node.setting, *state)
        with np.errstate(all="ignore"):
            results = [compute(*(values[source][token] for source in node.inputs)) for token in range(tokens)]
        values[node] = np.reshape(results, (tokens, *node.shape))
    return values


def _sampled_stage(stage: Stage, x: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
    """One token's results for a few rows, and NaN for the rest. All the rows of a real model would take seconds."""
    inner_rows = np.random.default_rng(0).integers(stage.rows, size=checks.SAMPLE_ROWS)
    rows = np.unique([0, *inner_rows, stage.rows - 1])
    experts = np.zeros(1, int) if chosen is None else chosen.ravel().astype(int)
    ids = experts[:, None] * stage.rows + rows
    products = [_row_products(matrix, ids, x.reshape(-1, 1, stage.columns)) for matrix in stage.matrices]
    results = np.full((len(experts), stage.rows), np.nan)
    results[:, rows] = reference.gated(products[0], products[1], stage.activation) if stage.activation else products[0]
    return results


def _row_products(matrix: PackedMatrix, ids: np.ndarray, x: np.ndarray) -> np.ndarray:
    """MLX's own operations decode the weights, and share no code with the kernels."""
    weights = reference.as_float64(slabs.lookup(matrix, mx.array(ids.ravel()), mx.float32))
    products = (weights.reshape(*ids.shape, -1) * x).sum(axis=-1)
    return products if matrix.bias is None else products + np.asarray(matrix.bias)[ids]
