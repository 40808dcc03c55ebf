"""Making one of mlx-lm's models, and replacing its weights with our modules."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ..backends import get_backend
from ..backends.base import Backend, Linear
from ..errors import UnsupportedError
from ..formats.matrix import BlockWeights, QuantizedMatrix
from ..graph.nodes import Rope
from ..mlp import GatedMLP
from ..support.progress import progress_bar
from .describing.description import Description
from .describing.parts import Built, Experts, Float32, Norm, PerHead, Table
from .interface import Model
from .modules.rope import RopeModule
from .modules.rotation import RotatedLinear, SignedHadamard
from .modules.small import BackendModule, Embedding, Float32Norm
from .running import wiring
from .running.adapter import adapted
from .running.footprint import Footprint
from .running.runtime import Runtime

_PARTS_PER_REPORT = 16  # Most parts load faster than the progress bar can be updated.


def build_model(
    description: Description, backend_name: str | Backend[Any], *, memory: int | None = None, wire: bool = True
) -> Model:
    """Load a model's weights. It is refused first if it can't run in `memory` bytes, or in what the machine has."""
    make = functools.partial(mlx_lm_model, adapt=adapted)
    model = filled_model(make, description, backend_name, memory=memory, wire=wire)
    if model.runtime.backend.name == "cpu":
        model.runtime.lowered(model)
    return model


def filled_model(
    make: Callable[[Description], nn.Module],
    description: Description,
    backend_name: str | Backend[Any],
    *,
    memory: int | None,
    wire: bool,
) -> Model:
    """Make a module, and give it the description's parts and a runtime. Nothing is run or lowered."""
    backend = get_backend(backend_name)
    backend.waits_for_timing = False
    footprint = Footprint(description, backend)
    footprint.require_fit(memory)

    model: Model = make(description)
    # Each random weight adds a step to the graph of MLX's global key, which would otherwise grow with every load.
    mx.eval(*mx.random.state)  # type: ignore[misc]
    lookup_tables = _lookup_tables_by_path(description)
    vectors = fill(model, description, backend, [path for path in description.parts if path not in lookup_tables])
    model.description = description
    model.runtime = Runtime(model, backend, footprint, is_wired=wire and footprint.is_on_metal)
    # MLX wires the oldest buffers first. The GPU never reads lookup-only tables, so they load after the limit is set.
    if model.runtime.is_wired:
        vector_bytes = sum(vector.nbytes for vector in vectors)
        wiring.wire(model.runtime, footprint.weight_bytes - footprint.off_gpu_bytes + vector_bytes)
    loader = _PartLoader(backend, description)
    for path, matrix in lookup_tables.items():
        _put(model, path, loader.lookup_table(matrix))
    model.eval()
    _refuse_unfilled(model, vectors)

    model.runtime.watch(model)
    return model


def mlx_lm_model(description: Description, adapt: Callable[[type], type] | None = None) -> nn.Module:
    """Make mlx-lm's model, or `adapt`'s subclass of it. Its random weights cost nothing until they are evaluated."""
    definition = description.definition
    module = importlib.import_module(f"mlx_lm.models.{definition.module}")
    model_class = getattr(module, definition.model_class)
    config_class = getattr(module, definition.config_class)
    if adapt:
        model_class = adapt(model_class)
    return model_class(config_class.from_dict(definition.config))


def fill(model: nn.Module, description: Description, backend: Backend[Any], paths: Sequence[str]) -> list[mx.array]:
    """Load these parts of the description into the model. Returns the plain arrays among them, such as biases."""
    loader = _PartLoader(backend, description)
    with progress_bar() as report:
        for index, path in enumerate(paths):
            if index % _PARTS_PER_REPORT == 0:
                report("loading", index / len(paths))
            _put(model, path, loader.load(description.parts[path]))
    return loader.vectors


class _PartLoader:
    """Turns parts into a backend's modules and MLX's arrays."""

    def __init__(self, backend: Backend[Any], description: Description) -> None:
        dtype = description.dtype
        self.vectors: list[mx.array] = []  # every plain array that has been loaded
        self._backend = backend
        self._dtype = dtype
        self._vector_dtype = dtype if backend.is_lazy else mx.float32  # The CPU computes in float32 whatever the dtype.
        self._linear = functools.cache(backend.linear)  # The cache makes a tied embedding load once.
        self._rotation = description.rotation
        self._hadamards: dict[int, SignedHadamard] = {}  # One for each width lets products share a rotated input.

    def lookup_table(self, matrix: QuantizedMatrix) -> Embedding:
        return Embedding(self._unrotated(self._backend.lookup_table(matrix), matrix), self._dtype)

    def load(self, part: object) -> object:
        backend = self._backend
        match part:
            case QuantizedMatrix():
                return self._unrotated(self._linear(part), part)
            case BlockWeights():
                return self._block(part)
            case Table(matrix):
                return Embedding(self._unrotated(self._linear(matrix), matrix), self._dtype)
            case Experts(stacks, count, activation):
                return BackendModule(backend.experts(stacks, count, activation))
            case PerHead(stack, heads):
                return BackendModule(backend.per_head(stack, heads))
            case Norm(weight, epsilon):
                norm_class = nn.RMSNorm if backend.is_lazy else Float32Norm
                norm = norm_class(len(weight), epsilon)
                norm.weight = self._vector(weight, self._vector_dtype)
                return norm
            case Rope():
                return RopeModule(part, self._dtype)
            case np.ndarray():
                return self._vector(part, self._vector_dtype)
            case Float32(values):
                return self._vector(values, mx.float32)
            case Built(make, arguments):
                return make(*map(self.load, arguments))
        return part

    def _block(self, weights: BlockWeights) -> GatedMLP:
        block = GatedMLP(weights, self._backend)
        for name, matrix in zip(("gate_proj", "up_proj", "down_proj"), weights.matrices, strict=True):
            if matrix.name in self._rotation.names:
                block[name] = self._unrotated(block[name], matrix)
        return block

    def _unrotated(self, linear: Linear, matrix: QuantizedMatrix) -> Linear | RotatedLinear:
        """The loaded matrix, with whatever undoes a rotation that the file has folded into it."""
        rotation = self._rotation
        if matrix.name not in rotation.names:
            return linear
        width = matrix.shape[1]
        if width not in self._hadamards:
            self._hadamards[width] = SignedHadamard(rotation.block, rotation.signs[width] if rotation.signs else None)
        return RotatedLinear(linear, self._hadamards[width])

    def _vector(self, values: np.ndarray, dtype: mx.Dtype) -> mx.array:
        vector = mx.array(values, dtype)
        self.vectors.append(vector)
        return vector


def _lookup_tables_by_path(description: Description) -> dict[str, QuantizedMatrix]:
    lookup_only = description.lookup_only_tables
    return {
        path: part.matrix
        for path, part in description.parts.items()
        if isinstance(part, Table) and part.matrix in lookup_only
    }


def _put(model: nn.Module, path: str, value: object) -> None:
    *parent_names, name = path.split(".")
    owner = model
    for parent in parent_names:
        owner = owner[int(parent)] if parent.isdigit() else getattr(owner, parent)
    setattr(owner, name, value)


def _refuse_unfilled(model: Model, loaded_vectors: Sequence[mx.array]) -> None:
    loaded = set(map(id, loaded_vectors))
    for path, array in dict(tree_flatten(model.parameters())).items():
        if id(array) not in loaded:
            raise UnsupportedError(
                f"{model.description.name}: no tensor fills {path} in mlx-lm's {model.description.definition.module} "
                "model, so it would keep random weights; this version of mlx-lm may have renamed it"
            )
