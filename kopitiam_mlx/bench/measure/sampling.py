"""Timing several subjects against each other: interleaved, warm, and until the medians are precise enough."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

import psutil

from ..contenders.model_base import CallError
from ..hardware import load
from ..report.statistics import LEAST_SAMPLES, median

SAMPLE_SECONDS = 0.01  # A sample is the mean of as many calls as fill this.

# Warming up.
WARM_UP_SECONDS = 0.3  # After this long, no further warm-up sample is started.
WARM_TOLERANCE = 0.05  # A subject is warm once two samples in a row agree this closely.
REWARM_SECONDS = 0.003  # Running this long before each sample wakes threads and raises clocks.
NO_REWARM_ABOVE_SECONDS = 0.1  # In a longer call, the time to wake up doesn't show.
QUIET_POLL_SECONDS = 0.011  # Another thread's CPU time only moves at the scheduler's tick, up to 10 ms apart.
QUIET_POLLS = 40

# Stopping.
MOST_SAMPLES = 200
LEAST_LATE_SAMPLES = 3  # These are taken even after a deadline.
PRECISE_AFTER = 12  # samples. With fewer, an interval may be narrow by luck.
TOO_WIDE = 0.12  # While an interval is wider than this, sampling may go on past its budget.
MOST_OVERRUN = 3  # budgets
SLOW_FACTOR = 10  # A subject that is this much slower than the fastest gets only the fewest samples.

# A round that other processes disturbed is taken again, up to this many times in a row.
MOST_RETAKES = 12
FREE_RETAKES = 2  # These are allowed however many of the row's budgets have been wasted.
# All the retakes of a run may take this long, and this share of the time of its undisturbed rounds besides.
RETAKE_SECONDS = 20
RETAKE_SHARE = 0.5

OnRound = Callable[[float], None]  # It is told the fraction of the sampling that is complete.
_T = TypeVar("_T")


def result_and_seconds(function: Callable[[], _T]) -> tuple[_T, float]:
    """Call a function once, and return its result and how long it took."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


@dataclass(frozen=True)
class Clock:
    """All that a `Timer` asks of the machine, so that tests can simulate one."""

    now: Callable[[], float] = time.perf_counter
    cpu: Callable[[], float] = time.process_time
    sleep: Callable[[float], None] = time.sleep
    watch: Callable[[Sequence[psutil.Process]], Callable[[], bool]] = lambda processes: load.watch(processes)


@dataclass(eq=False)
class Subject:
    """Something to time, and the samples that have been taken of it."""

    run: Callable[[], object]  # It must not return before its work has ended.
    calls: int = 1  # in each run
    is_probe: bool = False  # A probe measures the machine, so its precision doesn't decide when to stop.
    samples: list[float] = field(default_factory=list)  # seconds a call
    times_itself: bool = False  # If so, `run` returns the seconds that count.
    warm_seconds: float = 0.0  # of one run; zero until it has been warmed up
    is_external: bool = False  # If so, unknown processes do its work, so nothing in its turn is a disturbance.
    on_kept: Callable[[], None] = lambda: None  # It is called when the latest run's round is kept.
    failure: str | None = None  # why a run failed, after which it is left out


class _Round(NamedTuple):
    samples: dict[Subject, float]
    budgets_used: float  # The slow subjects' time isn't counted.
    was_disturbed: bool


