"""Two-way attention within a segment, in both lowerings against the interpreter."""

import functools

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.graph.interpreter import TwoWaySpan, interpret
from kopitiam_mlx.graph.nodes import TwoWay
from kopitiam_mlx.models.running.runtime import runner_for, traced
from kopitiam_mlx.runner.cache_types import CacheType
from kopitiam_mlx.runner.interface import MAX_TWO_WAY_TOKENS

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.oracle_recipes import WINDOW
from ..helpers.runners import QUANTIZED_LOGITS, logits_after, logits_alone, new_cache, segment, some_ids

both_backends = pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
SPAN = range(3, 3 + WINDOW + 2)  # The window moves inside it.
IDS = some_ids(SPAN.stop + 1)


@functools.cache
def model_on(backend_name):
    return km.load(oracle("gemma3").path, dtype="float32", backend=backend_name)[0]


@functools.cache
def interpreted(layers):
    return interpret(traced(model_on("cpu")).logits, IDS, two_way=[TwoWaySpan(SPAN, layers)])


def logits_with_span(runner, layers, is_prompt):
    """The span shares its step with a causal segment."""
    cache = new_cache(runner)
    before = logits_after(runner, cache, IDS[: SPAN.start])
    span = segment(cache, IDS[SPAN.start : SPAN.stop], two_way=layers, is_prompt=is_prompt)
    outputs = runner.forward([segment(new_cache(runner), IDS, is_prompt=is_prompt), span])
    return np.concatenate([before, outputs[1].logits, logits_after(runner, cache, IDS[SPAN.stop :])])


@both_backends
@pytest.mark.parametrize("is_prompt", [False, True])
@pytest.mark.parametrize("layers", [TwoWay.WINDOWED, TwoWay.ALL])
def test_a_two_way_segment_gives_the_interpreters_logits(backend_name, layers, is_prompt):
    found = logits_with_span(runner_for(model_on(backend_name)), layers, is_prompt)
    assert worst_error(found, interpreted(layers)) < ORACLE_LOGITS


def test_the_choice_of_layers_matters():
    assert worst_error(interpreted(TwoWay.WINDOWED), interpreted(TwoWay.ALL)) > 100 * ORACLE_LOGITS


@both_backends
def test_an_8_bit_cache_has_two_way_attention(backend_name):
    runner = runner_for(model_on(backend_name), cache_type=CacheType.Q8_0)
    assert worst_error(logits_with_span(runner, TwoWay.ALL, True), interpreted(TwoWay.ALL)) < QUANTIZED_LOGITS


def test_the_cpu_never_cuts_a_two_way_segment_into_chunks():
    ids = some_ids(MAX_TWO_WAY_TOKENS)
    runner = runner_for(model_on("cpu"))
    batch = [segment(new_cache(runner), own, two_way=TwoWay.ALL, is_prompt=True) for own in (ids[:9], ids)]
    wanted = logits_alone(runner_for(model_on("mlx")), ids, two_way=TwoWay.ALL)
    assert worst_error(runner.forward(batch)[1].logits, wanted) < ORACLE_LOGITS


def test_the_cpu_refuses_a_longer_one():
    with pytest.raises(km.InputError, match="at most 280 tokens, not 281"):
        logits_alone(runner_for(model_on("cpu")), some_ids(MAX_TWO_WAY_TOKENS + 1), two_way=TwoWay.ALL)
