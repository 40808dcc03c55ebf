"""Replaying a script against a server, and working out what it took from what the client saw."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple

from ...errors import UnsupportedError
from ..contenders.client import StreamedReply
from ..contenders.model_base import CallError, SelfTimedCall
from ..contenders.servers import ServerContender
from ..report.records import Result, TurnWait
from .model_run import PendingResult
from .serving_scripts import CacheUse, Conversation, Script, ScriptedRequest, ScriptStage, ScriptWriter

# A text can be split into tokens in several ways, and an end token has no text, so honest counts differ a little.
COUNT_TOLERANCE = 0.1
# A peer's template may differ from the file's. A larger difference in a prompt means that the work was another.
PROMPT_TOLERANCE = 0.25
TEMPLATE_TOKENS = 128  # A difference of up to this many is always put down to the template.


class _Outcome(NamedTuple):
    request: ScriptedRequest
    reply: StreamedReply
    tokens: int  # in the reply

    @property
    def was_streamed(self) -> bool:
        """Whether the first token's time can be told apart from that of the rest."""
        return len(self.reply.pieces) > 1 and self.tokens > 1

    @property
    def first_token_seconds(self) -> float | None:
        return self.reply.first_token_seconds if self.was_streamed or self.tokens <= 1 else None

    @property
    def decoding_seconds(self) -> float | None:
        """The time of each token after the first."""
        if not self.was_streamed or self.request.tokens == 1:
            return None
        return (self.reply.seconds - self.reply.first_token_seconds) / (self.tokens - 1)

    @property
    def missing_seconds(self) -> float:
        """How much longer the reply would have taken at the scripted length. It is negative for one that overran."""
        missing = self.request.tokens - max(self.tokens, 1)
        if self.was_streamed:
            return missing * (self.reply.seconds - self.reply.first_token_seconds) / (self.tokens - 1)
        if self.request.cache_use is CacheUse.WHOLE_PROMPT:  # Nearly all of its time was decoding.
            return missing * self.reply.seconds / max(self.tokens, 1)
        if _is_near(self.tokens, self.request.tokens):
            return 0.0
        raise CallError("its reply wasn't of the length that was asked for, and can't be timed token by token")


class _ReplayedStage(NamedTuple):
    seconds: float
    outcomes: list[_Outcome]

    @property
    def prefilled_again(self) -> int | None:
        """Whichever conversation comes first prefills what they share, so only the stage's sum has a meaning."""
        cached = [outcome.reply.cached_tokens for outcome in self.outcomes]
        if None in cached:
            return None
        reusable = sum(outcome.request.reusable_tokens for outcome in self.outcomes)
        return max(reusable - sum(max(tokens or 0, 0) for tokens in cached), 0)


