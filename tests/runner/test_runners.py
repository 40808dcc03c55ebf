"""What every backend's runner promises: ragged batches, caches that can go back, and hidden states."""

import gc
import itertools

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kopitiam_mlx as km
from kopitiam_mlx.backends.mlx import cache as mlx_cache
from kopitiam_mlx.graph import markers
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.interface import Segment
from kopitiam_mlx.runner.layout import MAX_DRAFT

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.oracle_recipes import RECIPES, WINDOW
from ..helpers.runners import logits_after, logits_alone, new_cache, segment, some_ids

pytestmark = pytest.mark.filterwarnings("error:This model runs as mlx-lm's layers")
both_backends = pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
RECURRENT = ["qwen35", "nemotron_h", "lfm2"]


def model_of(name, backend_name, dtype="float32"):
    return km.load(oracle(name).path, dtype=dtype, backend=backend_name)[0]


def ragged_logits(runner, ids, plans):
    """Sequences take the same ids together, each in the steps that its plan gives. Returns each one's logits."""
    caches = [new_cache(runner, sum(plan)) for plan in plans]
    found = [[] for _ in plans]
    for counts in zip(*plans, strict=True):
        batch = [
            segment(cache, ids[cache.length : cache.length + count], long_rope=True, is_prompt=count > 8)
            for cache, count in zip(caches, counts, strict=True)
        ]
        for own, output in zip(found, runner.forward(batch), strict=True):
            own.append(np.array(output.logits))
    return list(map(np.concatenate, found))


@both_backends
@pytest.mark.parametrize("name", RECIPES)
def test_chunks_tokens_and_drafts_mix_in_a_step_and_give_transformers_logits(name, backend_name):
    _, ids, wanted = oracle(name)
    plans = [[17, 1, 4, 1, 9, 1], [1, 1, 20, 1, 1, 3], [5, 1, 13, 1, 1, 22]]
    for found in ragged_logits(runner_for(model_of(name, backend_name)), ids[0].tolist(), plans):
        assert worst_error(found, wanted["logits"][: len(found)]) < ORACLE_LOGITS


# The simulator is slow. These have between them every way that a graph uses the backend.
@pytest.mark.parametrize("name", ["gemma3", "qwen35moe", "deepseek2", "nemotron_h_moe", "granitehybrid"])
def test_a_ragged_step_gives_transformers_logits_on_metal(kernels_win, name):
    _, ids, wanted = oracle(name)
    for found in ragged_logits(runner_for(model_of(name, "metal")), ids[0].tolist(), [[14, 1], [2, 1]]):
        assert worst_error(found, wanted["logits"][: len(found)]) < ORACLE_LOGITS


@pytest.mark.parametrize("name", RECIPES)
def test_the_default_dtype_is_as_near_as_on_mlx_lms_layers(name):
    _, ids, wanted = oracle(name)
    model = model_of(name, "mlx", dtype=None)
    found = logits_alone(runner_for(model), ids[0].tolist(), long_rope=True)
    ours, theirs = (np.median(km.reference.accuracy.row_errors(x, wanted["logits"])) for x in (found, model(ids)[0]))
    assert ours < 1.5 * theirs


@both_backends
@pytest.mark.parametrize("name", RECIPES)
def test_the_cache_that_a_header_implies_is_the_one_that_the_graph_has(name, backend_name):
    model = model_of(name, backend_name, dtype=None)
    assert runner_for(model).cache_layout == model.description.cache_layout


@both_backends
def test_only_the_wanted_logits_are_given(backend_name):
    runner = runner_for(model_of("gemma3", backend_name))
    ids = some_ids(300)
    outputs = runner.forward(
        [segment(new_cache(runner), ids[:length], wanted) for length, wanted in [(300, 2), (9, 0)]]
    )
    assert worst_error(outputs[0].logits, logits_alone(runner, ids)[-2:]) < ORACLE_LOGITS
    assert outputs[1].logits is None


@both_backends
def test_positions_are_data_and_need_not_follow_the_cache(backend_name):
    runner = runner_for(model_of("llama", backend_name))
    ids = some_ids(6)

    def at(positions):
        return np.array(runner.forward([Segment(new_cache(runner), ids, positions, logits_wanted=6)])[0].logits)

    # RoPE sees only the distances between positions.
    assert worst_error(at([100, 101, 101, 101, 105, 106]), at([0, 1, 1, 1, 5, 6])) < ORACLE_LOGITS
    assert worst_error(at(range(6)), at([0, 1, 1, 1, 5, 6])) > 100 * ORACLE_LOGITS


