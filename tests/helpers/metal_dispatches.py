"""Counting the dispatches that a Mac would be given for a step, with the copies that no operation's name shows."""

import contextlib
import types
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

from kopitiam_mlx.backends.mlx import HostTable
from kopitiam_mlx.models.running.runtime import runner_for

from . import metal_graphs as graphs
from . import metal_simulator
from .runners import new_cache, segment

_RESHAPES = ("Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze")


def hidden_copies(build):
    """The dispatches that MLX adds to the operations in the graph of the arrays that `build` gives.

    An empty NumPy array follows each of MLX's through its views, and so shows which are contiguous.
    """
    records = []
    mx.disable_compile()  # MLX can't export a compiled operation.
    try:
        graphs.with_real_launches(build, on_record=records.append)
    finally:
        mx.enable_compile()
    layouts = {}
    copies = 0
    for record in records:
        if record["type"] != "primitive":
            continue
        inputs = [layouts.get(name, np.empty(shape, bool)) for name, shape, _ in record["inputs"]]
        shapes = [shape for _, shape, _ in record["outputs"]]
        views = _views(record["name"], record["arguments"], inputs, shapes)
        if views is None:
            copies += _copies(record["name"], inputs)
        else:
            layouts.update(zip((name for name, *_ in record["outputs"]), views, strict=True))
    return copies


def _views(name, arguments, inputs, shapes):
    """The operation's outputs if they are views of its input, or else None."""
    match name:
        case "Transpose":
            return [inputs[0].transpose(arguments[0])]
        case "Broadcast":
            return [np.broadcast_to(inputs[0], shapes[0])]
        case "Slice":
            return [inputs[0][tuple(map(slice, *arguments))]]
        case "Split":
            return np.split(inputs[0], *arguments)
        case _ if name in _RESHAPES:
            reshaped = inputs[0].reshape(shapes[0])
            return [reshaped] if np.may_share_memory(reshaped, inputs[0]) or not reshaped.size else None
        case _ if name in graphs.VIEWS:
            return inputs[: len(shapes)]
    return None


def _copies(name, inputs):
    if name == "Concatenate":  # It takes a dispatch for each part.
        return sum(part.size > 0 for part in inputs) - 1
    if name == "CustomKernel":
        return sum(not array.flags.c_contiguous for array in inputs)
    return int(name in _RESHAPES)


def our_step(model, lengths=(1,)):
    """The dispatches of a step whose segments have these lengths, with its hidden copies."""
    runner = runner_for(model)

    def build():
        caches = [new_cache(runner) for _ in lengths]
        for cache in caches:
            cache.advance(1)
            cache.settle()
        outputs = runner.forward([segment(cache, [1] * length) for cache, length in zip(caches, lengths, strict=True)])
        return [*(output.logits for output in outputs), *(array for cache in caches for array in cache.arrays())]

    def looked_up(table, ids, dtype):  # A lookup on the CPU is no dispatch.
        return mx.array(np.zeros((len(ids), table.packed.columns)), dtype)

    with mock.patch.object(HostTable, "rows_at", looked_up):
        return graphs.with_real_launches(lambda: graphs.dispatches(*build())) + ["Copy"] * hidden_copies(build)


def mlx_lms_step(model, tokens=1):
    """The dispatches of one of mlx-lm's own models, for a step of one sequence. Its hidden copies are left out."""
    caches = make_prompt_cache(model)
    with _delta_rule_as_on_a_mac():
        graphs.with_real_launches(lambda: model(mx.array([[1]]), cache=caches))
        for cache in caches:
            _fill_with_zeros(cache)
        return graphs.with_real_launches(lambda: graphs.dispatches(model(mx.array([[1] * tokens]), cache=caches)))


def _fill_with_zeros(cache):
    """What the cache holds has a Metal kernel in its graph, so it can't be computed."""
    if isinstance(cache, ArraysCache):
        cache.cache = arrays = list(map(mx.zeros_like, cache.cache))
    else:
        cache.keys, cache.values = arrays = [mx.zeros_like(cache.keys), mx.zeros_like(cache.values)]
    mx.eval(arrays)


@contextlib.contextmanager
def _delta_rule_as_on_a_mac():
    """It is one kernel for a real model's sizes. Without Metal, or for a tiny model's, it would be many operations."""
    on_a_mac = types.SimpleNamespace(**vars(mx))
    on_a_mac.metal = types.SimpleNamespace(is_available=lambda: True)
    on_a_mac.fast = types.SimpleNamespace(metal_kernel=metal_simulator.real_metal_kernel)
    with mock.patch.object(gated_delta, "mx", on_a_mac):
        kernel = gated_delta._make_gated_delta_kernel()
    with mock.patch.multiple(gated_delta, _gated_delta_kernel=kernel, gated_delta_ops=gated_delta.gated_delta_kernel):
        yield
