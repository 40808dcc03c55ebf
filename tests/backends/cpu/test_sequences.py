"""Sequences of any lengths in one step, and their states."""

import itertools

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kopitiam_mlx as km
from kopitiam_mlx.graph import tracing
from kopitiam_mlx.graph.interpreter import interpret
from kopitiam_mlx.jit.compiler import compiled
from kopitiam_mlx.models.retracing import traced

from ...builders import worst_error
from ...oracle.fixtures import ORACLE_LOGITS, oracle
from ...oracle.recipes import WINDOW

DRAFT = 30


def lowered(name):
    model = km.load(oracle(name)[0], dtype="float32", backend="cpu")[0]
    return model, model.runner.program(model)


def alone(program, ids):
    return program.step([(program.new_state(), ids, len(ids))])[0]


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(300, size=count).tolist()


@pytest.mark.parametrize("name", ["gemma3", "qwen3moe"])
def test_sequences_of_different_lengths_share_a_step(name):
    model, program = lowered(name)
    sequences = [some_ids(length, length) for length in (310, 3, 45, 9)]
    states, pasts, wanted = [program.new_state(4) for _ in sequences], [50, 2, 0, 6], [2, 1, 45, 0]
    program.step([(state, ids[:past], 0) for state, ids, past in zip(states, sequences, pasts, strict=True)])
    found = program.step([(s, ids[s.length :], n) for s, ids, n in zip(states, sequences, wanted, strict=True)])
    assert [len(logits) for logits in found] == wanted
    for logits, ids in zip(found[:3], sequences, strict=False):
        assert worst_error(logits, alone(program, ids)[-len(logits) :]) < ORACLE_LOGITS
    assert worst_error(found[2], interpret(traced(model), sequences[2])) < ORACLE_LOGITS


def test_other_lengths_and_batches_need_no_trace_and_no_compile(monkeypatch):
    program = lowered("qwen3moe")[1]
    program.prepare()
    monkeypatch.setattr(tracing, "_exported", None)
    kernels = compiled.cache_info().currsize
    for lengths in ([37], [500], [1] * 7, [3, 90, 1], [1] * 300):
        for in_bulk in (False, True):
            program.step([(program.new_state(), some_ids(length)) for length in lengths], in_bulk)
    assert compiled.cache_info().currsize == kernels


@pytest.fixture(scope="module")
def windowed():
    return lowered("gemma3")[1]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 130), st.integers(0, DRAFT), st.booleans()), min_size=2, max_size=5))
def test_a_state_rolled_back_or_saved_goes_on_as_if_it_had_stopped_there(windowed, moves):
    state, ids = windowed.new_state(DRAFT), []
    for seed, (added, removed, saves) in enumerate(moves):
        ids += some_ids(added, seed)
        (logits,) = windowed.step([(state, ids[state.length :])])
        assert worst_error(logits, alone(windowed, ids)[-1:]) < ORACLE_LOGITS
        ids = ids[: len(ids) - min(removed, added)]
        if saves:
            state, original = state.saved(len(ids)), state
            original.go_back_to(len(ids))
            windowed.step([(original, some_ids(50, 99))])  # This must not reach the copy.
        else:
            state.go_back_to(len(ids))


def test_a_windowed_layer_keeps_its_window_and_the_longest_draft(windowed):
    state, row = windowed.new_state(DRAFT), 2 * 2 * 32 * 4
    windowed.step([(state, some_ids(1000))])
    assert state.bytes_for(1000) == row * (6 * (WINDOW + DRAFT) + 1000)
    with pytest.raises(km.InputError, match=f"can't go back to {998 - DRAFT} tokens"):
        state.go_back_to(998 - DRAFT)
    state.go_back_to(999 - DRAFT)
    assert (
        worst_error(windowed.step([(state, [5])])[0], alone(windowed, [*some_ids(1000)[: 999 - DRAFT], 5])[-1:]) < 1e-4
    )
    state.go_back_to(0)
    assert np.array_equal(windowed.step([(state, [5])])[0], alone(windowed, [5]))


@pytest.mark.parametrize("in_bulk", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss", "deepseek2", "llama4", "qwen35"])
def test_either_kind_of_kernel_gives_a_row_the_same_bits_however_a_sequence_is_cut(name, in_bulk):
    (_, program), ids = lowered(name), some_ids(420)
    plain = km.load(oracle(name)[0], dtype="float32", backend="mlx")[0]

    def logits(*cuts, beside=()):
        state, spans = program.new_state(DRAFT), itertools.pairwise([0, *cuts, len(ids)])
        steps = ([(program.new_state(), beside, 0)] * bool(beside) + [(state, ids[a:b], b - a)] for a, b in spans)
        return np.concatenate([program.step(step, in_bulk)[-1] for step in steps])

    whole = logits()
    assert worst_error(whole, plain(mx.array([ids]))[0]) < ORACLE_LOGITS
    assert np.array_equal(whole, logits(1, 2, 127, 129, 300, 383, 384, 419, beside=[4, 5, 6]))
