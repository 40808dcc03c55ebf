"""Loading this process's share of a model. Every process makes the same calls, in the same order."""

import functools
import socket
import zlib
from typing import Any, NamedTuple

import mlx.core as mx

from ..backends import get_backend
from ..backends.base import Backend
from ..engine.budget import default_shared_total
from ..errors import UnsupportedError
from ..files.model import ModelFile
from ..formats.matrix import QuantizedMatrix
from ..graph import cutting
from ..graph.nodes import Graph, ancestors
from ..models.describing.description import Description, describe
from ..models.interface import Model
from ..models.loading import filled_model, mlx_lm_model
from ..models.running.adapter import adapted
from ..models.running.footprint import Footprint
from ..models.running.runtime import CacheForm
from ..runner.cache_types import CacheType
from ..runner.interface import Runner
from ..support.text import counted
from .absent import absent_matrices, holding_only
from .agreeing import require_agreement
from .ring import Ring
from .runner import PipelineRunner
from .share import Share, no_memory_to_spare
from .splitting import PooledFootprint, PooledMemory, split_layers, whole_cache_bytes


class ShareSettings(NamedTuple):
    """The options of `km.load` and `Engine` that every process needs. `memory` is for each process."""

    backend: str = "auto"
    dtype: str | None = None
    context: int | None = None
    cache_type: CacheType = CacheType.F16
    memory: int | None = None
    wire: bool = True


class Member:
    """One process's part in running a model. The first calls `lead`, and the others `follow`."""

    def __init__(self, ring: Ring, file: ModelFile, settings: ShareSettings) -> None:
        self._ring = ring
        self._settings = settings
        self._backend: Backend[Any] = get_backend(settings.backend)
        self._description: Description = describe(file, settings.dtype, settings.context)
        with file.held_open():
            alike = self._backend.name, self._description.dtype, settings.context, settings.cache_type
            require_agreement(ring, file, alike)
            memories = _memory_of_each(ring, settings.memory)
            self._memory = memories[ring.rank]
            outline = self._graph_of(self._model_with(set()))
            self.layers = self._split(outline, memories)
            self.model = self._model_with(self._own_matrices(outline))
        self._footprint = Footprint(self._description, self._backend, settings.cache_type)

        graph = self._graph_of(self.model)
        runner = self._lowered(cutting.layers_of(graph, self.layers[ring.rank]))
        self.cache_layout = runner.cache_layout  # of its own layers
        self._share = Share(runner, self._footprint.cache_layout, is_last=ring.rank == ring.size - 1)
        self._output_runner = self._lowered(cutting.output_layer_of(graph)) if ring.rank == 0 else None
        self._pooled = self._pooled_memory()

    def lead(self) -> tuple[PipelineRunner, int]:
        """Make `model` run on all the processes. Returns its runner, to be closed, and the budget for its engine."""
        assert self._output_runner
        footprint = PooledFootprint(self._description, self._backend, self._settings.cache_type, self._pooled)
        runner = PipelineRunner(self._ring, self._share, self._output_runner, footprint.cache_layout)
        self.model.runtime.footprint = footprint
        self.model.runtime.pipeline = runner
        return runner, footprint.budget

    def follow(self) -> None:
        """Run this process's layers until the first process ends."""
        self._share.follow(self._ring)

    def _model_with(self, matrices: set[QuantizedMatrix]) -> Model:
        row_dtype = self._description.dtype if self._backend.is_lazy else mx.float32
        description = holding_only(self._description, matrices, row_dtype)
        make = functools.partial(mlx_lm_model, adapt=adapted)
        wire = self._settings.wire and bool(matrices)
        return filled_model(make, description, self._backend, memory=self._memory, wire=wire)

    def _graph_of(self, model: Model) -> Graph:
        return model.runtime.graph(model, CacheForm(self._settings.cache_type))

    def _split(self, outline: Graph, memories: list[int]) -> list[range]:
        depth = len(outline.layer_outputs)
        output_layer = _output_matrices(outline)
        bytes_before = {0: 0}
        for layer in range(1, depth + 1):
            if cutting.can_cut_before(outline, layer):
                matrices = absent_matrices(cutting.nodes_before(outline, layer)) | output_layer
                bytes_before[layer] = sum(map(self._backend.held_bytes, matrices))
        most_processes = len(bytes_before) - 1
        if len(memories) > most_processes:
            parts = counted(most_processes, "part")
            raise UnsupportedError(f"{self._description.name} can be cut into at most {parts}; start fewer processes")
        return split_layers(bytes_before, memories)

    def _own_matrices(self, outline: Graph) -> set[QuantizedMatrix]:
        """The first process has the output layer too, which often is the embedding again."""
        own_graph = cutting.layers_of(outline, self.layers[self._ring.rank])
        matrices = absent_matrices(ancestors([own_graph.logits]))
        return matrices | _output_matrices(outline) if self._ring.rank == 0 else matrices

    def _lowered(self, graph: Graph) -> Runner:
        with no_memory_to_spare():
            runner = self._backend.lower(graph, self._description.dtype)
            runner.warm_up()
        return runner

    def _pooled_memory(self) -> PooledMemory:
        own = self.model.runtime.footprint
        pool_bytes = own.pool_bytes(self._memory)
        if pool_bytes:
            mx.set_cache_limit(pool_bytes)
        free_bytes = self._memory - own.weight_bytes - pool_bytes
        cache_bytes = whole_cache_bytes(free_bytes, self.cache_layout, self._footprint.cache_layout)
        return PooledMemory(*self._ring.gathered([cache_bytes, free_bytes]).min(axis=0).tolist())


def _output_matrices(outline: Graph) -> set[QuantizedMatrix]:
    return absent_matrices(ancestors([cutting.output_layer_of(outline).logits]))


def _memory_of_each(ring: Ring, budget: int | None) -> list[int]:
    """Without a budget, the processes on one machine share its memory equally."""
    machine = zlib.crc32(socket.gethostname().encode())
    gathered = ring.gathered([machine, budget or default_shared_total()]).tolist()
    machines = [machine for machine, _ in gathered]
    return [memory if budget else memory // machines.count(machine) for machine, memory in gathered]
