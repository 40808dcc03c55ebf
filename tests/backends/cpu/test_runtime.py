import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.cpu import instruction_sets, linear, prefetching
from kopitiam_mlx.backends.cpu.rows import RowFunction
from kopitiam_mlx.backends.cpu.runtime.programs import KernelCall, Program, Wave
from kopitiam_mlx.jit.vectors import I32, Address, Value
from kopitiam_mlx.support.threads import thread_count

from ...helpers.builders import DTYPES, REAL_LAYER, assert_right, normal, python, random_block

RUN_REAL_LAYER = f"""
import kopitiam_mlx as km, mlx.core as mx
print(km.GatedMLP.from_gguf({str(REAL_LAYER)!r}, backend="cpu")(mx.ones((1, 576))).sum().item())
"""


def real_result(tokens):
    return np.array(km.GatedMLP.from_gguf(REAL_LAYER, backend="cpu")(normal(tokens, 576)))


def test_results_do_not_depend_on_threads_or_on_other_rows_that_get_the_same_kernel():
    results = []
    for threads in (1, 2, 7, 3):
        km.set_threads(threads)
        results.append(real_result(250))
    assert all(np.array_equal(result, results[0]) for result in results)
    assert np.array_equal(real_result(linear.BULK_FROM), results[0][: linear.BULK_FROM])
    assert np.array_equal(real_result(5), real_result(linear.BULK_FROM - 1)[:5])


def test_calls_from_several_threads_are_safe():
    blocks = [km.GatedMLP(random_block(hidden=32 * size, ffn=256), "cpu") for size in (2, 3, 4)]

    def run(number):
        block = blocks[number % 3]
        return np.array(block(normal(1 + number % 4, block.weights.hidden, seed=number)))

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(run, range(600)))
    for number, result in enumerate(results):
        assert np.array_equal(result, run(number)), number


def test_spawned_processes_work():
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        assert all(np.array_equal(result, real_result(2)) for result in pool.map(real_result, [2, 2]))


def nap(code, spec, task, thread, *, microseconds: Value, takers: Address):
    code.call("usleep", I32, microseconds.to(I32).raw)
    takers.set_word(task, thread)


def test_workers_stay_for_the_rest_of_a_program_after_a_long_wait():
    km.set_threads(2)
    takers = np.zeros(100, np.int64)
    long = KernelCall(nap, None, {"microseconds": 100_000, "takers": takers})
    short = KernelCall(nap, None, {"microseconds": 5000, "takers": takers})
    Program([Wave(1, [long]), Wave(len(takers), [short])]).run()
    assert set(takers) == {0, 1}


def test_idle_workers_sleep():
    km.set_threads(4)
    real_result(1)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="macOS has no affinity")
def test_the_thread_count_follows_affinity_unless_it_is_set(monkeypatch):
    monkeypatch.delenv("KOPITIAM_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert thread_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)
    monkeypatch.setenv("KOPITIAM_THREADS", "5")
    assert thread_count() == 5
    monkeypatch.setenv("KOPITIAM_THREADS", "many")
    with pytest.raises(km.InputError, match="KOPITIAM_THREADS"):
        thread_count()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scratch_does_not_grow_with_length(dtype, monkeypatch):
    lengths = []
    run = RowFunction.run

    def recording(function, x):
        lengths.append(len(x))
        return run(function, x)

    monkeypatch.setattr(RowFunction, "run", recording)
    block = km.GatedMLP(random_block("F16", 50, 70), "cpu")
    assert_right(block, normal(2, 16_384, 50, dtype=dtype))
    assert max(lengths) <= linear.MAX_TOKENS


def test_a_ragged_width_is_not_spoiled_by_what_ran_before():
    km.GatedMLP(random_block("F32"), "cpu")(mx.full((4, 64), np.nan))
    assert_right(km.GatedMLP(random_block("F32", 33, 40), "cpu"), normal(4, 33))


AS_GENERIC_CPU = """
from kopitiam_mlx.jit import machine
generic = machine.host_processor()._replace(name="generic", features="")
machine.host_processor = lambda: generic
"""


def test_kernels_are_cached_for_each_cpu_and_a_bad_cache_does_no_harm(tmp_path):
    def run(compiles, setup=""):
        finished = python("-c", setup + RUN_REAL_LAYER, env=os.environ | {"KOPITIAM_KERNEL_CACHE": str(tmp_path)})
        assert finished.returncode == 0, finished.stderr
        assert finished.stderr.count("compiling kernels") == int(compiles)
        return float(finished.stdout)

    result = run(compiles=True)
    assert run(compiles=False) == result
    assert run(compiles=True, setup=AS_GENERIC_CPU) == pytest.approx(result, rel=0.01)
    assert run(compiles=False) == result

    for file in tmp_path.iterdir():
        file.write_bytes(b"damaged")
    assert run(compiles=True) == result

    for file in tmp_path.iterdir():  # Each keeps its length and its headers, but its machine code is changed.
        content = bytearray(file.read_bytes())
        if content == b"damaged":  # It is the other CPU's.
            continue
        start = content.index(b"\x7fELF" if sys.platform == "linux" else b"\xcf\xfa\xed\xfe") + 64
        content[start : start + 400] = b"\xff" * 400
        file.write_bytes(content)
    assert run(compiles=True) == result
    assert run(compiles=False) == result


def test_kernels_run_when_no_folder_can_hold_the_cache(tmp_path):
    (tmp_path / "file").touch()
    finished = python("-c", RUN_REAL_LAYER, env=os.environ | {"KOPITIAM_KERNEL_CACHE": str(tmp_path / "file/kernels")})
    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.count("compiling kernels") == 1


def test_prefetching_changes_no_result():
    block = km.GatedMLP(random_block("Q4_K", 256, 512), "cpu")
    x = normal(1, 256)
    wanted = block(x).tolist()
    before = linear.prefetch_settings.copy()
    try:
        for choice in prefetching.CHOICES:
            linear.prefetch_settings[:] = choice
            assert block(x).tolist() == wanted, choice
    finally:
        linear.prefetch_settings[:] = before


def test_prefetching_is_timed_once_for_a_cpu(monkeypatch):
    def choose_as_a_new_process():
        return prefetching.chosen.__wrapped__(instruction_sets.chosen(), threads=2)

    monkeypatch.setattr(prefetching, "MOST_TIMED_BYTES", 1 << 20)
    before = linear.prefetch_settings.copy()
    first = choose_as_a_new_process()
    linear.prefetch_settings[:] = before

    monkeypatch.setattr(prefetching, "_times", lambda isa: pytest.fail("the choices were timed again"))
    assert choose_as_a_new_process() == first

    fastest = prefetching.PrefetchSetting(level=2, distance=3072)
    times = dict.fromkeys(prefetching.CHOICES, 2) | {fastest: 1}
    monkeypatch.setattr(prefetching, "cpu_identity", lambda: "another CPU")
    monkeypatch.setattr(prefetching, "_times", lambda isa: times)
    assert choose_as_a_new_process() == fastest
