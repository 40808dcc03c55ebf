"""A drafter that guesses a whole block of tokens in one pass, from the target's hidden states: DFlash or DFlash2."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...models.drafters.dflash import DFlash
from ...runner.cache_types import CacheType
from ...runner.interface import Array, Segment, Tokens
from ...runner.layout import MAX_DRAFT
from .drafter import IMPOSSIBLE, DraftCache, Drafter, DraftRequest, GuessSource, Intake, LazyGuesser, guess_together


class BlockDrafter(Drafter):
    """Its cache follows the target's. The last real token, which is in neither, opens each block."""

    def __init__(self, model: DFlash, cache_type: CacheType) -> None:
        super().__init__(model.block_runner(cache_type), Intake.LAYERS, model.description.hidden_input_width)
        self._context_runner = model.context_runner(cache_type)
        self._settings = model.settings
        self._selector = model.selector
        self._vocabulary = model.description.vocabulary
        self.runners.append(self._context_runner)
        self.target_layers = model.settings.target_layers
        self.max_guesses = min(model.settings.block_size, MAX_DRAFT) - 1

    def propose(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        behind = [request for request in requests if request.draft.cache.length < len(request.tokens) - 1]
        if behind:
            self._context_runner.forward([self._context(request.draft, len(request.tokens) - 1) for request in behind])
        outputs = self.runner.forward(list(map(self._block, requests)))
        guesses = []
        for request, output in zip(requests, outputs, strict=True):
            assert output.logits is not None
            request.draft.cache.truncate(len(request.tokens) - 1)
            guess = self._independent_guesses if self._selector is None else self._selected_guesses
            guesses.append(self._as_tokens(guess(request, output.logits)))
        return guesses

    def _prefill(self, draft: DraftCache, tokens: Sequence[int], stop: int) -> None:
        self._context_runner.forward([self._context(draft, stop, is_prompt=True)])

    def _context(self, draft: DraftCache, stop: int, is_prompt: bool = False) -> Segment:
        positions = range(draft.cache.length, stop)
        states = self._take_hidden(draft, positions.start, stop)
        return Segment(draft.cache, [0] * len(positions), positions, is_prompt=is_prompt, hidden_input=states)

    def _block(self, request: DraftRequest) -> Segment:
        start = len(request.tokens) - 1
        tokens = [request.tokens[-1], *[self._settings.mask_token] * request.guesses]
        return Segment(
            request.draft.cache,
            tokens,
            range(start, start + len(tokens)),
            logits_wanted=request.guesses,
            has_drafts=True,
            two_way=self._settings.two_way,
        )

    def _independent_guesses(self, request: DraftRequest, logits: Array) -> list[Any]:
        if isinstance(request.sample, LazyGuesser):  # It can't tell how sure a guess is, so it makes them all.
            return guess_together([GuessSource(request, logits, row, row) for row in range(request.guesses)])
        guesses: list[Any] = []
        while request.wants_another(guesses):
            guesses.append(request.sample(logits[len(guesses)], len(guesses)))
        return guesses

    def _selected_guesses(self, request: DraftRequest, outputs: Array) -> list[Any]:
        """Each guess is drawn from its position's candidates, as they score after the guess before."""
        assert self._selector is not None
        library = self._library
        candidates, scores = self._selector.lattice(outputs, request.tokens[-1], library)
        guesses: list[Any] = []
        chosen = 0
        while request.wants_another(guesses):
            position = len(guesses)
            logits: np.ndarray | mx.array = library.full((self._vocabulary,), IMPOSSIBLE, library.float32)
            logits[candidates[position]] = scores[position][chosen]
            guesses.append(request.sample(logits, position))
            chosen = library.argmax(candidates[position] == guesses[-1])
        return guesses
