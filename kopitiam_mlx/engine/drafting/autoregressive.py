"""A drafter that guesses one token in each pass: a smaller model with the same vocabulary, or a draft (MTP) layer."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...graph.nodes import needs_long_factors
from ...runner.interface import Array, Runner, Segment, Tokens
from .drafter import MOST_HIDDEN_ROWS, DraftCache, Drafter, DraftRequest

MAX_GUESSES = 7
_IMPOSSIBLE = -1e30


class AutoregressiveDrafter(Drafter):
    """`hidden_width` is that of the target's hidden states if it takes those, and otherwise zero."""

    def __init__(
        self, runner: Runner, vocabulary: int, target_vocabulary: int, hidden_width: int, short_range: int | None
    ) -> None:
        self.runner = runner
        self.takes_hidden = hidden_width > 0
        self.max_guesses = MAX_GUESSES if runner.can_undo_drafts else 1  # The last guess never enters its cache.
        self._vocabulary = vocabulary
        self._target_vocabulary = target_vocabulary
        self._hidden_width = hidden_width
        self._short_range = short_range
        self._library: Any = mx if runner.is_async else np
        self._scratch_bytes = 4 * hidden_width * MOST_HIDDEN_ROWS + runner.cache_layout.undo_bytes(MAX_GUESSES)

    def new_cache(self) -> DraftCache:
        return DraftCache(self.runner.new_cache(), self.takes_hidden, self._scratch_bytes)

    def cache_bytes(self, capacity: int) -> int:
        return self.runner.cache_layout.cache_bytes(capacity) + self._scratch_bytes

    def follow(
        self, draft: DraftCache, tokens: Sequence[int], end: int, most: int, checkpoints: Collection[int]
    ) -> None:
        self._choose_rope(draft, tokens)
        end = min(end, draft.cache.length + most)
        stops = sorted({end, *(length for length in checkpoints if length < end)})
        for stop in stops:
            if stop > draft.cache.length:
                self.runner.forward([self._catching_up(draft, tokens, stop, is_prompt=True)])
                if stop in checkpoints:
                    draft.cache.checkpoint()
        self.runner.wait()
        if self.runner.is_async:
            mx.eval(draft.hidden.parts)

    def propose(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        guesses: list[list[Any]] = [[] for _ in requests]
        segments = {}
        for index, request in enumerate(requests):
            self._choose_rope(request.draft, request.tokens)
            segments[index] = self._catching_up(request.draft, request.tokens, len(request.tokens), is_prompt=False)
        while segments:
            outputs = dict(zip(segments, self.runner.forward(list(segments.values())), strict=True))
            segments = {}
            for index, output in outputs.items():
                assert output.logits is not None
                request = requests[index]
                guess = request.sample(self._in_target_vocabulary(output.logits[0]), len(guesses[index]))
                guesses[index].append(guess)
                if len(guesses[index]) < request.guesses and request.wants_more():
                    segments[index] = self._guessing_on(request.draft, guess, output.hidden)
        for request in requests:
            request.draft.cache.truncate(len(request.tokens))
        return [mx.stack(own) if self.runner.is_async else own for own in guesses]

    def _choose_rope(self, draft: DraftCache, tokens: Sequence[int]) -> None:
        long_rope = needs_long_factors(self._short_range, len(tokens))
        if long_rope != draft.long_rope:
            draft.cache.truncate(0)
            draft.long_rope = long_rope

    def _catching_up(self, draft: DraftCache, tokens: Sequence[int], stop: int, is_prompt: bool) -> Segment:
        """A draft layer takes each token with the target's hidden state for the token before."""
        start = draft.cache.length
        hidden = None
        if self.takes_hidden:
            zeros = self._library.zeros((1, self._hidden_width), self._library.float32)
            hidden = draft.hidden.take(start - 1, stop - 1, zeros, self._library)
        return Segment(
            draft.cache,
            [min(token, self._vocabulary - 1) for token in tokens[start:stop]],
            range(start, stop),
            logits_wanted=0 if is_prompt else 1,
            wants_hidden=self.takes_hidden and not is_prompt,
            long_rope=draft.long_rope,
            is_prompt=is_prompt,
            hidden_input=hidden,
        )

    def _guessing_on(self, draft: DraftCache, guess: Any, own_hidden: Array | None) -> Segment:
        """After a guess, a draft layer takes its own hidden state in place of the target's."""
        return Segment(
            draft.cache,
            self._library.minimum(guess, self._vocabulary - 1)[None],
            [draft.cache.length],
            logits_wanted=1,
            wants_hidden=self.takes_hidden,
            long_rope=draft.long_rope,
            has_drafts=True,
            hidden_input=None if own_hidden is None else own_hidden[-1:],
        )

    def _in_target_vocabulary(self, logits: Array) -> Array:
        """Models of one family pad their vocabularies to different sizes."""
        missing = self._target_vocabulary - self._vocabulary
        if missing > 0:
            return self._library.pad(logits, (0, missing), constant_values=_IMPOSSIBLE)
        return logits[: self._target_vocabulary]
