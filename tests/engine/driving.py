"""The scheduler, one step at a time in the test's own thread."""

import mlx.core as mx
import numpy as np

import kopitiam_mlx as km
from kopitiam_mlx.engine.budget import Budget
from kopitiam_mlx.engine.job import Job
from kopitiam_mlx.engine.options import Options
from kopitiam_mlx.engine.reply import Reply
from kopitiam_mlx.engine.sampling import sampler_for
from kopitiam_mlx.engine.scheduler import Scheduler
from kopitiam_mlx.models.stepping import stepper_for


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


class Driver:
    def __init__(self, path, backend, tokens=None, prefixes=1 << 30, parallel=32):
        """`tokens` is how many one sequence could have, if it had all the memory."""
        self.model = km.load(path, dtype="float32", backend=backend)[0]
        self.stepper = stepper_for(self.model)
        size = self.stepper.sequence_bytes(tokens) if tokens else 1 << 30
        self.budget = Budget(size, size, min(size, prefixes), tokens or self.model.description.context)
        self.scheduler = Scheduler(self.stepper, self.budget, parallel, speculates=False)

    def add(self, prompt, count=6, boundaries=(), **given):
        options = Options(max_tokens=count, **given)
        sampler = sampler_for(options, self.model.description.vocabulary, (), self.stepper.is_lazy)
        job = Job(Reply(prompt), options, sampler, self.budget.context)
        job.boundaries = boundaries
        self.scheduler.waiting.append(job)
        return job.reply

    def step(self):
        scheduler = self.scheduler
        has_more = scheduler.step()
        assert sum(job.charge for job in scheduler.running) + scheduler.prefixes.bytes <= self.budget.caches
        assert scheduler.prefixes.bytes <= self.budget.prefixes
        return has_more

    def finish(self):
        while self.step():
            pass

    def run(self, *arguments, **options):
        reply = self.add(*arguments, **options)
        self.finish()
        return reply.wait()

    def assert_right(self, reply):
        """Each token is the best by one call of the model on the whole text, with no cache."""
        tokens = reply.wait().tokens
        logits = np.array(self.model(mx.array([reply.prompt + tokens[:-1]]))[0, len(reply.prompt) - 1 :])
        assert (logits.max(axis=1) - logits[range(len(tokens)), tokens]).max() <= 1e-4 * np.abs(logits).max()
