import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from kopitiam_mlx.bench.contenders.model_base import CallError
from kopitiam_mlx.bench.hardware import load
from kopitiam_mlx.bench.measure import sampling
from kopitiam_mlx.bench.measure.sampling import Clock, Subject, Timer
from kopitiam_mlx.bench.report import statistics

from ..helpers.reports import samples


class FakeMachine:
    """Time passes only when a subject runs or the timer sleeps."""

    def __init__(self):
        self.time = self.cpu_time = self.spinning_until = 0.0
        self.log = []
        self.busy_spans = []

    def sleep(self, seconds):
        self.cpu_time += min(max(self.spinning_until - self.time, 0), seconds)
        self.time += seconds

    def subject(self, name, durations, spins=0.0, **options):
        durations = itertools.repeat(durations) if isinstance(durations, float) else iter(durations)

        def run():
            disturbed = self.time < self.spinning_until and self.log[-1] != name
            disturbed |= any(start <= self.time < end for start, end in self.busy_spans)
            self.log.append(name)
            self.time += next(durations) * (50 if disturbed else 1)
            self.spinning_until = self.time + spins

        return Subject(run, **options)

    def timer(self, precision=0.02, budget=100):
        def watch(helpers):
            since = self.time
            return lambda: any(start < self.time and since < end for start, end in self.busy_spans)

        clock = Clock(now=lambda: self.time, cpu=lambda: self.cpu_time, sleep=self.sleep, watch=watch)
        return Timer(precision, budget, clock)

    def sample(self, *subjects, precision=0.02, budget=100, deadline=math.inf):
        return self.timer(precision, budget).sample(subjects, deadline=deadline)


def noisy(seconds, noise):
    return iter(samples(seconds, noise, count=10_000))


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (9, 2, 8), (20, 6, 15), (100, 40, 61)])
def test_the_medians_interval_is_the_tabulated_one(count, low, high):
    assert statistics.median(list(range(count, 0, -1))) == ((count + 1) / 2, low, high)


def test_intervals_cover_the_truth_about_95_times_in_100():
    medians = [statistics.median(samples(2, 0.3, seed)) for seed in range(300)]
    ratios = [statistics.ratio(samples(2, 0.3, seed), samples(1, 0.3, seed + 1000)) for seed in range(300)]
    for estimates in (medians, ratios):
        assert 0.92 <= np.mean([estimate.low <= 2 <= estimate.high for estimate in estimates]) <= 0.995


def test_drift_is_told_from_noise():
    assert statistics.drift(samples(1) + samples(1.3)) == pytest.approx(0.3, abs=0.02)
    assert statistics.drift(samples(1) + samples(1.04)) == 0
    assert statistics.drift(samples(1, 0.3, count=30)) == 0


def test_subjects_are_interleaved_and_stop_once_precise():
    machine = FakeMachine()
    subjects = [machine.subject("a", 0.001), machine.subject("b", 0.016, calls=8), machine.subject("c", 0.003)]
    machine.sample(*subjects)
    for subject, seconds in zip(subjects, (0.001, 0.002, 0.003), strict=True):
        assert subject.samples == pytest.approx([seconds] * sampling.PRECISE_AFTER)
    turns = "".join(name for name, _ in itertools.groupby(machine.log))
    assert turns.startswith("abc" + "abc" + "bca" + "cab")


def test_noise_brings_more_samples_until_the_budget_ends():
    counts = []
    for noise, budget in ((0.05, 100), (0.5, 2), (0.5, 0.01)):
        machine = FakeMachine()
        subject = machine.subject("a", noisy(0.02, noise))
        machine.sample(subject, budget=budget)
        counts.append(len(subject.samples))
        assert (statistics.median(subject.samples).spread <= 0.02) == (budget == 100)
        assert machine.time < sampling.MOST_OVERRUN * budget + 1
    assert min(counts[:2]) > sampling.PRECISE_AFTER
    assert counts[2] == statistics.LEAST_SAMPLES


def test_a_slow_start_is_not_sampled():
    machine = FakeMachine()
    subject = machine.subject("a", itertools.chain([0.1, 0.05, 0.03], itertools.repeat(0.02)))
    machine.sample(subject)
    assert max(subject.samples) == pytest.approx(0.02)


def test_a_slow_subject_gets_the_fewest_samples_and_a_noisy_probe_delays_nothing():
    machine = FakeMachine()
    subjects = (
        machine.subject("a", 0.001),
        machine.subject("slow", 5.0),
        machine.subject("probe", noisy(0.02, 1), is_probe=True),
    )
    machine.sample(*subjects, budget=3)
    assert [len(subject.samples) for subject in subjects] == [12, 6, 12]


