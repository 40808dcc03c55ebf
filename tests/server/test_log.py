"""The log gives each refusal's cause, and nothing of its request's content."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from kopitiam_mlx.engine.reply import PrefillProgress
from kopitiam_mlx.server import prefill_log

from ..helpers.servers import CHAT, HELLO, held_jobs, wait_until

SECRET_TOOL = {"tools": [{"function": {"name": "a"}}], "tool_choice": {"function": {"name": "SECRET"}}}


@pytest.fixture
def logged(caplog):
    """A function that waits for the log's first line, and gives it."""
    caplog.set_level(logging.INFO, "kopitiam_mlx.server")

    def first_line():
        wait_until(lambda: caplog.messages)
        return caplog.messages[0]

    return first_line


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "Object missing required field `messages`"),
        ({"messages": HELLO, "top_k": "SECRET"}, "top_k: Expected `int`, got `str`"),
        ({"messages": HELLO, "response_format": {"type": "SECRET"}}, "response_format.type: a wrong value"),
        ({"messages": HELLO, "mirostat": "SECRET"}, "mirostat isn't supported"),
        ({"messages": HELLO, "grammar": "root ::= SECRET"}, "grammar"),
        ({"messages": HELLO, **SECRET_TOOL}, "tool"),
        ({"messages": [{"role": "user", "content": "SECRET " * 2000}]}, "leaves no room in the context"),
    ],
)
def test_a_400_is_logged_with_its_cause(counting, logged, body, cause):
    counting.http.post(CHAT, json=body)
    assert logged().startswith(f"{CHAT} 400: ")
    assert cause in logged()
    assert "SECRET" not in logged()


def test_a_body_that_is_not_json_is_logged(counting, logged):
    counting.http.post(CHAT, content=b"SECRET")
    assert logged() == f"{CHAT} 400: the body isn't a JSON object: ..."


def test_an_unknown_route_is_logged_without_its_path(counting, logged):
    counting.http.get("/SECRET")
    assert logged() == "refused with 404: no route has that path"


def test_a_full_queue_is_logged(counting, logged, monkeypatch):
    monkeypatch.setattr(counting.service, "free_slots", 0)
    counting.http.post(CHAT, json={})
    assert logged() == f"{CHAT} 503: the server's queue is full; try again soon"


def test_a_refused_origin_is_named_to_the_client_and_in_the_log(counting, logged):
    response = counting.http.get("/v1/models", headers={"Origin": "http://app.test:3000"})
    assert "--allow-origin http://app.test:3000" in response.text
    assert "--allow-origin http://app.test:3000" in logged()


def test_a_long_prefill_shows_its_progress(counting, logged, monkeypatch):
    monkeypatch.setattr(prefill_log, "FIRST_SECONDS", 0.01)
    jobs = held_jobs(counting, monkeypatch)
    with ThreadPoolExecutor(1) as threads:
        threads.submit(counting.chat)
        wait_until(lambda: jobs)
        jobs[0].reply.progress = PrefillProgress(4000, cached=500, done=1500, seconds=2, is_encoding_image=False)
        line = logged()
        jobs[0].reply.close("stop")
    assert line == f"{CHAT}: prefilled 1,500 of 4,000 tokens (37%), 500 tokens/s"
