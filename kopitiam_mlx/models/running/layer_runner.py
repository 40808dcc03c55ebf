"""The runner of last resort, for a model that can't be lowered: mlx-lm's own layers, on one sequence at a time."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, KVCache

from ...errors import UnsupportedError
from ...runner.cache import SequenceCache
from ...runner.interface import Array, OutputLayer, Segment, SegmentOutput
from ...runner.layout import CacheLayout, KvShape
from ..interface import Model
from ..modules.rope import with_long_factors


def new_layer_caches(recurrent_arrays: Sequence[int]) -> list[Any]:
    """mlx-lm's empty caches for the layers that have this many recurrent arrays each, where zero means a KV cache."""
    return [ArraysCache(count) if count else KVCache() for count in recurrent_arrays]


class LayerCache(SequenceCache):
    """mlx-lm's caches for one sequence. Windowed layers keep every token."""

    def __init__(self, layout: CacheLayout, recurrent_arrays: Sequence[int]) -> None:
        super().__init__(layout)
        self.layers = new_layer_caches(recurrent_arrays)

    @property
    def _kv_layers(self) -> list[KVCache]:
        return [layer for layer in self.layers if isinstance(layer, KVCache)]

    @property
    def _recurrent_layers(self) -> list[ArraysCache]:
        return [layer for layer in self.layers if isinstance(layer, ArraysCache)]

    def _reallocate(self, capacity: int, copies_all: bool = False) -> None:
        for layer in self._kv_layers:
            contents = layer.keys_and_values() if layer.offset else None
            layer.keys = None
            layer.values = None
            layer.offset = 0
            layer.step = capacity  # mlx-lm allocates this many rows at the next update.
            if contents:
                layer.update_and_fetch(*contents)
                mx.eval(layer.keys, layer.values)

    def _go_back(self, length: int) -> None:
        super()._go_back(length)
        for layer in self._kv_layers:
            layer.trim(self.length - length)

    def _unshare(self) -> None:
        self.layers = copy.deepcopy(self.layers)

    def _clear(self) -> None:
        self._restore_states([[None] * len(layer.cache) for layer in self._recurrent_layers])

    def _saved_windows(self) -> None: ...

    def _restore_windows(self, saved: None) -> None: ...

    def _saved_states(self) -> list[list[Any]]:
        return [list(layer.cache) for layer in self._recurrent_layers]

    def _restore_states(self, saved: list[list[Any]]) -> None:
        for layer, arrays in zip(self._recurrent_layers, saved, strict=True):
            layer.cache = list(arrays)

    def _replay(self, inputs: list[Any], tokens: int) -> None:
        raise UnsupportedError("mlx-lm's recurrent layers can't undo a draft")


class LayerRunner:
    """A `Runner` that calls mlx-lm's layers for each segment in turn."""

    is_async = False
    prefill_chunk = 512
    lone_prefill_chunk = 512

    def __init__(self, model: Model) -> None:
        self._model = model
        layout = model.description.cache_layout
        # mlx-lm's caches have no windows, and hold a latent both in the keys and as the values.
        widths = [width for shape in layout.kv_shapes for width in (shape.width, shape.latent_width) if width]
        self.cache_layout = replace(layout, kv_shapes=tuple(map(KvShape, widths)))
        self.can_undo_drafts = not layout.recurrent_numbers

    def new_cache(self) -> LayerCache:
        return LayerCache(self.cache_layout, self._model.description.recurrent_arrays)

    def forward(self, batch: Sequence[Segment]) -> list[SegmentOutput]:
        return list(map(self._forward, batch))

    def wait(self) -> None:
        """`forward` has done all its work by the time that it returns."""

    def warm_up(self, with_hidden: bool = False) -> None: ...

    def idle_work(self) -> Iterator[None]:
        return self._model.runtime.backend.idle_work()

    def output_layer(self) -> OutputLayer:
        model = self._model
        dtype = model.description.dtype if model.runtime.backend.is_lazy else mx.float32

        def logits_of(hidden: Array) -> np.ndarray:
            batch_of_one = mx.array(hidden, dtype)[None]
            return _as_numpy(model.head(batch_of_one)[0])

        return logits_of

    def _forward(self, segment: Segment) -> SegmentOutput:
        cache = cast(LayerCache, segment.cache)
        if segment.positions[0] != cache.length:
            raise UnsupportedError("mlx-lm's layers take a token's position from the length of its cache")
        if segment.two_way:
            raise UnsupportedError("mlx-lm's layers have no two-way attention")
        cache.begin_segment(len(segment.tokens), segment.has_drafts)
        trunk = self._model[self._model.description.trunk]
        if segment.hidden_input is not None:  # Only a draft layer takes it, through its `DraftEmbedding`.
            trunk.embed_tokens.given.states = mx.array(segment.hidden_input)[None]
        ids = mx.array([list(segment.tokens)], mx.uint32)
        with with_long_factors([segment.long_rope]):
            hidden = trunk(ids, cache.layers)[0]
        for layer in cache.layers:
            if isinstance(layer, ArraysCache):  # mlx-lm keeps slices, which would keep the whole step alive.
                layer.cache = [mx.contiguous(array) for array in layer.cache]
        mx.eval([layer.state for layer in cache.layers])
        cache.advance(len(segment.tokens))

        logits: Array | None = None
        if segment.logits_wanted:
            logits = self.output_layer()(_as_numpy(hidden[-segment.logits_wanted :]))
        return SegmentOutput(logits, _as_numpy(hidden) if segment.wants_hidden else None)


def _as_numpy(values: mx.array) -> np.ndarray:
    return np.array(values.astype(mx.float32))