class Timer:
    """Samples subjects until each median is within the fraction `precision`, or for `budget` seconds."""

    def __init__(self, precision: float, budget: float, clock: Clock | None = None) -> None:
        self._precision = precision
        self._budget = budget
        self._clock = clock or Clock()
        self._own_processes: list[psutil.Process] = []
        self._retake_seconds_left: float = RETAKE_SECONDS

    @contextlib.contextmanager
    def counting_as_ours(self, process: psutil.Process) -> Iterator[None]:
        """Within the context, this process's use of the CPU doesn't count as a disturbance."""
        self._own_processes.append(process)
        try:
            yield
        finally:
            self._own_processes.remove(process)

    def seconds(self, run: Callable[[], object], at_least: float = 0.0) -> float:
        """The mean time of as many runs as take `at_least` seconds together."""
        runs = 0
        start = self._clock.now()
        while True:
            run()
            runs += 1
            elapsed = self._clock.now() - start
            if elapsed >= at_least:
                return elapsed / runs

    def warm_up(self, subject: Subject) -> None:
        """Run a subject until two samples in a row agree, and record the last as its `warm_seconds`."""
        self._wait_for_quiet()
        deadline = self._clock.now() + WARM_UP_SECONDS
        latest = self._mean_seconds(subject)
        while self._clock.now() < deadline:
            previous = latest
            latest = self._mean_seconds(subject)
            if abs(latest / previous - 1) < WARM_TOLERANCE:
                break
        subject.warm_seconds = latest

    def sample(
        self, subjects: Sequence[Subject], on_round: OnRound = lambda done: None, deadline: float = math.inf
    ) -> bool:
        """Add samples to the subjects, one of each in a round. After `deadline`, only the fewest rounds are taken.

        It returns whether the machine was busy, which means that rounds had to be kept although other processes
        disturbed them.
        """
        for subject in subjects:
            if not subject.warm_seconds:
                self.warm_up(subject)
        slow = _slow_subjects(subjects)
        deciding = [subject for subject in subjects if not subject.is_probe and subject not in slow]
        rounds = 0
        retakes = 0  # in a row
        budgets_spent = 0.0
        budgets_wasted = 0.0
        is_busy = False
        while rounds < MOST_SAMPLES:
            start = self._clock.now()
            taken = self._take_round(subjects, slow, rounds)
            round_seconds = self._clock.now() - start
            if not taken.was_disturbed:
                self._retake_seconds_left += RETAKE_SHARE * round_seconds
            is_late = self._clock.now() > deadline
            if not is_busy and taken.was_disturbed:
                retakes += 1
                budgets_wasted += taken.budgets_used
                if not is_late and _may_retake(retakes, budgets_wasted) and self._spend_on_retake(round_seconds):
                    continue
                if rounds >= (LEAST_LATE_SAMPLES if is_late else LEAST_SAMPLES):  # The undisturbed rounds are enough.
                    break
                is_busy = True
            for subject, seconds in taken.samples.items():
                subject.samples.append(seconds)
                subject.on_kept()
            rounds += 1
            retakes = 0
            budgets_spent += taken.budgets_used
            on_round(min(budgets_spent, rounds / LEAST_SAMPLES, 1))
            if is_late and rounds >= LEAST_LATE_SAMPLES:
                break
            if self._has_enough(deciding, rounds, budgets_spent, is_busy):
                break
        return is_busy

    def _spend_on_retake(self, seconds: float) -> bool:
        """Take a round's time from what the run has left for retakes, if there is that much."""
        if seconds > self._retake_seconds_left:
            return False
        self._retake_seconds_left -= seconds
        return True

    def _take_round(self, subjects: Sequence[Subject], slow: set[Subject], number: int) -> _Round:
        first = number % len(subjects)  # Each round starts one further on, so that the order favours no subject.
        samples = {}
        seconds_used = 0.0
        disturbances = []
        was_disturbed = self._clock.watch(self._own_processes)
        for subject in (*subjects[first:], *subjects[:first]):
            if subject.failure or (subject in slow and number >= LEAST_SAMPLES):
                continue
            if subject.is_external:
                disturbances.append(was_disturbed())
            start = self._clock.now()
            try:
                samples[subject] = self._take_sample(subject)
            except CallError as error:
                subject.failure = str(error)
            if subject not in slow:
                seconds_used += self._clock.now() - start
            if subject.is_external:
                was_disturbed = self._clock.watch(self._own_processes)
        return _Round(samples, seconds_used / self._budget, any(disturbances) or was_disturbed())

    def _has_enough(self, deciding: list[Subject], rounds: int, budgets_spent: float, is_busy: bool) -> bool:
        if rounds < LEAST_SAMPLES:
            return False
        widest = max((median(subject.samples).spread for subject in deciding if not subject.failure), default=0)
        is_precise = rounds >= PRECISE_AFTER and widest <= self._precision
        budgets_allowed = MOST_OVERRUN if widest > TOO_WIDE and not is_busy else 1
        return is_precise or budgets_spent >= budgets_allowed

    def _take_sample(self, subject: Subject) -> float:
        self._wait_for_quiet()
        if subject.warm_seconds < NO_REWARM_ABOVE_SECONDS:
            self.seconds(subject.run, REWARM_SECONDS)
        gc.disable()
        try:
            return self._mean_seconds(subject) / subject.calls
        finally:
            gc.enable()

    def _mean_seconds(self, subject: Subject) -> float:
        if not subject.times_itself:
            return self.seconds(subject.run, SAMPLE_SECONDS)
        own_times: list[float] = []
        self.seconds(lambda: own_times.append(cast(float, subject.run())), SAMPLE_SECONDS)
        return sum(own_times) / len(own_times)

    def _wait_for_quiet(self) -> None:
        """OpenMP's and OpenBLAS's threads spin for a while after their work, on cores that the next subject needs."""
        for _ in range(QUIET_POLLS):
            cpu_before = self._clock.cpu()
            self._clock.sleep(QUIET_POLL_SECONDS)
            if self._clock.cpu() - cpu_before < QUIET_POLL_SECONDS / 4:
                return


def _slow_subjects(subjects: Sequence[Subject]) -> set[Subject]:
    """The subjects that would use up the others' budget if they were sampled in every round."""
    fastest = min(subject.warm_seconds for subject in subjects if not subject.is_probe)
    most_seconds = SLOW_FACTOR * max(fastest, SAMPLE_SECONDS)
    return {subject for subject in subjects if subject.warm_seconds > most_seconds}


def _may_retake(retakes: int, budgets_wasted: float) -> bool:
    return retakes <= FREE_RETAKES or (retakes <= MOST_RETAKES and budgets_wasted <= MOST_OVERRUN)
