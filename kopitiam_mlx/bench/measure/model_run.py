"""Measuring a whole model's speed of prefill and of generation."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ...errors import UnsupportedError
from ...models.describing.description import Description
from ...support.progress import Reporter
from ..contenders import models
from ..contenders.llama_peer import LLAMA_SETUPS
from ..contenders.model_base import CallError, ModelContender, SelfTimedCall, TimedWork
from ..report.records import UNCHECKED, Entrant, Result, ResultStatus, Row, Workload
from .fitting import DROPPED
from .model_reference import LogitsCheck
from .planning import progress_of_part
from .results import RowProbes, checked_result
from .sampling import NO_REWARM_ABOVE_SECONDS, OnRound, Subject, Timer, result_and_seconds

# One of llama.cpp's set-ups is skipped where a call takes this long, and this many times as long as its best set-up's.
SKIP_SETUP_ABOVE_SECONDS = 2.0
SKIP_SETUP_IF_SLOWER_BY = 1.3

_Loaded = TypeVar("_Loaded", bound=ModelContender)


class RowSizes(NamedTuple):
    """The sizes that a user asked for. Each combination of them gets its rows."""

    lengths: Sequence[int]
    generated: int
    depths: Sequence[int]  # With none, generation follows each prompt. Otherwise it starts at each depth.
    parallel: Sequence[int]

    def rows(self) -> Iterator[Row]:
        """The rows to measure, with no results yet."""
        for sequences, depth in itertools.product(self.parallel, self.depths or [0]):
            for length in self.lengths:
                yield Row("prompt", length, tokens=sequences * length, results=[], depth=depth, parallel=sequences)
                if not self.depths:
                    yield self._generation_row(length, sequences)
            if self.depths:
                yield self._generation_row(depth, sequences)

    def _generation_row(self, cached: int, sequences: int) -> Row:
        return Row("generation", cached, tokens=sequences * self.generated, results=[], parallel=sequences)

    @property
    def context(self) -> int:
        """The tokens that the longest sequence reaches, with the last one that is sampled."""
        needs = []
        for row in self.rows():
            generated = self.generated if row.phase == "generation" else 0
            needs.append(row.depth + row.length + generated + 1)
        return max(needs)


def work_of(row: Row, vocabulary: int) -> TimedWork:
    """The work that a row describes, on random tokens."""
    if row.phase == "prompt":
        cached = row.depth
        uncached = row.length
        generated = 1
    else:
        cached = row.length
        uncached = 1
        generated = row.tokens // row.parallel
    ids = np.random.default_rng(0).integers(vocabulary, size=(row.parallel, cached + uncached))
    ids[:, 0] = np.arange(row.parallel) % vocabulary  # The prompts start differently, so that they share no prefix.
    return TimedWork(ids.tolist(), [cached] * row.parallel, generated)


def load_entrant(workload: Workload, name: str, dropped: Sequence[str], load: Callable[[], _Loaded]) -> _Loaded | None:
    """Load a contender and list it in the workload. If it can't run, the listing says why, and the result is None."""
    entrant = Entrant(name, ours=models.family_of(name) in models.OUR_BACKENDS, description="")
    workload.entrants.append(entrant)
    if name in dropped:
        entrant.unavailable = DROPPED
        return None
    try:
        contender, entrant.load_seconds = result_and_seconds(load)
    except UnsupportedError as error:
        entrant.unavailable = str(error)
        return None
    entrant.description = contender.description
    return contender


class PendingResult(NamedTuple):
    """A result that has no samples yet, and how to prepare the call that will give them."""

    result: Result
    prepare: Callable[[], SelfTimedCall]
    needs_warm_up: bool = True  # A call of many requests warms itself up.
    is_external: bool = False  # These two are as in `Subject`.
    on_kept: Callable[[], None] = lambda: None


def sample_results(
    pending: Sequence[PendingResult],
    timer: Timer,
    on_round: OnRound,
    probes: Sequence[Subject] = (),
    deadline: float = math.inf,
) -> bool:
    """Fill in each result's samples, or mark it as skipped or failed. It returns whether the machine was busy."""
    results = _warm_subjects(pending, timer)
    for is_drafting in (False, True):
        same_work = {subject: result for subject, result in results.items() if _is_drafting(result) == is_drafting}
        _skip_outrun_setups(same_work)
    subjects = [subject for subject, result in results.items() if result.status == "ok"]
    is_busy = timer.sample([*subjects, *probes], on_round, deadline) if subjects else False
    for subject, result in results.items():
        if subject.failure:
            _leave_untimed(result, "failed", subject.failure)
    return is_busy


