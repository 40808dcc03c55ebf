"""The graph's interpreter against the oracle and MLX, and both lowerings against the interpreter."""

import threading

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.cpu import CpuLinear
from kopitiam_mlx.backends.cpu.kernels import maps
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.graph import interpreter
from kopitiam_mlx.graph.fusing import fused
from kopitiam_mlx.graph.nodes import VIEWS, UnlowerableError, ancestors
from kopitiam_mlx.graph.tracing import trace
from kopitiam_mlx.models.running.runtime import traced

from ..helpers.builders import normal, worst_error
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.oracle_recipes import RECIPES
from ..helpers.runners import logits_alone


@pytest.mark.parametrize("name", RECIPES)
def test_the_interpreted_graph_gives_the_oracles_logits_fused_or_not(name):
    path, ids, wanted = oracle(name)
    model = km.load(path, backend="cpu")[0]
    logits = traced(model).logits
    for output in (logits, *fused([logits])):
        assert worst_error(interpreter.interpret(output, ids[0].tolist(), True), wanted["logits"]) < ORACLE_LOGITS
    working = [node for node in ancestors(fused([logits])) if node.operation not in (*VIEWS, "constant")]
    busy = name.startswith(("deepseek2", "gemma4.experts"))  # Products by head; two feed-forward branches.
    assert len(working) < (60 if busy else 45) * len(model.layers)


def heads(x):
    return x.reshape(*x.shape[:2], 7, 10)


def top(x):
    return mx.take_along_axis(x, mx.argpartition(x, -5, axis=-1)[..., -5:], axis=-1)


ROW_FUNCTIONS = {
    "arithmetic": lambda x: -(x + 1) * x / (mx.square(x) + 2) - mx.abs(x),
    "roots": lambda x: mx.sqrt(mx.abs(x)) + mx.rsqrt(mx.abs(x) + 1),
    "curves": lambda x: mx.sigmoid(30 * x) + mx.tanh(20 * x) * mx.exp(x),
    "tanh near zero": lambda x: mx.tanh(x * 1e-3),
    "the error function": lambda x: mx.erf(20 * x),
    "softplus": lambda x: mx.logaddexp(100 * x, 0),
    "powers": lambda x: x**3 + x**2,
    "ranks in rows": lambda x: mx.take_along_axis(heads(x), mx.argsort(heads(x))[..., :3], -1),
    "a table": lambda x: normal(70)[mx.argsort(x)[..., :4]],
    "bounds": lambda x: mx.clip(x, -0.1, 0.05),
    "softmax": lambda x: mx.softmax(heads(x) * 20, axis=-1),
    "a norm of each head": lambda x: mx.fast.rms_norm(heads(x), WEIGHT, 1e-5),
    "a sum down an axis": lambda x: (heads(x) * WEIGHT).sum(axis=-2),
    "a maximum of two axes": lambda x: heads(x).max(axis=(-2, -1))[..., None] + x.mean(axis=-1, keepdims=True),
    "a transposed reshape": lambda x: heads(x).swapaxes(-1, -2).reshape(x.shape) + x,
    "a transposed sum": lambda x: heads(x).swapaxes(-1, -2).sum(axis=-1),
    "a stride": lambda x: x[..., 1::3] * x[..., 2::3],
    "a split and a join": lambda x: mx.concatenate(mx.split(heads(x), [3], axis=-1)[::-1], axis=-1),
    "a repeat": lambda x: mx.repeat(heads(x), 2, axis=-2),
    "constants": lambda x: heads(x) + mx.exp(WEIGHT * mx.array(3.3, mx.bfloat16)),
    "many inputs": lambda x: sum(x[..., start : start + 9] for start in range(20)),
    "the largest five": lambda x: top(x).sum(axis=-1, keepdims=True),
    "a sort with ties": lambda x: mx.take_along_axis(x, mx.argsort(mx.maximum(x, 0), axis=-1), axis=-1),
    "a ragged product of a view": lambda x: PRODUCT(x[..., 3:48]) * 2,
    "nothing": lambda x: x,
}
WEIGHT = normal(10)
TABLE = CpuLinear(random_matrix("F32", (9, 70)))
PRODUCT = CpuLinear(random_matrix("F32", (33, 45)))
IDS = list(range(9))


def graph_of(function, table=TABLE):
    return trace(lambda ids, caches: function(table.lookup(ids, mx.float32)), [])


def lowered_logits(graph, ids, backend_name="cpu"):
    return logits_alone(get_backend(backend_name).lower(graph, mx.float32, ()), ids)


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_each_operation_is_interpreted_as_mlx_runs_it_and_lowered_as_interpreted(name):
    function = ROW_FUNCTIONS[name]
    graph = graph_of(function)
    wanted = interpreter.interpret(graph.logits, IDS)
    assert worst_error(wanted, function(TABLE.lookup(mx.array([IDS]), mx.float32)).reshape(9, -1)) < 1e-5
    assert worst_error(lowered_logits(graph, IDS), wanted) < 1e-5


@pytest.mark.parametrize("name", [name for name in ROW_FUNCTIONS if "product" not in name])
def test_each_operation_is_lowered_onto_mlx_as_mlx_runs_it(name):
    function = ROW_FUNCTIONS[name]
    table = get_backend("mlx").linear(TABLE.source)
    wanted = function(table.lookup(mx.array([IDS]), mx.float32)).reshape(9, -1)
    assert worst_error(lowered_logits(graph_of(function, table), IDS, "mlx").reshape(9, -1), wanted) < 1e-5


def test_every_elementwise_function_has_a_kernel():
    assert maps.FUNCTIONS.keys() == interpreter.FUNCTIONS.keys()


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (mx.arctan, "ArcTan"),
        (lambda x: x.astype(mx.int32), "AsType"),
        (lambda x: heads(x) @ WEIGHT[:, None], "Matmul"),
        (lambda x: x * x.sum().item(), "can't be traced"),
    ],
)
def test_what_has_no_kernel_is_refused_by_name(function, named):
    with pytest.raises(UnlowerableError, match=named):
        graph_of(function)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x, ids, cache: x * ids,
        lambda x, ids, cache: x + cache.offset,
        lambda x, ids, cache: cache.update_and_fetch(x, x)[0] * 2,
    ],
    ids=["ids", "position", "stored keys"],
)
def test_state_that_is_used_outside_its_marker_is_refused(misuse):
    with pytest.raises(UnlowerableError, match="unusual use"):
        trace(lambda ids, caches: misuse(TABLE.lookup(ids, mx.float32), ids, caches[0]), [False])


def test_a_trace_leaves_other_threads_and_mlx_as_they_were():
    original = mx.fast.rms_norm
    results = []

    def meanwhile(x):
        thread = threading.Thread(target=lambda: results.append(mx.fast.rms_norm(mx.full((2,), 3.0), None, 0).tolist()))
        thread.start()
        thread.join()
        return mx.fast.rms_norm(x, None, 1e-5)

    graph_of(meanwhile)
    assert results == [[pytest.approx(1)] * 2]
    assert mx.fast.rms_norm == original


def test_not_a_number_passes_through_every_function():
    table = CpuLinear(km.QuantizedMatrix.from_bytes("nan", "F32", np.full((1, 70), np.nan, np.float32)))
    for name in ("curves", "bounds", "softmax", "the largest five", "tanh near zero"):
        assert np.isnan(lowered_logits(graph_of(ROW_FUNCTIONS[name], table), [0])).all()
