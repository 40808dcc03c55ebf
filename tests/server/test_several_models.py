"""Several models behind one port: their names, their loading, and what the server tells of them."""

import contextlib
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from kopitiam_mlx.errors import InputError, UnsupportedError
from kopitiam_mlx.files import library
from kopitiam_mlx.server.guards import Access

from ..helpers.scripted_models import write_scripted
from ..helpers.servers import CHAT, HELLO, HeldLoads, pooled_server, wait_until
from ..helpers.vision_oracle import vision_oracle


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two models that say their names, and a damaged file."""
    folder = tmp_path_factory.mktemp("models")
    for name in ("apple", "pear"):
        write_scripted(folder, [name], name=name)
    (folder / "rotten.gguf").write_bytes((folder / "pear.gguf").read_bytes()[:100])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with contextlib.ExitStack() as stack:
        yield pooled_server(stack, folder, "--alias", "<b>owner/fruit=pear", "--temp=0.25", "--max-tokens=7")


def said(server, name):
    return server.chat(model=name).choices[0].message.content


@pytest.mark.parametrize(("name", "reply"), [("apple", "apple"), ("PEAR:latest", "pear"), ("fruit", "pear")])
def test_a_requests_model_chooses_who_answers(server, name, reply):
    assert said(server, name) == reply


def test_an_alias_is_the_name_in_the_answer(server):
    assert server.chat(model="pear").model == "<b>owner/fruit"


def test_a_path_a_repository_or_a_part_of_a_name_gets_a_404_that_lists_the_names(server, folder):
    for name in (str(folder / "apple.gguf"), "hf:owner/repo", "app"):
        with pytest.raises(openai.NotFoundError, match="has apple, <b>owner/fruit, rotten"):
            server.chat(model=name)


def test_a_request_that_names_no_model_is_told_the_names(server):
    response = server.http.post(CHAT, json={"messages": HELLO})
    assert response.status_code == 400
    assert "has apple, " in response.text


def test_a_damaged_model_says_why_without_its_path(server, folder):
    with pytest.raises(openai.InternalServerError, match=r"rotten can't be loaded: .") as refusal:
        server.chat(model="rotten")
    assert str(folder) not in refusal.value.response.text


def test_sampling_options_change_only_their_own_defaults(server):
    said(server, "apple")
    params = server.http.get("/props?model=apple").json()["default_generation_settings"]["params"]
    assert (params["temperature"], params["n_predict"], params["top_k"]) == (0.25, 7, 40)


def test_metrics_are_labelled_by_model(server):
    said(server, "apple")
    lines = server.http.get("/metrics").text.splitlines()
    assert {'llamacpp:model_loaded{model="apple"} 1', 'llamacpp:model_loaded{model="rotten"} 0'} <= set(lines)
    assert lines.count("# TYPE llamacpp:model_loaded gauge") == 1


def test_the_page_shows_names_and_states_as_text(server):
    said(server, "apple")
    wait_until(lambda: not server.model("apple").requests)
    page = server.http.get("/").text
    assert "<code>apple</code><td>loaded" in page
    assert "&lt;b&gt;owner/fruit" in page
    assert f"http://127.0.0.1:{server.port}/v1" in page
    assert "<script" not in page


def test_the_page_takes_the_api_key_as_a_browsers_password(stack, folder):
    http = pooled_server(stack, folder, access=Access(api_key="key")).http
    assert http.get("/").headers["WWW-Authenticate"].startswith("Basic")
    assert http.get("/", auth=("anyone", "wrong")).status_code == 401
    assert http.get("/", auth=("anyone", "key")).status_code == 200
    assert http.get("/v1/models", auth=("anyone", "key")).status_code == 401


def test_only_a_post_loads_a_model(stack, folder):
    server = pooled_server(stack, folder)
    for path in ("/", "/health", "/props", "/props?model=pear", "/metrics?model=pear", "/v1/models/pear"):
        assert server.http.get(path).status_code == 200
    said(server, "apple")
    assert server.states() == {"apple": "loaded", "pear": "unloaded", "rotten": "failed"}


def test_only_the_model_that_a_projector_fits_is_listed_as_seeing(stack, tmp_path):
    seeing = vision_oracle("qwen3vl").path
    for path in (seeing, seeing.with_name(f"mmproj-{seeing.name}")):
        shutil.copy(path, tmp_path)
    write_scripted(tmp_path, ["ok"], name="blind")
    listed = pooled_server(stack, tmp_path).http.get("/v1/models").json()["data"]
    inputs = {model["id"]: model["architecture"]["input_modalities"] for model in listed}
    assert inputs == {"blind": ["text"], "qwen3vl": ["text", "image"]}


def test_with_no_model_named_the_list_is_served(stack, folder, monkeypatch):
    monkeypatch.setattr(library, "local_models", lambda: library.models_in(folder))
    assert list(pooled_server(stack).states()) == ["apple", "pear", "rotten"]


@pytest.mark.parametrize("alias", ["fruit", "fruit=plum", "pear=apple", "=apple"])
def test_an_alias_that_is_unclear_or_taken_is_refused(stack, folder, alias):
    with pytest.raises(InputError, match="--alias"):
        pooled_server(stack, folder, "--alias", alias)


def test_racing_requests_share_one_load_while_another_model_answers(stack, folder):
    loads = HeldLoads()
    server = pooled_server(stack, folder, wrap_start=loads)
    loads.may_load.set()
    said(server, "apple")
    loads.may_load.clear()
    with ThreadPoolExecutor(3) as threads:
        racing = [threads.submit(said, server, "pear") for _ in range(3)]
        wait_until(lambda: server.states()["pear"] == "loading")
        assert said(server, "apple") == "apple"
        loads.may_load.set()
    assert [future.result() for future in racing] == ["pear"] * 3
    assert loads.names == ["apple", "pear"]


def test_a_failed_load_affects_no_other_and_is_tried_again(stack, folder):
    failures = [UnsupportedError("the disk is gone")]

    def failing_once(start):
        def start_or_fail(model, share):
            if model.name == "pear" and failures:
                raise failures.pop()
            return start(model, share)

        return start_or_fail

    server = pooled_server(stack, folder, wrap_start=failing_once)
    said(server, "apple")
    with pytest.raises(openai.InternalServerError, match="the disk is gone"):
        said(server, "pear")
    assert server.states() == {"apple": "loaded", "pear": "failed", "rotten": "failed"}
    assert said(server, "pear") == "pear"


def test_an_only_model_loads_at_once_and_health_gives_503_until_then(stack, folder):
    loads = HeldLoads()
    server = pooled_server(stack, folder / "apple.gguf", wrap_start=loads)
    assert server.http.get("/health").status_code == 503
    loads.may_load.set()
    wait_until(lambda: server.http.get("/health").status_code == 200)
    assert server.states() == {"apple": "loaded"}
    assert said(server, "any name") == "apple"


def test_closing_refuses_a_request_that_waits_for_a_load(stack, folder):
    loads = HeldLoads()
    server = pooled_server(stack, folder, wrap_start=loads)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(server.http.post, CHAT, json={"model": "pear", "messages": HELLO})
        wait_until(lambda: loads.names)
        server.service.pool.close()
    assert waiting.result().status_code == 503
    loads.may_load.set()
    wait_until(lambda: server.states()["pear"] == "unloaded")


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_an_idle_model_is_freed_and_comes_back(stack, folder, backend_name):
    backends = []

    def watching(start):
        def start_and_watch(model, share):
            engine = start(model, share)
            backends.extend(map(weakref.ref, (engine._model.runtime, engine.loop.scheduler.sequences.runner)))
            return engine

        return start_and_watch

    server = pooled_server(stack, folder, "--idle-unload=0", "--backend", backend_name, wrap_start=watching)
    first = server.openai.responses.create(model="apple", input="hello", temperature=0)
    wait_until(lambda: not any(backend() for backend in backends))
    second = server.openai.responses.create(model="apple", input="again", previous_response_id=first.id, temperature=0)
    assert second.output_text == "apple"