def _warm_subjects(pending: Sequence[PendingResult], timer: Timer) -> dict[Subject, Result]:
    """Prepare and warm up each call, and leave out those that can't run."""
    results = {}
    for each in pending:
        try:
            subject = Subject(
                each.prepare(),
                samples=each.result.samples,
                times_itself=True,
                is_external=each.is_external,
                on_kept=each.on_kept,
            )
            if each.needs_warm_up:
                timer.warm_up(subject)
            else:
                subject.warm_seconds = NO_REWARM_ABOVE_SECONDS
        except CallError as error:
            _leave_untimed(each.result, "failed", str(error))
        except UnsupportedError as error:
            _leave_untimed(each.result, "skipped", str(error))
        else:
            results[subject] = each.result
    return results


def _is_drafting(result: Result) -> bool:
    return result.drafted is not None


def _skip_outrun_setups(results: dict[Subject, Result]) -> None:
    setups = {subject: result for subject, result in results.items() if result.contender in LLAMA_SETUPS}
    best_seconds = min((subject.warm_seconds for subject in setups), default=0)
    for subject, result in setups.items():
        if subject.warm_seconds > max(SKIP_SETUP_ABOVE_SECONDS, SKIP_SETUP_IF_SLOWER_BY * best_seconds):
            _leave_untimed(result, "skipped", f"{subject.warm_seconds / best_seconds:.1f}x slower than its best set-up")


def _leave_untimed(result: Result, status: ResultStatus, reason: str) -> None:
    result.status = status
    result.note = reason


class _CheckedContender(NamedTuple):
    contender: ModelContender
    check: Result  # Each row gets a copy of this.


class ModelRun:
    """Fills in the workload of one model. Each entrant and row is added as soon as it is finished."""

    def __init__(self, workload: Workload, path: Path, description: Description, timer: Timer) -> None:
        self._workload = workload
        self._path = path
        self._description = description
        self._timer = timer
        self._loaded: list[_CheckedContender] = []

    def load_contenders(self, names: Sequence[str], dropped: Sequence[str], progress: Reporter) -> list[str]:
        """Load each contender, and check its logits against the reference. It returns notes for the report."""
        progress("computing the reference", 0)
        check = LogitsCheck(self._description, lambda done: progress("computing the reference", done / 2))
        for index, name in enumerate(names):
            progress(f"loading and checking {name}", (1 + index / len(names)) / 2)
            load = functools.partial(models.load, name, self._path, self._description, check.length)
            contender = load_entrant(self._workload, name, dropped, load)
            if contender is None:
                continue
            if contender.extend and check.is_possible:
                error, limit = check.error_and_limit(contender.extend)
                result = checked_result(name, error, limit)
            else:
                result = Result(name, "ok")
            self._loaded.append(_CheckedContender(contender, result))
        if check.is_complete:
            return []
        extent = "not checked past its sliding window" if check.is_possible else "NOT CHECKED"
        return [f"The logits of {self._workload.name} were {extent}, {UNCHECKED}"]

    def measure_rows(self, sizes: RowSizes, generation_probes: Sequence[str], progress: Reporter) -> None:
        """Time the correct contenders on each row. The named probes are timed along with generation."""
        rows = list(sizes.rows())
        for index, row in enumerate(rows):
            doing = f"timing {row.phase} at {row.length}"
            on_round = functools.partial(progress_of_part(progress, index, len(rows)), doing)
            on_round(0)
            self._measure_row(row, generation_probes if row.phase == "generation" else (), on_round)
            self._workload.rows.append(row)

    def _measure_row(self, row: Row, probe_names: Sequence[str], on_round: OnRound) -> None:
        work = work_of(row, self._description.vocabulary)
        pending = []
        for contender, check in self._loaded:
            result = replace(check, samples=[])
            row.results.append(result)
            if result.status == "ok":
                pending.append(PendingResult(result, functools.partial(contender.timed, work)))
        probes = RowProbes(probe_names)
        row.busy = sample_results(pending, self._timer, on_round, probes.subjects)
        row.limits = probes.rates()
