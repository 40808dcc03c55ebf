"""The kernels that draw a token from each of a step's rows of logits."""

import math

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.backends.metal import MetalBackend, drawing, variants
from kopitiam_mlx.engine.options import LLAMA_SERVER_DEFAULTS, Options
from kopitiam_mlx.engine.sampling import sampler_for
from kopitiam_mlx.engine.sampling.base import DrawSource
from kopitiam_mlx.engine.sampling.in_graph import draw_together

from ...helpers import macs
from ...helpers import metal_graphs as graphs
from ...helpers.driving import Driver, always_draft
from ...helpers.oracle import oracle

HISTORY = [3, 3, 7]
OPTIONS = [
    {},
    LLAMA_SERVER_DEFAULTS,
    {"temperature": 1},
    {"temperature": 0.01},
    {"temperature": 5, "top_k": 7},
    {"temperature": 5, "top_k": 290, "top_p": 0.999},
    {"temperature": 5, "top_p": 0.6},
    {"temperature": 5, "min_p": 0.2},
    {"temperature": 5, "top_k": 20, "top_p": 0.9, "min_p": 0.4},
    {"temperature": 2, "top_k": 5, "xtc_probability": 0.5},
    {"temperature": 2, "repetition_penalty": 1.5, "logit_bias": {5: False, 6: 9}},
]


def tied_logits(rows, vocabulary, seed=0):
    return np.random.default_rng(seed).normal(0, 3, (rows, vocabulary)).round(1).astype(np.float32)


def sampler_of(given, vocabulary, backend=None):
    """With no backend, it is the CPU's."""
    options = Options(seed=1, **given)
    return sampler_for(options, vocabulary, (), bool(backend), draw_rows=backend and backend.draw_rows)


def drawn_together(backend, options, logits, allowed=None):
    """Each set of options draws from every row, as its own sequence."""
    pending = []
    for given in options:
        sampler = sampler_of(given, logits.shape[1], backend)
        own = mx.array(logits)
        pending += [sampler.pending(DrawSource(own, row, HISTORY, row, allowed)) for row in range(len(logits))]
    return draw_together(pending)


def drawn_on_the_cpu(options, logits, allowed=None):
    samplers = [sampler_of(given, logits.shape[1]) for given in options]
    return [each.draw(row, HISTORY, at, allowed).token for each in samplers for at, row in enumerate(logits)]


def tokens_of(draws):
    return [int(draw.token) for draw in draws]


@pytest.mark.parametrize(("rows", "vocabulary"), [(4, 301), (1, 40_000)])
def test_rows_with_different_options_get_the_tokens_that_the_cpu_draws(kernels_win, rows, vocabulary):
    logits = tied_logits(rows, vocabulary)
    assert tokens_of(drawn_together(MetalBackend(), OPTIONS, logits)) == drawn_on_the_cpu(OPTIONS, logits)


def test_more_arrays_than_a_launch_takes_are_drawn_under_a_mask(kernels_win):
    logits = tied_logits(drawing.MOST_ARRAYS + 2, 301)
    allowed = np.arange(301) > 280  # It leaves whole blocks with no candidate, and fewer tokens than top-k asks for.
    options = [{"temperature": 3, "top_k": 40, "top_p": 0.9}]
    found = drawn_together(MetalBackend(), options, logits, allowed)
    assert tokens_of(found) == drawn_on_the_cpu(options, logits, allowed)


def test_logits_that_are_not_finite_fail_their_own_check_and_give_a_real_token(kernels_win):
    logits = tied_logits(5, 301)
    logits[0, 200] = math.nan
    logits[1, 200] = math.inf
    logits[2] = -math.inf
    logits[3] = math.nan
    logits[4, 200] = -math.inf
    draws = drawn_together(MetalBackend(), [LLAMA_SERVER_DEFAULTS], logits)
    assert [math.isfinite(draw.check) for draw in draws] == [False, False, False, False, True]
    assert max(tokens_of(draws)) < 301


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("total = km_tally(row, top_k_depth).weight;", ""),
        ("depth = metal::min(depth, top_k_depth);", ""),
        ("km_hash(token ^ first_key) ^ second_key", "km_hash(token ^ first_key)"),
        ("total = simd_sum(total);", ""),
    ],
)
def test_a_fault_is_found_on_first_use_and_mlxs_operations_draw_instead(simulator, monkeypatch, right, wrong):
    source = variants.source
    monkeypatch.setattr(variants, "source", lambda name: source(name).replace(right, wrong))
    logits = tied_logits(2, 301)
    with pytest.warns(RuntimeWarning, match="'sampling' failed its check"):
        found = drawn_together(MetalBackend(), OPTIONS, logits)
    assert tokens_of(found) == drawn_on_the_cpu(OPTIONS, logits)


def test_a_step_of_many_sequences_with_drafts_is_sampled_in_two_dispatches():
    def dispatches():
        draws = drawn_together(MetalBackend(), [LLAMA_SERVER_DEFAULTS, {}] * 8, tied_logits(4, 301))
        return graphs.dispatches(*(array for draw in draws for array in (draw.token, draw.check)))

    assert graphs.with_real_launches(dispatches) == ["CustomKernel"] * 2


@pytest.mark.parametrize("has_drafter", [False, True], ids=["plain", "drafter"])
def test_an_engine_draws_for_its_requests_together_and_a_seed_gives_the_same_reply(simulator, monkeypatch, has_drafter):
    path = oracle("llama").path
    always_draft(monkeypatch, "model", (2,))

    def replies(backend):
        driver = Driver(path, backend, speculate=has_drafter, draft=path if has_drafter else None)
        added = [driver.add([seed], 6, seed=seed, **LLAMA_SERVER_DEFAULTS) for seed in range(3)]
        driver.finish()
        return [reply.tokens for reply in added]

    with macs.ordered_by(lambda contest: ()):  # All else takes MLX's operations, which are quicker than the simulator.
        assert replies("metal") == replies("mlx")
    _check, *steps = (launch.grid[1] for launch in simulator.launches if "kopitiam_drawing" in launch.name)
    assert set(steps) == ({3, 9} if has_drafter else {3})
