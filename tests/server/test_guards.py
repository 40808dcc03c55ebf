"""Bad requests, bad clients, and who may ask."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kopitiam_mlx.engine.options import ALIASES, Options
from kopitiam_mlx.server.exchange import QUEUE
from kopitiam_mlx.server.guards import Access

from ..helpers.scripted_models import write_scripted
from ..helpers.servers import CHAT, HELLO, our_server, wait_until
from ..helpers.tiny_models import with_one_nan, write_tiny

ENDLESS = {"messages": HELLO, "ignore_eos": True}
BAD_OPTIONS = [
    *({"messages": bad} for bad in ("hello", [], [5], [{"role": "user", "content": 5}])),
    *({name: "a"} for name in ("temperature", "stream", "n", "tools", "tool_choice", "response_format", "logprobs")),
    *({name: 10**30} for name in ("temperature", "top_k", "n", "max_tokens", "n_predict", "seed", "top_logprobs")),
    *({name: -2} for name in ("max_completion_tokens", "seed", "top_p", "repeat_last_n", "repeat_penalty")),
    *({"logit_bias": bad} for bad in ({"99999999": 1}, {"1": None}, {"a": "b"}, {"1": 1e300}, [1])),
    *({"stop": bad} for bad in (5, [5], ["a" * 5000])),
    *({"grammar": bad} for bad in ("root ::= (", "root ::= missing", "nothing")),
    *({name: 2} for name in ("mirostat", "typical_p", "dry_multiplier", "best_of", "suffix", "functions", "audio")),
    {"frequency_penalty": 1e300},
    {"xtc_threshold": 1.1},
    {"top_k": 40.5},
    {"stream_options": 5},
    {"tool_choice": "required"},
    {"reasoning_effort": "{{ 1 }}"},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
]
WORDS = st.sampled_from(
    ["user", "assistant", "tool", "function", "text", "object", "string", "required", "json_schema"]
)
KEYS = st.sampled_from(["type", "role", "content", "name", "function", "schema", "text", "1"])
NUMBERS = st.integers(-3, 300) | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)
FIELDS = [
    "messages",
    "prompt",
    "input",
    "system",
    "tools",
    "tool_choice",
    "response_format",
    "logprobs",
    "echo",
    "text",
    "content",
    "tokens",
    "thinking",
    "stream",
    "dimensions",
    "previous_response_id",
    "n_cmpl",
    "n_probs",
    "sse_ping_interval",
    *Options.__struct_fields__,
    *ALIASES,
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        path = write_tiny(tmp_path_factory.mktemp("served"), "llama")
        yield our_server(stack, path, access=Access(["http://app.test"], ["Box.test"]))


@pytest.mark.parametrize("bad", BAD_OPTIONS, ids=lambda bad: ascii(bad)[:50])
def test_a_bad_option_gets_a_400_that_names_it(server, bad):
    response = server.http.post(CHAT, json={"messages": HELLO} | bad)
    (name,) = bad
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"\xff",
        b"[]",
        b'{"a":' + b"[" * 100_000,
        b'{"temperature": NaN}',
        b'{"stop": "\\ud800"}',
        b'{"top_p": 1e999}',
    ],
    ids=lambda body: ascii(body[:24]),
)
def test_a_body_that_is_not_json_gets_a_400(server, body):
    assert server.http.post(CHAT, content=body).status_code == 400


@settings(max_examples=300)
@given(
    st.sampled_from(
        ["chat/completions", "completions", "responses", "messages", "embeddings", "tokenize", "detokenize"]
    ),
    st.dictionaries(st.sampled_from(FIELDS), JSON, min_size=1, max_size=2),
)
def test_no_body_is_the_servers_fault(server, path, fields):
    body = {"messages": HELLO, "input": "hello"}
    if path == "completions":
        body["prompt"] = "hello"
    response = server.http.post(f"/v1/{path}", json=body | fields | {"n_predict": 2})
    assert response.status_code in (200, 400)
    assert not re.search(r'"api_error"|NaN|Infinity', response.text)


def with_schema(server, schema, strict):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}
    return server.chat(response_format=response_format, max_tokens=2)


def test_a_strict_schema_that_cannot_be_enforced_is_refused(server):
    for schema in ({"type": "array", "uniqueItems": True}, {"$ref": "#/nowhere"}, {"type": "novel"}):
        with pytest.raises(openai.BadRequestError, match="JSON schema can't be used"):
            with_schema(server, schema, strict=True)


def test_any_other_schema_is_enforced_as_far_as_it_can_be(server):
    reply = with_schema(server, {"type": "array", "uniqueItems": True}, strict=False)
    assert reply.choices[0].message.content.lstrip().startswith("[")


def test_a_body_with_a_bom_works(server):
    body = json.dumps({"messages": HELLO, "max_tokens": 1}).encode("utf-8-sig")
    assert server.http.post(CHAT, content=body).status_code == 200


def test_only_this_model_is_listed_and_served(server, tmp_path):
    assert [model.id for model in server.openai.models.list()] == ["llama"]
    other = str(write_tiny(tmp_path, "qwen2"))
    reply = server.chat(model=other, max_tokens=8, extra_body={"draft_model": other})
    assert reply.model == "llama"
    assert reply.choices == server.chat(max_tokens=8).choices


def test_nothing_is_fetched_on_a_requests_word(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/bait"
        with pytest.raises(openai.BadRequestError, match="only text"):
            server.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
        with pytest.raises(openai.BadRequestError, match="JSON schema"):
            server.chat(extra_body={"json_schema": {"$ref": url}})
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_prompt_far_too_long_is_refused_after_little_of_it_is_tokenized(server, monkeypatch):
    codec = server.engine.preparer.codec
    lengths = []
    backend = codec._backend

    class Counting:
        def encode_batch_fast(self, texts, **options):
            lengths.append(len(texts[0]))
            return backend.encode_batch_fast(texts, **options)

    monkeypatch.setattr(codec, "_backend", Counting())
    with pytest.raises(openai.BadRequestError, match=r"about 4,\d{3},\d{3} tokens"):
        server.chat("?" * (4 << 20))
    assert sum(lengths) < 100_000


def test_a_large_request_that_is_being_prepared_stalls_nobody(server, monkeypatch):
    preparer = server.engine.preparer
    release = threading.Event()
    prepare = preparer.jobs
    idle_slots = server.engine.parallel + QUEUE

    def stall_if_large(request):
        if len(request.prompt) > len("hello"):
            assert release.wait(60)
        return prepare(request)

    monkeypatch.setattr(preparer, "jobs", stall_if_large)
    with ThreadPoolExecutor(6) as pool:
        large = [pool.submit(server.http.post, "/v1/completions", json={"prompt": "?" * 10**6}) for _ in range(6)]
        wait_until(lambda: server.service.free_slots == idle_slots - 6)
        assert server.complete(max_tokens=1).usage.completion_tokens == 1
        release.set()
    assert {future.result().status_code for future in large} == {400}


def test_a_body_over_the_limit_gets_a_413_however_it_is_sent(server):
    for content in (b" " * (17 << 20), iter([b" " * (1 << 20)] * 17)):
        assert server.http.post(CHAT, content=content).status_code == 413


def test_other_origins_and_host_names_are_refused(server):
    def answer(method="POST", **headers):
        response = server.http.request(method, CHAT, json={"messages": HELLO, "max_tokens": 1}, headers=headers)
        return response.status_code, response.headers.get("Access-Control-Allow-Origin")

    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}, {"Host": "["}):
        assert answer(**headers) == (403, None)
    assert answer(Origin="http://app.test") == (200, "http://app.test")
    assert answer("OPTIONS", **{"Origin": "http://app.test", "Access-Control-Request-Method": "POST"})[0] == 200
    for host in ("box.test:80", "[::1]:80", "localhost"):
        assert answer(Host=host) == (200, None)


def test_an_api_key_guards_all_but_health(stack, tmp_path):
    server = our_server(stack, write_scripted(tmp_path, ["ok"]), access=Access(api_key="key"))
    assert server.chat().choices[0].message.content == "ok"
    assert server.anthropic.messages.create(model="any", messages=HELLO, max_tokens=5).content[0].text == "ok"
    for headers in ({}, {"Authorization": "Bearer ke"}, {"x-api-key": b"\xe9"}):
        statuses = [server.http.get(path, headers=headers).status_code for path in ("/props", "/metrics", "/health")]
        assert statuses == [401, 401, 200]


def test_metrics_count_the_work_under_llama_servers_names(stack, tmp_path):
    server = our_server(stack, write_scripted(tmp_path, ["A", "B", "C"]))
    for _ in range(2):
        server.complete("0123456789", extra_body={"speculate": False})
    response = server.http.get("/metrics")
    values = dict(line.removeprefix("llamacpp:").split() for line in response.text.splitlines() if line[0] != "#")
    wanted = {
        "prompt_tokens_total": "11",
        "prompt_tokens_cached_total": "9",
        "tokens_predicted_total": "8",
        "n_decode_total": "9",  # one chunk of prefill, and a step for each token
        "requests_processing": "0",
    }
    assert {name: values[name] for name in wanted} == wanted
    assert "# TYPE llamacpp:n_decode_total counter" in response.text
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")


def opened(server, body):
    """A connection that has sent a chat request, and reads nothing. Closing it hangs up."""
    connection = socket.create_connection(("127.0.0.1", server.port))
    data = json.dumps(body).encode()
    connection.sendall(
        b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (CHAT.encode(), len(data), data)
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_503_and_hanging_up_frees_a_place(stack, tmp_path, stream):
    path = write_tiny(tmp_path, "llama", settings={"context_length": 10**6})
    server = our_server(stack, path, parallel=1, queue=1)
    scheduler = server.engine.loop.scheduler
    with opened(server, ENDLESS | {"stream": stream}), opened(server, ENDLESS | {"stream": stream}):
        wait_until(lambda: len(scheduler.running) == len(scheduler.waiting) == 1)
        replies = [job.reply for job in (*scheduler.running, *scheduler.waiting)]
        response = server.http.post(CHAT, json=ENDLESS)
        assert response.status_code == 503
        assert response.headers["Retry-After"] == "1"
        assert server.http.get("/health").status_code == 200
    wait_until(lambda: server.service.free_slots == 2)
    wait_until(lambda: all(reply.finish == "cancelled" for reply in replies))
    assert server.chat(max_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_logits_that_are_not_finite_fail_their_request(stack, tmp_path, backend_name):
    server = our_server(stack, with_one_nan(tmp_path), backend_name)
    for call in (server.chat, lambda: server.openai.embeddings.create(model="any", input="a")):
        with pytest.raises(openai.InternalServerError, match="aren't finite"):
            call()
    with pytest.raises(openai.APIError, match="aren't finite"):
        list(server.chat(stream=True))


def test_a_port_in_use_is_one_clear_line(server, cli):
    status, _, err = cli("serve", "never-opened.gguf", "--port", server.port)
    assert status == 2
    assert err.count("\n") == 1
    assert "can't listen" in err


def test_the_command_logs_no_request_bytes_and_ctrl_c_ends_it_in_mid_reply(tmp_path):
    path = write_tiny(tmp_path, "llama", settings={"context_length": 10**6}, metadata={"tokenizer.chat_template": ""})
    command = [sys.executable, "-m", "kopitiam_mlx", "serve", path, "--port=0", "--memory=64M", "--backend=cpu"]
    # A child inherits an ignored SIGINT, as under `nohup`, but not a handler.
    earlier_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, earlier_handler)
    with process:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:(\d+)", log)):
                log += next(process.stderr)
            assert re.search(r"With --cache-type q8_0, a context of \d{3},\d{3} tokens would fit", log)
            assert re.search(r"ChatML.*\n.* A context of 2\d\d,\d{3} tokens fits", log)
            for path, body in (
                (CHAT, b"{\x1b[31mSECRET"),
                ("/SECRET%1b", b""),
                (CHAT, b'{"messages": "\\u001bSECRET"}'),
            ):
                assert httpx.post(address[0] + path, content=body).status_code in (400, 404)
            with socket.create_connection(("127.0.0.1", int(address[1]))) as connection:
                connection.sendall(b"\x1b[31mSECRET\r\n\r\n")
                assert b"400" in connection.recv(100)
            with httpx.stream("POST", address[0] + CHAT, json=ENDLESS | {"stream": True}, timeout=120) as response:
                lines = response.iter_lines()
                next(line for line in lines if '"logprobs"' in line)
                process.send_signal(signal.SIGINT)
                assert "shutting down" in "".join(lines)
            assert process.wait(30) == 130
            log = process.stderr.read()
            assert not re.search("SECRET|\x1b|Traceback", log)
            assert f"{CHAT} 400" in log
        finally:
            process.kill()
