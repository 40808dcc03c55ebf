"""Ollama's API, through its own client."""

import contextlib
import json
import math
from datetime import UTC, datetime

import numpy as np
import ollama
import pytest

from kopitiam_mlx.errors import NonFiniteError
from kopitiam_mlx.server.guards import Access

from ..helpers.scripted_models import write_scripted
from ..helpers.seeing import data_url, picture
from ..helpers.servers import (
    CALLS,
    CITY,
    COUNTING,
    HELLO,
    MARKERS,
    held_jobs,
    last_prompt,
    our_server,
    pooled_server,
    wait_until,
)
from ..helpers.vision_oracle import vision_oracle

COUNTED = "One, two, three."
GREEDY = {"temperature": 0}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in "ab"]
NAME = "scripted:latest"


def client_of(server):
    return ollama.Client(f"http://127.0.0.1:{server.port}", trust_env=False)


@pytest.fixture(scope="module")
def client(counting):
    with client_of(counting) as client:
        yield client


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A client of a model that reasons, and then calls two tools."""
    path = write_scripted(tmp_path_factory.mktemp("agent"), ["<think>", "Hmm.", "</think>", *CALLS], control=MARKERS)
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(client_of(our_server(stack, path)))


def test_a_chat_has_its_text_and_its_counts(client, counting):
    answer = client.chat("any name", HELLO, options=GREEDY)
    usage = counting.chat().usage
    assert (answer.message.content, answer.done_reason, answer.model) == (COUNTED, "stop", NAME)
    assert (answer.prompt_eval_count, answer.eval_count) == (usage.prompt_tokens, usage.completion_tokens)
    assert answer.total_duration > answer.prompt_eval_duration + answer.eval_duration


def test_a_request_streams_lines_unless_it_says_not_to(counting):
    response = counting.http.post("/api/generate", json={"prompt": "hello", "options": GREEDY})
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [line["response"] for line in lines] == [*COUNTING, ""]
    assert [line["done"] for line in lines] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"num_predict": 2}, "One, tw", "length"),
        ({"num_predict": -2}, COUNTED, "stop"),
        ({"stop": ["two"]}, "One, ", "stop"),
        ({"num_ctx": 4, "num_gpu": 99, "mirostat": 2, "repeat_last_n": -1}, COUNTED, "stop"),
    ],
)
def test_options_are_obeyed(client, options, text, reason):
    answer = client.generate("any", "hello", options=GREEDY | options)
    assert (answer.response, answer.done_reason) == (text, reason)


def test_a_format_is_enforced(client):
    schema = {"enum": ["tea"]}
    assert json.loads(client.chat("any", HELLO, format=schema, think=False).message.content) == "tea"
    assert client.chat("any", HELLO, format="json", think=False, options={"num_predict": 1}).message.content == "{"


def test_log_probabilities_come_with_each_token(client):
    logprobs = client.chat("any", HELLO, logprobs=True, top_logprobs=2, options=GREEDY).logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in logprobs] == [(token, 2) for token in COUNTING]


@pytest.mark.parametrize("streams", [False, True])
def test_thinking_and_calls_are_told_apart(agent, streams):
    answer = agent.chat("any", HELLO, tools=TOOLS, think=True, stream=streams, options=GREEDY)
    messages = [part.message for part in (answer if streams else [answer])]
    calls = [call.function for message in messages for call in message.tool_calls or []]
    assert "".join(message.thinking or "" for message in messages) == "Hmm."
    assert [(call.name, call.arguments) for call in calls] == [("a", {"city": "Oslo"}), ("b", {"city": "Rome"})]


def test_thinking_can_be_turned_off(client, prompt):
    client.generate("any", "hello", think=False)
    assert prompt().endswith("assistant\n<think></think>")


def test_results_without_ids_go_to_the_calls_that_they_name(stack, tmp_path, monkeypatch):
    template = """{% for m in messages %}{{ m.thinking }}{{ m.content }}{{ m.tool_call_id }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{{ call.id }}{% endfor %};{% endfor %}"""
    server = our_server(stack, write_scripted(tmp_path, COUNTING, template))
    prompt = last_prompt(server, monkeypatch)
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_name": name, "content": f"from {name} to "} for name in "ba"]
    messages = [*HELLO, {"role": "assistant", "thinking": "Hmm.", "tool_calls": calls}, *results]
    stack.enter_context(client_of(server)).chat("any", messages)
    assert prompt().endswith("from b to 1;from a to 0;")
    assert "Hmm." in prompt()


def test_generate_applies_the_template_unless_it_is_raw(client, prompt):
    client.generate("any", "hello", system="Be brief.")
    assert prompt().startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nhello<|im_end|>")
    client.generate("any", "hello", raw=True)
    assert prompt() == "hello"


def test_a_context_continues_the_conversation(client, prompt):
    context = client.generate("any", "hello", options=GREEDY).context
    first = prompt()
    client.generate("any", "again", context=context)
    assert prompt() == f"{first}{COUNTED}<|im_end|>{first.replace('hello', 'again')}"


def test_an_image_gives_the_prompt_that_it_does_in_a_chat_completion(stack, monkeypatch):
    server = our_server(stack, vision_oracle("qwen3vl").path)
    prompt = last_prompt(server, monkeypatch)
    client = stack.enter_context(client_of(server))
    parts = [{"type": "image_url", "image_url": {"url": data_url(picture(0))}}, {"type": "text", "text": "WHY?"}]
    server.chat([{"role": "user", "content": parts}], max_tokens=1)
    wanted = prompt()
    client.chat("any", [{"role": "user", "content": "WHY?", "images": [picture(0)]}], options={"num_predict": 1})
    assert prompt() == wanted
    client.generate("any", "WHY?", images=[picture(0)], options={"num_predict": 1})
    assert prompt() == wanted
    assert "vision" in client.show("any").capabilities


def test_embeddings_are_those_of_the_other_api(client, counting):
    wanted = [entry.embedding for entry in counting.openai.embeddings.create(model="any", input=["One", "hi"]).data]
    np.testing.assert_allclose(client.embed(NAME, ["One", "hi"]).embeddings, wanted, atol=1e-6)
    np.testing.assert_allclose(client.embeddings("scripted", "hi").embedding, wanted[1], atol=1e-6)


def test_a_long_input_is_truncated_unless_that_is_forbidden(client):
    assert client.embed(NAME, "a" * 3000).prompt_eval_count == 2048
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.embed(NAME, "a" * 3000, truncate=False)


@pytest.mark.parametrize("route", ["embed", "embeddings"])
def test_another_models_name_gets_no_embedding(client, route):
    with pytest.raises(ollama.ResponseError, match="this server has scripted") as refusal:
        getattr(client, route)("nomic-embed-text", "hello")
    assert refusal.value.status_code == 404


def test_the_model_is_listed_and_described(client, counting):
    (listed,) = client.list().models
    shown = client.show("any")
    assert (listed.model, listed.size) == (NAME, counting.service.pool.models[0].path.stat().st_size)
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "F32")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo["llama.context_length"] == client.ps().models[0].context_length == 2048


def test_no_path_is_told(stack, tmp_path):
    paths = {"general.name": str(tmp_path), "quantize.imatrix.file": str(tmp_path / "imatrix")}
    http = our_server(stack, write_scripted(tmp_path, COUNTING, metadata=paths)).http
    for response in (http.get("/api/tags"), http.get("/api/ps"), http.post("/api/show", json={"verbose": True})):
        assert "llama" in response.text
        assert tmp_path.name not in response.text


@pytest.mark.parametrize("path", ["/", "/api/version", "/api/tags"])
def test_what_apps_probe_is_answered(counting, path):
    assert counting.http.head(path).status_code == 200


@pytest.mark.parametrize(("given", "seconds"), [("1h30m", 5400), (600, 600), ("600", 600), ("-1m", math.inf)])
def test_keep_alive_sets_when_the_model_expires(client, given, seconds):
    assert client.generate("any", keep_alive=given).done_reason == "load"
    left = (client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds()
    assert left > 1e9 if seconds == math.inf else seconds - 300 < left <= seconds


def test_of_several_models_each_is_loaded_and_unloaded_on_request(stack, tmp_path):
    for name in ("apple", "pear"):
        write_scripted(tmp_path, [name], name=name)
    (tmp_path / "rotten.gguf").write_bytes(b"GGUF")
    client = stack.enter_context(client_of(pooled_server(stack, tmp_path)))
    assert [model.model for model in client.list().models] == ["apple:latest", "pear:latest", "rotten:latest"]
    assert client.show("pear").modelinfo["llama.context_length"] == 2048
    assert not client.ps().models

    assert client.chat("pear:latest").done_reason == "load"
    assert client.generate("apple", "hello", keep_alive=0, options=GREEDY).response == "apple"
    wait_until(lambda: [model.model for model in client.ps().models] == ["pear:latest"])
    assert client.generate("pear", keep_alive=0).done_reason == "unload"
    wait_until(lambda: not client.ps().models)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/api/pull", {"model": "qwen3"}, 403, "can't change this server's models"),
        ("DELETE", "/api/delete", {"model": NAME}, 403, "can't change this server's models"),
        ("POST", "/api/blobs/sha256:00", {}, 403, "can't change this server's models"),
        ("GET", "/api/nothing", {}, 404, "no route"),
        ("POST", "/api/chat", [], 400, "isn't a JSON object"),
        ("POST", "/api/chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("POST", "/api/chat", {"messages": HELLO, "options": {"top_p": 7}}, 400, "top_p"),
        ("POST", "/api/chat", {"messages": HELLO, "options": {"typical_p": 0.5}}, 400, "typical_p"),
        ("POST", "/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("POST", "/api/generate", {"prompt": "a", "images": ["AAAA"]}, 400, "only text"),
        ("POST", "/api/generate", {"prompt": "a", "context": [10**6]}, 400, "token ids"),
        ("POST", "/api/generate", {"prompt": "a", "suffix": "b"}, 400, "fill-in-the-middle"),
    ],
)
def test_an_error_has_ollamas_shape(counting, method, path, body, status, words):
    response = counting.http.request(method, path, json=body)
    assert response.status_code == status
    assert words in response.json()["error"]


def test_a_missing_key_is_refused_in_that_shape_too(stack, tmp_path):
    server = our_server(stack, write_scripted(tmp_path, COUNTING), access=Access(api_key="secret"))
    assert server.http.get("/api/tags").json() == {"error": "the API key is missing or wrong"}


def test_a_silent_stream_gets_empty_answers_and_a_failure_ends_it(client, counting, monkeypatch):
    monkeypatch.setattr("kopitiam_mlx.server.streaming.PING_SECONDS", 0.01)
    held = held_jobs(counting, monkeypatch)
    parts = client.chat("any", HELLO, stream=True)
    assert next(parts).message.content == ""
    wait_until(lambda: held)
    held[0].reply.close(None, NonFiniteError())
    with pytest.raises(ollama.ResponseError, match="finite"):
        list(parts)
