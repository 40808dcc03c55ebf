"""When a stream starts, what may hold up the server, and the limits that its errors state."""

import contextlib
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kopitiam_mlx as km
from kopitiam_mlx.server import connections, streaming
from kopitiam_mlx.server.logprobs import LogprobWriter
from kopitiam_mlx.server.openai import MOST_ECHOED_LOGPROBS

from ..helpers.sdk_types import MESSAGES, RESPONSES
from ..helpers.servers import CHAT, HELLO, events_in, held_jobs

STREAMED = {"messages": HELLO, "input": "hello", "stream": True}
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@contextlib.contextmanager
def connected(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        yield connection


def read_until(connection, ending):
    data = b""
    while ending not in data:
        received = connection.recv(65536)
        assert received
        data += received
    return data


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_streams_first_event_comes_with_the_first_token(counting, monkeypatch, path):
    monkeypatch.setattr(streaming, "PING_SECONDS", 60)
    held = held_jobs(counting, monkeypatch)
    with counting.http.stream("POST", path, json=STREAMED) as response, ThreadPoolExecutor(1) as pool:
        first_event = pool.submit(next, events_in(response.iter_lines()))
        with pytest.raises(TimeoutError):
            first_event.result(timeout=0.2)
        held[0].reply.add(ord("Q") - 33, None)
        assert first_event.result(timeout=30)


@pytest.mark.parametrize(("path", "opening"), [(RESPONSES, "response.created"), (MESSAGES, "message_start")])
def test_a_ping_that_is_an_event_follows_the_opening(counting, monkeypatch, path, opening):
    monkeypatch.setattr(streaming, "PING_SECONDS", 0.01)
    held = held_jobs(counting, monkeypatch)
    with counting.http.stream("POST", path, json=STREAMED) as response:
        events = events_in(response.iter_lines())
        assert next(events)["type"] == opening
        held[0].reply.close("stop")
        assert opening not in [event["type"] for event in events]


@pytest.mark.parametrize("stream", [False, True])
def test_others_keep_streaming_while_an_echo_is_encoded(counting, monkeypatch, stream):
    has_started = threading.Event()
    may_go_on = threading.Event()
    entry = LogprobWriter.entry

    def stalled_entry(writer, likelihood):
        has_started.set()
        assert may_go_on.wait(20)
        return entry(writer, likelihood)

    monkeypatch.setattr(LogprobWriter, "entry", stalled_entry)
    body = {"prompt": ["?" * 100] * 8, "echo": True, "logprobs": 5, "max_tokens": 0, "stream": stream}
    with ThreadPoolExecutor(1) as pool:
        echoed = pool.submit(counting.http.post, "/v1/completions", json=body)
        assert has_started.wait(60)
        assert counting.http.post(CHAT, json=STREAMED).text.endswith("[DONE]\n\n")
        may_go_on.set()
    assert echoed.result().text.count('"token_logprobs"') == 8


def test_an_echo_past_the_limit_is_refused_before_it_runs(counting, monkeypatch):
    held = held_jobs(counting, monkeypatch)
    response = counting.http.post("/v1/completions", json={"prompt": ["?" * 2000] * 8, "echo": True, "logprobs": 100})
    assert f"over the limit of {MOST_ECHOED_LOGPROBS:,}" in response.json()["error"]["message"]
    assert not held


@pytest.mark.parametrize("earlier_request", [b"", HEALTH], ids=["new", "kept alive"])
@pytest.mark.parametrize("sent", [b"", HEALTH[:-2]], ids=["nothing", "some headers"])
def test_a_connection_without_whole_headers_is_closed(counting, monkeypatch, earlier_request, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    with connected(counting) as connection:
        if earlier_request:
            connection.sendall(earlier_request)
            read_until(connection, b"}")
        connection.sendall(sent)
        assert connection.recv(100) == b""


def test_a_request_that_has_its_headers_may_take_longer(counting, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    with connected(counting) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n")
        time.sleep(0.5)
        connection.sendall(b"{}")
        assert b"200 OK" in read_until(connection, b"}")


@pytest.mark.parametrize(("path", "field"), [("/v1/completions", "prompt"), ("/v1/embeddings", "input")])
@pytest.mark.parametrize("length", [3000, 300_000], ids=["counted", "estimated"])
def test_the_longest_prompt_that_an_error_states_is_the_real_one(counting, path, field, length):
    def answer(tokens):
        return counting.http.post(path, json={field: "?" * tokens})

    message = answer(length).json()["error"]["message"]
    longest = int(re.search(r"> (\d+) maximum", message)[1])
    assert "the context of 2,048" in message
    assert answer(longest).status_code == 200
    assert answer(longest + 1).status_code == 400


def test_embedding_from_python_states_the_real_context(counting):
    with pytest.raises(km.ContextError, match="2,049 tokens, which is more than the context of 2,048"):
        counting.engine.embed("?" * 2049)
