"""A model on the `cpu` backend: mlx-lm's, except that its layers run as one native program where they can."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .cpu_decoder import Decoder


class _LogitsOnDemand:
    """mlx-lm's generation runs a prompt only for its cache, and relies on MLX's laziness to skip the logits.

    Our kernels are eager, so that module gets this: it either drops it, or indexes it for the last positions. MLX's
    functions take only real arrays, so every other caller gets one.
    """

    def __init__(self, hidden: mx.array, head: Callable[[mx.array], mx.array]) -> None:
        self._hidden, self._head = hidden, head

    def __getitem__(self, index: tuple[slice, int | slice, slice]) -> mx.array:
        sequences, positions, tokens = index
        return self._head(self._hidden[sequences, positions])[..., tokens]


@functools.cache
def on_cpu(model_class: Any) -> Any:
    class Model(model_class):
        def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> Any:
            if input_embeddings is not None:
                hidden = self.model(inputs, cache, input_embeddings.astype(self.description.dtype))
            elif self.decoder.takes(cache):
                hidden = self.decoder(inputs, cache or [KVCache() for _ in self.layers])
            else:
                hidden = self.model(inputs, cache)
            hidden, head = hidden.astype(mx.float32), self.get("lm_head", self.model.embed_tokens.rows)
            generating = sys._getframe(1).f_globals.get("__name__") == "mlx_lm.generate"
            return _LogitsOnDemand(hidden, head) if generating else head(hidden)

        @functools.cached_property
        def decoder(self) -> Decoder:
            return Decoder(self.description, self.model)

    if hasattr(model_class, "make_cache"):
        # The program masks a window out of a plain cache. A rotating one would send it to MLX's slow attention.
        def no_such_method(self: Any) -> Any:
            raise AttributeError("make_cache")

        Model.make_cache = property(no_such_method)
    return Model
