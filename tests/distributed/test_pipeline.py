"""A model whose layers are split gives what it gives on one machine."""

import gc
import json
import os
import queue
import re
import shutil
import types
from dataclasses import replace

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.distributed import share
from kopitiam_mlx.distributed.joining import ShareSettings
from kopitiam_mlx.distributed.messages import Action
from kopitiam_mlx.distributed.share import Share
from kopitiam_mlx.distributed.splitting import split_layers
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models import load_for_engine
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.loading import build_model
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType

from ..helpers.oracle import oracle
from ..helpers.pipelines import WAIT_SECONDS, launched, members_in_threads, tokenizer_of, workload
from ..helpers.runners import logits_after, new_cache, some_ids
from ..helpers.tiny_models import write_tiny

CPU = ShareSettings("cpu", "float32")


def whole(path, backend="cpu", dtype="float32"):
    return load_for_engine(path, backend=backend, dtype=dtype)[0]


def split(path, processes=2, settings=CPU):
    return members_in_threads([open_model(path) for _ in range(processes)], [settings] * processes)


def prefill_and_decode(runner):
    cache = new_cache(runner)
    prefilled = logits_after(runner, cache, some_ids(40), is_prompt=True)
    return np.concatenate([prefilled, logits_after(runner, cache, some_ids(3, 1))])


@pytest.fixture(scope="module")
def deep_llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("deep"), "llama", "Q4_0", depth=6)


@pytest.mark.parametrize("processes", [2, 3])
def test_real_processes_give_one_machines_replies_exactly(tmp_path, processes):
    plain, expert = (write_tiny(tmp_path, variant, "Q4_0", depth=3) for variant in ("llama", "qwen3moe"))
    windowed, recurrent = (oracle(name).path for name in ("gemma3", "qwen35"))
    paths = [plain, windowed, recurrent, expert]
    with launched(tmp_path, [["-m", "tests.helpers.pipelines", *paths]] * processes) as started:
        out, err = started[0].communicate(timeout=WAIT_SECONDS)
        assert [process.wait(WAIT_SECONDS) for process in started] == [0] * processes, err
    for path, line in zip(paths, out.splitlines(), strict=True):
        found = json.loads(line)
        wanted = workload(whole(path))
        for key in ("tokens", "logprobs", "embedding", "cached"):
            assert found[key] == wanted[key]
        assert found["cached"] > 80
        assert found["rejected"] > 0


@pytest.mark.parametrize(
    "name", ["deepseek2", "gemma4.experts", "gpt-oss", "granitehybrid", "lfm2moe", "llama4", "phi3"]
)
def test_other_families_are_cut_by_the_same_code(name):
    path = oracle(name).path
    with split(path) as (_, runner, _):
        assert np.array_equal(prefill_and_decode(runner), prefill_and_decode(runner_for(whole(path))))


def test_no_cut_parts_a_layer_from_a_kv_cache_that_it_shares():
    with pytest.raises(km.UnsupportedError, match="can be cut into at most 1 part;"), split(oracle("gemma4").path):
        pass


def gemma4_without_sharing():
    file = open_model(oracle("gemma4").path)
    for name, tensor in list(file.tensors.items()):
        if match := re.fullmatch(r"blk\.([01])\.(attn_[kv].*)", name):
            copy_name = f"blk.{int(match[1]) + 2}.{match[2]}"
            file.tensors[copy_name] = replace(tensor, name=copy_name)
    file.metadata["gemma4.attention.shared_kv_layers"] = 0
    return file


def test_every_value_that_later_layers_need_crosses_a_cut(backend):
    """Each of Gemma 4's layers also takes a part of what the embedding gave."""
    files = [gemma4_without_sharing() for _ in range(3)]
    alone = runner_for(build_model(describe(gemma4_without_sharing(), "float32"), "cpu"))
    with members_in_threads(files, [ShareSettings(backend, "float32")] * 3) as (_, runner, _):
        assert np.allclose(prefill_and_decode(runner), prefill_and_decode(alone), atol=1e-3)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_a_process_may_have_only_recurrent_layers_or_no_cache_at_all(backend_name):
    path = oracle("nemotron_h").path
    depth = whole(path).description.depth
    with split(path, depth, ShareSettings(backend_name, "float32")) as (members, _, budget):
        found = workload(members[0].model, memory=budget)
    wanted = workload(whole(path))
    assert found["tokens"] == wanted["tokens"]
    assert np.allclose(found["logprobs"], wanted["logprobs"], atol=1e-3)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_half_precision_and_an_8_bit_cache_lose_nothing_at_a_cut(deep_llama, backend_name):
    with split(deep_llama, 3, ShareSettings(backend_name, "float16", cache_type=CacheType.Q8_0)) as (_, runner, _):
        alone = runner_for(whole(deep_llama, backend_name, "float16"), cache_type=CacheType.Q8_0)
        assert np.array_equal(prefill_and_decode(runner), prefill_and_decode(alone))


