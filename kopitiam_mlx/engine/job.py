"""One request on its way through the scheduler."""

import math
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import ContextError, InputError
from ..models.logits import non_finite_error
from ..models.stepping.base import Output, TokenSequence
from .drafting.lookup import Lookup, Rate
from .options import Options
from .reply import Finish, Likelihood, Reply
from .sampling.base import Draw, Logprobs, Sampler

# A draft model that has been given up on is tried again after a while, since the text may have changed.
_RETRIED_RATE, _RECOVERY = 0.8, 0.001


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
        self.drawn: Iterable[Draw] = ()  # tokens that haven't been looked at yet
        self.drafts: Any = []  # the guesses for them
        self.drafts_are_models = self.is_reading = self.runs_alone = self.was_behind = False
        self.lookup: Lookup | None = None
        self.model_rate = Rate(0.6)

    @property
    def unread(self) -> int:
        """Tokens of the prompt to take in before its last one."""
        return max(self.prompt_length - 1 - self.sequence.length, 0)

    @property
    def wants_token(self) -> bool:
        return len(self.tokens) + bool(self.drawn) < self.most_tokens

    @property
    def needs_history(self) -> bool:
        return bool(self.constraint) or bool(self._sampler.penalties)

    @property
    def draft_room(self) -> int:
        """The most drafts that it can take now."""
        if not self.options.speculate or self.sequence.length < len(self.tokens) - 1:
            return 0
        usage, budget = self.reply.usage, self.options.reasoning_budget
        room = min(self.most_tokens, self.room) - len(self.tokens) - 1
        if budget >= 0 and (self.reply.is_reasoning or not usage.tokens):  # Tokens are forced from there on.
            room = min(room, budget - usage.reasoning_tokens - 1)
        return max(room, 0)

    def next_ids(self, most: int) -> Any:
        """What the model takes next: tokens that it is behind by, or else the latest one and any drafts."""
        if self.drawn:
            return next(iter(self.drawn)).token[None]
        ids = self.tokens[self.sequence.length : self.sequence.length + most]
        self.was_behind = len(ids) > 1
        if isinstance(self.drafts, mx.array):
            return mx.concatenate([mx.array(ids, mx.uint32), self.drafts.astype(mx.uint32)])
        return ids + self.drafts

    def start(self) -> None:
        if not self._started:
            self._started, self.reply.usage.cached_tokens = time.perf_counter(), self.sequence.length

    def observe(self, start: int, logits: Any) -> None:
        """The output for the tokens from `start` on."""
        del self.reply.prompt_likelihoods[start:]
        for row, token in zip(logits, self.tokens[start + 1 : self.prompt_length], strict=False):
            self.reply.prompt_likelihoods.append(_likelihood(token, self._sampler.logprobs(row, token)))

    def guess(self, logits: Any, ahead: int) -> Any:
        return self._sampler.choose(logits, self.tokens, len(self.tokens) - self.prompt_length + ahead)[0]

    def draw(self, logits: Any) -> None:
        """A token from each row. A draft is accepted if it is the token that would have been drawn anyway."""
        if self.was_behind and self.sequence.length < len(self.tokens):
            return
        if isinstance(logits, np.ndarray):
            self.drawn = map(self._drawn_on_host, logits)  # Each is drawn only once those before it have been added.
            return
        draws, position, constraint = [], len(self.tokens) - self.prompt_length, self.constraint
        constraint = constraint and (constraint.copy() if len(self.drafts) else constraint)
        for ahead in range(len(logits)):
            # The GPU is still at work on these logits, so a mask costs no time.
            allowed = self._forced_mask(logits.shape[1]) if not ahead else None
            allowed = constraint.allowed() if allowed is None and constraint else allowed
            history = self.tokens + self.drafts[:ahead] if ahead and self.needs_history else self.tokens
            draws.append(self._sampler.draw(logits[ahead], history, position + ahead, allowed))
            guess = self.drafts[ahead] if constraint and ahead < len(self.drafts) else None
            if guess is not None and (not constraint.allows(guess) or constraint.take(guess)):
                break
        mx.async_eval(draws)
        self.drawn = draws

    def _drawn_on_host(self, logits: np.ndarray) -> Draw:
        position = len(self.tokens) - self.prompt_length
        drawn = self._sampler.draw(logits, self.tokens, position, self._forced_mask(len(logits)))
        if self.constraint and not self.constraint.allows(drawn.token):  # Most draws need no mask.
            drawn = self._sampler.draw(logits, self.tokens, position, self.constraint.allowed())
        return drawn

    def _forced_mask(self, vocabulary: int) -> np.ndarray | None:
        if 0 <= self.options.reasoning_budget <= self.reply.usage.reasoning_tokens and self.reply.is_reasoning:
            self._forced = self._forced or list(self.reasoning_end)
        return np.arange(vocabulary) == self._forced[0] if self._forced else None

    def settle(self) -> None:
        """Add what was drawn to the reply, up to the first wrong draft, and take the drafts after that back."""
        if not (draws := self.drawn):
            return
        drafts: Any = self.drafts.tolist() if isinstance(self.drafts, mx.array) else self.drafts
        usage, self.drawn, self.drafts = self.reply.usage, (), []
        usage.drafted += len(drafts)
        for drawn, draft in zip(draws, (*drafts, None), strict=False):
            is_hit = self._add(drawn) == draft
            usage.accepted += is_hit
            if draft is not None and self.drafts_are_models:
                self.model_rate.add(is_hit)
            if self.finish or not is_hit:
                break
        if drafts:
            if self.sequence.length >= len(self.tokens):
                self.sequence.go_back_to(self.sequence.nearest(len(self.tokens) - 1))
            self.sequence.keep_marks(self.marks)
        elif self.model_rate.value < _RETRIED_RATE:
            self.model_rate.value += _RECOVERY

    def _add(self, drawn: Draw) -> int:
        token, usage, now = int(drawn.token), self.reply.usage, time.perf_counter()
        if not math.isfinite(drawn.check):
            raise non_finite_error()
        self._first_token = self._first_token or now
        usage.prompt_seconds, usage.seconds = self._first_token - self._started, now - self._first_token
        self.tokens.append(token)
        del self._forced[:1]
        if self.lookup:
            self.lookup.follow(token)
        is_end = token in self.endings
        is_over = self.reply.add(token, _likelihood(token, drawn.logprobs) if drawn.logprobs and not is_end else None)
        if is_end or is_over or (self.constraint and self.constraint.take(token)):
            self.finish = "stop"
        return token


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


def _likelihood(token: int, logprobs: Logprobs) -> Likelihood:
    if not math.isfinite(logprobs.chosen):
        raise non_finite_error()
    top = zip(*(part if isinstance(part, list) else part.tolist() for part in logprobs[1:]), strict=True)
    return Likelihood(token, float(logprobs.chosen), list(top))
