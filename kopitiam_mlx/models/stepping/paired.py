"""A model with a smaller one that drafts for it. Their sequences are kept, copied and cut together."""

from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from .base import Output, Stepper, TokenSequence

MOST_BEHIND = 64  # tokens that a draft layer may have still to take in; each keeps a hidden state waiting


class Pair:
    """The helper may be behind, and catches up when it is asked for drafts."""

    carried = None

    def __init__(self, main: TokenSequence, helper: TokenSequence) -> None:
        self.main, self.helper = main, helper
        self.hidden: dict[int, Any] = {}  # by position, the main model's states that a draft layer hasn't taken in
        self.guessed: Any = None  # a draft layer's own latest state
        self.trusted = helper.length  # The helper's tokens after these are guesses.

    @property
    def length(self) -> int:
        return self.main.length

    @property
    def marks(self) -> Collection[int]:
        return self.main.marks

    def mark(self) -> None:
        self.main.mark()
        if self.helper.length == self.trusted:
            self.helper.mark()

    def keep_marks(self, lengths: Collection[int]) -> None:
        self.main.keep_marks(lengths)
        self.helper.keep_marks({*lengths, self.trusted})

    def nearest(self, length: int) -> int:
        return self.main.nearest(length)

    def go_back_to(self, length: int) -> None:
        self.main.go_back_to(length)
        self.hidden = {position: row for position, row in self.hidden.items() if position < length}
        self.trusted = min(self.trusted, length)
        self.drop_guesses()

    def drop_guesses(self) -> None:
        self.trusted = self.helper.nearest(self.trusted)
        self.helper.go_back_to(self.trusted)

    def saved(self, length: int, room: int) -> "Pair":
        return Pair(
            self.main.saved(length, room), self.helper.saved(self.helper.nearest(min(length, self.trusted)), room)
        )

    def make_room(self, room: int, prompt_length: int) -> None:
        for sequence in (self.main, self.helper):
            sequence.make_room(room, prompt_length)

    def rest(self) -> None:
        self.main.rest()


class PairedStepper(Stepper[Pair]):
    def __init__(self, main: Stepper[Any], helper: Stepper[Any]) -> None:
        self._main, self._helper, self.is_lazy, self.chunk = main, helper, main.is_lazy, main.chunk
        self.rewinds_drafts, self.vocabulary, self.short_range = main.rewinds_drafts, main.vocabulary, main.short_range
        self.weight_bytes, self._xp = main.weight_bytes + helper.weight_bytes, mx if main.is_lazy else np
        self._takes_hidden = bool(helper.carried_width)

    def prepare(self, with_hidden: bool = False) -> None:
        self._main.prepare(self._takes_hidden)
        self._helper.prepare(self._takes_hidden)

    def new_sequence(self) -> Pair:
        return Pair(self._main.new_sequence(), self._helper.new_sequence())

    def sequence_bytes(self, room: int) -> int:
        own = self._helper.sequence_bytes(room) + self._helper.mark_bytes(room) * (not self._helper.rewinds_drafts)
        return self._main.sequence_bytes(room) + own + 4 * self._helper.carried_width * 2 * MOST_BEHIND

    def mark_bytes(self, length: int) -> int:
        return self._main.mark_bytes(length) + self._helper.mark_bytes(length)

    def read(self, pieces: Sequence[tuple[Pair, Sequence[int]]], output: Output | None = None) -> list[Any]:
        results = self._main.read(
            [(pair.main, ids) for pair, ids in pieces], output or ("hidden" if self._takes_hidden else None)
        )
        if output:
            return results
        for index, (pair, ids) in enumerate(pieces):
            if self._takes_hidden:
                pair.hidden |= enumerate(results[index], pair.length - len(ids))
            pair.drop_guesses()
            if pair.trusted == pair.length - len(ids):
                self._catch_up(pair, ids)
        return []

    def advance(self, pieces: Sequence[tuple[Pair, Any, int]], spare_bytes: int = 0, hidden: Any = None) -> list[Any]:
        states: list[Any] | None = [] if self._takes_hidden else None
        results = self._main.advance([(pair.main, ids, wanted) for pair, ids, wanted in pieces], spare_bytes, states)
        for (pair, ids, _), rows in zip(pieces, states or (), strict=False):
            pair.hidden |= enumerate(rows, pair.length - len(ids))
        return results

    def follow(self, pair: Pair, tokens: Sequence[int]) -> None:
        """Keeps the helper from falling far behind while it isn't asked."""
        if (end := min(len(tokens) - 1, pair.length)) - pair.trusted > MOST_BEHIND:
            pair.drop_guesses()
            self._catch_up(pair, tokens[pair.trusted : min(end, pair.trusted + self.chunk)])

    def first_guesses(self, pieces: Sequence[tuple[Pair, Sequence[int]]]) -> list[Any]:
        """The helper's logits after each list of tokens, which holds all that its sequence has had."""
        given = []
        for pair, tokens in pieces:
            pair.drop_guesses()
            if pair.trusted == len(tokens):  # It has had them all, so the last is run again.
                pair.trusted -= 1
                pair.drop_guesses()
            while len(tokens) - pair.trusted > MOST_BEHIND:
                self._catch_up(pair, tokens[pair.trusted : min(len(tokens) - 1, pair.trusted + self.chunk)])
            given.append((pair, self._known(tokens[pair.trusted :]), self._carried(pair, len(tokens))))
        logits = self._guesses(given)
        for pair, _ in pieces:
            pair.trusted = pair.helper.length
            if not self._helper.rewinds_drafts:
                pair.helper.mark()
        return logits

    def next_guesses(self, pieces: Sequence[tuple[Pair, Any]]) -> list[Any]:
        """Its logits after one more token, which is a guess."""
        most = self._helper.vocabulary - 1
        return self._guesses([(pair, self._xp.minimum(token, most)[None], pair.guessed) for pair, token in pieces])

    def _guesses(self, given: list[tuple[Pair, Any, Any]]) -> list[Any]:
        states: list[Any] | None = [] if self._takes_hidden else None
        for pair, _, carried in given:
            pair.helper.carried = carried
        results = self._helper.advance([(pair.helper, ids, 1) for pair, ids, _ in given], 0, states)
        for (pair, *_), rows in zip(given, states or (), strict=False):
            pair.guessed = rows[-1:]
        missing = max(
            self.vocabulary - self._helper.vocabulary, 0
        )  # Models of a family pad their vocabularies differently.
        padded = (
            self._xp.pad(rows[0], (0, missing), constant_values=-1e30) if missing else rows[0] for rows in results
        )
        return [logits[: self.vocabulary] for logits in padded]

    def _catch_up(self, pair: Pair, ids: Sequence[int]) -> None:
        pair.helper.carried = self._carried(pair, pair.trusted + len(ids))
        self._helper.read([(pair.helper, self._known(ids))])
        pair.trusted = pair.helper.length

    def _known(self, ids: Sequence[int]) -> list[int]:
        return [min(token, self._helper.vocabulary - 1) for token in ids]

    def _carried(self, pair: Pair, end: int) -> Any:
        """A draft layer takes each token with the state before it. One that is gone costs only a poorer guess."""
        if not self._takes_hidden:
            return None
        zeros = self._xp.zeros(self._helper.carried_width, self._xp.float32)
        rows = self._xp.stack([pair.hidden.get(position - 1, zeros) for position in range(pair.trusted, end)])
        # A copy of the last ones, so that the rest can be freed.
        pair.hidden = {at: self._xp.array(row) for at, row in pair.hidden.items() if at >= end - 2}
        return rows
