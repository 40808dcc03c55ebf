"""The graphs that a Mac would be given, built with MLX's real launch and never evaluated."""

import io
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import BatchKVCache, KVCache

from kopitiam_mlx.backends.metal import checks, kernels
from kopitiam_mlx.backends.metal.stage_contest import StageContest
from kopitiam_mlx.backends.mlx import HostTable, compiling
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.loading import build_model, mlx_lm_model
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType

from . import metal_simulator
from .macs import forget_kernels, ordered_by
from .runners import new_cache, segment

VIEWS = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "ExpandDims",
    "Squeeze",
    "Transpose",
    "Broadcast",
    "Slice",
    "Split",
    "StopGradient",
    "Depends",
    "CustomTransforms",
}


def _one_operation(x, *others, **options):
    """Stands in for a fused operation."""
    return -x


def _one_attention(queries, keys, values, **options):
    return mx.depends(-queries, [keys, values])


def _one_expansion(codes, scales, biases, group_size, bits, **options):
    """Stands in for `mx.dequantize`, with which mlx-lm looks up a token."""
    waiting = mx.depends(scales, [codes, biases])
    return mx.broadcast_to(-waiting[..., :1], (*scales.shape[:-1], scales.shape[-1] * group_size))


def with_real_launches(function, on_record=None):
    """Call `function` with MLX's real launches, and with every first-use check taken as passed.

    It runs inside an export, where MLX lets a Metal kernel be called without Metal. With `on_record`, the
    function gives a list of arrays, and that gets the export's records of their graph.
    """
    results = []

    def run(x):
        results.append(function())
        return results[0] if on_record else x + 1

    forget_kernels()
    with (
        mock.patch.object(mx.fast, "metal_kernel", metal_simulator.real_metal_kernel),
        mock.patch.object(kernels, "compiled_for_ever", compiling.compiled_for_ever),
        # On a GPU each of these is one operation. On a CPU it is a dozen, which would hide the difference that we make.
        mock.patch.multiple(
            mx.fast, rms_norm=_one_operation, rope=_one_operation, scaled_dot_product_attention=_one_attention
        ),
        mock.patch.object(mx, "dequantize", _one_expansion),
        mock.patch.object(checks, "checked", lambda *_: True),
        mock.patch.object(mx, "async_eval", lambda *_: None),
    ):
        mx.export_function(on_record or (lambda record: None), run, mx.zeros(1))
    forget_kernels()
    return results[0]


def operations(*arrays):
    """The names of the operations still to run for these arrays."""
    text = io.StringIO()
    mx.export_to_dot(text, *arrays)
    return re.findall(r'label ="(Compiled|\w+)\w*", shape=rectangle', text.getvalue())


def dispatches(*arrays):
    """The operations still to run for these arrays, less those that only make a view."""
    return [name for name in operations(*arrays) if name not in VIEWS]


def untimed(order):
    """Every stage takes the first candidate in `order(stage, tokens)`, and any other contest its default."""

    def names(contest):
        if isinstance(contest, StageContest):
            return [candidate.name for candidate in order(contest.stage, contest.band)]
        return contest.default_order()

    return ordered_by(names)


def ours_and_mlx_lms(path):
    """The model on the metal backend, and the same shape as mlx-lm runs it in 4 bits."""
    description = describe(open_model(path))
    theirs = mlx_lm_model(description)
    theirs.set_dtype(description.dtype)
    nn.quantize(theirs, 32, 4)
    theirs.update(nn.utils.tree_map(lambda array: mx.zeros(array.shape, array.dtype), theirs.parameters()))
    mx.eval(theirs)
    return build_model(description, "metal"), theirs


class DecodeStep(NamedTuple):
    """A step in which each of some sequences decodes a token, after one that is already in its cache."""

    rewind: Callable[[], None]
    build: Callable[[], list[mx.array]]  # It adds the step to MLX's graph, and gives the logits.
    cpu_operations: int = 0

    def gpu_dispatches(self):
        self.rewind()
        return len(dispatches(*self.build())) - self.cpu_operations


def our_decode_step(model, sequences=1, cache_type=CacheType.F16, tokens=1):
    """With more `tokens` than one, it is a chunk of prefill."""
    runner = runner_for(model, cache_type=cache_type)
    batch = []

    def rewind():
        runner._latest_step = None  # It never ran, so it holds its whole graph, which takes time to free.
        caches = [new_cache(runner, 255 + tokens) for _ in range(sequences)]
        for cache in caches:
            cache.advance(1)
        batch[:] = [segment(cache, [1] * tokens, logits_wanted=1) for cache in caches]
        runner._steps.step_for(batch)  # Sequences that decode together have their tails from an earlier step.
        mx.eval([cache.tail.shared.buffers for cache in caches if cache.tail])

    def build():
        return [output.logits for output in runner.forward(batch)]

    table = model.model.embed_tokens.rows
    lookup = table.rows_at(mx.array([1] * sequences * tokens, mx.uint32), model.description.dtype)
    return DecodeStep(rewind, build, len(dispatches(lookup)) if isinstance(table, HostTable) else 0)


def mlx_lms_decode_step(model, sequences=1):
    """Several sequences share mlx-lm's padded cache."""
    caches = [BatchKVCache([0] * sequences) if sequences > 1 else KVCache() for _ in model.layers]
    ids = mx.array([[1]] * sequences, mx.uint32)
    model(ids, cache=caches)
    shape = caches[0].keys.shape
    dtype = caches[0].keys.dtype

    def rewind():
        for cache in caches:
            cache.keys = mx.zeros(shape, dtype)
            cache.values = mx.zeros(shape, dtype)
            cache.trim(cache.size() - 1)
        mx.eval([(cache.keys, cache.values, cache.offset) for cache in caches])

    return DecodeStep(rewind, lambda: [model(ids, cache=caches)])
