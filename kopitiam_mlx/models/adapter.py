"""All that depends on mlx-lm's private names or habits. Its version is capped for the sake of this file."""

import functools
import sys
from typing import Any

import mlx.core as mx
from mlx_lm import tokenizer_utils
from mlx_lm.models import gated_delta, ssm
from mlx_lm.models.cache import ArraysCache, KVCache

from ..graph import tracing


def _delta_rule(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, rate: mx.array, *_: Any
) -> tuple[mx.array, None]:
    return tracing.recurrence(q, k, v, decay, rate), None


def _scan(x: mx.array, *arguments: Any, **_: Any) -> tuple[mx.array, None]:
    log_rates, keys, queries, direct, steps, step_bias, _state, limits = arguments
    steps = ssm.compute_dt(steps, step_bias, limits)
    y = tracing.recurrence(queries, keys, x * steps[..., None], mx.exp(-mx.exp(log_rates) * steps))
    return y + x * direct[:, None], None


class _Headless:
    """Stands in for a model and for its `model`, so that mlx-lm's `__call__` runs only what follows the layers."""

    def __init__(self, real: Any, hidden: mx.array) -> None:
        self._real, self._hidden = real, hidden

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return _Headless(found, self._hidden) if name in ("model", "backbone") else found

    def __call__(self, *_: Any, **__: Any) -> mx.array:
        return self._hidden


@functools.cache
def adapted(model_class: Any) -> Any:
    """The class, with its calls handed to `runner`."""

    class Model(model_class):
        description: Any
        runner: Any

        def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> Any:
            logits, caller = self.runner.call(self, inputs, cache, input_embeddings), sys._getframe(1)
            # mlx-lm's generation drops a prompt's logits, or indexes them, and relies on laziness to skip the rest.
            if self.runner.is_lazy or caller.f_globals.get("__name__") != "mlx_lm.generate":
                return logits[:, :, :]
            # An error in a batch would end every request in it.
            return logits.refusing_non_finite() if "generate_step" in caller.f_code.co_qualname else logits

        def as_traced(self, inputs: mx.array, cache: Any) -> mx.array:
            with (
                tracing.replaced(gated_delta, "gated_delta_ops", _delta_rule),
                tracing.replaced(gated_delta, "gated_delta_kernel", _delta_rule),
                tracing.replaced(ssm, "ssm_attn", _scan),
            ):
                return super().__call__(inputs, cache)

        def head(self, hidden: mx.array) -> mx.array:
            return model_class.__call__(_Headless(self, hidden), None)

        def windowed_cache(self) -> list[Any] | None:
            """mlx-lm's own choice, in which a window that is full can't be trimmed."""
            return super().make_cache() if hasattr(model_class, "make_cache") and not self.runner.extra_layers else None

        @property
        def make_cache(self) -> Any:
            """Keys and values go in plain caches, which drafts can trim."""
            if self.description.caches == (0,) * len(super().layers):
                raise AttributeError("make_cache")  # Then mlx-lm makes them, and heeds `max_kv_size`.
            return lambda: [ArraysCache(arrays) if arrays else KVCache() for arrays in self.description.caches]

        @property
        def layers(self) -> list[Any]:
            """mlx-lm makes a cache for each of these."""
            return [*super().layers, *self.runner.extra_layers]

    return Model


def tool_parser_name(tokenizer: Any) -> str | None:
    return tokenizer_utils._infer_tool_parser(tokenizer)
