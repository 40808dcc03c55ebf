"""On the CPU, a prompt's tokens whose outputs nobody wants run only as far as the caches need."""

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.cpu.kernels.attention import attend
from kopitiam_mlx.backends.cpu.runtime.programs import Program
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.interface import Segment

from ..helpers.oracle import oracle
from ..helpers.oracle_recipes import RECIPES
from ..helpers.runners import logits_after, new_cache, segment, some_ids


def cpu_runner(name):
    return runner_for(km.load(oracle(name).path, dtype="float32", backend="cpu")[0])


def logits_after_prompt(runner, ids, logits_wanted):
    cache = new_cache(runner)
    runner.forward([segment(cache, ids, logits_wanted, is_prompt=True)])
    return logits_after(runner, cache, [7])


@pytest.mark.parametrize("name", RECIPES)
def test_a_prompt_leaves_the_same_cache_whether_or_not_its_logits_are_wanted(name):
    runner = cpu_runner(name)
    logits_after_prompt(runner, some_ids(20, seed=1), logits_wanted=20)  # Skipped work would leave these results.
    without_logits = logits_after_prompt(runner, some_ids(20), logits_wanted=0)
    assert np.array_equal(without_logits, logits_after_prompt(runner, some_ids(20), logits_wanted=20))


@pytest.mark.parametrize(("logits_wanted", "attentions"), [(0, 1), (1, 4)])
def test_layers_that_share_keys_run_only_for_wanted_logits(monkeypatch, logits_wanted, attentions):
    """The second of this model's four layers is the last that stores keys, and it does so before it attends."""
    runner = cpu_runner("gemma4")
    kernels = []
    monkeypatch.setattr(
        Program,
        "run",
        lambda program, counts: kernels.extend(call.kernel for wave in program.waves for call in wave.calls),
    )
    runner.forward([segment(new_cache(runner), some_ids(20), logits_wanted, is_prompt=True)])
    assert kernels.count(attend) == attentions


def test_a_range_of_positions_gives_what_a_list_of_them_does():
    runner = cpu_runner("gemma4")
    ids = some_ids(70)
    by_range, by_list = (
        runner.forward([Segment(new_cache(runner), ids, positions, len(ids), is_prompt=True)])[0].logits
        for positions in (range(21, 91), list(range(21, 91)))
    )
    assert np.array_equal(by_range, by_list)