@both_backends
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen35"])
def test_chosen_layers_hidden_states_are_those_of_mlx_lms_layers(name, backend_name, monkeypatch):
    _, ids, wanted = oracle(name)
    plain = model_of(name, "mlx")
    kind = type(plain.layers[0])
    call = kind.__call__
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr(kind, "__call__", lambda *given, **options: seen.append(call(*given, **options)) or seen[-1])
        plain(ids)
    states = [result[0] if isinstance(result, tuple) else result for result in seen]

    runner = runner_for(model_of(name, backend_name), hidden_layers=[0, len(states) - 1])
    (output,) = runner.forward([segment(new_cache(runner), ids[0].tolist(), 1, wants_layers=True)])
    assert worst_error(output.layers, mx.concatenate([states[0][0], states[-1][0]], axis=-1)) < ORACLE_LOGITS
    assert worst_error(output.logits, wanted["logits"][-1:]) < ORACLE_LOGITS


@pytest.fixture(scope="module", params=itertools.product(["gemma3", "llama4", *RECURRENT], ["cpu", "mlx"]), ids=str)
def stateful(request):
    return runner_for(model_of(*request.param))


MOVES = st.tuples(st.integers(1, 70), st.integers(1, MAX_DRAFT), st.integers(0, MAX_DRAFT), st.booleans())


@settings(max_examples=5)
@given(st.lists(MOVES, min_size=2, max_size=3))
def test_a_cache_whose_drafts_are_undone_or_that_is_forked_goes_on_as_if_it_had_stopped_there(stateful, moves):
    cache = new_cache(stateful)
    ids = []
    for seed, (prefilled, drafted, rejected, forks) in enumerate(moves):
        ids += some_ids(prefilled + drafted, seed)
        stateful.forward([segment(cache, ids[cache.length : -drafted], 0, is_prompt=True)])
        stateful.forward([segment(cache, ids[-drafted:], has_drafts=True)])
        ids = ids[: len(ids) - min(rejected, drafted)]
        cache.truncate(len(ids))
        if forks:
            original = cache
            cache = cache.fork(len(ids), 512)
            stateful.forward([segment(original, some_ids(50, 99), 0)])  # This must not reach the fork.
    assert worst_error(logits_after(stateful, cache, [5]), logits_alone(stateful, [*ids, 5])[-1:]) < ORACLE_LOGITS


def test_going_back_further_than_a_draft_needs_a_checkpoint(stateful):
    cache = new_cache(stateful)
    ids = some_ids(260)
    stateful.forward([segment(cache, ids[:100], 0)])
    cache.checkpoint()
    stateful.forward([segment(cache, ids[100:], 0)])
    with pytest.raises(km.InputError, match="can't go back to 200 tokens"):
        cache.truncate(200)
    assert cache.restorable_length(200) == 100
    wanted = logits_alone(stateful, [*ids[:100], 5])[-1:]
    assert worst_error(logits_after(stateful, cache.fork(100, 101), [5]), wanted) < ORACLE_LOGITS
    cache.truncate(100)
    assert worst_error(logits_after(stateful, cache, [5]), wanted) < ORACLE_LOGITS
    cache.truncate(0)
    assert np.array_equal(logits_after(stateful, cache, [5]), logits_alone(stateful, [5]))


def test_a_windowed_layer_keeps_its_window_and_slack_for_drafts():
    layout = runner_for(model_of("gemma3", "cpu")).cache_layout
    row_bytes = 2 * 2 * 32 * 4  # keys and values, heads, their size, float32
    assert layout.cache_bytes(1000) == row_bytes * (6 * (WINDOW + 2 * MAX_DRAFT) + 1000)


def test_a_segment_that_would_overflow_its_cache_is_refused(stateful):
    with pytest.raises(km.InputError, match="can't hold 41"):
        stateful.forward([segment(new_cache(stateful, 40), some_ids(41))])


def test_mlx_updates_a_cache_in_place_and_copies_nothing_to_join_a_batch(monkeypatch):
    runner = runner_for(model_of("llama", "mlx"))
    long = new_cache(runner, 25_000)
    short = new_cache(runner)
    monkeypatch.setattr(mlx_cache, "_padded", None)
    gc.collect()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    for caches in ([long], [long, short], [short, long], [long]):
        runner.forward([segment(cache, some_ids(3)) for cache in caches])
        runner.wait()
    one_buffer = long.nbytes / len(runner.cache_layout.kv_shapes)
    assert mx.get_peak_memory() - before < one_buffer / 4


@both_backends
def test_a_step_needs_no_trace(backend_name, monkeypatch):
    runner = runner_for(model_of("qwen3moe", backend_name))
    monkeypatch.setattr(markers, "recording", None)
    outputs = runner.forward([segment(new_cache(runner), some_ids(length)) for length in (3, 90, 1)])
    assert [len(output.logits) for output in outputs] == [3, 90, 1]