def test_layers_are_split_in_proportion_to_memory():
    bytes_before = {0: 0} | {layer: 30 + 10 * layer for layer in range(1, 34)}
    assert split_layers(bytes_before, [600, 200, 400]) == [range(15), range(15, 21), range(21, 33)]


def test_each_process_holds_its_own_weights_alone_and_together_they_hold_what_none_could(deep_llama):
    footprint = whole(deep_llama).runtime.footprint
    too_little = footprint.least_bytes(0) - 1
    with pytest.raises(km.UnsupportedError, match="needs about"):
        km.load(deep_llama, backend="cpu", dtype="float32", memory=too_little)
    with split(deep_llama, 3, CPU._replace(memory=too_little)) as (members, _, budget):
        held = [matrix.name for member in members for matrix in member.model.description.matrices]
        with km.Engine(members[0].model, tokenizer_of(members[0].model), memory=budget, draft=False) as engine:
            assert len(engine.complete(some_ids(5), max_tokens=3, ignore_eos=True).wait().tokens) == 3
            context = engine.context
    assert sorted(held) == sorted(matrix.name for matrix in whole(deep_llama).description.matrices)
    for member in members[1:]:
        own = member.model.runtime.footprint
        assert (
            own.weight_bytes + member.cache_layout.cache_bytes(context) + footprint.least_step_bytes(context)
            <= too_little
        )


def test_a_cache_that_the_engine_drops_is_freed_in_every_process(deep_llama):
    with split(deep_llama) as (members, runner, _):
        kept = new_cache(runner)
        logits_after(runner, kept.fork(0, 8), some_ids(3))
        gc.collect()
        logits_after(runner, kept, some_ids(3))
        assert [len(member._share._caches) for member in members] == [1, 1]


def test_while_idle_a_follower_sleeps_after_each_heartbeat(deep_llama, monkeypatch):
    naps = queue.SimpleQueue()
    clock = types.SimpleNamespace(monotonic=lambda: 0, sleep=naps.put)
    monkeypatch.setattr(share, "time", clock)
    with split(deep_llama):
        assert [naps.get(timeout=WAIT_SECONDS) for _ in range(3)] == [0.05] * 3


def test_a_step_that_fails_in_another_process_is_tried_again(deep_llama, monkeypatch):
    run = Share.run
    failures = [MemoryError("no room")]

    def failing_once(own, segments, rows):
        if rows and failures and len(segments[0].tokens) == 1:
            raise failures.pop()
        return run(own, segments, rows)

    monkeypatch.setattr(Share, "run", failing_once)
    with split(deep_llama) as (members, _, budget):
        found = workload(members[0].model, memory=budget)
    assert not failures
    assert found["tokens"] == workload(whole(deep_llama))["tokens"]


def test_a_cached_prefix_that_another_process_had_no_memory_for_fails_no_request(deep_llama, monkeypatch):
    obey = Share.obey
    failures = [MemoryError("no room")]

    def failing_once(own, command):
        if own is members[1]._share and command.action is Action.SETTLE and failures:
            raise failures.pop()
        obey(own, command)

    with split(deep_llama) as (members, _, budget):
        monkeypatch.setattr(Share, "obey", failing_once)
        model = members[0].model
        with km.Engine(model, tokenizer_of(model), memory=budget, defaults={"max_tokens": 1}) as engine:
            engine.complete(some_ids(40)).wait()
            reply = engine.complete(some_ids(40)[:10] + some_ids(3, 1)).wait()
    assert not failures
    assert len(reply.tokens) == 1


def test_processes_with_other_weights_refuse_to_start(deep_llama, tmp_path):
    other = shutil.copy(deep_llama, tmp_path / "other.gguf")
    tensor = open_model(other).tensors["blk.0.attn_norm.weight"]
    with other.open("r+b") as stream:
        os.pwrite(stream.fileno(), b"\1\2\3\4", tensor.offset)
    with (
        pytest.raises(km.UnsupportedError, match="process 1 has another file"),
        members_in_threads([open_model(deep_llama), open_model(other)], [CPU] * 2),
    ):
        pass


def test_processes_with_other_options_refuse_to_start(deep_llama):
    settings = [CPU, CPU._replace(cache_type=CacheType.Q8_0)]
    with (
        pytest.raises(km.UnsupportedError, match="cache type"),
        members_in_threads([open_model(deep_llama), open_model(deep_llama)], settings),
    ):
        pass


def test_more_processes_than_parts_are_refused(deep_llama):
    with pytest.raises(km.UnsupportedError, match="at most 6 parts"), split(deep_llama, 7):
        pass
