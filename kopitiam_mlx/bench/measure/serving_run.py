"""Measuring `serve` on everyday work. Ours is timed by a client, and llama.cpp by its decode call alone."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...chat.messages import Chat
from ...chat.templates import CHATML, Template
from ...engine.options import checked
from ...models import load_tokenizer
from ...models.describing.description import Description
from ...models.interface import Tokenizer
from ...support.progress import Reporter
from ...support.threads import thread_count
from ..contenders.llama_peer import LLAMA_SETUPS, LlamaPeer
from ..contenders.model_base import SelfTimedCall, TimedWork
from ..contenders.served import Served, served
from ..report.records import Entrant, Result, Row, Workload
from ..workloads import tasks
from .model_run import PendingResult, load_entrant, sample_results, work_of
from .planning import progress_of_part
from .sampling import OnRound, Timer

CLIENT_COUNTS = (4, 16)
# The lengths of prompts and of replies, in tokens.
SHORT_PROMPT = 512
LONG_PROMPT = 8000
SHORT_REPLY = 32
PROSE_REPLY = 128
LONGEST_REUSING_REPLY = 256
LONGEST_SEQUENCE = LONG_PROMPT + 2 * SHORT_REPLY  # that memory is set aside for

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_PROSE_PROMPTS = 4
_PROSE_SEEDS = 64  # Each call has the next seed, so that no single reply decides the rate of acceptance.
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_CHAT = "/v1/chat/completions"
_COMPLETION = "/v1/completions"

_JsonObject = dict[str, Any]


class _ServerClient:
    """Makes the calls that time our server."""

    def __init__(self, server: Served) -> None:
        self._server = server

    def post(self, path: str, body: _JsonObject) -> _JsonObject:
        return self._server.post(path, {"speculate": False, "reasoning_effort": "none"} | body)

    def reply_ids(self, body: _JsonObject) -> list[int]:
        (choice,) = self.post(_CHAT, body | {"logprobs": True})["choices"]
        return [entry["id"] for entry in choice["logprobs"]["content"]]

    def timed_together(self, path: str, bodies: list[_JsonObject]) -> SelfTimedCall:
        """A call that sends all the requests at once, and ends with the last reply."""

        def run() -> float:
            with ThreadPoolExecutor(len(bodies)) as pool:
                start = time.perf_counter()
                list(pool.map(lambda body: self.post(path, body | _STREAM), bodies))
                seconds = time.perf_counter() - start
            self._server.wait_until_asleep()
            return seconds

        if bodies[0].get("cache_prompt", True):
            run()  # This puts the prompts in the prefix cache.
        return run

    def timed_in_turn(self, bodies: list[_JsonObject], tokens: int, result: Result) -> SelfTimedCall:
        """A call that sends the next of the requests, and counts any drafts in `result`.

        Replies end where the model ends them, so each one's time is scaled to a reply of `tokens`.
        """
        turns = itertools.cycle(bodies)

        def run() -> float:
            body = next(turns)
            start = time.perf_counter()
            timings = self.post(_CHAT, body | _STREAM)["timings"]
            seconds = time.perf_counter() - start
            self._server.wait_until_asleep()
            if body.get("speculate"):
                _count_drafts(result, timings["draft_n"], timings["draft_n_accepted"])
            return seconds * tokens / timings["predicted_n"]

        return run


def _count_drafts(result: Result, drafted: int, accepted: int) -> None:
    result.drafted = (result.drafted or 0) + drafted
    result.accepted = (result.accepted or 0) + accepted


def _timed_peer(peer: LlamaPeer, work: TimedWork) -> SelfTimedCall:
    """Time only a short reply, and scale that. Without drafts, later tokens cost a peer no less than the first ones."""
    shortened = replace(work, generated=min(work.generated, SHORT_REPLY))
    run = peer.timed(shortened)
    return lambda: run() * work.generated / shortened.generated


class ServingRun:
    """Fills in the workload of one served model. Each entrant and row is added as soon as it is finished."""

    # `run` sets these.
    _backend: str
    _server: Served
    _client: _ServerClient
    _on_round: OnRound

    def __init__(self, workload: Workload, path: Path, description: Description, text_set: str, timer: Timer) -> None:
        self._workload = workload
        self._path = path
        self._description = description
        self._text_set = text_set
        self._timer = timer
        self._tokenizer: Tokenizer = load_tokenizer(path)
        tokens = {"bos_token": self._tokenizer.bos_token or "", "eos_token": self._tokenizer.eos_token or ""}
        self._template = Template(self._tokenizer.chat_template or CHATML, tokens)
        self._peers: dict[str, LlamaPeer] = {}

    def run(self, names: Sequence[str], dropped: Sequence[str], task_names: Sequence[str], progress: Reporter) -> None:
        """Start a server and time each task. The first name is our backend, and the rest are llama.cpp's set-ups."""
        workload = self._workload
        self._backend, *peer_names = names
        progress("starting the server", 0)
        options = f"--backend={self._backend}", f"--threads={thread_count()}", f"--dtype={workload.dtype}"
        with served(*options, "--", self._path) as self._server:
            self._server.wait_until_asleep()
            self._client = _ServerClient(self._server)
            description = f"our {self._backend} backend, through serve"
            workload.entrants.append(Entrant(self._backend, ours=True, description=description))
            for name in peer_names:
                load = functools.partial(LlamaPeer, self._path, context=1, setup=LLAMA_SETUPS[name])
                if peer := load_entrant(workload, name, dropped, load):
                    self._peers[name] = peer
            for index, task in enumerate(task_names):
                task_progress = progress_of_part(progress, index, len(task_names))
                self._on_round = functools.partial(task_progress, f"timing {task}")
                self._on_round(0)
                for row in self._rows(task):
                    workload.rows.append(row)

    # The tasks.

    def _rows(self, task: str) -> Iterator[Row]:
        if task in tasks.REUSING_TASKS:
            yield from self._reusing_rows(task)
        elif task == "prose":
            yield from self._prose_rows()
        elif task == "clients":
            yield from map(self._clients_row, CLIENT_COUNTS)
        else:
            yield self._random_tokens_row(task)

    def _reusing_rows(self, task: str) -> list[Row]:
        prompt = tasks.reusing_prompt(self._text_set, task)
        body = {"messages": prompt.messages, "max_tokens": LONGEST_REUSING_REPLY, "temperature": 0}
        reply = self._client.reply_ids(body) or [0]  # A row needs a token, even if the model ends at once.
        return self._rows_with_drafts(task, self._work([prompt], len(reply)), [body], reply)

    def _prose_rows(self) -> list[Row]:
        prompts = tasks.writing_prompts(self._text_set)[:_PROSE_PROMPTS]
        bodies = [
            {"messages": prompts[seed % len(prompts)].messages, "max_tokens": PROSE_REPLY, "seed": seed, **SAMPLING}
            for seed in range(_PROSE_SEEDS)
        ]
        for body in bodies[: len(prompts)]:
            self._client.post(_CHAT, body | {"max_tokens": 1})  # This puts the prompt in the prefix cache.
        return self._rows_with_drafts("prose", self._work(prompts[:1], PROSE_REPLY), bodies, known_reply=None)

    def _clients_row(self, clients: int) -> Row:
        prompts = tasks.writing_prompts(self._text_set)[:clients]
        options = {"max_tokens": SHORT_REPLY, "ignore_eos": True, **SAMPLING}
        bodies = [{"messages": prompt.messages, **options} for prompt in prompts]
        work = self._work(prompts, SHORT_REPLY)
        tokens = clients * SHORT_REPLY
        row = Row("generation", work.cached_lengths[0], tokens, results=[], parallel=clients, task="clients")
        self._measure_without_drafts(row, work, functools.partial(self._client.timed_together, _CHAT, bodies))
        return row

    def _random_tokens_row(self, task: str) -> Row:
        """The row of `deep`, `prompt` or `long-prompt`."""
        length = min(SHORT_PROMPT if task == "prompt" else LONG_PROMPT, self._description.context - SHORT_REPLY - 2)
        if task == "deep":
            row = Row("generation", length, tokens=SHORT_REPLY, results=[], task=task)
        else:
            row = Row("prompt", length, tokens=length, results=[], task=task)
        work = work_of(row, self._description.vocabulary)
        body = {
            "prompt": work.prompts[0],
            "max_tokens": work.generated,
            "ignore_eos": True,
            "temperature": 0,
            "cache_prompt": task == "deep",
        }
        self._measure_without_drafts(row, work, functools.partial(self._client.timed_together, _COMPLETION, [body]))
        return row

    def _work(self, prompts: Sequence[tasks.TaskPrompt], generated: int) -> TimedWork:
        """The peers' form of some chat requests. As in our server, all but a prompt's last token is cached."""
        prompt_ids = []
        for prompt in prompts:
            chat = checked({"messages": prompt.messages, "think": False}, Chat)
            prompt_ids.append(self._tokenizer.encode(self._template.prompt(chat).text, add_special_tokens=False))
        return TimedWork(prompt_ids, [len(ids) - 1 for ids in prompt_ids], generated)

    # Timing.

    def _measure_without_drafts(self, row: Row, work: TimedWork, prepare_ours: Callable[[], SelfTimedCall]) -> None:
        pending = [PendingResult(Result(self._backend, "ok"), prepare_ours), *self._plain_peers(work)]
        row.busy = self._sample(pending)
        row.results = _results(pending)

    def _rows_with_drafts(
        self, task: str, work: TimedWork, bodies: list[_JsonObject], known_reply: list[int] | None
    ) -> list[Row]:
        """Time every way of using drafts in the same rounds, and give each a row.

        The peers can check drafts only if the reply is known, since they follow it and sample nothing.
        """
        speculating = [body | {"speculate": True} for body in bodies]
        plain = Result(self._backend, "ok")
        drafting = self._check_speculation(bodies[0], speculating[0])
        ours = [
            PendingResult(result, functools.partial(self._client.timed_in_turn, own_bodies, work.generated, result))
            for result, own_bodies in ((plain, bodies), (drafting, speculating))
            if result.status == "ok"
        ]
        plain_peers = self._plain_peers(work)
        drafting_peers = self._drafting_peers(work, known_reply) if known_reply else []
        is_busy = self._sample([*plain_peers, *ours, *drafting_peers])

        row = Row("generation", work.cached_lengths[0], tokens=work.generated, results=[], task=task, busy=is_busy)
        rows = [
            replace(row, results=[plain, *_results(plain_peers)]),
            replace(row, results=[drafting, *_results(plain_peers)], drafts="ours"),
        ]
        if drafting_peers:
            rows.append(replace(row, results=[drafting, *_results(drafting_peers)], drafts="both"))
        return rows

    def _check_speculation(self, plain_body: _JsonObject, speculating_body: _JsonObject) -> Result:
        """On the CPU, speculation must change no token. Elsewhere, checking several tokens may round differently."""
        if self._backend != "cpu":
            return Result(self._backend, "ok")
        if self._client.reply_ids(speculating_body) == self._client.reply_ids(plain_body):
            return Result(self._backend, "ok", error=0.0, error_limit=0)
        return Result(self._backend, "wrong", error=1.0, error_limit=0)

    def _plain_peers(self, work: TimedWork) -> list[PendingResult]:
        return [
            PendingResult(Result(name, "ok"), functools.partial(_timed_peer, peer, work))
            for name, peer in self._peers.items()
        ]

    def _drafting_peers(self, work: TimedWork, reply: list[int]) -> list[PendingResult]:
        pending = []
        for name, peer in self._peers.items():
            result = Result(name, "ok", drafted=0, accepted=0)
            prepare = functools.partial(peer.timed_with_drafts, work, reply, functools.partial(_count_drafts, result))
            pending.append(PendingResult(result, prepare))
        return pending

    def _sample(self, pending: list[PendingResult]) -> bool:
        with self._timer.counting_as_ours(self._server.process):
            return sample_results(pending, self._timer, self._on_round)


def _results(pending: list[PendingResult]) -> list[Result]:
    return [each.result for each in pending]
