"""Measuring one block: load each contender, check it at each length, and only then time it."""

import functools
import itertools
import tracemalloc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ... import reference
from ...errors import UnsupportedError
from ...formats.matrix import BlockWeights, QuantizedMatrix
from ...reference import accuracy
from ...support.arithmetic import ceil_div
from ...support.progress import Reporter
from ..contenders import OUR_CONTENDERS, Unavailable
from ..contenders.base import Contender, TimedCall
from ..report.privacy import without_paths
from ..report.records import Entrant, Result, Row, Workload
from .fitting import copy_count
from .planning import progress_of_part
from .results import RowProbes, checked_result
from .sampling import OnRound, Subject, Timer, result_and_seconds

# Longer inputs repeat this many rows, so one reference checks every length. It is prime, so no tile's size divides it.
DISTINCT_ROWS = 61
QUEUE_DEPTH = 8  # calls in one evaluation, when a lazy contender is timed queued
SHORT_SECONDS = 0.01  # On a longer call, neither a first call's set-up nor the wait for an evaluation shows.
# A contender is skipped at a length where a call would take this long, and be this many times slower than the fastest.
SKIP_ABOVE_SECONDS = 0.5
SKIP_IF_SLOWER_BY = 20
_TRIAL_FACTOR = 8  # between the lengths that are tried on the way up to a row's own
_MOST_TRIALS = 7
_LONGEST_NOTE = 200  # characters


def evaluated(call: TimedCall) -> mx.array | np.ndarray:
    """Make a call, and wait until its result has been computed."""
    result = call()
    if isinstance(result, mx.array):
        mx.eval(result)
    return result


class _FirstLoad(NamedTuple):
    copy: object
    seconds: float
    peak_bytes: int


def _measure_load(contender: Contender) -> _FirstLoad:
    if contender.ours:
        contender.load()  # The first load of a type may compile its loader, which mustn't count.
    mx.reset_peak_memory()
    mlx_bytes_before = mx.get_active_memory()
    tracemalloc.start()
    try:
        copy, seconds = result_and_seconds(contender.load)
        _, numpy_peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    mlx_peak = max(mx.get_peak_memory() - mlx_bytes_before, 0)
    return _FirstLoad(copy, seconds, numpy_peak + mlx_peak + contender.untracked_bytes)


class _LoadedContender:
    """A contender, and the copies of the weights that its calls rotate through."""

    expected: np.ndarray  # the reference's output on the distinct rows, `[DISTINCT_ROWS, hidden]`

    def __init__(self, name: str, contender: Contender, rotation: int, lender: "_LoadedContender | None") -> None:
        self.name = name
        self.contender = contender
        self.seconds_by_length: dict[int, float] = {}  # the fastest call so far
        first = _measure_load(contender)
        if lender:
            self.copies: list[object] = list(map(contender.borrow, lender.copies))
        else:
            more = copy_count(contender, rotation) - 1
            self.copies = [first.copy, *(contender.copy(first.copy) for _ in range(more))]
        self.entrant = Entrant(
            name,
            ours=contender.ours,
            description=contender.description,
            weight_bytes=contender.weight_bytes,
            copies=len(self.copies),
            load_seconds=first.seconds,
            peak_load_bytes=first.peak_bytes,
            bandwidth_limit=contender.bandwidth_limit,
            arithmetic_limit=contender.arithmetic_limit,
        )

    def was_timed_between(self, shortest: int, longest: int) -> bool:
        return any(shortest <= length <= longest for length in self.seconds_by_length)

    def forecast(self, length: int) -> float:
        """The seconds of a call at this length, scaled in proportion from the nearest shorter one that was timed."""
        nearest = max(timed for timed in self.seconds_by_length if timed <= length)
        return self.seconds_by_length[nearest] * length / nearest


