"""llama-server's options and values are obeyed, or refused by name."""

from unittest.mock import Mock

import pytest

from ..helpers.scripted_models import write_scripted
from ..helpers.sdk_types import MESSAGES, RESPONSES, streamed, whole
from ..helpers.servers import CHAT, HELLO, MARKERS, held_jobs, our_server

ASKED = {"messages": HELLO, "input": "hello", "temperature": 0}
COUNTED = "One, two, three."


def text_with(server, **options):
    return whole(server, CHAT, ASKED | options).choices[0].message.content


def test_thinking_budget_tokens_closes_the_reasoning(stack, tmp_path):
    server = our_server(stack, write_scripted(tmp_path, ["<think>", "A", "B", "C", "</think>", "D"], control=MARKERS))
    message = whole(server, CHAT, ASKED | {"thinking_budget_tokens": 2}).choices[0].message
    assert message.reasoning_content == "AB"


def test_n_cmpl_is_the_number_of_choices(counting):
    completion = whole(counting, CHAT, ASKED | {"n_cmpl": 3})
    assert len(completion.choices) == 3
    assert completion.usage.prompt_tokens == counting.chat().usage.prompt_tokens


def test_n_probs_lists_the_likeliest_tokens(counting):
    logprobs = whole(counting, CHAT, ASKED | {"n_probs": 4}).choices[0].logprobs
    assert len(logprobs.content[0].top_logprobs) == 4


def test_a_whole_number_may_be_written_with_a_point(counting):
    assert text_with(counting, top_k=40.0, seed=1.0, n=1.0, max_tokens=2.0) == "One, tw"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": 1, "top_k": 2, "top_p": 1, "xtc_probability": 1, "xtc_threshold": 0.9, "seed": 1},
        {"samplers": ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]},
        {"id_slot": 3, "n_keep": 0, "return_tokens": False, "lora": [], "mirostat_tau": 5.0},
    ],
)
def test_values_that_turn_something_off_change_nothing(counting, options):
    assert text_with(counting, **options) == COUNTED


def test_the_largest_32_bit_seed_asks_for_a_random_one(counting, monkeypatch):
    preparer = counting.engine.preparer
    prepare = Mock(wraps=preparer.jobs)
    monkeypatch.setattr(preparer, "jobs", prepare)
    counting.chat(seed=2**32 - 1)
    (request,) = prepare.call_args.args
    assert request.options.seed == -1


@pytest.mark.parametrize(
    ("biases", "wanted"),
    [
        ({"Q": 100}, "QQ"),
        ([["7", 100]], "77"),
        ({str(ord("Q") - 33): 100}, "QQ"),
        ([["PQ", 100], ["P", False]], "QQ"),
    ],
)
def test_a_bias_may_be_given_by_text(counting, biases, wanted):
    assert text_with(counting, logit_bias=biases, max_tokens=2) == wanted


def test_timings_per_token_are_in_each_chunk_of_text(counting):
    chunks = streamed(counting, CHAT, ASKED | {"timings_per_token": True})
    assert [hasattr(chunk, "timings") for chunk in chunks if chunk.choices[0].delta.content] == [True] * 5


def test_sse_ping_interval_turns_pings_off(counting, monkeypatch):
    monkeypatch.setattr("kopitiam_mlx.server.streaming.PING_SECONDS", 0)
    held = held_jobs(counting, monkeypatch)
    with counting.http.stream("POST", CHAT, json=ASKED | {"stream": True, "sse_ping_interval": -1}) as response:
        counting.http.get("/health")
        held[0].reply.close("stop")
        assert b"ping" not in response.read()


@pytest.mark.parametrize(
    "given", [[32, "BC", 35], [[32, "BC", 35]], {"prompt_string": "ABCD"}, [{"prompt_string": "ABCD"}]]
)
def test_each_shape_of_a_prompt_is_taken(counting, prompt, given):
    counting.complete(given)
    assert prompt() == "ABCD"


@pytest.mark.parametrize(
    ("path", "option"),
    [
        (CHAT, {"adapters": "folder"}),
        (MESSAGES, {"return_progress": True}),
        (CHAT, {"return_tokens": True}),
        (CHAT, {"response_fields": ["content"]}),
        (CHAT, {"reasoning_control": True}),
        (CHAT, {"samplers": ["temperature", "top_k"]}),
        (MESSAGES, {"n_cmpl": 2}),
        (RESPONSES, {"n_probs": 2}),
        ("/v1/embeddings", {"embd_normalize": -1}),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(counting, path, option):
    (name,) = option
    response = counting.http.post(path, json=ASKED | option)
    assert response.status_code == 400
    assert response.json()["error"]["message"] == f"{name} isn't supported"
