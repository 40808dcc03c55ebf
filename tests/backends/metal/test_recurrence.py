"""The kernels of recurrent layers: ours, which the engine runs, and mlx-lm's, which its own functions run."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta, ssm

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend, checks, kernels, variants
from kopitiam_mlx.backends.metal.contest import Contest
from kopitiam_mlx.backends.metal.recurrence_contest import RecurrenceContest, RecurrenceSizes
from kopitiam_mlx.backends.mlx.recurrence import RecurrenceInputs, by_operations
from kopitiam_mlx.models.for_mlx_lm.state_space import guard_state_space_kernel

from ...helpers import macs
from ...helpers.builders import normal, worst_error
from ...helpers.oracle import ORACLE_LOGITS, oracle
from ...helpers.tiny_models import cached_logits

HEADS = 4
KEY_HEADS = 2
VALUE_SIZE = 8


def random_inputs(tokens, key_size, is_delta):
    return RecurrenceInputs(
        queries=normal(tokens, KEY_HEADS, key_size, seed=1),
        keys=normal(tokens, KEY_HEADS, key_size, seed=2) / key_size**0.5,
        values=normal(tokens, HEADS, VALUE_SIZE, seed=3),
        decay=mx.sigmoid(normal(tokens, HEADS, seed=4)),
        rate=mx.sigmoid(normal(tokens, HEADS, seed=5)) if is_delta else None,
    )


def by_definition(inputs, state):
    """In float64, one token and one head at a time."""
    queries, keys, values, decay, rate = (None if array is None else np.array(array, np.float64) for array in inputs)
    state = np.array(state, np.float64)
    output = np.zeros(values.shape)
    for token, head in np.ndindex(decay.shape):
        key_head = head // (HEADS // KEY_HEADS)
        state[head] *= decay[token, head]
        added = values[token, head]
        if rate is not None:
            added = (added - state[head] @ keys[token, key_head]) * rate[token, head]
        state[head] += np.outer(added, keys[token, key_head])
        output[token, head] = state[head] @ queries[token, key_head]
    return output, state


def assert_follows_definition(found, inputs, state):
    for array, wanted in zip(found, by_definition(inputs, state), strict=True):
        assert worst_error(array.reshape(1, -1), wanted.reshape(1, -1)) < 1e-5


@pytest.mark.parametrize("is_delta", [False, True], ids=["scan", "delta rule"])
@pytest.mark.parametrize(("tokens", "key_size"), [(1, 16), (5, 48), (70, 128)])
def test_our_kernel_and_mlxs_operations_follow_the_definition(gpu, tokens, key_size, is_delta):
    inputs = random_inputs(tokens, key_size, is_delta)
    state = normal(HEADS, VALUE_SIZE, key_size)
    assert_follows_definition(kernels.recurrence(inputs, state), inputs, state)
    assert_follows_definition(by_operations(inputs, state), inputs, state)


def test_a_fault_in_our_kernel_is_found_on_first_use(simulator, monkeypatch):
    source = variants.source
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace("held[i] *= kept;", ""))
    inputs = random_inputs(3, 32, is_delta=True)
    state = normal(HEADS, VALUE_SIZE, 32)
    with pytest.warns(RuntimeWarning, match="relative error"):
        assert_follows_definition(MetalBackend().recurrence(inputs, state), inputs, state)
    assert len(checks.results) == 1


def qwens_delta_rule(tokens, key_heads=16):
    """Inputs with the sizes of Qwen3.5's smallest models, and their state."""
    keys = normal(tokens, key_heads, 128, seed=1) / 128**0.5
    gates = mx.sigmoid(normal(tokens, 16, seed=2))
    return RecurrenceInputs(keys, keys, normal(tokens, 16, 128), gates, gates), mx.zeros((16, 128, 128))


@pytest.mark.parametrize(
    ("tokens", "key_heads", "first"), [(17, 16, "chunked"), (2048, 16, "chunked"), (8, 16, "kernel"), (64, 8, "kernel")]
)
def test_prefill_prefers_mlxs_delta_rule_at_the_sizes_that_mlx_has_a_kernel_for(tokens, key_heads, first):
    contest = RecurrenceContest(RecurrenceSizes.of(*qwens_delta_rule(tokens, key_heads)))
    assert contest.default_order()[0] == first


def test_mlxs_delta_rule_is_checked_and_then_runs_without_our_kernel(simulator):
    backend = MetalBackend()
    inputs, state = qwens_delta_rule(20)
    with macs.ordered_by(Contest.default_order):
        output = backend.recurrence(inputs, state).output
    assert mx.array_equal(output, by_operations(inputs, state).output)
    assert list(checks.results.values()) == [None]
    assert not simulator.launches


def test_a_fault_in_mlxs_delta_rule_is_found(simulator, monkeypatch):
    update = mx.fast.gated_delta_update
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda *arrays: update(*arrays[:-1]))  # It drops the state.
    contest = RecurrenceContest(RecurrenceSizes.of(*qwens_delta_rule(20)))
    with pytest.warns(RuntimeWarning, match="chunked.*relative error"):
        assert not contest.passes("chunked")


@pytest.mark.parametrize(
    ("key_size", "is_masked", "kernel"), [(32, False, "step_"), (32, True, "step_mask"), (128, False, "packed")]
)
def test_mlx_lms_delta_rule_kernels_follow_the_definition(simulator, key_size, is_masked, kernel):
    inputs = random_inputs(3, key_size, is_delta=True)
    state = normal(HEADS, VALUE_SIZE, key_size)
    mask = mx.ones((1, 3), mx.bool_) if is_masked else None
    found = gated_delta.gated_delta_kernel(*(array[None] for array in (*inputs, state)), mask)
    assert kernel in simulator.launches[-1].name
    assert_follows_definition(found, inputs, state)


def mamba_step(function, state_size):
    """One token through a state-space layer. Returns its output."""
    x = normal(1, 1, HEADS, VALUE_SIZE)
    state = normal(1, HEADS, VALUE_SIZE, state_size, seed=1)
    keys, queries = (normal(1, 1, KEY_HEADS, state_size, seed=seed) for seed in (2, 3))
    log_rates, direct, step_bias = (normal(HEADS, seed=seed) for seed in (4, 5, 6))
    steps = normal(1, 1, HEADS, seed=7)
    return function(x, log_rates, keys, queries, direct, steps, step_bias, state, (0.001, 100.0))[0].reshape(1, -1)


@pytest.mark.parametrize(("state_size", "launches"), [(16, 0), (48, 0), (64, 1)])
def test_mlx_lms_state_space_kernel_runs_only_for_the_sizes_that_it_gets_right(simulator, state_size, launches):
    guard_state_space_kernel()
    assert worst_error(mamba_step(ssm.ssm_update, state_size), mamba_step(ssm.ssm_attn, state_size)) < 1e-5
    assert len(simulator.launches) == launches


def test_without_that_guard_a_narrow_state_would_be_wrong(simulator):
    guard_state_space_kernel()
    with pytest.raises(RuntimeError, match="an output is left unwritten"):
        mamba_step(ssm.ssm_update_kernel.__wrapped__, 16)


@pytest.mark.parametrize("name", ["nemotron_h", "granitehybrid", "qwen35"])
def test_mlx_lms_layers_give_transformers_logits_with_its_own_kernels(gpu, name):
    path, ids, wanted = oracle(name)
    model = km.load(path, dtype="float32", backend="mlx")[0]
    assert worst_error(cached_logits(model, ids[:, :36], 30)[0], wanted["logits"][:36]) < ORACLE_LOGITS