class BlockRun:
    """Fills in the workload of one block. Each entrant and row is added as soon as it is finished."""

    def __init__(self, workload: Workload, weights: BlockWeights, dtype: mx.Dtype, timer: Timer) -> None:
        self._workload = workload
        self._weights = weights
        self._timer = timer
        values = np.random.default_rng(0).standard_normal((DISTINCT_ROWS, weights.hidden), np.float32)
        self._distinct_rows = mx.array(values, dtype)
        self._loaded: list[_LoadedContender] = []

    def load_contenders(
        self, contenders: Mapping[str, Contender | Unavailable], rotation: int, progress: Reporter
    ) -> None:
        """Give each contender `rotation` bytes of copies, and compute the output that it will be checked against."""
        progress("computing the reference", 0)
        usual_expected = self._reference(self._weights.matrices)
        for name, contender in contenders.items():
            if isinstance(contender, Unavailable):
                ours = name in OUR_CONTENDERS
                self._workload.entrants.append(Entrant(name, ours, description="", unavailable=contender.reason))
                continue
            progress(f"loading {name}", 0)
            loaded = _LoadedContender(name, contender, rotation, self._lender_for(contender))
            loaded.expected = self._expected_of(loaded, usual_expected)
            self._loaded.append(loaded)
            self._workload.entrants.append(loaded.entrant)
            mx.clear_cache()  # Otherwise MLX would keep the buffers that loading needed.

    def measure_rows(self, lengths: Sequence[int], progress: Reporter) -> None:
        """Check and time the loaded contenders at each length."""
        for index, length in enumerate(lengths):
            on_round = functools.partial(progress_of_part(progress, index, len(lengths)), f"timing length {length}")
            on_round(0)
            self._workload.rows.append(self._measure_row(length, on_round))
            mx.clear_cache()

    def _lender_for(self, contender: Contender) -> _LoadedContender | None:
        if contender.layout is None:
            return None
        return next((other for other in self._loaded if other.contender.layout == contender.layout), None)

    def _expected_of(self, loaded: _LoadedContender, usual_expected: np.ndarray) -> np.ndarray:
        matrices = loaded.contender.checked_against(loaded.copies[0])
        return usual_expected if matrices == self._weights.matrices else self._reference(matrices)

    def _reference(self, matrices: Sequence[QuantizedMatrix]) -> np.ndarray:
        return reference.swiglu_mlp(self._distinct_rows, *matrices, activation=self._weights.activation)

    def _input(self, length: int) -> mx.array:
        x = self._distinct_rows[mx.arange(length) % DISTINCT_ROWS]
        mx.eval(x)
        return x

    def _measure_row(self, length: int, on_round: OnRound) -> Row:
        row = Row("block", length, tokens=length, results=[])
        too_slow = self._too_slow(length)
        subjects = []
        limit_names = set()
        for loaded in self._loaded:
            if loaded in too_slow:
                row.results.append(Result(loaded.name, "skipped", f"too slow: about {too_slow[loaded]:.2g} s a call"))
                continue
            result, calls = self._check(loaded, length)
            row.results.append(result)
            if result.status == "ok":
                subjects += self._subjects(loaded.contender, calls, result)
                limit_names |= {loaded.contender.bandwidth_limit, loaded.contender.arithmetic_limit}
        if not subjects:
            return row
        probes = RowProbes(sorted(filter(None, limit_names)))
        row.busy = self._timer.sample([*subjects, *probes.subjects], on_round)
        row.limits = probes.rates()
        for loaded, result in zip(self._loaded, row.results, strict=True):
            if result.samples:
                loaded.seconds_by_length[length] = min(result.samples)
        return row

    def _check(self, loaded: _LoadedContender, length: int) -> tuple[Result, list[TimedCall]]:
        """Prepare a contender's calls at this length, and compare the first one's output with the reference."""
        try:
            calls = loaded.contender.calls(loaded.copies, self._input(length))
            output = evaluated(calls[0])
        except UnsupportedError as error:
            return Result(loaded.name, "skipped", str(error)), []
        except (RuntimeError, ValueError) as error:
            return Result(loaded.name, "failed", without_paths(" ".join(str(error).split()))[:_LONGEST_NOTE]), []
        errors = accuracy.row_errors(output, loaded.expected[np.arange(length) % DISTINCT_ROWS])
        return checked_result(loaded.name, errors.max(), loaded.contender.error_limit), calls

    def _subjects(self, contender: Contender, calls: list[TimedCall], result: Result) -> list[Subject]:
        """What to time of a contender: one call at a time, and if its calls are short and lazy, several queued."""
        rotation = itertools.cycle(calls)

        def run_one() -> None:
            evaluated(next(rotation))

        def run_queued() -> None:
            mx.eval([next(rotation)() for _ in range(QUEUE_DEPTH)])

        subjects = [Subject(run_one, samples=result.samples)]
        if self._timer.seconds(run_one) <= SHORT_SECONDS:
            for _ in calls:  # A copy's first call at a length may prepare something.
                run_one()
            if contender.lazy:  # Any other's calls already run back to back.
                subjects.append(Subject(run_queued, calls=QUEUE_DEPTH, samples=result.queued_samples))
        return subjects

    def _too_slow(self, length: int) -> dict[_LoadedContender, float]:
        """The contenders to skip at this length, with the seconds that a call is forecast to take.

        Finding out mustn't take long itself. So the contenders climb to the length through ever longer trials, and one
        that is forecast to be far too slow for the next trial goes no further.
        """
        trial_lengths = sorted({ceil_div(length, _TRIAL_FACTOR**power) for power in range(1, _MOST_TRIALS + 1)})
        too_slow: dict[_LoadedContender, float] = {}
        for trial_length, next_length in itertools.pairwise([*trial_lengths, length]):
            climbing = [loaded for loaded in self._loaded if loaded not in too_slow]
            forecasts = {}
            for loaded in climbing:
                if not loaded.was_timed_between(trial_length, next_length):
                    self._time_trial(loaded, trial_length)
                if loaded.was_timed_between(0, next_length):
                    forecasts[loaded] = loaded.forecast(next_length)
            most_seconds = max(SKIP_ABOVE_SECONDS, SKIP_IF_SLOWER_BY * min(forecasts.values(), default=0))
            for loaded, seconds in forecasts.items():
                if seconds > most_seconds:
                    too_slow[loaded] = loaded.forecast(length)
        return too_slow

    def _time_trial(self, loaded: _LoadedContender, length: int) -> None:
        try:
            (call,) = loaded.contender.calls(loaded.copies[:1], self._input(length))
            loaded.seconds_by_length[length] = min(self._timer.seconds(lambda: evaluated(call)) for _ in range(2))
        except (UnsupportedError, RuntimeError, ValueError):
            return  # If this length has a row of its own, the row will report the error.
