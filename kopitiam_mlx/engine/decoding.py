"""Choosing one reply's tokens from logits: its sampler, its grammar, its reasoning budget and its endings."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError, NonFiniteError
from ..runner.interface import Array
from .constraints import Constraint
from .guiding import CallGuide
from .reply import Reply
from .sampling.base import Draw, DrawSource, Sampler, likelihood_of
from .sampling.in_graph import GraphSampler, PendingDraw


class ReasoningBudget(NamedTuple):
    """The most tokens that a reply may spend on reasoning."""

    tokens: int
    closing: Sequence[int]  # the tokens that are forced once the reasoning has had that many


class Decoder:
    """Draws one reply's tokens, and adds those that are accepted to the reply."""

    def __init__(
        self,
        reply: Reply,
        sampler: Sampler,
        endings: Collection[int] = (),
        constraint: Constraint | None = None,
        reasoning_budget: ReasoningBudget | None = None,
        guide: CallGuide | None = None,
    ) -> None:
        self.sampler = sampler
        self.has_stopped = False  # by an ending, a stop text or its grammar
        self._reply = reply
        self._endings = endings
        self._constraint = constraint
        self._reasoning_budget = reasoning_budget
        self._guide = guide
        self._forced: list[int] = []
        self._has_new_constraint = False
        self._follow_calls()  # The prompt may have opened one.

    @property
    def invalidates_drafts(self) -> bool:
        """Whether the last token has changed what may follow it, in a way that no earlier draw could allow for."""
        return bool(self._forced) or self._has_new_constraint

    def draws(self, logits: Array, history: Sequence[int], drafts: Sequence[int]) -> Iterator[Draw]:
        """A token from each row of logits, drawn as if the drafts before that row had been accepted.

        It ends early at a draft that the grammar forbids. A forced token and a call's grammar depend on what is
        accepted, so a draw after the first is good only while `invalidates_drafts` is false.
        """
        for source in self._sources(logits, history, drafts):
            yield self.sampler.draw(logits[source.row], source.history, source.position, source.allowed)

    def pending_draws(self, logits: Array, history: Sequence[int], drafts: Sequence[int]) -> list[PendingDraw]:
        """The same draws on a GPU, where all of a step's are made together."""
        assert isinstance(self.sampler, GraphSampler)
        return list(map(self.sampler.pending, self._sources(logits, history, drafts)))

    def _sources(self, logits: Array, history: Sequence[int], drafts: Sequence[int]) -> Iterator[DrawSource]:
        position = self._reply.usage.tokens
        drafted_history = list(history) if self.sampler.penalties and drafts else None
        self._close_reasoning_if_due()
        if self._forced:
            allowed = np.arange(logits.shape[1]) == self._forced[0]
        else:
            allowed = self._allowed() if self._constraint else None
        constraint = self._constraint.copy() if self._constraint and drafts else None
        yield DrawSource(logits, 0, history, position, allowed)

        for row, draft in enumerate(drafts, 1):
            if constraint:
                if not constraint.allows(draft) or constraint.take(draft):
                    return
                try:
                    allowed = constraint.allowed()
                except InputError:  # If the draft is accepted, the next step meets this again.
                    return
            else:
                allowed = None
            if drafted_history is not None:
                drafted_history.append(draft)
            yield DrawSource(logits, row, drafted_history or history, position + row, allowed)

    def accept(self, draw: Draw) -> int:
        """Add a drawn token to the reply, and return it."""
        if not math.isfinite(draw.check):
            raise NonFiniteError
        token = int(draw.token)
        is_ending = token in self._endings
        likelihood = likelihood_of(token, draw.logprobs) if draw.logprobs and not is_ending else None
        text_is_over = self._reply.add(token, likelihood)
        self.has_stopped = is_ending or text_is_over or bool(self._constraint and self._constraint.take(token))
        if self._guide and not self.has_stopped:
            self._follow_calls()
        del self._forced[:1]
        self._close_reasoning_if_due()
        return token

    def _allowed(self) -> np.ndarray | None:
        assert self._constraint
        try:
            return self._constraint.allowed()
        except InputError:
            if not (self._guide and self._guide.may_give_up):
                raise
            self._constraint = None
            return None

    def _follow_calls(self) -> None:
        if self._guide:
            constraint = self._guide.constraint_after(self._constraint)
            self._has_new_constraint = constraint is not self._constraint
            self._constraint = constraint

    def _close_reasoning_if_due(self) -> None:
        budget = self._reasoning_budget
        is_spent = budget and self._reply.usage.reasoning_tokens >= budget.tokens
        if budget and is_spent and self._reply.is_reasoning and not self._forced:
            self._forced = list(budget.closing)