class Replay:
    """One server's calls in one row. Each call replays the next script, and `result` gets what the client saw."""

    def __init__(
        self,
        server: ServerContender,
        writer: ScriptWriter,
        next_script: Callable[[], Script],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.result = Result(server.entrant.name, "ok")
        self._server = server
        self._writer = writer
        self._next_script = next_script
        self._options = options or {}
        self._latest: list[_ReplayedStage] = []
        self._prefilled_again: list[int] = []

    def pending(self, cached: Sequence[ScriptedRequest] = (), needs_warm_up: bool = True) -> PendingResult:
        """Its place in the rounds. The prompts of `cached` are put in the prefix cache first."""

        def prepare() -> SelfTimedCall:
            if self._server.has_hung:
                raise UnsupportedError("it hung earlier, and may still be working")
            for request in cached:
                self._chat({**request.body, "max_tokens": 1})
            self._server.settle()
            return self.run

        is_external = self._server.entrant.external
        return PendingResult(self.result, prepare, needs_warm_up, is_external, on_kept=self.keep)

    def run(self) -> float:
        """Replay the next script, and return its seconds, as if each reply had been of the scripted length."""
        script = self._next_script()
        try:
            self._latest = list(map(self._replay_stage, script))
        finally:
            self._server.settle()
        return sum(stage.seconds for stage in self._latest)

    def keep(self) -> None:
        """Add the latest call's figures to the result."""
        result = self.result
        outcomes = [outcome for stage in self._latest for outcome in stage.outcomes]
        _add_median(result.first_token_samples, [outcome.first_token_seconds for outcome in outcomes])
        _add_median(result.decoding_samples, [outcome.decoding_seconds for outcome in outcomes])
        for outcome in outcomes:
            if outcome.reply.drafted > 0 or self._options.get("speculate"):
                count_drafts(result, outcome.reply.drafted, max(outcome.reply.accepted, 0))
        if outcomes[0].request.cache_use is CacheUse.EARLIER_TURNS:
            self._keep_session(outcomes)

    def _keep_session(self, outcomes: list[_Outcome]) -> None:
        result = self.result
        if not result.turns:
            result.turns = [TurnWait(each.request.name, len(each.request.prompt_ids)) for each in outcomes]
        for turn, outcome in zip(result.turns, outcomes, strict=True):
            _add_median(turn.samples, [outcome.first_token_seconds])
        # Some servers give no count where nothing was cached, as in the first stage, which has nothing to reuse.
        counts = [stage.prefilled_again for stage in self._latest[1:]]
        if None not in counts:
            self._prefilled_again.append(sum(filter(None, counts)))
            result.prefilled_again = statistics.median_low(self._prefilled_again)

    def _replay_stage(self, stage: ScriptStage) -> _ReplayedStage:
        """Replies are counted and checked once the whole stage has ended, so that doing so delays no request."""
        start = perf_counter()

        def converse(conversation: Conversation) -> tuple[list[StreamedReply], float]:
            replies = [self._chat(request.body) for request in conversation]
            return replies, perf_counter() - start

        with ThreadPoolExecutor(len(stage)) as pool:
            try:
                answers = list(pool.map(converse, stage))
            finally:
                self._server.client.hang_up()  # After a failure or Ctrl-C, the other threads mustn't be waited for.
        outcomes = []
        ends = []
        for conversation, (replies, seconds) in zip(stage, answers, strict=True):
            own = list(map(self._outcome, conversation, replies))
            outcomes += own
            ends.append(seconds + sum(outcome.missing_seconds for outcome in own))
        return _ReplayedStage(max(ends), outcomes)

    def _chat(self, body: Mapping[str, Any]) -> StreamedReply:
        try:
            return self._server.chat({**body, **self._options})
        except CallError as error:
            self._server.explain(error)
            raise

    def _outcome(self, request: ScriptedRequest, reply: StreamedReply) -> _Outcome:
        if not self._server.entrant.external:
            return _Outcome(request, reply, reply.tokens or 0)  # Its count is our tokenizer's.
        _check_prompt(request, reply)
        tokens = len(self._writer.encode(reply.text))
        if reply.tokens is not None and _is_near(reply.tokens, tokens):
            tokens = max(reply.tokens, 0)
        elif reply.tokens is not None:
            self._server.add_caveat("counted a reply's tokens otherwise than our tokenizer, whose count is used")
        if not reply.pieces and request.tokens > 1:
            raise CallError("its reply had no text")
        outcome = _Outcome(request, reply, tokens)
        for caveat in _caveats(outcome):
            self._server.add_caveat(caveat)
        return outcome


def count_drafts(result: Result, drafted: int, accepted: int) -> None:
    """Add a call's drafts to a result's totals."""
    result.drafted = (result.drafted or 0) + drafted
    result.accepted = (result.accepted or 0) + accepted


def _add_median(samples: list[float], values: list[float | None]) -> None:
    if known := [value for value in values if value]:
        samples.append(statistics.median(known))


def _is_near(count: int, wanted: int) -> bool:
    return abs(count - wanted) <= 1 + COUNT_TOLERANCE * wanted


def _tolerated_tokens(request: ScriptedRequest) -> float:
    return max(PROMPT_TOLERANCE * len(request.prompt_ids), TEMPLATE_TOKENS)


def _check_prompt(request: ScriptedRequest, reply: StreamedReply) -> None:
    """Refuse to time a peer that did far less work than the others."""
    length = len(request.prompt_ids)
    tolerated = _tolerated_tokens(request)
    if reply.prompt_tokens and reply.prompt_tokens < length - tolerated:
        raise CallError(
            f"it counted {reply.prompt_tokens:,} of a prompt's {length:,} tokens: is its context too short?"
        )
    if request.cache_use is CacheUse.NOTHING and (reply.cached_tokens or 0) > tolerated:
        raise CallError(f"it took {reply.cached_tokens:,} tokens of a new prompt from its cache")


def _caveats(outcome: _Outcome) -> list[str]:
    request, reply, tokens = outcome
    has_other_length = not _is_near(tokens, request.tokens)
    is_cut_short = has_other_length and tokens < request.tokens and request.body.get("ignore_eos")
    uncached = 0 if reply.cached_tokens is None else len(request.prompt_ids) - reply.cached_tokens
    missed_cache = request.cache_use is CacheUse.WHOLE_PROMPT and uncached > _tolerated_tokens(request)
    found = {
        "ignored max_tokens, so its times are scaled to the right length": has_other_length and tokens > request.tokens,
        "ignored ignore_eos, so its times are scaled to the right length": is_cut_short,
        "didn't stream, so its first token can't be timed": outcome.first_token_seconds is None,
        "reasoned although it was asked not to, and those tokens are counted": reply.has_reasoning,
        "prefilled a prompt that it had just been sent, and that time is counted": missed_cache,
    }
    return [caveat for caveat, applies in found.items() if applies]
