"""Costs other than a warm call's speed: starting, loading, memory, and sharing the machine. Linux only."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

import kopitiam_mlx as km
from kopitiam_mlx.backends.base import dtype_name
from kopitiam_mlx.bench import contenders
from kopitiam_mlx.bench.measure.sampling import Timer, result_and_seconds
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.bench.workloads.synthetic import RandomTensor, block_tensors, vocabulary, write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from kopitiam_mlx.formats.types import FORMATS
from tests.helpers.builders import REAL_LAYER, normal

FIRST_RESULT = """
import sys, kopitiam_mlx as km, mlx.core as mx
block = km.GatedMLP.from_gguf(sys.argv[1])
block(mx.ones((1, block.weights.hidden)))
"""
# This runs two statements, and prints the resident bytes that the second adds, at its peak and at its end.
MEMORY = """
import gc, pathlib, sys, kopitiam_mlx as km, mlx.core as mx
def resident(field):
    gc.collect()
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().partition(field)[2].split()[0])
exec(sys.argv[1])
before = resident("VmRSS:")
pathlib.Path("/proc/self/clear_refs").write_text("5")
exec(sys.argv[2])
print(resident("VmHWM:") - before, resident("VmRSS:") - before)
"""
TIMER = Timer(precision=0, budget=0)  # Only its `seconds` is used.
COLD_CACHE = "compiling its kernels"
WARM_CACHE = "with kernels cached"


class AddedBytes(NamedTuple):
    """The resident memory that a statement adds to a process."""

    peak: int
    kept: int


def _process_seconds(*arguments, runs=5, **environment):
    def run():
        command = [sys.executable, *map(str, arguments)]
        subprocess.run(command, check=True, env=os.environ | environment, stdin=subprocess.DEVNULL, capture_output=True)

    return statistics.median(result_and_seconds(run)[1] for _ in range(runs))


def _added_bytes(setup, statement):
    peak, kept = subprocess.check_output([sys.executable, "-c", MEMORY, setup, statement]).split()
    return AddedBytes(int(peak), int(kept))


def _median_seconds(run, samples=15, seconds_each=0.0):
    run()
    return statistics.median(TIMER.seconds(run, seconds_each) for _ in range(samples))


def _starting(folder):
    path = write_gguf(folder / "block.gguf", "llama", block_tensors(4096, 14336, "Q4_K_M"), vocabulary(250_000))
    yield "`--help`", f"{_process_seconds('-m', 'kopitiam_mlx', '--help'):.2f} s"
    yield "Opening a file with 250,000 tokens", f"{_median_seconds(lambda: km.load_weights(path)):.3f} s"
    for label, runs in ((COLD_CACHE, 1), (WARM_CACHE, 5)):
        seconds = _process_seconds("-c", FIRST_RESULT, path, runs=runs, KOPITIAM_KERNEL_CACHE=str(folder / "kernels"))
        yield f"A new process's first result on an 8B block, {label}", f"{seconds:.2f} s"


def _loading_speed(folder):
    rates = {}
    for type_name, backend in itertools.product(FORMATS, ("cpu", "mlx")):
        weights = km.load_weights(write_gguf(folder / "m.gguf", "llama", block_tensors(2048, 8192, type_name)))
        seconds = _median_seconds(functools.partial(km.GatedMLP, weights, backend), samples=5)
        rates[type_name, backend] = weights.nbytes / seconds / 1e6
    yield "Loading a 1B block from the page cache, Q4_K on `cpu`", f"{rates['Q4_K', 'cpu']:,.0f} MB/s"
    type_name, backend = min(rates, key=rates.get)
    yield f"The same, the slowest type and layout ({type_name} on `{backend}`)", f"{min(rates.values()):,.0f} MB/s"


def _loading_memory(folder):
    filler = {"filler": RandomTensor("F32", (1, 32))}
    path = write_gguf(folder / "sparse.gguf", "llama", block_tensors(4096, 14336, "Q4_K_M") | filler)
    os.truncate(path, 20 * 10**9)
    size = km.load_weights(path).nbytes
    for backend in ("cpu", "mlx"):
        load = f"km.GatedMLP.from_gguf({str(path)!r}, backend={backend!r})"
        added = _added_bytes(setup=f"first = {load}", statement=f"second = {load}")
        label = f"An 8B block of a 20 GB file on `{backend}`: memory kept, and at the peak"
        yield label, f"{added.kept / size:.2f}x and {added.peak / size:.2f}x its bytes"


def _call_overhead(folder):
    path = write_gguf(folder / "m.gguf", "llama", block_tensors(4096, 32, "Q8_0"))
    block = km.GatedMLP.from_gguf(path, backend="cpu")

    def call_seconds(x):
        return _median_seconds(lambda: mx.eval(block(x)), seconds_each=0.02)

    for dtype in (mx.float32, mx.float16, mx.bfloat16):
        seconds = call_seconds(normal(1, 4096, dtype=dtype))
        yield f"A whole call on a 4096 -> 32 block, kernels included, {dtype_name(dtype)}", f"{seconds * 1e6:.0f} us"


def _call_memory(folder):
    hidden = 896
    path = write_gguf(folder / "m.gguf", "llama", block_tensors(hidden, 4864, "Q4_0"))
    for tokens in (2048, 32768):
        setup = f"b = km.GatedMLP.from_gguf({str(path)!r}); x = mx.ones(({tokens}, {hidden})); mx.eval(x, b(x[:6]))"
        output_bytes = tokens * hidden * mx.float32.size
        scratch_bytes = _added_bytes(setup, "y = b(x)").peak - output_bytes
        label = f"Peak memory of {tokens:,} tokens through a 0.5B block, beyond input and output"
        yield label, f"{scratch_bytes / 1e6:.0f} MB"


def _beside_a_busy_process(folder):
    weights = km.load_weights(write_gguf(folder / "m.gguf", "llama", block_tensors(2048, 8192, "Q4_K_M")))
    for name in ("cpu", "llama.cpp:pack"):
        slowdown = _slowdown_when_busy(contenders.CONTENDERS[name](weights, mx.float32))
        yield f"Mean time of one token beside one busy process, `{name}`", f"{slowdown:.2f}x its time alone"


def _slowdown_when_busy(contender):
    copies = [contender.load() for _ in range(8)]
    calls = itertools.cycle(contender.calls(copies, normal(1, contender.weights.hidden)))

    def mean_seconds():
        return TIMER.seconds(lambda: next(calls)(), at_least=0.5)

    ratios = []
    for _ in range(9):
        alone = mean_seconds()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            time.sleep(0.1)
            ratios.append(mean_seconds() / alone)
            busy.kill()
    return statistics.median(ratios)


def _whole_model(folder):
    metadata, tensors = model_contents(PRESETS["qwen2.5-1.5b"], "Q4_K_M")
    path = write_gguf(folder / "model.gguf", "qwen2", tensors, metadata)
    generate = ("-m", "kopitiam_mlx", "generate", path, "-p", "once upon a time", "-n", "1")
    for label, runs in ((COLD_CACHE, 1), (WARM_CACHE, 3)):
        seconds = _process_seconds(*generate, runs=runs, KOPITIAM_KERNEL_CACHE=str(folder / "kernels"))
        yield f"`generate` to the first token and exit, 1.5B Q4_K_M, {label}", f"{seconds:.1f} s"

    model, _ = km.load(path)
    seconds = _median_seconds(lambda: model.runtime.lower(model))
    yield "Tracing and lowering it, which is part of loading", f"{seconds:.2f} s"

    load_libraries = f"import mlx_lm; km.GatedMLP.from_gguf({str(REAL_LAYER)!r})"
    kept = _added_bytes(load_libraries, f"loaded = km.load({str(path)!r})").kept
    tokenizer_bytes = _added_bytes(load_libraries, f"loaded = km.load_tokenizer({str(path)!r})").kept
    figure = f"{kept / path.stat().st_size:.2f}x the file, of which the tokenizer is {tokenizer_bytes / 1e6:.0f} MB"
    yield "Memory that `km.load` keeps for it, once the libraries are loaded", figure


def measure():
    """Yield the rows of reports/costs.md: what was measured, and the result."""
    parts = (
        _starting,
        _loading_speed,
        _loading_memory,
        _call_overhead,
        _call_memory,
        _beside_a_busy_process,
        _whole_model,
    )
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=": ", flush=True)
