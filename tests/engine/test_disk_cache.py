"""The prefix cache on disk: what resumes from it, what mustn't, and what can go wrong with a folder."""

import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.engine.disk import store
from kopitiam_mlx.engine.disk.folder import SUBFOLDER, CacheFolder

from ..helpers.builders import ROOT, python
from ..helpers.driving import Driver, always_draft
from ..helpers.oracle import oracle
from ..helpers.runners import some_ids
from ..helpers.tiny_models import write_tiny

both_backends = pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
PROMPT = some_ids(300)
LLAMA = oracle("llama").path


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


def answer(folder, prompt=PROMPT, path=LLAMA, backend="cpu", dtype="float32", options=None, **settings):
    """One reply from a new engine, as after a restart."""
    with km.Engine(*km.load(path, dtype=dtype, backend=backend), defaults={}, cache_dir=folder, **settings) as engine:
        return engine.complete(prompt, **{"max_tokens": 8, "ignore_eos": True} | (options or {})).wait()


def files_in(folder):
    return sorted((folder / SUBFOLDER).iterdir())


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


@both_backends
@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4", "phi3.window", "qwen35", "nemotron_h", "deepseek2"])
def test_after_a_restart_a_conversation_resumes_with_the_same_replies(folder, name, backend_name):
    def restarted(prompt, **options):
        driver = Driver(oracle(name).path, backend_name, folder=CacheFolder(folder, 1 << 30))
        reply = driver.run(prompt, 20, **options)
        driver.assert_right(reply)
        driver.loop.close(RuntimeError())
        return reply

    first = restarted(PROMPT, boundaries=[100])
    assert restarted(PROMPT + first.tokens + [7, 8]).usage.cached_tokens == 319
    assert restarted(PROMPT).usage.cached_tokens == 299
    assert restarted(PROMPT[:100] + some_ids(200, 1)).usage.cached_tokens == 100


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_it_resumes_on_every_backend_in_16_bits(folder, name, backend):
    prompt = PROMPT[:40]
    first, again = (answer(folder, prompt, oracle(name).path, backend, None, {"max_tokens": 2}) for _ in range(2))
    assert again.usage.cached_tokens == 39
    assert again.tokens == first.tokens


@both_backends
@pytest.mark.parametrize("name", ["gemma3", "deepseek2"])
def test_an_8_bit_cache_resumes_too(folder, name, backend_name):
    first, again = (answer(folder, PROMPT, oracle(name).path, backend_name, cache_type="q8_0") for _ in range(2))
    assert again.usage.cached_tokens == 299
    assert again.tokens == first.tokens


@both_backends
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_after_an_eviction_the_disk_adds_to_what_memory_still_has(folder, name, backend_name):
    driver = Driver(oracle(name).path, backend_name, folder=CacheFolder(folder, 1 << 30))
    driver.run(PROMPT, boundaries=[100])
    driver.scheduler.prefix_cache.evict_down_to(0)
    driver.run(PROMPT[:100] + some_ids(50, 1), boundaries=[100])
    reply = driver.run([*PROMPT, 5])
    assert reply.usage.cached_tokens >= 299
    driver.assert_right(reply)


@both_backends
@pytest.mark.parametrize(("name", "draft"), [("qwen35", None), ("llama", "lfm2")])
def test_a_drafter_resumes_too(folder, name, draft, backend_name, monkeypatch):
    always_draft(monkeypatch, "model", (2,))
    for _ in range(2):
        settings = {"speculate": True, "draft": draft and oracle(draft).path, "folder": CacheFolder(folder, 1 << 30)}
        driver = Driver(oracle(name).path, backend_name, **settings)
        steps = driver.record_steps(monkeypatch, driver.sequences.drafter.runner)
        reply = driver.run(PROMPT)
        driver.loop.close(RuntimeError())
    driver.assert_right(reply)
    assert sum(len(segment.tokens) for step in steps for segment in step) < 30


def test_a_turn_writes_only_its_own_tokens(folder):
    first = answer(folder)
    before = {path: path.stat().st_ino for path in files_in(folder)}
    size_before = size_of(folder)
    answer(folder, PROMPT + first.tokens + some_ids(22, 1))
    assert before == {path: path.stat().st_ino for path in before}
    assert size_of(folder) - size_before == pytest.approx(size_before * 30 / 307, rel=0.02)