def test_threads_that_spin_after_their_work_do_not_slow_the_next_subject():
    machine = FakeMachine()
    victim = machine.subject("victim", 0.2)
    machine.sample(machine.subject("spinner", 0.2, spins=0.15), victim)
    assert max(victim.samples) == pytest.approx(0.2)


def test_disturbed_rounds_are_retaken():
    machine = FakeMachine()
    machine.busy_spans.append((0.2, 2.0))
    subject = machine.subject("a", 0.02)
    is_busy = machine.sample(subject, budget=3)
    assert not is_busy
    assert max(subject.samples) == pytest.approx(0.02)
    assert len(subject.samples) >= 6


def test_a_machine_that_stays_disturbed_is_called_busy_and_its_rounds_are_kept():
    machine = FakeMachine()
    machine.busy_spans.append((0.2, 1e9))
    subject = machine.subject("a", 0.02)
    is_busy = machine.sample(subject, budget=3)
    assert is_busy
    assert max(subject.samples) != pytest.approx(0.02)
    assert len(subject.samples) >= 6


def test_the_retakes_of_all_rows_together_are_bounded():
    machine = FakeMachine()
    machine.busy_spans.append((0, 1e9))
    timer = machine.timer(budget=3)
    subjects = [machine.subject("a", 0.1) for _ in range(10)]
    for subject in subjects:
        timer.sample([subject])
    needed = sum(subject.warm_seconds + sum(subject.samples) for subject in subjects)
    assert needed < machine.time < needed + sampling.RETAKE_SECONDS + 1


def test_other_processes_use_of_the_cpu_is_told_from_our_own(monkeypatch):
    now = SimpleNamespace(wall=0.0, idle=0.0, own=0.0, helper=0.0)
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: now.wall, process_time=lambda: now.own))
    monkeypatch.setattr(load.psutil, "cpu_times", lambda percpu: [SimpleNamespace(idle=now.idle / 2)] * 2)
    monkeypatch.setattr(load.host, "current", SimpleNamespace(is_mac=False, allowed_cpus=lambda: {0, 1}))
    monkeypatch.setattr(load, "thread_count", lambda: 2)
    for idle, own, helper, wanted in ((0.5, 1.5, 0, False), (0.1, 0.1, 1.75, False), (0.2, 1.0, 0, True)):
        was_disturbed = load.watch([SimpleNamespace(cpu_times=lambda: (now.helper, 0))])
        now.wall += 1
        now.idle += idle
        now.own += own
        now.helper += helper
        assert was_disturbed() == wanted


def test_a_means_interval_covers_the_truth_about_95_times_in_100():
    means = [statistics.mean(np.random.default_rng(seed).normal(2, 1, 16), np.ones(16)) for seed in range(600)]
    assert 0.93 <= np.mean([estimate.low <= 2 <= estimate.high for estimate in means]) <= 0.97


@pytest.mark.parametrize(("deadline", "rounds"), [(0, 3), (45, 5)])
def test_sampling_stops_at_a_deadline_once_it_has_three_rounds(deadline, rounds):
    machine = FakeMachine()
    subject = machine.subject("a", 10.0, warm_seconds=10)
    machine.sample(subject, deadline=deadline)
    assert len(subject.samples) == rounds


@pytest.mark.parametrize("is_external", [False, True])
def test_an_external_subjects_own_processes_are_no_disturbance(is_external):
    machine = FakeMachine()

    def work_in_another_process():
        machine.busy_spans.append((machine.time + 0.1, machine.time + 0.9))
        machine.time += 1

    is_busy = machine.sample(machine.subject("a", 1.0), Subject(work_in_another_process, is_external=is_external))
    assert is_busy != is_external


def test_a_busy_machine_is_still_noticed_beside_an_external_subject():
    machine = FakeMachine()
    machine.busy_spans.append((0, math.inf))
    assert machine.sample(machine.subject("a", 1.0), machine.subject("b", 1.0, is_external=True))


def test_a_subject_that_fails_is_left_out_and_the_others_go_on():
    def durations():
        yield from (1.0, 1.0, 1.0)
        raise CallError("it broke")

    machine = FakeMachine()
    steady = machine.subject("a", 1.0)
    failing = machine.subject("b", durations())
    machine.sample(steady, failing)
    assert failing.failure == "it broke"
    assert len(steady.samples) == sampling.PRECISE_AFTER
