"""Forecasting how long each serving task will take, from a short trial of each contender."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import KopitiamError
from ...models.describing.description import Description
from ..contenders.llama_peer import LlamaPeer
from ..contenders.servers import ServerContender
from ..report.records import Row
from ..report.statistics import LEAST_SAMPLES
from ..workloads import tasks
from .model_run import work_of
from .sampling import LEAST_LATE_SAMPLES
from .serving_scripts import CacheUse, ScriptWriter, requests_in

_TRIAL_PROMPT = 128  # tokens
_TRIAL_REPLY = 8
_CALLS = 1 + LEAST_SAMPLES  # in a row, with its warm-up
# These are rough. A forecast only chooses the tasks, and the deadline corrects one that was too low.
_DOUBLING_DEPTH = 5000  # Because of attention, a token at this depth costs twice as much as an early one.
_CLIENTS_STEPS = 5  # A step of 4 sequences and one of 16 take as long as this many steps of one.
_SAMPLED_SETUPS = 2  # llama.cpp's other set-ups are skipped after their warm-up.


class _Pace(NamedTuple):
    """A contender's seconds for each token, in a short sequence."""

    prefill: float
    decoding: float


class _TaskSize(NamedTuple):
    """What a task asks of a contender, in tokens."""

    calls: int = _CALLS
    prefilled: int = 0  # in each call
    decoded: int = 0  # in each call
    cached: int = 0  # These are prefilled once, beforehand.
    length: int = 0  # of its longest prompt

    def seconds(self, pace: _Pace) -> float:
        slowdown = self.length / _DOUBLING_DEPTH
        prefill = (self.cached + self.calls * self.prefilled) * pace.prefill * (1 + slowdown / 2)
        return prefill + self.calls * self.decoded * pace.decoding * (1 + slowdown)


class Forecaster:
    """Forecasts the tasks on one model. A contender whose pace wasn't measured counts as taking no time."""

    def __init__(self, writer: ScriptWriter, description: Description) -> None:
        self._writer = writer
        self._description = description
        self._server_paces: dict[ServerContender, _Pace] = {}
        self._llama_paces: list[_Pace] = []

    def measure_paces(self, servers: Sequence[ServerContender], llamas: Sequence[LlamaPeer]) -> None:
        """Try each server, and the first of llama.cpp's set-ups. If one fails, a row will show why."""
        for server in servers:
            with contextlib.suppress(KopitiamError):
                self._server_paces[server] = self._server_pace(server)
        if llamas:
            with contextlib.suppress(KopitiamError):
                self._llama_paces = [self._llama_pace(llamas[0])] * len(llamas)

    def seconds(self, task: str) -> float:
        """How long the task will take, with the fewest samples."""
        size = self._size(task)
        seconds = 0.0
        for server, pace in self._server_paces.items():
            rows = 2 if server.entrant.ours and task in tasks.DRAFTING_TASKS else 1
            seconds += 0 if server.has_hung else rows * size.seconds(pace)
        if task == "agent":
            return seconds
        sampled = size._replace(decoded=tasks.SHORT_REPLY) if task == "prose" else size
        warmed_up = sampled._replace(calls=1, cached=0)
        seconds += sum(map(sampled.seconds, self._llama_paces[:_SAMPLED_SETUPS]))
        return seconds + sum(map(warmed_up.seconds, self._llama_paces[_SAMPLED_SETUPS:]))

    def _server_pace(self, server: ServerContender) -> _Pace:
        server.chat(self._writer.filler(_TRIAL_PROMPT, 1, CacheUse.NOTHING).body)  # A first request may be slow.
        reply = server.chat(self._writer.filler(_TRIAL_PROMPT, _TRIAL_REPLY, CacheUse.NOTHING).body)
        server.settle()
        if len(reply.pieces) < 2:  # Its prefill and its decoding can't be told apart, so each is given half.
            return _Pace(reply.seconds / 2 / _TRIAL_PROMPT, reply.seconds / 2 / _TRIAL_REPLY)
        decoding_seconds = reply.seconds - reply.first_token_seconds
        return _Pace(reply.first_token_seconds / _TRIAL_PROMPT, decoding_seconds / (len(reply.pieces) - 1))

    def _llama_pace(self, llama: LlamaPeer) -> _Pace:
        vocabulary = self._description.vocabulary
        prefill = work_of(Row("prompt", _TRIAL_PROMPT, tokens=_TRIAL_PROMPT, results=[]), vocabulary)
        decoding = work_of(Row("generation", 0, tokens=_TRIAL_REPLY, results=[]), vocabulary)
        return _Pace(llama.timed(prefill)() / _TRIAL_PROMPT, llama.timed(decoding)() / _TRIAL_REPLY)

    def _size(self, task: str) -> _TaskSize:
        length = tasks.filler_length(task, self._description.context)
        match task:
            case "prompt" | "long-prompt":
                return _TaskSize(prefilled=length, length=length)
            case "deep":
                return _TaskSize(decoded=tasks.SHORT_REPLY, cached=length, length=length)
            case "prose":
                return _TaskSize(decoded=tasks.PROSE_REPLY)
            case "clients":
                return _TaskSize(decoded=_CLIENTS_STEPS * tasks.SHORT_REPLY, cached=tasks.SHORT_PROMPT)
            case "agent":
                requests = requests_in(self._writer.session())
                return _TaskSize(
                    calls=LEAST_LATE_SAMPLES,
                    prefilled=sum(len(request.prompt_ids) - request.reusable_tokens for request in requests),
                    decoded=sum(request.tokens for request in requests),
                    length=len(requests[-1].prompt_ids),
                )
        return _TaskSize(decoded=tasks.LONGEST_REUSING_REPLY, cached=tasks.SHORT_PROMPT)
