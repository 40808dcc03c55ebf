"""Models that are split among processes, or among threads where the link itself isn't under test."""

import contextlib
import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import kopitiam_mlx as km
from kopitiam_mlx.distributed.joining import Member, ShareSettings
from kopitiam_mlx.distributed.ring import Ring
from kopitiam_mlx.engine.drafting.planning import DraftPlanner, Offer
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.text.tokenizer import build_tokenizer

from .builders import ROOT
from .runners import some_ids

WAIT_SECONDS = 120


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def launched(folder, commands):
    """Start Python with each list of arguments, in the environment that `mlx.launch` would give it on loopback."""
    hostfile = folder / "hosts.json"
    hostfile.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(commands))]))
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, arguments in enumerate(commands):
            environment = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hostfile)}
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, *map(str, arguments)]
            process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes))
            stack.callback(process.kill)
            processes.append(process)
        yield processes


class ThreadRing:
    """A `Ring` whose processes are threads."""

    def __init__(self, rank, inboxes, barrier, table):
        self.rank = rank
        self.size = len(inboxes)
        self._inboxes = inboxes
        self._barrier = barrier
        self._table = table

    def gathered(self, numbers):
        self._table[self.rank] = numbers
        self._barrier.wait(WAIT_SECONDS)
        table = np.array(self._table)
        self._barrier.wait(WAIT_SECONDS)
        return table

    def send(self, message, patience):
        self._inboxes[(self.rank + 1) % self.size].put(message)

    def receive(self, patience):
        return self._inboxes[self.rank].get(timeout=WAIT_SECONDS)


@contextlib.contextmanager
def members_in_threads(files, settings):
    """Yields every member, and the first one's runner and budget. Each has its own file and settings."""
    size = len(files)
    barrier = threading.Barrier(size)
    shared = [queue.Queue() for _ in files], barrier, [None] * size
    members = [None] * size
    loaded = threading.Barrier(size)

    def join(rank):
        try:
            members[rank] = Member(ThreadRing(rank, *shared), files[rank], settings[rank])
        except km.KopitiamError:
            loaded.abort()
            raise
        loaded.wait(WAIT_SECONDS)
        if rank:
            members[rank].follow()

    with ThreadPoolExecutor(size) as pool:
        followers = [pool.submit(join, rank) for rank in range(1, size)]
        join(0)
        runner, budget = members[0].lead()
        with contextlib.closing(runner):
            yield members, runner, budget
        for follower in followers:
            follower.result()


def tokenizer_of(model):
    return build_tokenizer(model.description.file, model.description.vocabulary)


def workload(model, **settings):
    """A batch with sampling and a grammar, drafts of which some are rejected, a next turn, and an embedding."""
    turns = itertools.cycle((3, 1, 5))
    planned = DraftPlanner.plan
    DraftPlanner.plan = lambda self, situation, source, rows: Offer(2, [min(next(turns), len(row)) for row in rows])
    defaults = {"max_tokens": 8, "ignore_eos": True, "top_logprobs": 1}
    try:
        with km.Engine(model, tokenizer_of(model), defaults=defaults, draft=False, **settings) as engine:
            prompt = some_ids(9) * 9
            started = [
                engine.complete(prompt),
                engine.complete(some_ids(5, 1) * 3, temperature=0.8, seed=1),
                engine.complete(some_ids(12, 2), grammar='root ::= ([a-c]{1,3} ", ")+'),
            ]
            replies = [reply.wait() for reply in started]
            replies.append(engine.complete(prompt + replies[0].tokens + some_ids(4, 3), max_tokens=3).wait())
            replies.append(engine.complete(prompt, max_tokens=2).wait())
            embedding = engine.embed([some_ids(6)])[0]
    finally:
        DraftPlanner.plan = planned
    return {
        "tokens": [reply.tokens for reply in replies],
        "logprobs": [piece.likelihood.logprob for reply in replies for piece in reply.pieces if piece.likelihood],
        "embedding": embedding.tolist(),
        "cached": replies[3].usage.cached_tokens,
        "rejected": sum(reply.usage.drafted - reply.usage.accepted for reply in replies),
    }


def _run_workloads(paths):
    """As one of several processes. The first prints what each model did."""
    ring = Ring(on_lost=lambda: None)
    for path in paths:
        member = Member(ring, open_model(path), ShareSettings("cpu", "float32"))
        if ring.rank:
            member.follow()
            continue
        runner, budget = member.lead()
        with contextlib.closing(runner):
            print(json.dumps(workload(member.model, memory=budget)))


if __name__ == "__main__":
    _run_workloads(sys.argv[1:])
