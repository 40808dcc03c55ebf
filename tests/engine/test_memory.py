"""The budget counts what is really held, and the prefix cache gives way to running requests."""

import errno
import gc

import mlx.core as mx
import psutil
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.mlx import cache as mlx_cache
from kopitiam_mlx.support import capacity, host

from ..helpers.driving import Driver, always_draft
from ..helpers.oracle import oracle
from ..helpers.runners import some_ids
from ..helpers.tiny_models import write_tiny

both_backends = pytest.mark.parametrize("backend_name", ["cpu", "mlx"])


@both_backends
def test_eight_requests_share_each_step_when_the_prefix_cache_is_full(tmp_path, backend_name, monkeypatch):
    driver = Driver(write_tiny(tmp_path, "llama"), backend_name, tokens=1000)
    for seed in range(12):
        driver.run(some_ids(30, seed), 70)
    assert driver.scheduler.prefix_cache.nbytes == driver.budget.cache_bytes

    steps = driver.record_steps(monkeypatch)
    replies = [driver.add(some_ids(5, 100 + seed), 30) for seed in range(8)]
    driver.finish()
    assert list(map(len, steps)) == [8] * 31
    driver.assert_right(replies[-1])


def active_memory():
    gc.collect()
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.parametrize("name", ["qwen35", "nemotron_h", "lfm2", "gemma3", "deepseek2"])
def test_on_mlx_no_more_is_held_than_is_counted(name, monkeypatch, request):
    earlier_limit = mx.set_cache_limit(0)  # A buffer from MLX's pool may be two pages larger than was asked for.
    request.addfinalizer(lambda: mx.set_cache_limit(earlier_limit))
    mx.clear_cache()
    always_draft(monkeypatch, "model", (2, 0, 3))
    driver = Driver(oracle(name).path, "mlx", speculate=True)
    for seed in range(24):
        driver.add(some_ids(20 + 5 * seed, seed), 8)
    driver.finish()
    counted = driver.scheduler.prefix_cache.nbytes
    assert len(driver.scheduler.prefix_cache.entries) == 24
    with_entries = active_memory()
    driver.scheduler.prefix_cache.evict_down_to(0)
    assert 0.4 * counted < with_entries - active_memory() <= counted


def test_a_long_prompt_and_its_reply_copy_less_than_twice_the_final_cache(tmp_path, monkeypatch):
    driver = Driver(write_tiny(tmp_path, "llama"), "mlx")
    padded = mlx_cache._padded
    copied = []
    monkeypatch.setattr(mlx_cache, "_padded", lambda tokens, rows: copied.append(tokens.nbytes) or padded(tokens, rows))
    driver.run(some_ids(1600), 300)
    assert 0 < sum(copied) < driver.scheduler.prefix_cache.nbytes


@both_backends
@pytest.mark.parametrize("failing", ["new_cache", "forward"])
def test_a_failed_allocation_evicts_the_prefix_cache_and_fails_no_request(tmp_path, backend_name, failing, monkeypatch):
    driver = Driver(write_tiny(tmp_path, "llama"), backend_name)
    driver.run(some_ids(100))
    allocate = getattr(driver.runner, failing)

    def short_of_memory(*arguments):
        if driver.scheduler.prefix_cache.entries:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return allocate(*arguments)

    monkeypatch.setattr(driver.runner, failing, short_of_memory)
    reply = driver.run(some_ids(100, 1))
    monkeypatch.undo()
    driver.assert_right(reply)


@both_backends
def test_engines_that_are_closed_leave_no_thread(tmp_path, backend_name):
    loaded = km.load(write_tiny(tmp_path, "llama"), backend=backend_name)

    def threads_after(engines):
        for _ in range(engines):
            with km.Engine(*loaded) as engine:
                engine.complete([1, 2], max_tokens=1).wait()
        return psutil.Process().num_threads()

    before = threads_after(2)
    assert threads_after(100) <= before + 1  # The last one's may still be on its way out.


@pytest.fixture
def wired_limits(monkeypatch):
    gc.collect()  # An earlier test's model lowers the limit when it goes.
    limits = []
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    return limits


def test_the_wired_limit_is_the_loaded_weights_and_changes_only_with_them(tmp_path, kernels_win, wired_limits):
    path = write_tiny(tmp_path, "llama3", "Q8_0")
    first = km.load(path)
    weights = first[0].runtime.footprint.weight_bytes
    (limit,) = wired_limits
    assert weights < limit < 1.05 * weights  # The norms' weights are wired too.

    with km.Engine(*first) as engine:
        engine.complete([1, 2], max_tokens=2).wait()
    second = km.load(path)
    del first, second, engine
    gc.collect()
    assert wired_limits == [limit, 2 * limit, limit, 0]


def test_no_wire_never_sets_the_limit(tmp_path, kernels_win, wired_limits, cli):
    path = write_tiny(tmp_path, "llama", "Q8_0")
    status, _, _ = cli("generate", path, "hi", "-n1", "--no-wire", "--draft", path)
    assert status == 0
    assert wired_limits == []


def test_on_a_mac_the_budget_is_the_working_set_less_what_else_the_gpu_holds(tmp_path, kernels_win, monkeypatch):
    loaded = km.load(write_tiny(tmp_path, "llama3", "Q8_0"))
    working_set = host.current.metal.working_set
    with km.Engine(*loaded) as engine:
        assert engine.budget.total == working_set
    monkeypatch.setattr(mx, "get_active_memory", lambda: working_set - (1 << 30))
    with km.Engine(*loaded) as engine:
        assert 0.8 * (1 << 30) < engine.budget.cache_bytes < 1 << 30


def test_scales_that_a_kernel_wants_later_come_out_of_the_budget(tmp_path, monkeypatch):
    driver = Driver(write_tiny(tmp_path, "llama"), "mlx", tokens=1000)
    driver.budget.context = 500
    spare = driver.budget.cache_bytes - driver.sequences.bytes_for(500)
    with capacity.spared_only_if(driver.scheduler.can_spare):
        assert capacity.gpu_can_spare(spare)
        assert not capacity.gpu_can_spare(spare + 1)

    before = driver.budget.cache_bytes
    monkeypatch.setattr(driver.model.runtime.backend, "optional_bytes", lambda: spare)
    assert driver.budget.cache_bytes == before - spare


def test_a_budget_that_is_too_small_is_refused(tmp_path):
    path = write_tiny(tmp_path, "llama")
    for start in (lambda: km.load(path, memory=1000), lambda: km.Engine(*km.load(path), memory=1000)):
        with pytest.raises(km.UnsupportedError, match="leaves no room for a cache; raise --memory"):
            start()
