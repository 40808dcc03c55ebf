"""The graphs that a Mac would be given, built with MLX's real launch and never evaluated."""

import io
import re
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from kopitiam_mlx.backends.metal import checks, choice, kernels
from kopitiam_mlx.backends.mlx import operations
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.description import describe
from kopitiam_mlx.models.model import build_model, mlx_lm_model

from . import metal_simulator
from .macs import forget_kernels

VIEWS = {
    "Reshape",
    "Flatten",
    "Unflatten",
    "ExpandDims",
    "Squeeze",
    "Transpose",
    "Broadcast",
    "Slice",
    "StopGradient",
    "Depends",
    "CustomTransforms",
}


def _one_operation(x, *others, **options):
    return (
        mx.depends(-x, [other for other in others if isinstance(other, mx.array)])
        if options.get("scale", 1) != 1
        else -x
    )


def with_real_launches(function):
    """MLX lets a Metal kernel be called without Metal while it exports, so `function` runs then. Checks pass unseen."""
    results = []

    def run(x):
        results.append(function())
        return x + 1

    forget_kernels()
    with (
        mock.patch.object(mx.fast, "metal_kernel", metal_simulator.real_metal_kernel),
        mock.patch.object(kernels, "compiled_for_ever", operations.compiled_for_ever),
        # On a GPU each of these is one operation. On a CPU it is a dozen, which would hide the difference that we make.
        mock.patch.multiple(
            mx.fast, **dict.fromkeys(("rms_norm", "rope", "scaled_dot_product_attention"), _one_operation)
        ),
        mock.patch.object(checks, "_checked", lambda *_: True),
    ):
        mx.export_function(lambda record: None, run, mx.zeros(1))
    forget_kernels()
    return results[0]


def dispatches(*arrays):
    """The operations still to run for these arrays, less those that only make a view."""
    mx.export_to_dot(text := io.StringIO(), *arrays)
    names = re.findall(r'label ="(Compiled|\w+)\w*", shape=rectangle', text.getvalue())
    return [name for name in names if name not in VIEWS]


def untimed(order):
    """Every stage takes the first candidate in `order(job, tokens)`."""
    return mock.patch.multiple(choice, chooser=choice.Chooser(budget=-1), untimed_order=order)


def ours_and_mlx_lms(path):
    """The model on the metal backend, and the same shape as mlx-lm runs it in 4 bits."""
    description = describe(open_model(path))
    theirs = mlx_lm_model(description)
    theirs.set_dtype(description.dtype)
    nn.quantize(theirs, 32, 4)
    theirs.update(nn.utils.tree_map(lambda array: mx.zeros(array.shape, array.dtype), theirs.parameters()))
    mx.eval(theirs)
    return build_model(description, "metal"), theirs


def token_step(model):
    """A function that builds one token's graph, after a token that is already in the cache."""
    cache, ids = make_prompt_cache(model), mx.array([[1]], mx.uint32)
    model(ids, cache=cache)
    held = [
        (mx.zeros(layer.keys.shape, layer.keys.dtype), mx.zeros(layer.keys.shape, layer.keys.dtype)) for layer in cache
    ]
    mx.eval(held)

    def rewind():
        for layer, arrays in zip(cache, held, strict=True):
            layer.keys, layer.values, layer.offset = *(array[:] for array in arrays), 1
        mx.eval([(layer.keys, layer.values) for layer in cache])

    return rewind, lambda: model(ids, cache=cache)
