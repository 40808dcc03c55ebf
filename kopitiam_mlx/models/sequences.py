"""One growing sequence of tokens, on any backend. This is how our own code runs a model."""

import copy
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, make_prompt_cache

PROMPT_CHUNK = 2048
CHAT_REWIND = 2048  # Tokens that a window can go back by, where that costs only their memory.


class TokenSequence(Protocol):
    is_lazy: bool  # whether `advance` returns before its work is done
    length: int

    def advance(self, ids: mx.array, wanted: int = 1) -> mx.array:
        """The logits `[wanted, vocabulary]` after each of the last ids."""

    def go_back_to(self, length: int) -> None:
        """Or further, if it no longer holds what that needs. Recurrent layers keep only the last prompt's end."""


def new_sequence(model: Any, rewind: int | None = None) -> TokenSequence:
    """It can always go back by `rewind` tokens."""
    if lowered := model.runner.program(model):
        return _InProgram(lowered, model.runner.short_range, max(rewind or 0, CHAT_REWIND))
    return _InCaches(model, keeps_windows=not rewind and model.runner.is_lazy)


class _InProgram:
    is_lazy = False

    def __init__(self, lowered: Any, short_range: int | None, rewind: int) -> None:
        self._lowered, self._state, self._short_range = lowered, lowered.new_state(rewind), short_range
        self._ids: list[int] = []
        self._is_long = False
        self.length = 0

    def advance(self, ids: mx.array, wanted: int = 1) -> mx.array:
        self._ids[self.length :] = np.asarray(ids).tolist()
        is_long = bool(self._short_range and len(self._ids) > self._short_range)
        start = self.length if is_long == self._is_long else 0  # Every key depends on LongRoPE's factors.
        self.length, self._is_long = 0, is_long  # as it is left if this is interrupted
        self._state.roll_back(self._state.length - start)
        (logits,) = self._lowered.step([(self._state, self._ids[start:], wanted, is_long)])
        self.length = len(self._ids)
        if len(ids) > 1:
            self._state.mark()
        return mx.array(logits)

    def go_back_to(self, length: int) -> None:
        self.length = self._state.nearest(length)


class _InCaches:
    def __init__(self, model: Any, keeps_windows: bool) -> None:
        self._model, self._keeps_windows, self.is_lazy = model, keeps_windows, model.runner.is_lazy
        self._start()

    def _start(self) -> None:
        self._caches = (self._keeps_windows and self._model.windowed_cache()) or make_prompt_cache(self._model)
        self.length = 0
        self._mark()

    def _mark(self) -> None:
        recurrent = {index: cache for index, cache in enumerate(self._caches) if isinstance(cache, ArraysCache)}
        self._marked_length, self._marked = self.length, copy.deepcopy(recurrent)

    def advance(self, ids: mx.array, wanted: int = 1) -> mx.array:
        model, is_prompt, length, self.length = self._model, len(ids) > 1, self.length + len(ids), 0
        while len(ids) > max(PROMPT_CHUNK, wanted):
            part = min(PROMPT_CHUNK, len(ids) - wanted)
            model.runner.call(model, ids[None, :part], self._caches, None)
            mx.eval([cache.state for cache in self._caches])
            mx.clear_cache()
            ids = ids[part:]
        logits = model.runner.call(model, ids[None], self._caches, None)
        self.length = length
        if is_prompt:
            self._mark()
        return logits[:, slice(-wanted, None) if wanted < len(ids) else slice(None), :][0]

    def go_back_to(self, length: int) -> None:
        if length and length == self.length:
            return
        if self._marked:
            length = self._marked_length if self._marked_length <= length else 0
        others = [cache for index, cache in enumerate(self._caches) if index not in self._marked]
        if not (length and all(cache.is_trimmable() for cache in others)):
            self._start()
            return
        for cache in others:
            cache.trim(self.length - length)
        for index, cache in self._marked.items():
            self._caches[index] = copy.deepcopy(cache)
        self.length = length