@both_backends
@pytest.mark.parametrize("prefixes", [None, 0], ids=["kept in memory", "not kept"])
def test_others_go_on_while_a_save_is_slow_and_its_cache_is_left_alone(folder, backend_name, prefixes, monkeypatch):
    may_write = threading.Event()
    write = CacheFolder.write
    monkeypatch.setattr(CacheFolder, "write", lambda *arguments: may_write.wait(60) and write(*arguments))
    driver = Driver(LLAMA, backend_name, prefixes=prefixes, folder=CacheFolder(folder, 1 << 30))
    first = driver.run(PROMPT)
    other = driver.add([1, 2], 30)
    rewriting = driver.add(PROMPT[:290] + some_ids(30, 1))  # It will take the first's cache, and overwrite its end.
    while len(other.tokens) < 20:
        driver.step()
    assert files_in(folder) == []
    may_write.set()
    driver.finish()
    driver.assert_right(rewriting)
    driver.loop.close(RuntimeError())
    again = answer(folder, backend=backend_name, options={"max_tokens": 6})
    assert again.usage.cached_tokens == 299
    assert again.tokens == first.tokens


@both_backends
def test_a_clean_stop_saves_a_reply_that_is_under_way(folder, backend_name):
    with km.Engine(*km.load(LLAMA, dtype="float32", backend=backend_name), cache_dir=folder) as engine:
        pieces = iter(engine.complete(PROMPT, ignore_eos=True))
        next(pieces)
    assert answer(folder, backend=backend_name).usage.cached_tokens == 299


def test_an_engine_that_is_left_open_saves_as_python_exits(folder):
    program = f"import sys, kopitiam_mlx as km; km.Engine(sys.argv[1], cache_dir=sys.argv[2]).complete({PROMPT}, "
    assert python("-c", program + "max_tokens=1).wait()", LLAMA, folder).returncode == 0
    assert answer(folder, dtype=None).usage.cached_tokens == 299


