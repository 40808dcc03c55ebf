"""Whatever else the engine is doing, a reply is the one that the same request gets alone on the CPU."""

import functools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from kopitiam_mlx.backends.mlx.cache import MlxCache
from kopitiam_mlx.engine import prefix_cache, scheduler
from kopitiam_mlx.engine.job import Job, Status
from kopitiam_mlx.runner.cache import SequenceCache

from ..helpers.driving import Driver, always_draft
from ..helpers.failing_device import DeviceError, FailingDevice
from ..helpers.oracle import oracle

# A wait for the drafter may be the one that meets an injected error.
pytestmark = pytest.mark.filterwarnings("ignore:The drafter failed")

MODELS = {"plain": "llama", "windowed": "gemma3", "recurrent": "qwen35", "latent": "deepseek2"}
SOURCES_OF_DRAFTS = ["lookup", "model"]
REQUESTS = 14
OPTIONS = [
    {},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 0.7, "top_k": 4, "grammar": 'root ::= ([a-c]{1,3} ", ")+'},
    {"repetition_penalty": 1.1},
    {"cache_prompt": False},
]


class Case(NamedTuple):
    prompt: list[int]
    count: int
    options: dict
    arrives_at: int  # in steps
    cancelled_at: int | None
    wanted: list[int]


@functools.cache
def cases(name, seed):
    """Each prompt is new, or starts with a part of an earlier one and its reply."""
    rng = random.Random(seed)
    alone = Driver(oracle(name).path, "cpu")
    found = []
    for index in range(REQUESTS):
        start = []
        if found and rng.random() < 0.75:
            earlier = rng.choice(found)
            text = earlier.prompt + earlier.wanted
            start = text[: rng.choice([len(text), len(earlier.prompt), rng.randrange(len(text))])][:170]
        phrase = rng.choices(range(256), k=rng.randint(1, 30))
        prompt = start + phrase * rng.randint(1, 3)
        count = rng.choice([1, 8, 20, 90])
        options = rng.choice(OPTIONS) | {"seed": index, "boundaries": [rng.randrange(len(prompt))]}
        wanted = alone.run(prompt, count, **options | {"cache_prompt": False}).tokens
        arrives_at = 6 * index + rng.randrange(6)
        cancelled_at = arrives_at + rng.randrange(25) if rng.random() < 0.2 else None
        found.append(Case(prompt, count, options, arrives_at, cancelled_at, wanted))
    return found


def run_mix(monkeypatch, name, backend_name, seed, drafts_for_itself=False):
    """Returns the cases whose replies are wrong, and a count of what happened along the way."""
    mix = cases(name, seed)
    rng = random.Random(seed)
    happened = Counter()
    source = SOURCES_OF_DRAFTS[seed % 2]
    always_draft(monkeypatch, source, counts=(3, 0, 0, 0, 0, 0, 0, 1, 7, 0, 0, 20, 2))
    monkeypatch.setattr(scheduler, "MIN_GROWTH", 70)
    release = Job.release

    def counted_release(job):
        happened["restarts"] += job.status is Status.RUNNING
        release(job)

    monkeypatch.setattr(Job, "release", counted_release)
    draft = oracle("lfm2").path if source == "model" and name in ("llama", "gemma3") else None
    if drafts_for_itself:
        draft = oracle(name).path
    driver = Driver(oracle(name).path, backend_name, speculate=True, draft=draft)
    driver.set_cache_bytes(4 * driver.sequences.bytes_for(150))
    driver.runner.prefill_chunk = driver.runner.lone_prefill_chunk = 32
    device = FailingDevice(driver, monkeypatch, fails=lambda batch: rng.random() < 0.012)

    replies = {}
    step = 0
    while driver.step() or len(replies) < len(mix):
        for index, case in enumerate(mix):
            if case.arrives_at == step:
                replies[index] = driver.add(case.prompt, case.count, **case.options)
            if case.cancelled_at == step:
                replies[index].cancel()
        step += 1
    driver.finish()

    wrong = [case for index, case in enumerate(mix) if not is_right(replies[index], case)]
    happened["errors"] = device.failures
    for reply in replies.values():
        happened["cancels"] += reply.finish == "cancelled"
        happened["cached tokens"] += reply.usage.cached_tokens
        happened["accepted drafts"] += reply.usage.accepted
        happened["rejected drafts"] += reply.usage.drafted - reply.usage.accepted
    return wrong, happened


def is_right(reply, case):
    """A reply ends early only if it was cancelled, or if two of its steps failed."""
    if reply.finish == "cancelled" or isinstance(reply.error, DeviceError):
        return reply.tokens == case.wanted[: len(reply.tokens)]
    return reply.error is None and reply.tokens == case.wanted


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("kind", MODELS)
def test_each_reply_in_a_random_mix_is_the_one_it_gets_alone(kind, backend_name):
    happened = Counter()
    for seed in range(2):
        with pytest.MonkeyPatch.context() as monkeypatch:
            wrong, counts = run_mix(monkeypatch, MODELS[kind], backend_name, seed)
        assert wrong == [], f"seed {seed}"
        happened.update(counts)
    if kind == "recurrent":  # It never repeats itself, so only its own guesses are ever right.
        with pytest.MonkeyPatch.context() as monkeypatch:
            wrong, counts = run_mix(monkeypatch, MODELS[kind], backend_name, seed=1, drafts_for_itself=True)
        assert wrong == []
        happened.update(counts)
    assert all(happened.values()), f"something was never tried: {happened}"


def match_one_token_too_many(monkeypatch):
    shared_length = prefix_cache.shared_length
    monkeypatch.setattr(prefix_cache, "shared_length", lambda a, b: min(shared_length(a, b) + 1, len(a), len(b)))


def rewind_past_the_window(monkeypatch):
    monkeypatch.setattr(SequenceCache, "_can_rewind", lambda cache, length: True)


def forget_accepted_drafts(monkeypatch):
    monkeypatch.setattr(MlxCache, "_replay", lambda cache, inputs, tokens: None)


def go_on_after_an_error(monkeypatch):
    monkeypatch.setattr(scheduler.Scheduler, "recover", lambda scheduler, jobs, error: None)


@pytest.mark.parametrize(
    ("kind", "backend_name", "plant"),
    [
        ("plain", "cpu", match_one_token_too_many),
        ("windowed", "cpu", rewind_past_the_window),
        ("recurrent", "mlx", forget_accepted_drafts),
        ("latent", "cpu", go_on_after_an_error),
    ],
)
def test_a_fault_that_is_planted_in_the_cache_is_caught(monkeypatch, kind, backend_name, plant):
    cases(MODELS[kind], 0)  # The right replies come from the sound code.
    plant(monkeypatch)
    wrong, _ = run_mix(monkeypatch, MODELS[kind], backend_name, 0)
    assert wrong
