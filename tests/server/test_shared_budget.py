"""Models that share a budget which holds two of them, or one with a long request."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from kopitiam_mlx.engine.buffer_pool import limited_buffer_pool
from kopitiam_mlx.models.survey import LoadingOptions, survey

from ..helpers.servers import pooled_server, wait_until
from ..helpers.tiny_models import write_tiny

NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    path = write_tiny(tmp_path_factory.mktemp("source"), "llama", settings={"context_length": 10**6})
    for name in NAMES:
        shutil.copy(path, folder / f"{name}.gguf")
    return folder


@pytest.fixture
def start(stack, folder, monkeypatch):
    """A function that starts a server, with more of `serve`'s arguments."""
    monkeypatch.setattr("kopitiam_mlx.models.survey.FIRST_CONTEXT", 64)
    sizes = survey(folder / "a.gguf", LoadingOptions(1 << 30, "cpu", "float32"))
    return lambda *words: pooled_server(stack, folder, "--memory", int(2.6 * sizes.loading_bytes), *words)


def post(server, name, length=4, token=5, **fields):
    body = {"model": name, "prompt": [token] * length, "max_tokens": 1, "temperature": 0, "ignore_eos": True}
    response = server.http.post("/v1/completions", json=body | fields)
    wait_until(lambda: not server.model(name).requests or fields.get("user"))
    return response


def loaded(server):
    return "".join(name for name, state in server.states().items() if state == "loaded")


def keep_busy(server, name):
    """Hold a model as a request would, and return the function that lets it go."""
    pool = server.service.pool
    lease = pool.lease(server.model(name), lambda: None)
    wait_until(lambda: lease.engine)
    return lambda: pool.release(lease)


def share_of(server, name):
    return server.service.pool._shares[server.model(name)]


def spare_tokens(server):
    """How long a request of `a` may be beside the models that are loaded."""
    scheduler = server.model("a").engine.loop.scheduler
    wait_until(lambda: not scheduler.running)
    return scheduler.free_bytes() * 1024 // scheduler.sequences.bytes_for(1024)


def test_the_least_recently_used_model_makes_room(start):
    server = start()
    for name in "abac":
        post(server, name)
    assert loaded(server) == "ac"


def test_a_load_waits_while_all_are_busy_and_the_model_that_gives_way_takes_no_more(start):
    server = start()
    let_a_go = keep_busy(server, "a")
    keep_busy(server, "b")
    pool = server.service.pool
    for_c = pool.lease(server.model("c"), lambda: None)
    wait_until(lambda: pool._giving_way)
    later_for_a = pool.lease(server.model("a"), lambda: None)
    assert not later_for_a.engine
    assert loaded(server) == "ab"
    let_a_go()
    wait_until(lambda: for_c.engine)
    assert loaded(server) == "bc"


def test_a_long_prompt_unloads_an_idle_model(start):
    server = start()
    for name in "ba":
        post(server, name)
    assert post(server, "a", spare_tokens(server) + 100).status_code == 200
    assert loaded(server) == "a"


def test_a_growing_reply_waits_for_a_busy_model_and_keeps_its_cache(start):
    server = start()
    let_b_go = keep_busy(server, "b")
    post(server, "a")
    spare = spare_tokens(server)
    length = spare // 2
    reply_length = spare - length + 50
    metrics = server.model("a").engine.metrics
    prefilled_before = metrics.prompt_tokens
    with ThreadPoolExecutor(1) as threads:
        growing = threads.submit(post, server, "a", length, token=6, max_tokens=reply_length)
        wait_until(lambda: share_of(server, "a").lacking_bytes)
        generated_before_waiting = metrics.generated_tokens
        let_b_go()
    assert generated_before_waiting > 100
    assert growing.result().json()["usage"]["completion_tokens"] == reply_length
    assert metrics.prompt_tokens - prefilled_before == length


def test_of_two_models_that_wait_for_each_other_one_gives_a_503(start):
    server = start()
    releases = [keep_busy(server, name) for name in "ab"]
    length = spare_tokens(server) + 100
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(post, server, "a", length, user="doesn't wait")
        wait_until(lambda: share_of(server, "a").lacking_bytes)
        second = threads.submit(post, server, "b", length, user="doesn't wait")
        wait_until(lambda: first.done() or second.done())
        for release in releases:
            release()
    assert {first.result().status_code, second.result().status_code} == {200, 503}


def test_memory_that_images_wait_for_holds_up_no_other_model(start):
    server = start()
    for name in "ab":
        post(server, name)
    scheduler = server.model("a").engine.loop.scheduler
    wait_until(lambda: server.model("a").engine.is_asleep)
    scheduler.budget.image_bytes = scheduler.free_bytes() + 1  # An image's admission does this.
    scheduler.update()
    assert post(server, "b").status_code == 200
    assert loaded(server) == "ab"


def test_another_models_prefix_cache_gives_way_before_its_weights(start):
    server = start()
    for name in "ab":
        post(server, name)
    length = spare_tokens(server) * 2 // 3
    post(server, "b", length, token=6)
    cache = share_of(server, "b").prefix_cache
    wait_until(lambda: any(len(entry.tokens) == length for entry in cache.entries))
    post(server, "a", length, token=7)
    assert not cache.entries
    assert loaded(server) == "ab"


def test_a_prefix_on_disk_outlives_its_models_unloading(start, tmp_path):
    server = start("--cache-dir", tmp_path)
    post(server, "a", 300)
    for name in "bc":
        post(server, name)
    assert loaded(server) == "bc"
    assert post(server, "a", 300).json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256


def test_mlxs_pool_stays_limited_until_the_last_engine_closes():
    def limit():
        nbytes = mx.set_cache_limit(0)
        mx.set_cache_limit(nbytes)
        return nbytes

    before = limit()
    first = limited_buffer_pool(1000)
    first.__enter__()
    with limited_buffer_pool(2000):
        first.__exit__(None, None, None)
        assert limit() == 2000
    assert limit() == before
