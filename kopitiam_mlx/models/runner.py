"""One call of a model: its checks, and then the CPU's program or mlx-lm's own layers."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..backends.base import Backend, check_ids, dtype_name
from ..errors import InputError, UnsupportedError
from ..support.forks import refuse_if_forked
from . import cache_bridge, long_rope
from .description import Description
from .logits import Logits
from .retracing import Tracker
from .rope import with_long_factors


class Runner:
    def __init__(self, description: Description, backend: Backend[Any]) -> None:
        self.description, self.backend, self.is_lazy = description, backend, backend.is_lazy
        self.weight_bytes = sum(map(backend.held_bytes, description.matrices))
        self.short_range = description.short_range
        self.extra_layers = [long_rope.TokenHistory()] if self.short_range else []
        self._tracker = Tracker() if backend.name == "cpu" else None

    def program(self, model: Any) -> Any:
        """The model as it is now, lowered onto the CPU's kernels. None if it isn't run that way."""
        refuse_if_forked()
        return self._tracker and self._tracker.program(model)

    def carry(self, model: Any, hidden: mx.array) -> None:
        """Give a draft layer the states for its next call."""
        model[self.description.trunk].embed_tokens.given.states = hidden

    def call(
        self, model: Any, inputs: mx.array, caches: Any, embeddings: mx.array | None, is_trusted: bool = False
    ) -> Logits:
        if caches is not None and len(caches) != (layers := len(self.description.caches) + len(self.extra_layers)):
            raise InputError(f"the cache has {len(caches)} layers, but the model has {layers}")
        if embeddings is not None:  # With no ids to run again, LongRoPE has the long factors throughout.
            if "input_embeddings" not in inspect.signature(model[self.description.trunk].__call__).parameters:
                raise UnsupportedError("this architecture can't take input_embeddings")
            caches = caches and caches[: len(self.description.caches)]
            return self._by_layers(model, inputs, caches, [True], embeddings.astype(self.description.dtype))
        if not is_trusted:
            self._check(inputs, is_step=caches is not None)
        forward = functools.partial(self._forward, model)
        if self.short_range:
            return long_rope.run(forward, self.short_range, inputs, caches)
        return forward(inputs, caches, [False] * len(inputs))

    def _check(self, ids: mx.array, is_step: bool) -> None:
        if not isinstance(ids, mx.array) or ids.ndim != 2 or not ids.size or not mx.issubdtype(ids.dtype, mx.integer):
            found = f"{dtype_name(ids.dtype)} {list(ids.shape)}" if isinstance(ids, mx.array) else type(ids).__name__
            raise InputError(f"a model takes token ids as an MLX array [batch, length], not {found}")
        # The CPU's lookup checks them itself. In a lazy step it clamps them, since looking would make a GPU wait.
        if self.is_lazy and not (is_step and ids.shape[1] == 1):
            try:
                mx.eval(ids)
            except ValueError:  # Inside `mx.compile`, ids have no values.
                return
            self.check_ids(ids)

    def check_ids(self, ids: Any) -> None:
        check_ids(np.asarray(ids), self.description.vocabulary)

    def _forward(self, model: Any, ids: mx.array, caches: Any, is_long: Sequence[bool]) -> Logits:
        if (lowered := self.program(model)) and cache_bridge.takes(lowered, caches):
            return cache_bridge.run(lowered, ids, caches, is_long)
        return self._by_layers(model, ids, caches, is_long, None)

    def _by_layers(
        self, model: Any, ids: mx.array, caches: Any, is_long: Sequence[bool], embeddings: mx.array | None
    ) -> Logits:
        with with_long_factors(is_long):
            hidden = model[self.description.trunk](ids, caches, *[embeddings] * (embeddings is not None))
        return Logits(hidden if self.is_lazy else hidden.astype(mx.float32), model.head)
