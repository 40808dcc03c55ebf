"""Fitting mlx-lm's model classes to our runtime and to tracing. Its version is capped for the names used here."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm

from ...graph import markers, tracing
from ..describing.description import Description
from ..for_mlx_lm.calling import call_model
from ..for_mlx_lm.state_space import guard_state_space_kernel
from .layer_runner import new_layer_caches
from .runtime import Runtime


@functools.cache
def adapted(model_class: Any) -> type:
    """A subclass of one of mlx-lm's models that implements `interface.Model`, and hands its calls to our runtime."""
    guard_state_space_kernel()

    class AdaptedModel(model_class):
        description: Description
        runtime: Runtime

        def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> mx.array:
            return call_model(self, inputs, cache, input_embeddings)

        def as_traced(self, inputs: mx.array, cache: Any) -> mx.array:
            with _leaving_markers(super().layers):
                return super().__call__(inputs, cache)

        def head(self, hidden: mx.array) -> mx.array:
            return model_class.__call__(_WithoutTrunk(self, hidden), None)

        @property
        def make_cache(self) -> Callable[[], list[Any]]:
            """The function that mlx-lm makes caches with. Windowed layers get plain ones, which drafts can trim."""
            if self.description.recurrent_arrays == (0,) * len(super().layers):
                # For a model without this method, mlx-lm makes a KV cache for each layer and heeds `max_kv_size`.
                raise AttributeError("make_cache")
            return lambda: new_layer_caches(self.description.recurrent_arrays)

        @property
        def layers(self) -> list[nn.Module]:
            """mlx-lm makes a cache for each of these."""
            return [*super().layers, *self.runtime.extra_layers]

    return AdaptedModel


class _WithoutTrunk:
    """A proxy for a model, whose trunk returns a given hidden state.

    mlx-lm has no method for the head alone, and families scale or cap their logits in the model's `__call__`. Running
    that on this proxy does only what follows the trunk.
    """

    def __init__(self, module: nn.Module, hidden: mx.array) -> None:
        self._module = module
        self._hidden = hidden

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        is_trunk = name in ("model", "backbone")
        return _WithoutTrunk(found, self._hidden) if is_trunk else found

    def __call__(self, *_: Any, **__: Any) -> mx.array:
        return self._hidden


@contextlib.contextmanager
def _leaving_markers(layers: list[nn.Module]) -> Iterator[None]:
    """Patch mlx-lm so that a trace has a marker for each recurrence, and for the output of each of these layers."""
    layer_classes = {type(layer) for layer in layers if isinstance(layer, nn.Module)}
    with contextlib.ExitStack() as patches:
        patches.enter_context(tracing.replaced(gated_delta, "gated_delta_ops", _traced_delta_rule))
        patches.enter_context(tracing.replaced(gated_delta, "gated_delta_kernel", _traced_delta_rule))
        patches.enter_context(tracing.replaced(ssm, "ssm_attn", _traced_mamba_scan))
        for layer_class in layer_classes:
            call = _marking_output(layer_class.__call__, layers)
            patches.enter_context(tracing.replaced(layer_class, "__call__", call))
        yield


def _traced_delta_rule(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, *_: Any
) -> tuple[mx.array, None]:
    """Like mlx-lm's, it returns the output and the new state. A trace has no state."""
    return markers.recurrence(q, k, v, decay, beta), None


def _traced_mamba_scan(x: mx.array, *arguments: Any, **_: Any) -> tuple[mx.array, None]:
    """Mamba-2 as the same recurrence, with B for its keys, C for its queries, and D as a skip connection."""
    a_log, keys, queries, skip, time_steps, time_step_bias, _state, time_step_limits = arguments
    time_steps = ssm.compute_dt(time_steps, time_step_bias, time_step_limits)
    values = x * time_steps[..., None]
    decay = mx.exp(-mx.exp(a_log) * time_steps)
    y = markers.recurrence(queries, keys, values, decay)
    return (y + x * skip[:, None]).astype(x.dtype), None


def _marking_output(call_layer: Callable[..., Any], layers: list[nn.Module]) -> Callable[..., Any]:
    """Wrap a layer class's `__call__` so that it marks the hidden state after each of these layers."""

    def call(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
        result = call_layer(layer, *arguments, **options)
        if not any(layer is own for own in layers):
            return result
        if isinstance(result, tuple):  # Gemma 4's layers also return the keys and values that later ones share.
            return markers.layer_output(result[0]), *result[1:]
        return markers.layer_output(result)

    return call
