import gc
import threading
import time
import weakref

import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend, checks, choice, timing
from kopitiam_mlx.backends.metal.contest import PLAIN, Contest
from kopitiam_mlx.backends.metal.fusing.contest import FusionContest
from kopitiam_mlx.backends.metal.stage_contest import StageContest
from kopitiam_mlx.backends.plans import plan_cache
from kopitiam_mlx.engine import worker
from kopitiam_mlx.engine.scheduler import Scheduler

from ...helpers.builders import assert_right, normal, random_block
from ...helpers.macs import forget_metal as new_process
from ...helpers.tiny_models import write_tiny

PATIENCE = 60  # seconds, after which a test that would hang fails


class Toy(Contest):
    """Its runs only note their turns. The candidate "wrong" fails its check."""

    def __init__(self, size=1, names=("kernel", PLAIN), likely_sizes=()):
        self.key = f"toy {size}"
        self.names = names
        self.likely_sizes = likely_sizes
        self.turns = []
        self.has_memory = True
        self.failure = None

    def variant(self, name):
        return f"{name} {self.key}"

    def measure(self, name):
        return checks.Measured(error=name == "wrong", limit=0.5)

    def timed_runs(self, names):
        sample = mx.zeros(1)
        self.sample = weakref.ref(sample)
        return {name: lambda name=name: self._run(name, sample) for name in names}

    def _run(self, name, sample):
        if self.failure and name == "kernel":
            raise RuntimeError(self.failure)
        self.turns.append(name)
        return sample

    def likely(self):
        return map(Toy, self.likely_sizes)

    def can_be_timed(self):
        return self.has_memory


@pytest.fixture
def seconds(gpu, monkeypatch):
    """Each turn really runs, but takes the time that this gives its candidate."""
    times = {"kernel": 2.0, PLAIN: 1.0}
    real_seconds = timing.Trial.seconds

    def faked_seconds(trial, name):
        real_seconds(trial, name)
        return times.get(name, 2.0)

    monkeypatch.setattr(timing.Trial, "seconds", faked_seconds)
    return times


def models_backend():
    backend = MetalBackend()
    backend.waits_for_timing = False
    return backend


def idle(backend):
    """Do all the idle work, and return the number of slices."""
    return len(list(backend.idle_work()))


def test_the_default_is_checked_and_not_timed(seconds):
    contest = Toy(names=("wrong", "kernel", PLAIN))
    with pytest.warns(RuntimeWarning, match="wrong toy 1"):
        assert models_backend().choose(contest) == "kernel"
    assert contest.turns == []


def test_a_plan_picks_up_the_winner_of_idle_work(seconds):
    backend = models_backend()
    plan = plan_cache(lambda: backend.choose(Toy()))
    assert plan() == "kernel"
    idle(backend)
    assert plan() == PLAIN


def test_a_block_that_has_run_picks_up_the_winner(simulator, monkeypatch):
    monkeypatch.setattr("kopitiam_mlx.backends.metal.stage_contest.BANDS", (1,))
    backend = models_backend()
    block = km.GatedMLP(random_block(), backend)
    assert_right(block, normal(1, 64))
    assert set(choice.chooser.choices.values()) == {"matvec"}
    idle(backend)  # A simulated kernel really is slower than MLX's.
    simulator.launches.clear()
    assert_right(block, normal(1, 64))
    assert simulator.launches == []


def test_candidates_take_turns_and_a_slice_has_only_one(seconds):
    seconds["kernel"] = 1.2
    backend = models_backend()
    contest = Toy()
    backend.choose(contest)
    slices = []
    for _ in backend.idle_work():
        slices.append(set(contest.turns))
        contest.turns.clear()
    turns = [names for names in [*slices, set(contest.turns)] if names]
    assert turns == [{"kernel"}, {PLAIN}, {PLAIN}, {"kernel"}] * 2 + [{"kernel"}, {PLAIN}]


