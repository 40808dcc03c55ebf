"""One request on its way through the scheduler."""

import math
import time
from collections.abc import Collection, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import ContextError, InputError
from ..models.logits import non_finite_error
from ..models.stepping.base import Output, TokenSequence
from .options import Options
from .reply import Finish, Likelihood, Reply
from .sampling import Draw, Logprobs, Sampler


class Job:
    output: Output | None = None  # what it needs for each token of its prompt

    def __init__(self, reply: Reply, options: Options, sampler: Sampler, context: int) -> None:
        if not reply.prompt:
            raise InputError("the prompt is empty")
        if len(reply.prompt) >= context:
            raise ContextError(len(reply.prompt), context)
        self.reply, self.options, self._sampler = reply, options, sampler
        self.tokens, self.prompt_length = list(reply.prompt), len(reply.prompt)
        self.most_tokens = context if options.max_tokens < 0 else min(self.prompt_length + options.max_tokens, context)
        if options.prompt_logprobs:
            self.output = "logits"
        self.endings: Collection[int] = ()
        self.constraint: Any = None
        self.reasoning_end: Sequence[int] = ()
        self.boundaries: Sequence[int] = ()  # lengths that later prompts are likely to share
        self.finish: Finish | None = None
        self._forced: list[int] = []
        self._started = self._first_token = 0.0
        # While it runs:
        self.sequence: TokenSequence
        self.room = self.charge = 0  # in tokens, and in bytes
        self.marks: list[int] = []
        self.drawn: Draw | None = None  # a token that hasn't been looked at yet
        self.runs_alone = False

    @property
    def unread(self) -> int:
        """Tokens to take in before the one that the next is drawn after."""
        return max(len(self.tokens) - 1 - self.sequence.length, 0)

    @property
    def wants_token(self) -> bool:
        return len(self.tokens) + (self.drawn is not None) < self.most_tokens

    def start(self) -> None:
        if not self._started:
            self._started, self.reply.usage.cached_tokens = time.perf_counter(), self.sequence.length

    def observe(self, start: int, logits: Any) -> None:
        """The output for the tokens from `start` on."""
        del self.reply.prompt_likelihoods[start:]
        for row, token in zip(logits, self.tokens[start + 1 : self.prompt_length], strict=False):
            self.reply.prompt_likelihoods.append(_likelihood(token, self._sampler.logprobs(row, token)))

    def draw(self, logits: Any) -> None:
        position, is_lazy = len(self.tokens) - self.prompt_length, isinstance(logits, mx.array)
        if self.reply.is_reasoning and not self._forced:
            self._forced = list(self.reasoning_end) * (
                0 <= self.options.reasoning_budget <= self.reply.usage.reasoning_tokens
            )
        allowed = None
        if self._forced:
            allowed = np.arange(len(logits)) == self._forced.pop(0)
        elif self.constraint and is_lazy:  # The GPU is still at work on these logits.
            allowed = self.constraint.allowed()
        self.drawn = self._sampler.draw(logits, self.tokens, position, allowed)
        if is_lazy:
            mx.async_eval(self.drawn.token, self.drawn.peak, tuple(self.drawn.logprobs or ()))
        elif self.constraint and not self.constraint.allows(int(self.drawn.token)):  # Most draws need no mask.
            self.drawn = self._sampler.draw(logits, self.tokens, position, self.constraint.allowed())

    def settle(self) -> None:
        """Add the token that was drawn to the reply."""
        if (drawn := self.drawn) is None:
            return
        self.drawn, token, usage, now = None, int(drawn.token), self.reply.usage, time.perf_counter()
        if not math.isfinite(drawn.peak):
            raise non_finite_error()
        self._first_token = self._first_token or now
        usage.prompt_seconds, usage.seconds = self._first_token - self._started, now - self._first_token
        self.tokens.append(token)
        is_end = token in self.endings
        is_over = self.reply.add(token, _likelihood(token, drawn.logprobs) if drawn.logprobs and not is_end else None)
        if is_end or is_over or (self.constraint and self.constraint.take(token)):
            self.finish = "stop"


class Embedding(Job):
    """The mean of a text's final hidden states, or the last of them."""

    output = "hidden"

    def __init__(self, reply: Reply, sampler: Sampler, context: int, pools_last: bool) -> None:
        super().__init__(reply, Options(max_tokens=0), sampler, context)
        self._pools_last, self.total = pools_last, np.zeros(1)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.sequence.length

    def observe(self, start: int, hidden: Any) -> None:
        rows = np.asarray(hidden)
        if not np.isfinite(rows).all():
            raise non_finite_error()
        self.total = (
            rows[-1].astype(np.float64) if self._pools_last else rows.sum(0, np.float64) + self.total * bool(start)
        )

    def vector(self, dimensions: int | None = None) -> np.ndarray:
        if (dimensions or 0) > len(self.total):
            raise InputError(f"dimensions may be at most {len(self.total):,}")
        kept = self.total[:dimensions]
        return (kept / (np.linalg.norm(kept) or 1)).astype(np.float32)


def _likelihood(token: int, logprobs: Logprobs | None) -> Likelihood:
    assert logprobs
    if not math.isfinite(logprobs.chosen):
        raise non_finite_error()
    top = zip(logprobs.tokens.tolist(), logprobs.values.tolist(), strict=True)
    return Likelihood(token, float(logprobs.chosen), list(top))
