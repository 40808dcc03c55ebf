"""One of mlx-lm's models, with our modules in place of its weights."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..backends import get_backend
from ..backends.base import Backend
from ..formats.matrix import BlockWeights, QuantizedMatrix
from ..graph.nodes import Rope
from ..mlp import GatedMLP
from ..support.capacity import require_memory
from ..support.progress import progress_bar
from .adapter import adapted
from .description import Description
from .modules.small import Embedding, Float32Norm, Operation
from .parts import Built, Experts, Float32, Norm, PerHead, Table
from .quick_children import speed_up
from .rope import MlxRope
from .runner import Runner


def build_model(description: Description, name: str | Backend[Any]) -> Any:
    backend = get_backend(name)
    require_memory(sum(map(backend.held_bytes, description.matrices)), description.name, "use a smaller quantization")
    model = fill(mlx_lm_model(description, adapted), description, backend)
    for layer in model[description.trunk].layers:
        speed_up(layer)
    model.description, model.runner = description, Runner(description, backend)
    if backend.name == "metal":
        # One token's graph, never evaluated. Generation's stages then have the first claim on time and memory.
        model(mx.zeros((1, 1), mx.uint32))
    model.runner.program(model)
    return model


def fill(model: Any, description: Description, backend: Backend[Any]) -> Any:
    load = _loader(backend, description.dtype)
    with progress_bar() as report:
        for index, (path, part) in enumerate(description.parts.items()):
            if index % 16 == 0:
                report("loading", index / len(description.parts))
            *parents, child = path.split(".")
            setattr(functools.reduce(_child, parents, model), child, load(part))
    model.eval()
    return model


def mlx_lm_model(description: Description, adapt: Callable[[Any], Any] = lambda model_class: model_class) -> Any:
    """With mlx-lm's own random weights, which cost nothing until they are evaluated."""
    module = importlib.import_module(f"mlx_lm.models.{description.definition.module}")
    model_class, arguments = (getattr(module, name) for name in description.definition.classes)
    return adapt(model_class)(arguments.from_dict(description.definition.config))


def _child(owner: Any, name: str) -> Any:
    return owner[int(name)] if name.isdigit() else getattr(owner, name)


def _loader(backend: Backend[Any], dtype: mx.Dtype) -> Callable[[Any], Any]:
    linear = functools.cache(backend.linear)  # A tied embedding is held once.
    array_dtype = dtype if backend.is_lazy else mx.float32  # The CPU works in float32 whatever the cache's dtype.

    def load(part: Any) -> Any:
        match part:
            case QuantizedMatrix():
                return linear(part)
            case BlockWeights():
                return GatedMLP(part, backend)
            case Table(matrix):
                return Embedding(linear(matrix), dtype)
            case Experts(stacks, count, activation):
                return Operation(backend.experts(stacks, count, activation))
            case PerHead(stack, heads):
                return Operation(backend.per_head(stack, heads))
            case Norm(weight, epsilon):
                norm = (nn.RMSNorm if backend.is_lazy else Float32Norm)(len(weight), epsilon)
                norm.weight = load(weight)
                return norm
            case Rope():
                return MlxRope(part, dtype, not backend.is_lazy)
            case np.ndarray():
                return mx.array(part, array_dtype)
            case Float32(values):
                return mx.array(values, mx.float32)
            case Built(make, arguments):
                return make(*map(load, arguments))
        return part

    return load
