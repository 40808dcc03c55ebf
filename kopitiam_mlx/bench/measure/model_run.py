"""Measuring a whole model: a prompt, and generation after it. Ours runs through mlx-lm, as users run it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generate_step, wired_limit
from mlx_lm.models.cache import make_prompt_cache

from ... import reference
from ...backends import get_backend
from ...errors import UnsupportedError
from ...files.model import ModelFile
from ...models.description import Description
from ...models.model import build_model
from ...reference import accuracy
from ...support.progress import Reporter
from ..contenders import ggml
from ..contenders.llama_model import LlamaModel
from ..report.records import Entrant, Result, Row, Workload
from .block_run import judge, timed
from .fitting import DROPPED, Fit, fit_by_dropping
from .model_reference import ReferenceBackend
from .sampling import Sampler, Subject

GENERATED = 32  # tokens in each timed call
CHECKED = 8  # tokens before the logits that are compared with the reference's
LOGITS_LIMIT = 0.5  # Rounding to int8 builds up to 0.2 on deep random models. Unrelated logits differ by 1.4.


class _Model(Protocol):
    def logits(self, ids: list[int]) -> Any: ...

    def prompt(self, ids: list[int]) -> None: ...

    def generation(self, ids: list[int]) -> Callable[[], None]:
        """Run the prompt once, and return a function that generates after it."""


class _Ours:
    def __init__(self, description: Description, backend: Any) -> None:
        self.model = build_model(description, backend)

    def logits(self, ids: list[int]) -> mx.array:
        return self.model(mx.array([ids]))[0, -1]

    def _generate(self, ids: list[int], passes: int, cache: Any = None) -> None:
        with wired_limit(self.model):  # `generate_step` always runs one pass ahead of the tokens that it yields.
            list(generate_step(mx.array(ids), self.model, max_tokens=passes - 1, prompt_cache=cache))

    def prompt(self, ids: list[int]) -> None:
        self._generate(ids, 1)

    def generation(self, ids: list[int]) -> Callable[[], None]:
        cache = make_prompt_cache(self.model)
        self._generate(ids, 1, cache)

        def generate() -> None:
            self._generate(ids[-1:], GENERATED, cache)
            for layer in cache:
                if layer.is_trimmable():  # A window that is full stays the same size anyway.
                    layer.trim(GENERATED)

        return generate


class _Theirs(LlamaModel):
    def logits(self, ids: list[int]) -> np.ndarray:
        self.keep(0)
        return self.extend(ids)

    def prompt(self, ids: list[int]) -> None:
        self.logits(ids).argmax()

    def generation(self, ids: list[int]) -> Callable[[], None]:
        self.logits(ids)

        def generate() -> None:
            self.keep(len(ids))
            token = ids[-1]
            for _ in range(GENERATED):
                token = int(self.extend([token]).argmax())

        return generate


PEERS = {
    "llama.cpp": ("llama.cpp on the CPU, with its defaults", {}),
    "llama.cpp:plain": ("llama.cpp on the CPU, without repacking", {"repack": False}),
    "llama.cpp:nofa": ("llama.cpp on the CPU, without flash attention", {"flash": False}),
    "llama.cpp:gpu": ("llama.cpp on the GPU", {"gpu": True}),
}
MODEL_CONTENDERS = ["metal", "cpu", "mlx", *PEERS]


def _centred(logits: Any) -> np.ndarray:
    values = reference.as_float64(logits)
    return values - values.mean()


def _context(description: Description, longest: int) -> int:
    if (context := longest + GENERATED + 1) > description.context:
        raise UnsupportedError(
            f"a prompt of {longest:,} and {GENERATED} more don't fit the context of {description.context:,}"
        )
    return context


def fit_model(description: Description, names: Sequence[str], longest: int) -> Fit:
    """Each contender holds the whole model, and a cache."""
    layers, sizes = description.layers, {}
    cache = 8 * _context(description, longest) * len(layers) * description.key_heads * description.head_size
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
    context = _context(description, max(lengths))
    ids = np.random.default_rng(0).integers(description.embedding.shape[0], size=max(*lengths, CHECKED)).tolist()
    report("computing the reference", 0)
    expected = _centred(_Ours(replace(description, dtype=mx.float32), ReferenceBackend()).logits(ids[:CHECKED]))

    models: dict[str, tuple[_Model, Result]] = {}
    for name in names:
        report(f"loading {name}", 0)
        load: Callable[[], _Model] = functools.partial(_Ours, description, name)
        entrant = Entrant(name, name not in PEERS, f"our {name} backend, through mlx-lm")
        if name in PEERS:
            entrant.description, options = PEERS[name]
            load = functools.partial(_Theirs, file.tensor("token_embd.weight").file.path, context, **options)
        try:
            if name in dropped:
                raise UnsupportedError(DROPPED)
            model, entrant.load_seconds = timed(load)
            error = accuracy.row_errors(_centred(model.logits(ids[:CHECKED])), expected)
            models[name] = model, judge(name, float(error), LOGITS_LIMIT)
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
                run = functools.partial(model.prompt, prompt) if row.phase == "prompt" else model.generation(prompt)
                subjects.append(Subject(run, samples=result.samples))
        if subjects:
            sampler.sample(subjects, on_round)
        workload.rows.append(row)
