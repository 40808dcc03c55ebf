"""Timing several subjects against each other: interleaved, warm, and until the medians are precise enough."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.perf_counter
    cpu: Callable[[], float] = time.process_time
    sleep: Callable[[float], None] = time.sleep


@dataclass
class Subject:
    run: Callable[[], object]  # Ends only when its work has.
    calls: int = 1  # in each run
    is_probe: bool = False  # Measures the machine, and so doesn't decide when to stop.
    samples: list[float] = field(default_factory=list)  # seconds a call


class Sampler:
    def __init__(self, precision: float, budget: float, clock: Clock | None = None) -> None:
        self.precision, self.budget, self.clock = precision, budget, clock or Clock()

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

    def warm_up(self, run: Callable[[], object]) -> float:
        """Run until two samples in a row agree, and return the last."""
        self.wait_for_quiet()
        deadline, last = self.clock.now() + WARM_UP_SECONDS, self.seconds(run, SAMPLE_SECONDS)
        while self.clock.now() < deadline:
            earlier, last = last, self.seconds(run, SAMPLE_SECONDS)
            if abs(last / earlier - 1) < STABLE:
                break
        return last

    def sample(self, subjects: Sequence[Subject], on_round: Callable[[float], None] = lambda done: None) -> None:
        costs = [self.warm_up(subject.run) for subject in subjects]
        # A far slower subject gets only the fewest samples, so that it can't use up the others' time.
        fastest = min(cost for cost, subject in zip(costs, subjects, strict=True) if not subject.is_probe)
        slow = [cost > 10 * max(fastest, SAMPLE_SECONDS) for cost in costs]
        start = self.clock.now()
        for round_ in range(MOST_SAMPLES):
            # Each round starts one further on, so that no subject always follows the same one.
            for index in ((round_ + offset) % len(subjects) for offset in range(len(subjects))):
                if not slow[index]:
                    self._take(subjects[index], costs[index])
                elif round_ < LEAST_SAMPLES:
                    start += self.seconds(lambda: self._take(subjects[index], costs[index]))  # noqa: B023
            spent = (self.clock.now() - start) / self.budget
            on_round(min(spent, (round_ + 1) / LEAST_SAMPLES, 1))
            deciding = (s for s, is_slow in zip(subjects, slow, strict=True) if not s.is_probe and not is_slow)
            precise = round_ + 1 >= PRECISE_AFTER and all(median(s.samples).spread <= self.precision for s in deciding)
            if round_ + 1 >= LEAST_SAMPLES and (precise or spent >= 1):
                return

    def _take(self, subject: Subject, cost: float) -> None:
        self.wait_for_quiet()
        if cost < NO_REWARM_ABOVE:
            self.seconds(subject.run, REWARM_SECONDS)
        gc.disable()
        try:
            subject.samples.append(self.seconds(subject.run, SAMPLE_SECONDS) / subject.calls)
        finally:
            gc.enable()
