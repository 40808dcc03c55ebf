"""Speculation changes no reply. Its plans depend on timings, so here they are replaced by a fixed, uneven one."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.engine.drafting import planning, resting
from kopitiam_mlx.engine.drafting.drafter import MAX_LAG
from kopitiam_mlx.engine.drafting.guessing import GraphGuesser, Guesser
from kopitiam_mlx.engine.drafting.lookup import Lookup
from kopitiam_mlx.engine.drafting.planning import DraftPlanner
from kopitiam_mlx.models.draft_layer import draft_layer_of

from ..helpers.driving import Driver, always_draft
from ..helpers.oracle import oracle
from ..helpers.oracle_recipes import RECIPES
from ..helpers.runners import some_ids
from ..helpers.scripted_models import write_scripted
from ..helpers.tiny_models import write_tiny

REQUESTS = [
    {},
    {"temperature": 0.3, "seed": 1, "top_logprobs": 2},
    {"temperature": 1.5, "seed": 2, "top_k": 3},
    {"repetition_penalty": 1.05, "frequency_penalty": 0.02},
    {"temperature": 0.5, "seed": 3, "grammar": 'root ::= ([a-c]{1,3} ", ")+'},
]
PROMPTS = [some_ids(7, seed) * 3 + some_ids(seed * 3) for seed in range(len(REQUESTS))]


def loaded(name, backend="cpu"):
    return km.load(oracle(name).path, dtype="float32", backend=backend)


def replies(model, together, count=60, **settings):
    with km.Engine(*model, defaults={"max_tokens": count, "ignore_eos": True}, **settings) as engine:
        started = (engine.complete(prompt, **options) for prompt, options in zip(PROMPTS, REQUESTS, strict=True))
        return [reply.wait() for reply in (list(started) if together else started)]


def assert_same(found, wanted, exactly=True):
    assert [r.pieces if exactly else r.tokens for r in found] == [r.pieces if exactly else r.tokens for r in wanted]
    accepted, drafted = (sum(getattr(reply.usage, name) for reply in found) for name in ("accepted", "drafted"))
    assert drafted > 20
    return accepted / drafted


@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt-oss", "deepseek2", "llama4", "phi3", "qwen35", "nemotron_h"])
def test_lookup_changes_no_token_on_the_cpu(monkeypatch, name, together):
    model = loaded(name)
    wanted = replies(model, False, speculate=False)
    always_draft(monkeypatch)
    assert 0 < assert_same(replies(model, together), wanted) < 1


def test_the_same_holds_for_quantized_weights_past_several_splits(monkeypatch, tmp_path):
    model = km.load(write_tiny(tmp_path, "gemma3", "Q4_0", settings={"attention.sliding_window": 150}), backend="cpu")
    wanted = replies(model, False, 400, speculate=False)
    always_draft(monkeypatch)
    assert 0 < assert_same(replies(model, True, 400), wanted) < 1


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3", "qwen35", "nemotron_h"])
def test_every_request_of_a_batch_speculates_on_mlx_and_no_token_changes(monkeypatch, name):
    model = loaded(name, "mlx")
    wanted = replies(model, False, 40, speculate=False)
    always_draft(monkeypatch)
    found = replies(model, True, 40)
    assert 0 < assert_same(found, wanted, exactly=False) < 1
    assert all(reply.usage.drafted for reply in found)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize(
    ("name", "helper"), [("llama", "llama"), ("qwen35", "qwen35"), ("gemma3", "lfm2"), ("lfm2", "gemma3")]
)
def test_a_draft_model_changes_no_token(monkeypatch, name, helper, backend_name):
    model = loaded(name, backend_name)
    wanted = replies(model, False, 40, speculate=False)
    always_draft(monkeypatch, "model", (3, 1, 7, 2))
    found = replies(model, True, 40, draft=loaded(helper, backend_name))
    assert_same(found, wanted, backend_name == "cpu")
    # A model that drafts for itself, with the same chances, is never wrong.
    assert all((reply.usage.accepted == reply.usage.drafted) == (name == helper) for reply in found[:3])


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.has_draft_layer])
def test_a_files_draft_layer_guesses_from_the_true_states_and_changes_no_token(monkeypatch, name, backend_name):
    model, tokenizer = loaded(name, backend_name)
    wanted = replies((model, tokenizer), False, 40, speculate=False)
    always_draft(monkeypatch, "model", (3, 1, 2))
    assert_same(replies((model, tokenizer), True, 40), wanted, backend_name == "cpu")

    guesses = []
    sample = Guesser.sample
    pending = GraphGuesser.pending

    def noting_sample(guesser, logits, guesses_before):
        guesses.append((guesses_before, guesser._job.tokens[:], logits))
        return sample(guesser, logits, guesses_before)

    def noting_pending(guesser, logits, row, guesses_before):
        guesses.append((guesses_before, guesser._job.tokens[:], logits[row]))
        return pending(guesser, logits, row, guesses_before)

    monkeypatch.setattr(Guesser, "sample", noting_sample)
    monkeypatch.setattr(GraphGuesser, "pending", noting_pending)
    with km.Engine(model, tokenizer) as engine:
        engine.complete(some_ids(90), max_tokens=12, ignore_eos=True, seed=0).wait()
    plain, plain_tokenizer = loaded(name, "mlx")
    layer = draft_layer_of(plain, plain_tokenizer.detokenizer.vocabulary.file)
    firsts = [found for found in guesses if not found[0]]
    assert len(firsts) > 3
    for _, tokens, row in firsts:
        states = plain.model(ids := mx.array([tokens]))
        layer.model.embed_tokens.given.states = mx.concatenate([states[:, :1] * 0, states[:, :-1]], axis=1)
        assert np.allclose(row, layer(ids)[0, -1], atol=1e-3)


def test_a_draft_model_with_another_vocabulary_is_refused(cli, tmp_path):
    status, _, err = cli("generate", write_tiny(tmp_path, "llama"), "hi", "--draft", write_scripted(tmp_path, ["ok"]))
    assert status == 2
    assert "scripted.gguf has another vocabulary" in err


def test_a_stop_text_or_a_budget_inside_the_drafts_ends_the_reply_there(monkeypatch, tmp_path, backend):
    path = write_scripted(tmp_path, ["<think>", *"ABCDEF", "</think>", "Z"], control=["<think>", "</think>"])
    always_draft(monkeypatch, counts=(9,))
    asked = [{"role": "user", "content": "<think>ABCDEF</think>Z"}]
    with km.Engine(*km.load(path, backend=backend), defaults={}) as engine:
        stopped = engine.chat(asked, stop="D").wait()
        cut = engine.chat(asked, reasoning_budget=4).wait()
    assert stopped.reasoning == "ABC"
    assert cut.reasoning == "ABCD"
    assert cut.text == "Z"
    assert stopped.usage.accepted


@pytest.mark.parametrize("budget", [0, 1, 3])
def test_a_reasoning_budget_holds_when_a_header_of_several_tokens_is_drafted(monkeypatch, tmp_path, backend, budget):
    path = write_scripted(tmp_path, ["<th", "in", "k>", *"ABCDEF", "</think>", "Z"], control=["</think>"])
    loaded = km.load(path, backend=backend)

    def reply(**settings):
        with km.Engine(*loaded, defaults={}, **settings) as engine:
            return engine.chat([{"role": "user", "content": "hi"}], reasoning_budget=budget, max_tokens=12).wait()

    wanted = reply(speculate=False)
    always_draft(monkeypatch, "model", (7,))
    found = reply(draft=loaded)
    assert found.usage.accepted
    assert found.tokens == wanted.tokens
    assert found.reasoning == "ABCDEF"[:budget]


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize(("name", "helper"), [("qwen35", None), ("llama", "lfm2")])
def test_after_a_prefix_hit_a_drafter_follows_chunk_by_chunk(monkeypatch, name, helper, backend_name):
    always_draft(monkeypatch, "model", (2,))
    driver = Driver(oracle(name).path, backend_name, speculate=True, draft=helper and oracle(helper).path)
    driver.runner.prefill_chunk = driver.runner.lone_prefill_chunk = 32
    first = driver.run(some_ids(100), 5)
    drafters_steps = driver.record_steps(monkeypatch, driver.sequences.drafter.runner)
    reply = driver.add(first.prompt + first.tokens + some_ids(380, 1), 5)
    while driver.step():
        assert all(sum(map(len, job.state.draft.hidden.parts)) <= MAX_LAG + 1 for job in driver.scheduler.running)
    lengths = [len(segment.tokens) for step in drafters_steps for segment in step]
    assert reply.usage.cached_tokens == 104
    assert reply.usage.drafted > 0
    assert max(lengths) <= 32 + MAX_LAG
    assert 380 < sum(lengths) < 400


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", ["gemma3", "qwen35", "nemotron_h"])
def test_a_rejected_draft_makes_no_token_run_again(monkeypatch, name, backend_name):
    always_draft(monkeypatch, "model")
    driver = Driver(oracle(name).path, backend_name, speculate=True, draft=oracle("llama").path)
    steps = driver.record_steps(monkeypatch)
    usage = driver.run(some_ids(30) * 4, 60).usage
    rejected = usage.drafted - usage.accepted
    assert rejected > 10
    assert sum(len(segment.tokens) for step in steps for segment in step) == 120 + 59 + rejected


def test_a_lone_reply_checks_more_guesses_where_its_drafter_is_sure(monkeypatch):
    always_draft(monkeypatch, "model", (2, 6))  # for average guesses, and for confident ones
    path = oracle("llama").path
    driver = Driver(path, "cpu", speculate=True, draft=path)
    steps = driver.record_steps(monkeypatch)
    driver.run(some_ids(10), 150, temperature=0.5, seed=1)
    counts = {len(segment.tokens) - 1 for (segment,) in steps[:-3] if segment.has_drafts}
    assert min(counts) == 1
    assert 2 < max(counts) <= 6


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_a_useless_drafter_rests_and_is_tried_again(monkeypatch, backend_name):
    monkeypatch.setattr(resting, "TRIAL_STEPS", 8)
    monkeypatch.setattr(resting, "FIRST_REST", 70)
    always_draft(monkeypatch, "model", (1,))
    driver = Driver(oracle("llama").path, backend_name, speculate=True, draft=oracle("lfm2").path)
    reply = driver.add(some_ids(10), 100)
    drafters_steps = driver.record_steps(monkeypatch, driver.sequences.drafter.runner)
    has_worked = []
    while driver.step():
        has_worked.append(bool(drafters_steps))
        drafters_steps.clear()
    assert not any(has_worked[12:75])
    assert any(has_worked[75:])
    driver.assert_right(reply)


def test_a_drafter_that_rests_in_a_large_batch_wakes_for_a_smaller_one():
    rest = resting.DrafterRest()
    for _ in range(resting.TRIAL_STEPS + 1):
        rest.record(jobs=16, accepted_guesses=0)
    assert rest.is_resting
    rest.record(jobs=1, accepted_guesses=0)
    assert not rest.is_resting


def test_lookup_follows_a_copy_through_an_edit():
    text = list(range(100, 200))
    lookup = Lookup([*text, 130, 7, 7, 100])
    for token in text[1:29]:
        assert lookup.drafts(2) == [token, token + 1]
        lookup.follow(token)
    assert min(lookup.probabilities(5)) > 0.9
    for token in (1, 2, 130):  # 129 was replaced. The latest 130 was followed by 7, but the copy goes on.
        lookup.follow(token)
    assert lookup.drafts(3) == [131, 132, 133]
    assert Lookup([1, 2, 1, 2, 1]).drafts(5) == [2, 1, 2, 1, 2]
    assert Lookup([1, 2, 3]).probabilities(5) == []


def planned(cost, chance, steps=400):
    """The counts that it settles on, on a machine where a step with n drafts takes `cost(n)`."""
    planner = DraftPlanner()
    counts = []
    for _ in range(steps):
        counts += planner.plan("here", "lookup", [[chance] * 31]).counts
        planner.record("here", "lookup", counts[-1], cost(counts[-1]))
    return set(counts[steps // 2 :])


def test_the_length_of_a_draft_follows_acceptance_and_measured_cost():
    def cheap(count):
        return 1 + 0.05 * count

    assert min(planned(cheap, 0.95)) >= 11
    assert planned(cheap, 0.5) <= {2, 3}
    assert planned(cheap, 0.05) == {0}
    assert planned(lambda count: 1 + 0.05 * count + 20 * (count > 3), 0.95) == {3}  # a cliff
    assert planned(lambda count: 1 + count, 0.95) == {0}


def test_a_cost_from_a_busy_moment_is_measured_again(monkeypatch):
    monkeypatch.setattr(planning, "FORGOTTEN_AFTER", 50)
    steps = itertools.count()
    assert max(planned(lambda count: 1 + 9 * count * (next(steps) < 60), 0.9)) > 7