def with_one_weight_changed(path):
    copy = shutil.copy(LLAMA, path)
    data = bytearray(copy.read_bytes())
    data[len(data) // 2] ^= 1
    copy.write_bytes(data)
    return copy


@pytest.mark.parametrize("difference", ["weights", "dtype", "cache_type", "backend", "salt", "cache_prompt"])
def test_an_entry_is_used_only_where_nothing_differs(folder, tmp_path, difference):
    path = shutil.copy(LLAMA, tmp_path / "model.gguf")
    answer(folder, path=path)
    assert answer(folder).usage.cached_tokens == 299  # The same weights may have any name.
    changes = {
        "weights": lambda: {"path": with_one_weight_changed(path)},
        "dtype": lambda: {"dtype": "float16"},
        "cache_type": lambda: {"cache_type": "q8_0"},
        "backend": lambda: {"backend": "mlx"},
        "salt": lambda: {"options": {"cache_salt": "mine"}},
        "cache_prompt": lambda: {"options": {"cache_prompt": False}},
    }
    assert answer(folder, **changes[difference]()).usage.cached_tokens == 0


def test_nothing_is_saved_for_a_private_prompt_or_a_changed_model(folder):
    answer(folder, options={"cache_prompt": False})
    model, tokenizer = km.load(LLAMA)
    model.layers[0].mlp = mx.tanh
    with (
        pytest.warns(RuntimeWarning, match="isn't kept on disk"),
        km.Engine(model, tokenizer, cache_dir=folder) as engine,
    ):
        engine.complete(PROMPT, max_tokens=1).wait()
    assert files_in(folder) == []


def test_files_are_private_whatever_the_umask_and_the_users_folder_is_left_alone(folder):
    (folder / SUBFOLDER).mkdir(parents=True)
    (folder / "notes.kv").write_text("mine")
    for path in (folder, folder / SUBFOLDER):
        path.chmod(0o777)
    earlier_umask = os.umask(0)
    try:
        answer(folder)
    finally:
        os.umask(earlier_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_in(folder)} == {0o600}
    assert stat.S_IMODE((folder / SUBFOLDER).stat().st_mode) == 0o700
    answer(folder, cache_disk=0)
    assert files_in(folder) == []
    assert (folder / "notes.kv").read_text() == "mine"


DAMAGES = {
    "a flipped bit": lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    "a damaged header": lambda data: data[:20] + b"\xff" + data[21:],
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeros": lambda data: data[:-2000] + bytes(2000),
}


@pytest.mark.parametrize("name", ["llama", "qwen35"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_dropped_and_saved_again(folder, name, damage):
    path = oracle(name).path
    wanted = answer(folder, path=path, speculate=False).tokens
    for file in files_in(folder):
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
        assert answer(folder, path=path, speculate=False).tokens == wanted
    assert answer(folder, path=path, speculate=False).usage.cached_tokens == 299


def test_the_least_recently_used_sequence_is_evicted_from_its_end(folder, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_TOKENS", 50)
    first, second, third = (some_ids(300, seed) for seed in (1, 2, 3))
    answer(folder, first)
    limit = int(2.6 * size_of(folder))
    for prompt in (second, first, third):
        answer(folder, prompt, cache_disk=limit)
        assert size_of(folder) <= limit
    assert answer(folder, first).usage.cached_tokens == 299
    assert answer(folder, second).usage.cached_tokens == 150


def test_a_sequence_that_is_larger_than_the_limit_keeps_its_start(folder, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_TOKENS", 50)
    answer(folder / "whole")
    answer(folder, cache_disk=size_of(folder / "whole") * 0.4)
    assert answer(folder).usage.cached_tokens == 100


def test_a_full_disk_only_stops_the_saving(folder, monkeypatch):
    def fill_disk(stream, operation):
        stream.write(b"some")
        raise OSError(errno.ENOSPC, "No space left on device")

    with km.Engine(*km.load(LLAMA, dtype="float32"), cache_dir=folder, defaults={"max_tokens": 2}) as engine:
        with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left") as caught:
            patch.setattr("fcntl.flock", fill_disk)
            for _ in range(3):  # Each takes the last one's cache, and so waits for its save.
                assert engine.complete(PROMPT).wait().finish == "length"
        assert len(caught) == 1
        engine.complete(PROMPT).wait()
    assert [path.suffix for path in files_in(folder)] == [".kv"] * 2


SERVER_ON_A_SLOW_DISK = """
import signal, sys, time
from kopitiam_mlx.cli import main, serve
from kopitiam_mlx.engine.disk.folder import CacheFolder
signal.signal(signal.SIGINT, signal.default_int_handler)
serve.LAST_SECONDS = 0.1
write = CacheFolder.write
CacheFolder.write = lambda *arguments: time.sleep(0.5) or write(*arguments)
sys.exit(main())
"""
KILLED_WHILE_WRITING = """
import os, signal, sys, kopitiam_mlx as km
from pathlib import Path
replace = Path.replace
def die_in_second_file(partial, target):
    if partial.suffix == ".partial" and list(partial.parent.glob("*.kv")):
        os.truncate(partial, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(partial, target)
Path.replace = die_in_second_file
with km.Engine(*km.load(sys.argv[1], dtype="float32", backend="cpu"), cache_dir=sys.argv[2]) as engine:
    engine.complete(eval(sys.argv[3]), max_tokens=1).wait()
"""


def test_a_process_that_is_killed_while_writing_leaves_only_whole_files_in_use(folder, tmp_path):
    assert python("-c", KILLED_WHILE_WRITING, LLAMA, folder, PROMPT).returncode == -signal.SIGKILL
    assert sorted(path.suffix for path in files_in(folder)) == [".kv", ".partial"]
    reply = answer(folder)
    assert reply.usage.cached_tokens == store.CHUNK_TOKENS
    assert reply.tokens == answer(tmp_path / "other").tokens
    assert {path.suffix for path in files_in(folder)} == {".kv"}


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_two_engines_that_fill_and_evict_one_folder_give_right_replies(folder, name, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_TOKENS", 16)
    path = oracle(name).path
    prompts = [PROMPT[:length] + some_ids(60, seed) for length in (0, 50, 70) for seed in (1, 2)]
    wanted = [answer(folder, prompt, path, speculate=False).tokens for prompt in prompts]
    limit = size_of(folder) // 2
    settings = {"cache_dir": folder, "cache_disk": limit, "cache_memory": 0, "speculate": False}
    engines = [km.Engine(*km.load(path, dtype="float32", backend="cpu"), defaults={}, **settings) for _ in range(2)]

    def serve(engine, seed):
        cached = 0
        with engine:
            for index in random.Random(seed).choices(range(len(prompts)), k=40):
                reply = engine.complete(prompts[index], max_tokens=8, ignore_eos=True).wait()
                assert reply.tokens == wanted[index]
                cached += reply.usage.cached_tokens
        return cached

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(serve, engines, range(2)))
    assert size_of(folder) <= limit


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_server_that_is_stopped_finishes_a_slow_save(folder, stop_signal):
    command = [sys.executable, "-c", SERVER_ON_A_SLOW_DISK, "serve", LLAMA, "--port=0", "--backend=cpu"]
    with subprocess.Popen([*command, "--cache-dir", folder], stderr=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            url = next(line for line in server.stderr if "Serving" in line).split()[-1]
            httpx.post(f"{url}/completions", json={"prompt": PROMPT, "max_tokens": 1}, timeout=60).raise_for_status()
            server.send_signal(stop_signal)
            assert server.wait(60) == 128 + stop_signal
        finally:
            server.kill()
    assert answer(folder, dtype=None).usage.cached_tokens == 299


def test_the_commands_take_a_folder_and_refuse_a_wrong_one(cli, folder, tmp_path):
    path = write_tiny(tmp_path, "llama")
    words = ("generate", path, "?" * 100, "--raw", "-n1")
    assert "prompt: 100 tokens" in cli(*words, "--cache-dir", folder)[2]
    assert "prompt: 1 token," in cli(*words, "--cache-dir", folder, "--cache-disk=1G")[2]
    assert "needs a folder" in cli(*words, "--cache-disk=1G")[2]
    assert "can't hold the prefix cache" in cli(*words, "--cache-dir", path)[2]
