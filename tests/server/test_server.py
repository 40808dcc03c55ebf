import http.client
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.server.openai import listen, serving

from ..models.test_bad_runs import with_one_nan
from ..models.tiny_models import write_tiny

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    options = ["--port=0", "--dtype=float32", "--allow-origin=http://app.test"]
    command = [sys.executable, "-m", "kopitiam_mlx", "serve", write_tiny(folder, "llama"), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as reader:
        try:
            address = next(filter(None, (re.search(r"http://127\.0\.0\.1:(\d+)/v1", line) for line in server.stderr)))
            log = reader.submit(server.stderr.read)
            yield int(address[1])
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 130
            assert "Traceback" not in log.result()
        finally:
            server.kill()


@pytest.fixture
def client(port):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0, timeout=120)


def ask(client, text="hello", **options):
    return client.chat.completions.create(
        **{"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 8} | options
    )


def post(port, body, headers=None, path=CHAT):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
    return connection.getresponse()


def test_streaming_gives_the_same_text(client):
    whole = ask(client)
    assert whole.usage.completion_tokens == 8
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True))
        == whole.choices[0].message.content
    )
    assert client.completions.create(model="any", prompt="hello", max_tokens=3, seed=1).usage.completion_tokens == 3


def test_eight_requests_at_once_get_their_own_answers(client):
    def answer(index):
        return ask(client, "abc" * index + "?").choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, range(8)))
    assert together == [answer(index) for index in range(8)]
    assert len(set(together)) > 1


def test_a_dropped_connection_harms_nobody(client):
    before = ask(client).choices[0].message.content
    with ask(client, stream=True, max_tokens=1900, logit_bias={"299": -100}) as stream:
        next(iter(stream))
    assert ask(client).choices[0].message.content == before


def test_only_this_model_is_listed_and_served(client, tmp_path):
    assert [model.id for model in client.models.list()] == ["llama"]
    other = str(write_tiny(tmp_path, "qwen2"))
    reply = ask(client, model=other, extra_body={"draft_model": other, "adapters": str(tmp_path)})
    assert (reply.model, reply.choices[0].message.content) == ("llama", ask(client).choices[0].message.content)


def test_an_image_is_refused_and_not_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/cat.png"
        with pytest.raises(openai.BadRequestError, match="only text"):
            ask(client, [{"type": "image_url", "image_url": {"url": url}}])
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert ask(client, [{"type": "text", "text": "hello"}]).usage.completion_tokens == 8


def test_a_prompt_past_the_context_is_refused_and_a_reply_ends_at_it(client):
    with pytest.raises(openai.BadRequestError, match="context of 2,048"):
        ask(client, "?" * 3000)
    assert ask(client, "?" * 2020, max_tokens=500, logit_bias={"299": -100}).usage.total_tokens == 2048


BAD_OPTIONS = [
    {"messages": "hello"},
    {"messages": []},
    {"messages": [5]},
    {"messages": [{"role": "user", "content": 5}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"max_tokens": -1},
    {"temperature": float("nan")},
    {"temperature": 1, "top_k": 10**6},
    {"temperature": 1, "xtc_probability": 0.5, "xtc_threshold": 0.9},
    {"logit_bias": {"99999999": 1}},
    {"logit_bias": {"1": None}},
    {"seed": -1},
    {"stop": [5]},
    {"stop": ["\ud800"]},
    {"stop": 5},
    {"stream_options": 5},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
]


@pytest.mark.parametrize(
    "body",
    [b"{", b"\xff", b"[]", b"[" * 100_000, *({"messages": HELLO} | bad for bad in BAD_OPTIONS)],
    ids=lambda body: ascii(body)[-50:],
)
def test_a_bad_body_gets_a_400_and_the_server_lives(port, client, body):
    response = post(port, body)
    assert (response.status, "error" in json.load(response)) == (400, True)
    assert ask(client).usage.completion_tokens == 8


def test_bad_prompts_and_lengths_are_refused(port):
    for prompt in ("", ["a"], None):
        assert post(port, {"prompt": prompt}, path="/v1/completions").status == 400
    assert post(port, b"", {"Content-Length": "-1"}).status == 400
    assert post(port, b"", {"Content-Length": str(10**10)}).status == 413


def test_other_origins_and_host_names_are_refused(port):
    body = {"messages": HELLO, "max_tokens": 1}
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}):
        response = post(port, body, headers)
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (403, None)
    response = post(port, body, {"Origin": "http://app.test"})
    assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, "http://app.test")


def test_a_port_in_use_is_one_clear_line(port, cli):
    status, _, err = cli("serve", "never-opened.gguf", "--port", port)
    assert (status, err.count("\n")) == (2, 1)
    assert "can't listen" in err


def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path):
    model = km.load(with_one_nan(tmp_path), backend="cpu")
    with listen("127.0.0.1", 0) as http, serving(http, *model, "damaged", []), ThreadPoolExecutor(1) as thread:
        thread.submit(http.serve_forever)
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{http.server_port}/v1", api_key="unused", max_retries=0)
            with pytest.raises(openai.InternalServerError, match="aren't finite"):
                ask(client)
            with pytest.raises(openai.APIError, match="aren't finite"):
                list(ask(client, stream=True))
        finally:
            http.shutdown()
