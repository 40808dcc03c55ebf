"""A reply tells how far its prefill has come."""

import itertools

from kopitiam_mlx.chat.messages import Chat
from kopitiam_mlx.engine.options import Options, checked
from kopitiam_mlx.engine.reply import PrefillProgress, Reply
from kopitiam_mlx.engine.requests import Request

from ..helpers.driving import Driver
from ..helpers.seeing import message, picture
from ..helpers.vision_oracle import vision_oracle


def driver_with_chunks_of_16(monkeypatch):
    driver = Driver(vision_oracle("qwen3vl").path, "cpu")
    monkeypatch.setattr(driver.runner, "lone_prefill_chunk", 16)
    return driver


def updates_of(driver, reply):
    """Each progress that a listener is woken for."""
    updates = []

    def listener():
        updates.append(reply.progress)
        reply.is_awaited = not reply.pieces

    reply.listeners.append(listener)
    reply.is_awaited = True
    driver.finish()
    return [update for update, _ in itertools.groupby(updates)]


def test_each_chunk_wakes_a_listener_and_the_cached_tokens_count_as_done(monkeypatch):
    driver = driver_with_chunks_of_16(monkeypatch)
    prompt = list(range(10, 50))
    assert [update.done for update in updates_of(driver, driver.add(prompt, 1))] == [0, 16, 32, 39, 40]
    again = updates_of(driver, driver.add([*prompt, 5, 6, 7], 1))
    assert [update[:3] for update in again] == [(43, 40, 40), (43, 40, 42), (43, 40, 43)]


def test_the_wait_for_an_image_is_told(monkeypatch):
    driver = driver_with_chunks_of_16(monkeypatch)
    chat = checked({"messages": [message("SEE ", picture(0))]}, Chat)
    (job,) = driver.preparer.jobs(Request(chat, Options(max_tokens=1)))
    driver.scheduler.add([job])
    states = [update.is_encoding_image for update in updates_of(driver, job.reply)]
    assert [state for state, _ in itertools.groupby(states)] == [True, False]


def test_watching_a_prefill_ends_at_the_first_piece():
    reply = Reply([1, 2, 3])
    watched = reply.watch_prefill()
    assert next(watched) is None
    reply.note_progress(PrefillProgress(3, 0, 2, 0.5))
    assert next(watched).done == 2
    reply.add(4, None)
    assert list(watched) == []
    assert not reply.is_cancelled


def test_a_watcher_that_leaves_cancels_the_reply():
    reply = Reply([1, 2, 3])
    watched = reply.watch_prefill(every=0)
    assert [next(watched), next(watched)] == [None, None]
    watched.close()
    assert reply.is_cancelled
