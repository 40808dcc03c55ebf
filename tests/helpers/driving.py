"""The decode loop, one step at a time in the test's own thread."""

import itertools
from dataclasses import replace

import mlx.core as mx
import numpy as np

import kopitiam_mlx as km
from kopitiam_mlx.engine.arguments import LoadedModel
from kopitiam_mlx.engine.assembly import LoopSettings, decode_loop_for
from kopitiam_mlx.engine.drafting.choosing import draft_model_for
from kopitiam_mlx.engine.drafting.planning import DraftPlanner, Offer
from kopitiam_mlx.engine.options import Options
from kopitiam_mlx.engine.requests import Preparer, Request, traits_of


def always_draft(monkeypatch, wanted="lookup", counts=(3, 1, 0, 7, 2, 31, 4)):
    """Plans for drafts depend on timings, so this replaces them with a fixed, uneven one."""
    turns = itertools.cycle(counts)

    def plan(self, situation, source, probabilities):
        if source != wanted:
            return Offer(1, [0] * len(probabilities))
        return Offer(2, [min(next(turns), len(own)) for own in probabilities])

    monkeypatch.setattr(DraftPlanner, "plan", plan)


class Driver:
    """No token ends its replies, and it checks the budget after every step."""

    def __init__(
        self, path, backend, tokens=None, prefixes=None, parallel=32, speculate=False, draft=None, folder=None
    ):
        """`tokens` is how many one sequence could have, if it had all the memory. `draft` is a draft model's path."""
        self.model, tokenizer = km.load(path, dtype="float32", backend=backend)
        settings = LoopSettings(parallel, 1 << 32, prefixes, speculate, folder)
        draft_model = draft_model_for(LoadedModel(self.model, tokenizer), draft, settings)
        self.loop = decode_loop_for(self.model, draft_model, settings)
        self.scheduler = self.loop.scheduler
        self.sequences = self.scheduler.sequences
        self.runner = self.sequences.runner
        self.budget = self.scheduler.budget
        if tokens:
            self.set_cache_bytes(self.sequences.bytes_for(tokens))
            self.budget.context = min(tokens, self.budget.context)
        self.preparer = Preparer(tokenizer, traits_of(self.model, self.scheduler))
        self.preparer.codec.endings = frozenset()

    def set_cache_bytes(self, nbytes):
        self.budget.total -= self.budget.cache_bytes - nbytes

    def add(self, prompt, count=6, boundaries=(), **options):
        (job,) = self.preparer.jobs(Request(prompt, Options(max_tokens=count, **options)))
        job.sharing = replace(job.sharing, boundaries=boundaries)
        self.scheduler.add([job])
        return job.reply

    def step(self):
        has_more = self.loop.step()
        running = self.scheduler.running
        prefix_cache = self.scheduler.prefix_cache
        assert all(job.state.nbytes <= job.reservation.nbytes for job in running)
        assert sum(job.reservation.nbytes for job in running) + prefix_cache.nbytes <= self.budget.cache_bytes
        assert self.scheduler.disk or prefix_cache.nbytes <= self.budget.prefix_limit
        return has_more

    def finish(self):
        while self.step():
            pass

    def run(self, *arguments, **options):
        reply = self.add(*arguments, **options)
        self.finish()
        return reply.wait()

    def record_steps(self, monkeypatch, runner=None):
        """A list that gets each later step's segments."""
        runner = runner or self.runner
        forward = runner.forward
        steps = []
        monkeypatch.setattr(runner, "forward", lambda batch: steps.append(list(batch)) or forward(batch))
        return steps

    def assert_right(self, reply):
        """Each token is the best by one call of the model on the whole text, with no cache."""
        tokens = reply.wait().tokens
        logits = np.array(self.model(mx.array([reply.prompt + tokens[:-1]]))[0, len(reply.prompt) - 1 :])
        assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() <= 1e-4 * np.abs(logits).max()
