"""What the drafters that mlx-lm lacks have in common. They are only ever traced, and then run by `Runner`s."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...backends.base import Linear
from ...errors import InputError
from ...files.model import ModelFile
from ...formats.matrix import QuantizedMatrix
from ...graph import markers
from ...graph.caching import with_quantized_cache
from ...graph.nodes import Graph
from ...graph.tracing import Forward, trace
from ...runner.cache_types import CacheType
from ...runner.interface import Runner
from ..describing.description import Description
from ..interface import Model
from ..running.runtime import Runtime


class TracedDrafter(nn.Module):
    """The root of such a drafter. Loading puts its description's parts in the trunk, `model`, and in the layers."""

    description: Description
    runtime: Runtime

    def __init__(self, depth: int, make_layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.model = nn.Module()
        self.model.layers = [make_layer() for _ in range(depth)]

    def traced(self, forward: Forward, cache_type: CacheType) -> Graph:
        """The graph of one of its methods, which takes ids and a KV cache for each layer."""
        mx.eval(self.parameters())
        graph = trace(forward, is_recurrent=[False] * len(self.model.layers))
        return with_quantized_cache(graph) if cache_type is CacheType.Q8_0 else graph

    def lowered(self, graph: Graph) -> Runner:
        """A runner for one of its graphs."""
        return self.runtime.backend.lower(graph, self.description.dtype)


def hidden_input(ids: mx.array, width: int, dtype: mx.Dtype) -> mx.array:
    """What stands for a segment's `hidden_input` in a trace."""
    return markers.mark("hidden_input", [ids], (*ids.shape, width)).astype(dtype)


def targets_matrix(target: Model, stem: str) -> Linear | QuantizedMatrix:
    """One of the target's matrices, as it is already loaded. If a user has swapped it out, it is loaded again."""
    if f"{stem}.weight" in target.description.rotation.names:
        raise target.description.file.unsupported(f"a drafter can't share {stem}, which is rotated (prism.hadamard)")
    modules: Any = target
    loaded = (module for module in modules.modules() if isinstance(module, Linear))
    found = next((module for module in loaded if module.source.name == f"{stem}.weight"), None)
    return target.description.file.matrix(stem) if found is None else found


def mismatch(file: ModelFile, target: Model, problem: str) -> InputError:
    """An error to raise for a drafter that was made for another model."""
    return InputError(
        f"the drafter {file.name} doesn't match {target.description.name}: {problem}; use one that was made for it"
    )


def require_equal(file: ModelFile, target: Model, subject: str, drafters: object, targets: object) -> None:
    """Refuse a drafter that expects something else than its target has."""
    if drafters != targets:
        raise mismatch(file, target, f"it is for a model whose {subject} is {drafters}, not {targets}")
