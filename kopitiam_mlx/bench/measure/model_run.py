"""Measuring a whole model: a prompt, and generation after it. Ours runs on the engine's scheduler."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ...backends import get_backend
from ...engine.budget import budget_for, wired
from ...engine.job import Job
from ...engine.options import Options
from ...engine.reply import Reply
from ...engine.sampling import Sampler as TokenSampler
from ...engine.scheduler import Scheduler
from ...errors import UnsupportedError
from ...files.model import ModelFile
from ...models.description import Description
from ...models.model import build_model
from ...models.stepping import stepper_for
from ...support.progress import Reporter
from ..contenders import ggml
from ..contenders.llama_model import LlamaModel
from ..report.records import Entrant, Result, Row, Workload
from .block_run import judge, timed
from .fitting import DROPPED, Fit, fit_by_dropping
from .model_reference import LogitsCheck
from .sampling import Sampler, Subject

GENERATED = 32  # tokens in each timed call


class _Model(Protocol):
    def extend(self, ids: list[int]) -> Any:
        """The logits after the last of these tokens."""

    def generate(self, prompt: list[int], kept: int, count: int) -> None:
        """Run the prompt from `kept` on, and choose `count` tokens."""


class _Ours:
    def __init__(self, description: Description, backend: Any) -> None:
        model = build_model(description, backend)
        self._stepper, self._description = stepper_for(model), description
        self._sequence = self._stepper.new_sequence()
        self._scheduler = Scheduler(self._stepper, budget_for(model, self._stepper), 1, speculates=False)

    def extend(self, ids: list[int]) -> Any:
        return self._stepper.extend(self._sequence, ids)

    def generate(self, prompt: list[int], kept: int, count: int) -> None:
        options, description = Options(max_tokens=count, cache_prompt=bool(kept)), self._description
        sampler = TokenSampler(options, description.vocabulary, (), self._stepper.is_lazy)
        job = Job(Reply(prompt), options, sampler, description.context)
        self._scheduler.waiting.append(job)
        with wired():
            while self._scheduler.step():
                pass
        job.reply.wait()


class _Theirs(LlamaModel):
    def generate(self, prompt: list[int], kept: int, count: int) -> None:
        self.keep(kept)
        ids = prompt[kept:]
        for _ in range(count):
            logits = self.extend(ids)
            if len(ids) > 1:
                self.mark()
            ids = [int(logits.argmax())]


PEERS = {
    "llama.cpp": ("llama.cpp on the CPU, with its defaults", {}),
    "llama.cpp:plain": ("llama.cpp on the CPU, without repacking", {"repack": False}),
    "llama.cpp:nofa": ("llama.cpp on the CPU, without flash attention", {"flash": False}),
    "llama.cpp:gpu": ("llama.cpp on the GPU", {"gpu": True}),
}
MODEL_CONTENDERS = ["metal", "cpu", "mlx", *PEERS]


def _context(description: Description, longest: int) -> int:
    if (context := longest + GENERATED + 1) > description.context:
        raise UnsupportedError(
            f"a prompt of {longest:,} and {GENERATED} more don't fit the context of {description.context:,}"
        )
    return context


def fit_model(description: Description, names: Sequence[str], longest: int) -> Fit:
    """Each contender holds the whole model, and a cache."""
    cache, sizes = 2 * description.cache_bytes(_context(description, longest)), {}
    for name in names:
        with contextlib.suppress(UnsupportedError):  # One that can't run needs nothing.
            if name in PEERS:
                ggml.device(ggml.GPU if PEERS[name][1].get("gpu") else ggml.CPU, ggml.threads())
            held = (lambda matrix: matrix.nbytes) if name in PEERS else get_backend(name).held_bytes
            sizes[name] = sum(map(held, description.matrices)) + cache
    # A GPU's run is the one to keep, and then llama.cpp's defaults.
    spare = sorted(list(sizes)[:0:-1], key=lambda name: name.endswith(":gpu"))
    return fit_by_dropping(list(sizes), spare, lambda kept: sum(sizes[name] for name in kept), 0, 0)


def measure_model(
    workload: Workload,
    file: ModelFile,
    description: Description,
    names: Sequence[str],
    dropped: Sequence[str],
    lengths: Sequence[int],
    sampler: Sampler,
    report: Reporter,
) -> None:
    """Add the entrants and then each finished row to the workload."""
    ids = np.random.default_rng(0).integers(description.vocabulary, size=max(lengths) + 1).tolist()
    report("computing the reference", 0)
    check = LogitsCheck(description)
    context = max(_context(description, max(lengths)), check.length)

    models: dict[str, tuple[_Model, Result]] = {}
    for name in names:
        report(f"loading {name}", 0)
        load: Callable[[], _Model] = functools.partial(_Ours, description, name)
        entrant = Entrant(name, name not in PEERS, f"our {name} backend")
        if name in PEERS:
            entrant.description, options = PEERS[name]
            load = functools.partial(_Theirs, file.tensor("token_embd.weight").file.path, context, **options)
        try:
            if name in dropped:
                raise UnsupportedError(DROPPED)
            model, entrant.load_seconds = timed(load)
            models[name] = model, judge(name, *check.error_and_limit(model.extend))
        except UnsupportedError as reason:
            entrant.unavailable = str(reason)
        workload.entrants.append(entrant)

    rows = [Row(phase, n, tokens, []) for n in lengths for phase, tokens in (("prompt", n), ("generation", GENERATED))]  # type: ignore[arg-type]
    for index, row in enumerate(rows):
        on_round = lambda done: report(f"timing {row.phase} at {row.length}", (index + done) / len(rows))  # noqa: B023, E731
        on_round(0)
        subjects, prompt = [], ids[: row.length]
        for model, checked in models.values():
            row.results.append(result := replace(checked, samples=[]))
            if result.status == "ok":
                run = functools.partial(model.generate, prompt, 0, 1)
                if row.phase == "generation":
                    run()
                    run = functools.partial(model.generate, ids[: row.length + 1], row.length, GENERATED)
                    run()  # Ours saves a recurrent state here.
                subjects.append(Subject(run, samples=result.samples))
        if subjects:
            sampler.sample(subjects, on_round)
        workload.rows.append(row)
