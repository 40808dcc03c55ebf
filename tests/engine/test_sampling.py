"""The sampler against the plain definition of each option, in float64."""

import collections
import math

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.engine.options import Options
from kopitiam_mlx.engine.sampling import sampler_for

DRAWS = 600
HISTORY = [*range(30), *range(30), 3, 3]
both = pytest.mark.parametrize("is_lazy", [False, True], ids=["numpy", "mlx"])


def logits_of(size):
    logits = np.random.default_rng(size).normal(0, 1.5, size).round(1)  # Many are equal.
    logits[[3, 7, size - 1, 40, 41]] = 11, 10.5, 10, 9.5, 9.5
    return logits.astype(np.float32)


def shares(values):
    weights = {token: math.exp(value - max(values.values())) for token, value in values.items()}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


def distribution(logits, o):
    values = dict(enumerate(logits.tolist()))
    for token, bias in o.logit_bias.items():
        values[token] += -1000 if bias is False else bias
    for token, count in collections.Counter(HISTORY).items():
        value = values[token] / o.repetition_penalty if values[token] > 0 else values[token] * o.repetition_penalty
        values[token] = value - o.presence_penalty - count * o.frequency_penalty
    order = sorted(values, key=values.get, reverse=True)
    order = [token for token in order if values[token] >= values[order[o.top_k - 1]]]
    weights = np.exp([values[token] for token in order])
    last = values[order[min(np.searchsorted(weights.cumsum() / weights.sum(), o.top_p), len(order) - 1)]]
    order = [t for t in order if values[t] >= last and math.exp(values[t] - values[order[0]]) >= o.min_p]
    if o.xtc_probability:
        likely = sum(share >= o.xtc_threshold for share in shares({t: values[t] for t in order}).values())
        order = order[max(likely - 1, 0) :]
    weights = np.exp([(values[token] - values[order[0]]) / o.temperature for token in order])
    return dict(zip(order, weights / weights.sum(), strict=True))


@both
@pytest.mark.parametrize("size", [300, 2500])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"temperature": 2.5},
        {"temperature": 3, "top_k": 5},
        {"temperature": 3, "top_p": 0.8},
        {"temperature": 3, "min_p": 0.3},
        {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
        {"top_k": 5, "xtc_probability": 1, "xtc_threshold": 0.12},
        {"repetition_penalty": 1.15},
        {"presence_penalty": 1},
        {"frequency_penalty": 0.5},
        {"logit_bias": {3: False, 40: 2}},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_the_options_define(is_lazy, size, given):
    options = Options(**{"temperature": 1, "seed": 1} | given)
    logits = logits_of(size)
    wanted = distribution(logits, options)
    sampler = sampler_for(options, size, (), is_lazy)
    row = logits.copy()
    row = mx.array(row) if is_lazy else row
    counts = collections.Counter(int(sampler.draw(row, HISTORY, position).token) for position in range(DRAWS))
    assert counts.keys() <= wanted.keys()
    for token, share in sorted(wanted.items(), key=lambda item: -item[1])[:6]:
        assert abs(counts[token] - DRAWS * share) <= 4 * math.sqrt(DRAWS * share * (1 - share)) + 1
    assert np.array_equal(row, logits)


@both
def test_logprobs_are_the_models_own(is_lazy):
    logits = logits_of(2500)
    rounding = 2500 * 2.0**-24  # of a running sum in float32
    options = Options(top_logprobs=20, logit_bias={7: 5})
    draw = sampler_for(options, 2500, (), is_lazy).draw(mx.array(logits) if is_lazy else logits, [], 0)
    wanted = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    assert int(draw.token) == 7
    assert float(draw.logprobs.chosen) == pytest.approx(wanted[7], abs=rounding)
    assert len(set(np.array(draw.logprobs.top_tokens).tolist())) == 20
    assert np.allclose(draw.logprobs.top_values, np.sort(wanted)[:-21:-1], atol=rounding)
    assert np.allclose(draw.logprobs.top_values, wanted[np.array(draw.logprobs.top_tokens).tolist()], atol=rounding)


def test_a_penalty_sees_a_loop_of_30_tokens():
    logits = np.zeros(300, np.float32)
    logits[[0, 100]] = 5, 4.9
    assert sampler_for(Options(repetition_penalty=1.1), 300, (), False).draw(logits, list(range(30)), 0).token == 100


@both
@pytest.mark.parametrize(
    "given", [{"temperature": 1e-30}, {"temperature": 100, "top_p": 0}, {"temperature": 1, "min_p": 1}]
)
def test_extreme_options_leave_the_best_token(is_lazy, given):
    logits = logits_of(300)
    assert (
        int(sampler_for(Options(**given), 300, (), is_lazy).draw(mx.array(logits) if is_lazy else logits, [], 0).token)
        == 3
    )


@pytest.mark.parametrize("given", [{}, {"top_k": 40, "top_p": 0.95, "min_p": 0.05}], ids=str)
def test_a_seed_draws_the_same_tokens_wherever_the_logits_are(given):
    logits = logits_of(2500)
    on_host, in_graph = (sampler_for(Options(temperature=4, seed=5, **given), 2500, (), lazy) for lazy in (False, True))
    wanted = [int(in_graph.draw(mx.array(logits), [], position).token) for position in range(200)]
    assert [on_host.draw(logits, [], position).token for position in range(200)] == wanted


def test_unlikely_tokens_together_get_their_probability():
    logits = np.full(50_000, -math.log(49_999), np.float32)
    logits[0] = 0
    sampler = sampler_for(Options(temperature=1, seed=2), len(logits), (), False)
    tokens = np.array([sampler.draw(logits, [], position).token for position in range(2000)])
    assert (tokens == 0).mean() == pytest.approx(0.5, abs=4 * math.sqrt(0.25 / 2000))
    assert len(set(tokens)) > 0.95 * (tokens > 0).sum()


def test_a_guess_from_similar_logits_is_mostly_the_token_that_is_drawn():
    """A running sum over the vocabulary would agree under a tenth of the time here."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 1, 2500).astype(np.float32)
    similar = logits + random.normal(0, 0.3, 2500).astype(np.float32)
    sampler = sampler_for(Options(temperature=1, seed=3), 2500, (), False)
    guesses = [sampler.guess(similar, [], position) for position in range(DRAWS)]
    is_right = np.array([guess.token == sampler.draw(logits, [], at).token for at, guess in enumerate(guesses)])
    confidences = np.array([guess.confidence for guess in guesses])
    assert is_right.mean() > 0.75
    assert confidences[is_right].mean() > 1.5 * confidences[~is_right].mean()
