"""A drafter that has no KV cache, and reads its target's: Gemma 4's."""

from collections.abc import Sequence
from typing import Any

from ...models.drafters.gemma4 import Gemma4Assistant
from ...runner.cache_types import CacheType
from ...runner.interface import Array, Segment, SegmentOutput, Tokens
from .autoregressive import StepwiseDrafter
from .drafter import DraftCache, DraftRequest, Intake


class BorrowingDrafter(StepwiseDrafter):
    """Its own cache only counts tokens. All its guesses are made at the last real token's position."""

    def __init__(self, model: Gemma4Assistant, cache_type: CacheType) -> None:
        description = model.description
        runner = model.runner(cache_type)
        super().__init__(runner, Intake.LAST_STATE, description.hidden_input_width, description.vocabulary)

    def _prefill(self, draft: DraftCache, tokens: Sequence[int], stop: int) -> None:
        draft.cache.advance(stop - draft.cache.length)
        self._take_hidden(draft, stop - 1, stop - 1)  # This drops all but the last.

    def _first_segment(self, request: DraftRequest) -> Segment:
        position = len(request.tokens) - 1
        request.draft.cache.advance(position - request.draft.cache.length)
        return _segment(request, request.tokens[-1:], self._take_hidden(request.draft, position - 1, position))

    def _next_segment(self, request: DraftRequest, guess: Any, output: SegmentOutput) -> Segment:
        assert output.logits is not None
        return _segment(request, self._library.asarray(guess)[None], output.logits[:, -self._hidden_width :])


def _segment(request: DraftRequest, token: Tokens, hidden: Array) -> Segment:
    positions = [len(request.tokens) - 1]
    return Segment(request.draft.cache, token, positions, 1, hidden_input=hidden, lender=request.targets_cache)
