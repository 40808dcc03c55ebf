"""Measuring one block: load each contender, check it at each length, and only then time it."""

import itertools
import time
import tracemalloc
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ... import reference
from ...errors import UnsupportedError
from ...formats.matrix import BlockWeights, QuantizedMatrix
from ...reference import accuracy
from ...support.arithmetic import ceil_div
from ...support.progress import Reporter
from ..contenders import CONTENDERS
from ..contenders.base import Contender, TimedCall
from ..hardware import limits
from ..report.records import Entrant, Result, Row, Workload
from .fitting import copy_count
from .sampling import Sampler, Subject

DISTINCT_ROWS = 61  # Longer inputs repeat these, so one reference checks every row. No tile divides a prime.
QUEUE_DEPTH = 8
SHORT_SECONDS = 0.01  # On a longer call, neither a first call's set-up nor the wait for an evaluation shows.
# A contender is skipped where a call would take this long and be this many times slower than the fastest.
SKIP_ABOVE_SECONDS, SKIP_IF_SLOWER_BY = 0.5, 20


def probing(names: Sequence[str]) -> dict[str, Subject]:
    return {name: Subject(limits.probe(name).run, is_probe=True) for name in names}


def rates(probes: dict[str, Subject]) -> dict[str, list[float]]:
    return {name: [limits.probe(name).amount / s for s in p.samples] for name, p in probes.items() if p.samples}


def judge(name: str, error: float, limit: float) -> Result:
    shown = float(error) if error < 1e9 else None
    return Result(name, "ok" if error <= limit else "wrong", error=shown, error_limit=limit)


def available(names: Sequence[str], weights: BlockWeights, dtype: mx.Dtype) -> dict[str, Contender | str]:
    """Each contender, or why it can't run."""
    found: dict[str, Contender | str] = {}
    for name in names:
        try:
            found[name] = CONTENDERS[name](weights, dtype)
        except UnsupportedError as error:
            found[name] = str(error)
    return found