def test_one_disturbed_turn_doesnt_decide(gpu, monkeypatch):
    times = {"kernel": iter([9.0] + [1.0] * 4), PLAIN: iter([2.0] * 5)}
    monkeypatch.setattr(timing.Trial, "seconds", lambda trial, name: next(times[name]))
    assert MetalBackend().choose(Toy()) == "kernel"


def test_likely_sizes_are_checked_before_anything_is_timed_and_then_ranked(seconds):
    backend = models_backend()
    contest = Toy(likely_sizes=(1, 2))
    backend.choose(contest)
    for _ in backend.idle_work():
        assert not contest.turns or "kernel toy 2" in checks.results
    assert backend.choose(Toy(2)) == PLAIN
    assert idle(backend) == 0


def test_work_that_is_dropped_frees_its_trial_and_is_taken_up_again(seconds):
    backend = models_backend()
    contest = Toy()
    backend.choose(contest)
    for _ in backend.idle_work():
        if contest.turns:
            break
    assert contest.sample() is None
    assert backend.choose(contest) == "kernel"
    idle(backend)
    assert backend.choose(contest) == PLAIN


def test_a_contest_waits_for_memory(seconds):
    backend = models_backend()
    contest = Toy()
    contest.has_memory = False
    backend.choose(contest)
    idle(backend)
    assert contest.turns == []
    contest.has_memory = True
    idle(backend)
    assert backend.choose(contest) == PLAIN


@pytest.mark.parametrize(("kernels_seconds", "is_timed_again"), [(1.05, True), (1.3, False)])
def test_only_a_close_result_is_timed_again_on_a_later_day(seconds, monkeypatch, kernels_seconds, is_timed_again):
    seconds["kernel"] = kernels_seconds
    MetalBackend().choose(Toy())
    new_process(monkeypatch)
    later = time.time() + choice.CLOSE_RESULT_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    backend = models_backend()
    contest = Toy()
    assert backend.choose(contest) == PLAIN
    idle(backend)
    assert bool(contest.turns) == is_timed_again


def test_a_kernel_that_fails_at_its_real_size_is_replaced_in_plans(seconds):
    seconds["kernel"] = 0.5
    backend = models_backend()
    contest = Toy()
    contest.failure = "too many threads"
    plan = plan_cache(lambda: backend.choose(contest))
    plan()
    with pytest.warns(RuntimeWarning, match="too many threads"):
        idle(backend)
    assert plan() == PLAIN


def test_a_kernel_that_failed_once_is_tried_again_on_a_later_day(seconds, monkeypatch):
    seconds["kernel"] = 0.5
    failing = Toy()
    failing.failure = "Discarded (victim of GPU error/recovery)"
    with pytest.warns(RuntimeWarning, match="victim"):
        MetalBackend().choose(failing)
    new_process(monkeypatch)
    later = time.time() + choice.CLOSE_RESULT_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert MetalBackend().choose(Toy()) == "kernel"


def test_a_lack_of_memory_in_a_check_rejects_no_kernel(gpu):
    def fail():
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")

    with pytest.raises(RuntimeError, match="Insufficient Memory"):
        checks.checked("kernel toy 1", fail)
    assert models_backend().choose(Toy()) == "kernel"


def test_what_is_left_to_rank_doesnt_keep_weights_alive(seconds):
    block = km.GatedMLP(random_block(), models_backend())
    block(normal(1, 64))
    weights = weakref.ref(block.gate_proj.packed)
    del block
    gc.collect()
    assert weights() is None


@pytest.fixture
def loaded(seconds, monkeypatch, tmp_path):
    """A model whose stages have two bands, and whose trials are short."""
    monkeypatch.setattr("kopitiam_mlx.backends.metal.stage_contest.BANDS", (1, 2))
    monkeypatch.setattr("kopitiam_mlx.backends.metal.stage_contest.MOST_CALLS", 1)
    monkeypatch.setattr("kopitiam_mlx.backends.metal.fusing.contest.MOST_CALLS", 1)
    monkeypatch.setattr("kopitiam_mlx.backends.metal.fusing.contest.FusionContest.likely", lambda contest: ())
    monkeypatch.setattr(timing, "MOST_ROUNDS", 1)
    seconds["stock"] = 1.0
    return km.load(write_tiny(tmp_path, "llama", "Q8_0"), dtype="float32")


