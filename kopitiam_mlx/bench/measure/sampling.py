"""Timing several subjects against each other: interleaved, warm, and until the medians are precise enough."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..hardware import load
from ..report.statistics import LEAST_SAMPLES, median

SAMPLE_SECONDS = 0.01  # A sample is the mean of as many calls as fill this.
REWARM_SECONDS = 0.003  # After each pause: wakes threads and raises clocks.
NO_REWARM_ABOVE = 0.1  # seconds a call; waking is lost in it
STABLE = 0.05
WARM_UP_SECONDS = 0.3
MOST_SAMPLES = 200
PRECISE_AFTER = 12  # samples; a shorter run may be quiet by luck
QUIET_POLL_SECONDS = 0.011  # Another thread's CPU time only moves at the scheduler's tick, up to 10 ms apart.
QUIET_POLLS = 40
TOO_WIDE, MOST_OVERRUN = 0.12, 3  # While an interval is this wide, sampling may go on for this many budgets.
MOST_RETAKES = 12  # in a row


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.perf_counter
    cpu: Callable[[], float] = time.process_time
    sleep: Callable[[float], None] = time.sleep
    watch: Callable[[Sequence[Any]], Callable[[], bool]] = lambda helpers: load.watch(helpers)


@dataclass
class Subject:
    run: Callable[[], object]  # Ends only when its work has.
    calls: int = 1  # in each run
    is_probe: bool = False  # Measures the machine, and so doesn't decide when to stop.
    samples: list[float] = field(default_factory=list)  # seconds a call
    times_itself: bool = False  # Then `run` returns the seconds that count.
    cost: float | None = None  # of a run, once it is warm


class Sampler:
    def __init__(self, precision: float, budget: float, clock: Clock | None = None) -> None:
        self.precision, self.budget, self.clock = precision, budget, clock or Clock()
        self._helpers: list[Any] = []

    @contextlib.contextmanager
    def counting_as_ours(self, process: Any) -> Iterator[None]:
        self._helpers.append(process)
        try:
            yield
        finally:
            self._helpers.remove(process)

    def seconds(self, run: Callable[[], object], at_least: float = 0.0) -> float:
        """The mean time of runs that together take `at_least`."""
        start, runs = self.clock.now(), 0
        while True:
            run()
            runs += 1
            if (elapsed := self.clock.now() - start) >= at_least:
                return elapsed / runs

    def wait_for_quiet(self) -> None:
        """OpenMP's and OpenBLAS's threads spin for a while after their work, on the cores that the next one needs."""
        for _ in range(QUIET_POLLS):
            before = self.clock.cpu()
            self.clock.sleep(QUIET_POLL_SECONDS)
            if self.clock.cpu() - before < QUIET_POLL_SECONDS / 4:
                return

    def _mean(self, subject: Subject, at_least: float) -> float:
        if not subject.times_itself:
            return self.seconds(subject.run, at_least)
        own: list[Any] = []
        self.seconds(lambda: own.append(subject.run()), at_least)
        return sum(own) / len(own)

    def warm_up(self, subject: Subject) -> float:
        """Run until two samples in a row agree, and return the last."""
        self.wait_for_quiet()
        deadline, last = self.clock.now() + WARM_UP_SECONDS, self._mean(subject, SAMPLE_SECONDS)
        while self.clock.now() < deadline:
            earlier, last = last, self._mean(subject, SAMPLE_SECONDS)
            if abs(last / earlier - 1) < STABLE:
                break
        return last

    def sample(self, subjects: Sequence[Subject], on_round: Callable[[float], None] = lambda done: None) -> bool:
        """Returns whether the machine was busy: then rounds that other processes disturbed had to be kept."""
        costs = [subject.cost or self.warm_up(subject) for subject in subjects]
        # A far slower subject gets only the fewest samples, so that it can't use up the others' time.
        fastest = min(cost for cost, subject in zip(costs, subjects, strict=True) if not subject.is_probe)
        slow = [cost > 10 * max(fastest, SAMPLE_SECONDS) for cost in costs]
        spent = wasted = 0.0  # in budgets
        rounds, retakes, is_busy = 0, 0, False
        while rounds < MOST_SAMPLES:
            # Each round starts one further on, so that no subject always follows the same one.
            order = [(rounds + offset) % len(subjects) for offset in range(len(subjects))]
            was_disturbed, taken, counted = self.clock.watch(self._helpers), {}, 0.0
            for index in (index for index in order if rounds < LEAST_SAMPLES or not slow[index]):
                start, taken[index] = self.clock.now(), self._take(subjects[index], costs[index])
                counted += (self.clock.now() - start) / self.budget * (not slow[index])
            if not is_busy and was_disturbed():
                retakes, wasted = retakes + 1, wasted + counted
                if retakes <= MOST_RETAKES and (retakes < 3 or wasted <= MOST_OVERRUN):
                    continue
                if rounds >= LEAST_SAMPLES:
                    break
                is_busy = True
            for index, seconds in taken.items():
                subjects[index].samples.append(seconds)
            rounds, retakes, spent = rounds + 1, 0, spent + counted
            on_round(min(spent, rounds / LEAST_SAMPLES, 1))
            deciding = (s for s, is_slow in zip(subjects, slow, strict=True) if not s.is_probe and not is_slow)
            widest = max(median(subject.samples).spread for subject in deciding)
            is_out_of_time = spent >= (MOST_OVERRUN if widest > TOO_WIDE and not is_busy else 1)
            if rounds >= LEAST_SAMPLES and (is_out_of_time or (rounds >= PRECISE_AFTER and widest <= self.precision)):
                break
        return is_busy

    def _take(self, subject: Subject, cost: float) -> float:
        self.wait_for_quiet()
        if cost < NO_REWARM_ABOVE:
            self.seconds(subject.run, REWARM_SECONDS)
        gc.disable()
        try:
            return self._mean(subject, SAMPLE_SECONDS) / subject.calls
        finally:
            gc.enable()