def timed(load: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return load(), time.perf_counter() - start


class _Runner:
    """A loaded contender."""

    def __init__(self, contender: Contender, entrant: Entrant, rotation: int, lender: "_Runner | None") -> None:
        self.contender, self.entrant = contender, entrant
        if contender.ours:
            contender.load()  # The first load of a type may compile its loader.
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        tracemalloc.start()
        try:
            first, entrant.load_seconds = timed(contender.load)
            traced = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        entrant.peak_load_bytes = traced + max(mx.get_peak_memory() - before, 0) + contender.native_bytes
        if lender:
            self.copies: list[Any] = list(map(contender.borrow, lender.copies))
        else:
            self.copies = [first, *(contender.copy(first) for _ in range(copy_count(contender, rotation) - 1))]
        entrant.copies = len(self.copies)
        self.seconds: dict[int, float] = {}  # for one call, by length

    def forecast(self, length: int) -> float:
        """No more than one call takes at this length, if time grows no faster than length."""
        known = max(shorter for shorter in self.seconds if shorter <= length)
        return self.seconds[known] * length / known


def evaluated(call: TimedCall) -> Any:
    result = call()
    if isinstance(result, mx.array):
        mx.eval(result)
    return result


class BlockRun:
    def __init__(self, workload: Workload, weights: BlockWeights, dtype: mx.Dtype, sampler: Sampler) -> None:
        self.workload, self.weights, self.sampler = workload, weights, sampler
        self._rows = mx.array(
            np.random.default_rng(0).standard_normal((DISTINCT_ROWS, weights.hidden), np.float32), dtype
        )
        self._runners: list[_Runner] = []
        self._expected: dict[str, np.ndarray] = {}

    def run(
        self, contenders: dict[str, Contender | str], lengths: Sequence[int], rotation: int, report: Reporter
    ) -> None:
        """Add the entrants and then each finished row to the workload."""
        report("computing the reference", 0)
        shared = self._reference(self.weights.matrices)
        for name, contender in contenders.items():
            if isinstance(contender, str):
                self.workload.entrants.append(Entrant(name, name.startswith("metal"), "", unavailable=contender))
                continue
            report(f"loading {name}", 0)
            entrant = Entrant(name, contender.ours, contender.description, weight_bytes=contender.weight_bytes)
            entrant.bandwidth_limit, entrant.arithmetic_limit = contender.bandwidth_limit, contender.arithmetic_limit
            lenders = (r for r in self._runners if contender.layout and r.contender.layout == contender.layout)
            self._runners.append(runner := _Runner(contender, entrant, rotation, next(lenders, None)))
            own = contender.checked_against(runner.copies[0])
            self._expected[name] = shared if own == self.weights.matrices else self._reference(own)
            self.workload.entrants.append(entrant)
            del own
            mx.clear_cache()  # Or MLX would keep what loading needed.
        for index, length in enumerate(lengths):
            on_round = lambda done: report(f"timing length {length}", (index + done) / len(lengths))  # noqa: B023, E731
            on_round(0)
            self.workload.rows.append(self._row(length, on_round))
            mx.clear_cache()

    def _reference(self, matrices: Sequence[QuantizedMatrix]) -> np.ndarray:
        return reference.swiglu_mlp(self._rows, *matrices, activation=self.weights.activation)

    def _input(self, length: int) -> mx.array:
        x = self._rows[mx.arange(length) % DISTINCT_ROWS]
        mx.eval(x)
        return x

    def _row(self, length: int, on_round: Callable[[float], None]) -> Row:
        row, subjects = Row("block", length, length, []), []
        too_slow = self._too_slow(length)
        for runner in self._runners:
            name = runner.entrant.name
            if name in too_slow:
                row.results.append(Result(name, "skipped", f"too slow: about {too_slow[name]:.2g} s a call"))
                continue
            try:
                calls = runner.contender.calls(runner.copies, self._input(length))
                output = evaluated(calls[0])
            except UnsupportedError as error:
                row.results.append(Result(name, "skipped", str(error)))
            except (RuntimeError, ValueError) as error:
                words = ("<path>" if "/" in word else word for word in str(error).split())  # Paths name people.
                row.results.append(Result(name, "failed", " ".join(words)[:200]))
            else:
                errors = accuracy.row_errors(output, self._expected[name][np.arange(length) % DISTINCT_ROWS])
                row.results.append(result := judge(name, errors.max(), runner.contender.error_limit))
                if result.status == "ok":
                    subjects += self._subjects(runner, calls, result)
        if not subjects:
            return row
        timing = {result.contender for result in row.results if result.status == "ok"}
        entrants = [runner.entrant for runner in self._runners if runner.entrant.name in timing]
        needed = {name for entrant in entrants for name in (entrant.bandwidth_limit, entrant.arithmetic_limit) if name}
        probes = probing(sorted(needed))
        row.busy = self.sampler.sample([*subjects, *probes.values()], on_round)
        row.limits = rates(probes)
        for runner, result in zip(self._runners, row.results, strict=True):
            if result.samples:
                runner.seconds[length] = min(result.samples)
        return row

    def _subjects(self, runner: _Runner, calls: list[TimedCall], result: Result) -> list[Subject]:
        rotation = itertools.cycle(calls)
        latency = Subject(lambda: evaluated(next(rotation)), samples=result.samples)
        if self.sampler.seconds(latency.run) > SHORT_SECONDS:
            return [latency]
        for _ in calls:  # A copy's first call at a length may prepare something.
            latency.run()
        if not runner.contender.lazy:  # Its calls were timed back to back anyway.
            return [latency]
        queue = lambda: mx.eval([next(rotation)() for _ in range(QUEUE_DEPTH)])  # noqa: E731
        return [latency, Subject(queue, QUEUE_DEPTH, samples=result.queued_samples)]

    def _too_slow(self, length: int) -> dict[str, float]:
        """Climb to this length by factors of 8, leaving behind whoever is forecast to be far too slow."""
        rungs = sorted({ceil_div(length, 8**power) for power in range(1, 8)})
        climbing, left = list(self._runners), {}
        for rung, following in itertools.pairwise([*rungs, length]):
            for runner in climbing:
                if not any(rung <= known <= following for known in runner.seconds):
                    self._try_length(runner, rung)
            forecasts = {r: r.forecast(following) for r in climbing if any(known <= following for known in r.seconds)}
            bar = max(SKIP_ABOVE_SECONDS, SKIP_IF_SLOWER_BY * min(forecasts.values(), default=0))
            for runner in (runner for runner, seconds in forecasts.items() if seconds > bar):
                left[runner.entrant.name] = runner.forecast(length)
                climbing.remove(runner)
        return left

    def _try_length(self, runner: _Runner, length: int) -> None:
        try:
            call = runner.contender.calls(runner.copies[:1], self._input(length))[0]
            runner.seconds[length] = min(self.sampler.seconds(lambda: evaluated(call)) for _ in range(2))
        except (UnsupportedError, RuntimeError, ValueError):
            return  # If this length is asked for, its row says what is the matter.