def reply_of(engine):
    return engine.complete([1, 2], max_tokens=2, temperature=0, ignore_eos=True).wait().tokens


def test_neither_loading_nor_a_reply_times_anything(loaded, monkeypatch):
    monkeypatch.setattr(worker, "QUIET_SECONDS", PATIENCE)
    with km.Engine(*loaded) as engine:
        reply_of(engine)
    assert "fused" in choice.chooser.choices.values()
    assert not choice.chooser.remembered.path.exists()


def test_an_idle_engine_ranks_sleeps_and_replies_as_before(loaded, monkeypatch):
    monkeypatch.setattr(worker, "QUIET_SECONDS", PATIENCE)
    with km.Engine(*loaded) as engine:
        before = reply_of(engine)
        monkeypatch.setattr(worker, "QUIET_SECONDS", 0)
        reply_of(engine)
        engine.wait_until_asleep()
        assert idle(loaded[0].runtime.backend) == 0
        assert reply_of(engine) == before
    assert "matvec" not in choice.chooser.choices.values()


def test_idle_work_keeps_no_memory_that_the_longest_context_needs(seconds, monkeypatch, tmp_path):
    """A fused kernel is timed against plain stages on the model's own weights, which would keep expanded scales."""
    monkeypatch.setattr(worker, "QUIET_SECONDS", 0)
    monkeypatch.setattr(Scheduler, "can_spare", lambda scheduler, nbytes: False)
    monkeypatch.setattr("kopitiam_mlx.backends.metal.fusing.contest.MOST_CALLS", 1)
    monkeypatch.setattr(FusionContest, "likely", lambda contest: ())
    monkeypatch.setattr(StageContest, "likely", lambda contest: ())
    monkeypatch.setattr(StageContest, "can_be_timed", lambda contest: False)
    monkeypatch.setattr(timing, "MOST_ROUNDS", 1)
    model, tokenizer = km.load(write_tiny(tmp_path, "llama", "Q8_0"), dtype="float16")
    with km.Engine(model, tokenizer) as engine:
        engine.wait_until_asleep()
    assert any(key.startswith("fused") for key in choice.chooser.remembered.read())
    assert model.runtime.backend.optional_bytes() == 0


def test_a_request_waits_for_one_slice_at_most(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "QUIET_SECONDS", 0)
    model, tokenizer = km.load(write_tiny(tmp_path, "llama"), backend="mlx")
    in_slice, has_request = threading.Event(), threading.Event()
    slices = []

    def work():
        while not has_request.is_set() or len(slices) == 1:
            yield
            slices.append(engine.metrics.steps if slices else 0)
            in_slice.set()
            has_request.wait(PATIENCE)

    monkeypatch.setattr(model.runtime.backend, "idle_work", work)
    with km.Engine(model, tokenizer) as engine:
        assert in_slice.wait(PATIENCE)
        reply = engine.complete([1], max_tokens=1)
        has_request.set()
        reply.wait()
        engine.wait_until_asleep()
    assert slices == [0, 1]


def test_a_lack_of_memory_in_idle_work_rejects_no_kernel_and_spoils_no_reply(loaded, monkeypatch):
    def fail(trial, name):
        raise RuntimeError("[metal::malloc] Resource limit exceeded")

    monkeypatch.setattr(worker, "QUIET_SECONDS", 0)
    monkeypatch.setattr(timing.Trial, "seconds", fail)
    with pytest.warns(RuntimeWarning, match="idle work failed"), km.Engine(*loaded) as engine:
        engine.wait_until_asleep()
        assert len(reply_of(engine)) == 2
    assert not any(checks.results.values())
