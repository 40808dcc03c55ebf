"""Drafters that guess one token in each pass, such as a smaller model or a draft (MTP) layer."""

import abc
from collections.abc import Collection, Sequence
from typing import Any

from ...graph.nodes import needs_long_factors
from ...runner.interface import Array, Runner, Segment, SegmentOutput, Tokens
from .drafter import IMPOSSIBLE, DraftCache, Drafter, DraftRequest, GuessSource, Intake, guess_together

MAX_GUESSES = 7


class StepwiseDrafter(Drafter):
    """Makes one guess in each pass, for all the requests together."""

    def __init__(self, runner: Runner, intake: Intake, hidden_width: int, target_vocabulary: int) -> None:
        super().__init__(runner, intake, hidden_width, runner.cache_layout.undo_bytes(MAX_GUESSES))
        self.max_guesses = MAX_GUESSES if runner.can_undo_drafts else 1  # The last guess never enters its cache.
        self._target_vocabulary = target_vocabulary

    def propose(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        guesses: list[list[Any]] = [[] for _ in requests]
        segments = dict(enumerate(map(self._first_segment, requests)))
        while segments:
            outputs = dict(zip(segments, self.runner.forward(list(segments.values())), strict=True))
            segments = {}
            sources = [
                GuessSource(requests[index], self._in_target_vocabulary(output.logits), 0, len(guesses[index]))
                for index, output in outputs.items()
            ]
            for (index, output), guess in zip(outputs.items(), guess_together(sources), strict=True):
                request = requests[index]
                guesses[index].append(guess)
                if request.wants_another(guesses[index]):
                    segments[index] = self._next_segment(request, guess, output)
        for request in requests:
            request.draft.cache.truncate(len(request.tokens))
        return list(map(self._as_tokens, guesses))

    @abc.abstractmethod
    def _first_segment(self, request: DraftRequest) -> Segment:
        """The pass that ends with the last real token."""

    @abc.abstractmethod
    def _next_segment(self, request: DraftRequest, guess: Any, output: SegmentOutput) -> Segment:
        """The pass of a guess, which was drawn from this output."""

    def _in_target_vocabulary(self, logits: Array | None) -> Array:
        """Models of one family pad their vocabularies to different sizes."""
        assert logits is not None
        missing = self._target_vocabulary - logits.shape[1]
        if missing > 0:
            return self._library.pad(logits, [(0, 0), (0, missing)], constant_values=IMPOSSIBLE)
        return logits[:, : self._target_vocabulary]


class AutoregressiveDrafter(StepwiseDrafter):
    """It runs every token. `hidden_width` is zero unless it takes the target's hidden states too."""

    def __init__(
        self, runner: Runner, vocabulary: int, target_vocabulary: int, hidden_width: int, short_range: int | None
    ) -> None:
        super().__init__(
            runner, Intake.FINAL_STATES if hidden_width else Intake.NOTHING, hidden_width, target_vocabulary
        )
        self._vocabulary = vocabulary
        self._short_range = short_range

    def follow(
        self, draft: DraftCache, tokens: Sequence[int], end: int, most: int, checkpoints: Collection[int]
    ) -> None:
        self._choose_rope(draft, tokens)
        super().follow(draft, tokens, end, most, checkpoints)

    def _prefill(self, draft: DraftCache, tokens: Sequence[int], stop: int) -> None:
        self.runner.forward([self._catching_up(draft, tokens, stop, is_prompt=True)])

    def _first_segment(self, request: DraftRequest) -> Segment:
        self._choose_rope(request.draft, request.tokens)
        return self._catching_up(request.draft, request.tokens, len(request.tokens), is_prompt=False)

    def _choose_rope(self, draft: DraftCache, tokens: Sequence[int]) -> None:
        long_rope = needs_long_factors(self._short_range, len(tokens))
        if long_rope != draft.long_rope:
            draft.cache.truncate(0)
            draft.long_rope = long_rope

    def _catching_up(self, draft: DraftCache, tokens: Sequence[int], stop: int, is_prompt: bool) -> Segment:
        """A draft layer takes each token with the target's hidden state for the token before."""
        start = draft.cache.length
        hidden = self._take_hidden(draft, start - 1, stop - 1) if draft.takes_hidden else None
        return Segment(
            draft.cache,
            [min(token, self._vocabulary - 1) for token in tokens[start:stop]],
            range(start, stop),
            logits_wanted=0 if is_prompt else 1,
            wants_hidden=draft.takes_hidden and not is_prompt,
            long_rope=draft.long_rope,
            is_prompt=is_prompt,
            hidden_input=hidden,
        )

    def _next_segment(self, request: DraftRequest, guess: Any, output: SegmentOutput) -> Segment:
        """After a guess, a draft layer takes its own hidden state in place of the target's."""
        draft = request.draft
        return Segment(
            draft.cache,
            self._library.minimum(guess, self._vocabulary - 1)[None],
            [draft.cache.length],
            logits_wanted=1,
            wants_hidden=draft.takes_hidden,
            long_rope=draft.long_rope,
            has_drafts=True,
            hidden_input=None if output.hidden is None else output.hidden[-1:],
        )
