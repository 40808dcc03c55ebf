"""Everything that the harness can time on a whole model."""

import abc
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...engine.budget import Budget, wired
from ...engine.drafting.lookup import Lookup
from ...engine.drafting.planning import Planner
from ...engine.job import Job
from ...engine.options import Options
from ...engine.reply import Reply
from ...engine.sampling import sampler_for
from ...engine.scheduler import Scheduler
from ...errors import UnsupportedError
from ...models.description import Description
from ...models.model import build_model
from ...models.stepping import stepper_for
from ...models.stepping.base import LONGEST_DRAFT
from . import ggml
from .llama_model import LlamaModel

Timed = Callable[[], float]  # It does the work once, and returns the seconds that count.
# Each is named for what it changes in llama.cpp's defaults.
LLAMA_SETUPS: dict[str, dict[str, bool]] = {
    "llama.cpp": {},
    "llama.cpp:plain": {"repack": False},
    "llama.cpp:nofa": {"flash": False},
    "llama.cpp:plain-nofa": {"repack": False, "flash": False},
    "llama.cpp:gpu": {"gpu": True},
}
MODEL_CONTENDERS = ["metal", "cpu", "mlx", *LLAMA_SETUPS, "mlx-lm"]


@dataclass
class Work:
    """Prompts that run together, each with its first tokens in the cache already, and then tokens to choose."""

    prompts: list[list[int]]
    kept: list[int]
    count: int
    states: dict[Any, Any] = field(default_factory=dict)  # so that llama.cpp's set-ups needn't each read what is kept


class ModelContender(abc.ABC):
    """The constructor loads it, or raises `UnsupportedError`."""

    description: str
    extend: Callable[[list[int]], Any] | None = None  # the logits after more ids, if it has the file's own weights

    @abc.abstractmethod
    def timed(self, work: Work) -> Timed: ...


class OnScheduler(ModelContender):
    def __init__(self, description: Description, backend: str) -> None:
        self.description, self._context = f"our {backend} backend", description.context
        self.stepper = stepper_for(build_model(description, backend))
        self.extend = functools.partial(self.stepper.extend, self.stepper.new_sequence())

    def timed(self, work: Work) -> Timed:
        stepper = self.stepper
        scheduler = Scheduler(stepper, Budget(1 << 62, 1 << 62, 1 << 62, self._context), len(work.prompts), False)

        def run(prompts: Sequence[list[int]], count: int) -> float:
            options, jobs, start = Options(max_tokens=count), [], time.perf_counter()
            for prompt, kept in zip(prompts, work.kept, strict=True):
                sampler = sampler_for(options, stepper.vocabulary, (), stepper.is_lazy)
                jobs.append(job := Job(Reply(prompt), options, sampler, self._context))
                job.boundaries = [kept]
            scheduler.waiting += jobs
            with wired():
                while scheduler.step():
                    pass
            seconds = time.perf_counter() - start
            for job, kept in zip(jobs, work.kept, strict=True):
                assert job.reply.wait().usage.cached_tokens <= kept
            # Only what is to be kept stays, so that the next call finds that and no more.
            entries, scheduler.prefixes.entries = scheduler.prefixes.entries, []
            for entry, kept in (
                (entry, work.kept[prompts.index(entry.tokens[: entry.prompt_length].tolist())]) for entry in entries
            ):
                scheduler.prefixes.entries += [entry._replace(tokens=entry.tokens[:kept], prompt_length=kept)] * bool(
                    kept
                )
            return seconds

        if any(work.kept):
            run([prompt[: kept + 1] for prompt, kept in zip(work.prompts, work.kept, strict=True)], 1)
        return lambda: run(work.prompts, work.count)


class Llama(ModelContender):
    """Only its decode call is timed."""

    def __init__(self, path: Path, context: int, name: str) -> None:
        self._options = options = LLAMA_SETUPS[name]
        self._open: Callable[..., LlamaModel] = lambda *sizes: LlamaModel(path, *sizes, **options)
        self.extend = self._open(context).extend
        where = "the GPU" if options.get("gpu") else f"{ggml.threads()} CPU threads"
        layout, flash = ("plain", "repacked")[options.get("repack", True)], ("off", "auto")[options.get("flash", True)]
        self.description = f"llama.cpp on {where}: {layout} weights, flash attention {flash}, batches of 512"

    def _holding(self, work: Work) -> LlamaModel:
        model = self._open(max(map(len, work.prompts)) + work.count + LONGEST_DRAFT, len(work.prompts))
        for sequence, (prompt, kept) in enumerate(zip(work.prompts, work.kept, strict=True)):
            key = sequence, self._options.get("flash", True), self._options.get("gpu")
            if key in work.states:
                model.restore(sequence, work.states[key], kept)
            elif kept:
                model.decode({sequence: prompt[:kept]})
                work.states[key] = model.state(sequence)
            model.mark(sequence)
        return model

    def timed(self, work: Work) -> Timed:
        model = self._holding(work)

        def run() -> float:
            for sequence, kept in enumerate(work.kept):
                model.keep(kept, sequence)
            seconds = model.decode({n: prompt[work.kept[n] :] for n, prompt in enumerate(work.prompts)})
            for step in range(work.count - 1):
                seconds += model.decode({n: [prompt[step % len(prompt)]] for n, prompt in enumerate(work.prompts)})
            return seconds

        return run

    def drafting(self, work: Work, reply: list[int], counts: list[int]) -> Timed:
        """It is led along our reply, and checks our lookup's drafts at the lengths that suit its own costs.

        `counts` gets the tokens that were drafted and accepted.
        """
        model, planner, (prompt,) = self._holding(work), Planner(), work.prompts
        if model.is_recurrent:
            raise UnsupportedError("it can't take drafts back in a recurrent model")

        def run() -> float:
            tokens, lookup, total = list(prompt), Lookup(prompt), 0.0
            while left := reply[len(tokens) - len(prompt) :]:
                model.keep(len(tokens) - 1)
                (count,) = planner.plan(None, "lookup", [lookup.chances(min(len(left), LONGEST_DRAFT) - 1)])[1]
                drafts = lookup.drafts(count)
                total += (seconds := model.decode({0: [tokens[-1], *drafts]}, count + 1))
                planner.record(None, "lookup", count, seconds)
                accepted = sum(itertools.takewhile(bool, map(int.__eq__, drafts, left)))
                counts[:] = counts[0] + count, counts[1] + accepted
                for token in left[: accepted + 1]:
                    tokens.append(token)
                    lookup.follow(token)
            return total

        run()  # so that it knows its costs, as our server does by now
        return run


def load(name: str, path: Path, description: Description, context: int) -> ModelContender:
    if name in LLAMA_SETUPS:
        return Llama(path, context, name)
    if name == "mlx-lm":
        from .stock_model import StockModel

        return StockModel(description)
    return OnScheduler(description, name)
