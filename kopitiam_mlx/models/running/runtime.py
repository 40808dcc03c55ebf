"""What a loaded model runs on: its backend, and its graph lowered for that backend."""

import functools
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ...backends.base import Backend, Linear
from ...graph.caching import with_latents_stored_once, with_quantized_cache
from ...graph.images import with_image_rows
from ...graph.nodes import Graph, UnlowerableError
from ...graph.tracing import trace
from ...runner.cache_types import CacheType
from ...runner.interface import Runner
from ...support.forks import refuse_if_forked
from ...vision.interface import Projector
from ..for_mlx_lm.long_rope import TokenHistory
from ..interface import Model
from .footprint import Footprint
from .image_runner import ImageRunner
from .layer_runner import LayerRunner


class CacheForm(NamedTuple):
    """How a lowered model keeps its keys and values."""

    cache_type: CacheType = CacheType.F16
    repeats_latents: bool = False  # whether a latent is stored again as the value, as in mlx-lm's caches


_DEFAULT_FORM = CacheForm()


def runner_for(model: Model, hidden_layers: Sequence[int] = (), cache_type: CacheType = CacheType.F16) -> Runner:
    """A runner for the model as it is now. It gives out the hidden states after `hidden_layers`, or the final ones."""
    mx.eval(model.state)  # Another thread can't use an array that is still to be computed.
    runtime = model.runtime
    if runtime.pipeline:
        return runtime.pipeline
    form = CacheForm(cache_type)
    runner = runtime.lower(model, hidden_layers, form) if hidden_layers else runtime.lowered(model, form)
    if runner and runtime.projector:
        return ImageRunner(runner, functools.partial(runtime.lower, model, hidden_layers, form, runtime.projector))
    runner = runner or LayerRunner(model)
    if runner.cache_layout.cache_type != cache_type:
        message = f"This model's KV cache stays in its own dtype, because mlx-lm's layers can't use {cache_type}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return runner


def traced(model: Model, is_modified: bool = False) -> Graph:
    """The model's graph for one token. `is_modified` says that a user has changed its modules since it was loaded."""
    mx.eval(model.parameters())  # An array that is still lazy would be traced with all that computes it.
    is_recurrent = [count > 0 for count in model.description.recurrent_arrays]
    return trace(model.as_traced, is_recurrent, is_modified)


class Runtime:
    """A model's backend and lowered graph.

    A user may replace or wrap the model's modules at any time. The runtime notices, and lowers the graph again.
    """

    def __init__(self, model: Model, backend: Backend[Any], footprint: Footprint, is_wired: bool) -> None:
        self.is_wired = is_wired
        self.backend = backend
        self.footprint = footprint
        self.pipeline: Runner | None = None  # if other processes hold some of its layers
        self.projector: Projector | None = None  # if the model sees images
        self.projector_refusal = ""  # why it doesn't, if there was an mmproj file for it
        self.extra_layers = [TokenHistory()] if model.description.short_range else []
        has_latents = any(shape.latent_width for shape in model.description.cache_layout.kv_shapes)
        self._mlx_lm_form = CacheForm(repeats_latents=has_latents)
        self._version = 0
        self._lowered_version: int | None = None
        self._lowered: dict[CacheForm, Runner] | None = {}  # It is None if that version can't be lowered.
        self._views: list[Iterable[object]] = []  # They follow changes to the modules.
        self._snapshot: list[object] = []  # what the views showed at the last `watch`

    def watch(self, model: Model) -> None:
        """Record what the model's modules hold, so that `version` can notice a change."""
        self._views = list(_views_into(model, visited={}))
        self._snapshot = self._contents()

    def version(self, model: Model) -> int:
        """A number that is zero for the model as it was loaded, and grows when it has been changed."""
        contents = self._contents()
        if len(contents) != len(self._snapshot) or any(map(operator.is_not, contents, self._snapshot)):
            self._version += 1
            self.watch(model)
        return self._version

    def _contents(self) -> list[object]:
        return list(itertools.chain.from_iterable(self._views))

    def lower(
        self,
        model: Model,
        hidden_layers: Sequence[int] = (),
        form: CacheForm = _DEFAULT_FORM,
        rows_from: Projector | None = None,
    ) -> Runner:
        """Trace the model and lower it to a new runner, which gives out the hidden states after `hidden_layers`.

        With `rows_from`, it is the runner to which an `ImageRunner` gives that projector's rows.
        """
        return self.backend.lower(self.graph(model, form, rows_from), model.description.dtype, hidden_layers)

    def graph(self, model: Model, form: CacheForm, rows_from: Projector | None = None) -> Graph:
        """The model's graph as it is lowered."""
        graph = traced(model, is_modified=self.version(model) > 0)
        self.watch(model)  # A module may keep something from its first call.
        if rows_from:
            graph = with_image_rows(graph, rows_from.deepstack_layers)
        if not form.repeats_latents:
            graph = with_latents_stored_once(graph)
        if form.cache_type is CacheType.Q8_0:
            graph = with_quantized_cache(graph)
        return graph

    def lowered(self, model: Model, form: CacheForm = _DEFAULT_FORM) -> Runner | None:
        """The runner for the model's current version. It is None, after one warning, if it can't be lowered."""
        refuse_if_forked()
        if not self.backend.can_lower:
            return None
        if self._lowered_version != self.version(model):
            self._lowered = {}
            self._lowered_version = self._version
        if self._lowered is not None and form not in self._lowered:
            try:
                self._lowered[form] = self.lower(model, form=form)
            except UnlowerableError as reason:
                self._lowered = None
                message = f"This model runs as mlx-lm's layers, slower and unbatched: its graph can't hold {reason}."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return self._lowered[form] if self._lowered else None

    def lowered_for_mlx_lm(self, model: Model) -> Runner | None:
        """The same, for a call with mlx-lm's caches, which have both keys and values in every layer."""
        return self.lowered(model, self._mlx_lm_form)


def _views_into(owner: object, visited: dict[int, object]) -> Iterator[Iterable[object]]:
    """Live views of the contents of every module, container and callable object that `owner` leads to."""
    if id(owner) in visited or isinstance(owner, Linear | type):
        return
    visited[id(owner)] = owner
    views: list[Iterable[object]] = []
    if isinstance(owner, list | tuple):
        views.append(owner)
    elif isinstance(owner, dict):
        views.append(owner.values())
    if isinstance(owner, nn.Module) or (callable(owner) and hasattr(owner, "__dict__")):
        views.append(vars(owner).values())
    for view in views:
        yield view
        for item in view:
            yield from _views_into(item, visited)
