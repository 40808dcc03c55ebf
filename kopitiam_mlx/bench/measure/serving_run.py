"""Measuring `serve` on everyday work. One client times every server, and llama.cpp times its own decode call."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...models.describing.description import Description
from ...support.progress import Reporter
from ...support.threads import thread_count
from ..contenders.client import CHAT, ServerAddress
from ..contenders.llama_peer import LLAMA_SETUPS, LlamaPeer
from ..contenders.model_base import SelfTimedCall, TimedWork
from ..contenders.served import served
from ..contenders.servers import OurServer, ServerContender
from ..report.records import Result, Row, Workload
from ..workloads import tasks
from ..workloads.tasks import LONG_PROMPT, LONGEST_REUSING_REPLY, PROSE_REPLY, SHORT_REPLY
from . import peer_checks
from .forecasting import Forecaster
from .model_run import PendingResult, load_entrant, sample_results, work_of
from .planning import progress_of_part
from .replaying import Replay, count_drafts
from .sampling import OnRound, Timer
from .serving_scripts import (
    FULL_LENGTH,
    GREEDY,
    SAMPLING,
    CacheUse,
    Script,
    ScriptedRequest,
    ScriptWriter,
    alone,
    requests_in,
)
from .time_limit import TimeLimit

CLIENT_COUNTS = (4, 16)
LONGEST_SEQUENCE = LONG_PROMPT + 2 * SHORT_REPLY  # that memory is set aside for

_PROSE_PROMPTS = 4
_PROSE_SEEDS = 64  # Each call has the next seed, so that no single reply decides the rate of acceptance.
_PLAIN = {"speculate": False}
_SPECULATING = {"speculate": True}


class ServingOptions(NamedTuple):
    """What to time on a served model."""

    tasks: Sequence[str]
    text_set: str
    peers: Mapping[str, ServerAddress]  # running servers, by name
    time_limit: float | None  # seconds


def _timed_llama(llama: LlamaPeer, work: TimedWork) -> SelfTimedCall:
    """Time only a short reply, and scale that. Without drafts, later tokens cost it no less than the first ones."""
    shortened = replace(work, generated=min(work.generated, SHORT_REPLY))
    run = llama.timed(shortened)
    return lambda: run() * work.generated / shortened.generated


def _cached_work(requests: Sequence[ScriptedRequest]) -> TimedWork:
    """llama.cpp's form of some requests. As in our server, all but a prompt's last token is cached."""
    prompts = [request.prompt_ids for request in requests]
    return TimedWork(prompts, [len(ids) - 1 for ids in prompts], requests[0].tokens)


class ServingRun:
    """Fills in the workload of one served model. Each entrant and row is added as soon as it is finished."""

    # `run` sets these.
    _ours: OurServer
    _on_round: OnRound

    def __init__(
        self, workload: Workload, path: Path, description: Description, options: ServingOptions, timer: Timer
    ) -> None:
        self.time_limit = TimeLimit(options.time_limit)
        self._workload = workload
        self._path = path
        self._description = description
        self._options = options
        self._timer = timer
        self._writer = ScriptWriter(path)
        self._llamas: dict[str, LlamaPeer] = {}
        self._peers: list[ServerContender] = []

    def run(self, names: Sequence[str], dropped: Sequence[str], progress: Reporter) -> None:
        """Start a server and time each task. The first name is our backend, and the rest are llama.cpp's set-ups."""
        backend, *llama_names = names
        progress("starting the server", 0)
        options = f"--backend={backend}", f"--threads={thread_count()}", f"--dtype={self._workload.dtype}"
        with served(*options, "--", self._path) as server, self._timer.counting_as_ours(server.process):
            self._ours = OurServer(backend, server)
            self._ours.settle()
            self._workload.entrants.append(self._ours.entrant)
            self._load_llamas(llama_names, dropped)
            self._connect_peers(progress)
            forecaster = Forecaster(self._writer, self._description)
            if self.time_limit.is_set:
                progress("forecasting the tasks", 0)
                forecaster.measure_paces([self._ours, *self._peers], list(self._llamas.values()))
            for index, task in enumerate(self._options.tasks):
                if self.time_limit.admits(task, forecaster.seconds(task)):
                    task_progress = progress_of_part(progress, index, len(self._options.tasks))
                    self._on_round = functools.partial(task_progress, f"timing {task}")
                    self._on_round(0)
                    for row in self._rows(task):
                        self._workload.rows.append(row)

    def _load_llamas(self, names: Sequence[str], dropped: Sequence[str]) -> None:
        for name in names:
            load = functools.partial(LlamaPeer, self._path, context=1, setup=LLAMA_SETUPS[name])
            if llama := load_entrant(self._workload, name, dropped, load):
                self._llamas[name] = llama

    def _connect_peers(self, progress: Reporter) -> None:
        for name, address in self._options.peers.items():
            progress(f"checking {name}", 0)
            peer = peer_checks.connect(name, address, self._path, self._ours, self._writer)
            self._workload.entrants.append(peer.entrant)
            if not peer.entrant.unavailable:
                self._peers.append(peer)

    # The tasks.

    def _rows(self, task: str) -> Iterator[Row]:
        if task in tasks.REUSING_TASKS:
            yield from self._reusing_rows(task)
        elif task == "prose":
            yield from self._prose_rows()
        elif task == "clients":
            yield from map(self._clients_row, CLIENT_COUNTS)
        elif task == "agent":
            yield from self._agent_rows()
        elif task == "deep":
            yield self._deep_row()
        else:
            yield self._prompt_row(task)

    def _reusing_rows(self, task: str) -> list[Row]:
        prompt = tasks.reusing_prompt(self._options.text_set, task)
        request = self._writer.request(prompt.messages, LONGEST_REUSING_REPLY, GREEDY)
        reply = self._reply_ids(request, _PLAIN)
        request = request._replace(tokens=len(reply) or 1)  # A row needs a token, even if the model ends at once.
        return self._reply_rows(task, [request], cached=[request], plain_reply=reply)

    def _prose_rows(self) -> list[Row]:
        prompts = tasks.writing_prompts(self._options.text_set)[:_PROSE_PROMPTS]
        requests = [
            self._writer.request(prompt.messages, PROSE_REPLY, SAMPLING | {"seed": seed})
            for seed, prompt in zip(range(_PROSE_SEEDS), itertools.cycle(prompts))
        ]
        plain_reply = self._reply_ids(requests[0], _PLAIN)
        return self._reply_rows("prose", requests, cached=requests[: len(prompts)], plain_reply=plain_reply)

    def _clients_row(self, clients: int) -> Row:
        prompts = tasks.writing_prompts(self._options.text_set)[:clients]
        requests = [self._writer.request(prompt.messages, SHORT_REPLY, SAMPLING | FULL_LENGTH) for prompt in prompts]
        work = _cached_work(requests)
        tokens = clients * SHORT_REPLY
        row = Row("generation", work.cached_lengths[0], tokens, results=[], parallel=clients, task="clients")
        at_once = [[[request] for request in requests]]
        return self._measured_without_drafts(row, work, lambda: at_once, cached=requests)

    def _prompt_row(self, task: str) -> Row:
        length = tasks.filler_length(task, self._description.context)
        row = Row("prompt", length, tokens=length, results=[], task=task)
        work = work_of(row, self._description.vocabulary)
        return self._measured_without_drafts(row, work, lambda: alone(self._writer.filler(length, 1, CacheUse.NOTHING)))

    def _deep_row(self) -> Row:
        length = tasks.filler_length("deep", self._description.context)
        row = Row("generation", length, tokens=SHORT_REPLY, results=[], task="deep")
        request = self._writer.filler(length + 1, SHORT_REPLY, CacheUse.WHOLE_PROMPT)
        work = work_of(row, self._description.vocabulary)
        return self._measured_without_drafts(row, work, lambda: alone(request), cached=[request])

    def _agent_rows(self) -> list[Row]:
        """Only servers take part, since the task is about their caches."""
        requests = requests_in(self._writer.session())
        row = Row("generation", 0, tokens=sum(request.tokens for request in requests), results=[], task="agent")
        needed = max(len(request.prompt_ids) + request.tokens for request in requests)
        if needed > self._description.context:
            reason = f"it needs a context of {needed:,}, and the model has {self._description.context:,}"
            return [replace(row, results=[Result(self._ours.entrant.name, "skipped", reason)])]

        def session(server: ServerContender, options: Mapping[str, bool]) -> PendingResult:
            return Replay(server, self._writer, self._writer.session, options).pending(needs_warm_up=False)

        others = [session(peer, {}) for peer in self._peers]
        return self._measured_with_drafts(row, session(self._ours, _PLAIN), session(self._ours, _SPECULATING), others)

    # Timing.

    def _measured_without_drafts(
        self, row: Row, work: TimedWork, next_script: Callable[[], Script], cached: Sequence[ScriptedRequest] = ()
    ) -> Row:
        replays = [Replay(self._ours, self._writer, next_script, _PLAIN)]
        replays += [Replay(peer, self._writer, next_script) for peer in self._peers]
        return self._measured(row, [*(replay.pending(cached) for replay in replays), *self._plain_llamas(work)])

    def _reply_rows(
        self, task: str, requests: list[ScriptedRequest], cached: list[ScriptedRequest], plain_reply: list[int]
    ) -> list[Row]:
        """The rows of a task in which each call sends the next of the requests.

        `plain_reply` is ours to the first. llama.cpp samples nothing, so it can check drafts only for a greedy reply.
        """

        def in_turn(server: ServerContender, options: Mapping[str, bool]) -> PendingResult:
            scripts = itertools.cycle(map(alone, requests))
            return Replay(server, self._writer, lambda: next(scripts), options).pending(cached)

        work = _cached_work(requests[:1])
        plain = in_turn(self._ours, _PLAIN)
        drafting = in_turn(self._ours, _SPECULATING)
        self._check_speculation(drafting.result, requests[0], plain_reply)
        others = [*(in_turn(peer, {}) for peer in self._peers), *self._plain_llamas(work)]
        drafting_llamas = self._drafting_llamas(work, plain_reply or [0]) if task in tasks.REUSING_TASKS else []

        row = Row("generation", work.cached_lengths[0], tokens=work.generated, results=[], task=task)
        return self._measured_with_drafts(row, plain, drafting, others, drafting_llamas)

    def _measured_with_drafts(
        self,
        row: Row,
        plain: PendingResult,
        drafting: PendingResult,
        others: Sequence[PendingResult],
        drafting_llamas: Sequence[PendingResult] = (),
    ) -> list[Row]:
        """Time every way of using drafts in the same rounds, and give each a row."""
        row = self._measured(row, [plain, drafting, *others, *drafting_llamas])
        rows = [
            replace(row, results=_results([plain, *others])),
            replace(row, results=_results([drafting, *others]), drafts="ours"),
        ]
        if drafting_llamas:
            rows.append(replace(row, results=_results([drafting, *drafting_llamas]), drafts="both"))
        return rows

    def _reply_ids(self, request: ScriptedRequest, options: Mapping[str, bool]) -> list[int]:
        body = {**self._ours.fixed_options, **request.body, **options, "logprobs": True, "stream": False}
        (choice,) = self._ours.client.json(CHAT, body, dict)["choices"]
        return [entry["id"] for entry in choice["logprobs"]["content"]]

    def _check_speculation(self, result: Result, request: ScriptedRequest, plain_reply: list[int]) -> None:
        """On the CPU, speculation must change no token. Elsewhere, checking several tokens may round differently."""
        if self._ours.entrant.name == "cpu":
            is_same = self._reply_ids(request, _SPECULATING) == plain_reply
            result.status = "ok" if is_same else "wrong"
            result.error = 0.0 if is_same else 1.0
            result.error_limit = 0

    def _plain_llamas(self, work: TimedWork) -> list[PendingResult]:
        return [
            PendingResult(Result(name, "ok"), functools.partial(_timed_llama, llama, work))
            for name, llama in self._llamas.items()
        ]

    def _drafting_llamas(self, work: TimedWork, reply: list[int]) -> list[PendingResult]:
        pending = []
        for name, llama in self._llamas.items():
            result = Result(name, "ok", drafted=0, accepted=0)
            prepare = functools.partial(llama.timed_with_drafts, work, reply, functools.partial(count_drafts, result))
            pending.append(PendingResult(result, prepare))
        return pending

    def _measured(self, row: Row, pending: list[PendingResult]) -> Row:
        correct = [each for each in pending if each.result.status == "ok"]
        is_busy = sample_results(correct, self._timer, self._on_round, deadline=self.time_limit.deadline)
        return replace(row, results=_results(pending), busy=is_busy)


def _results(pending: Sequence[PendingResult]) -> list[Result]:
    return [each.result for each in pending]
