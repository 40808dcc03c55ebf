"""The Python time to build one token's graph for Metal, beside mlx-lm's. No GPU is needed, and none is timed."""

import statistics
import tempfile
import time
from pathlib import Path

import pytest

from kopitiam_mlx.backends.metal import candidates
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from tests import graphs, macs

MODELS = (("smollm2-135m", "Q4_K_M"), ("llama-3.2-1b", "Q4_0"), ("qwen2.5-1.5b", "Q4_K_M"))
ORDERS = {"our kernels": candidates.fitting, "untimed defaults": candidates.untimed_order}
ROUNDS = 300
COLUMNS = ("Shape", "Stages take", "Ours, ms", "mlx-lm's, ms", "Ratio", "Our dispatches", "mlx-lm's")
PREAMBLE = f"""# Building one token's graph for Metal

This is Python's time on a Linux CPU, and says nothing of a GPU's. The graphs are the ones that a Mac would be given,
and are never run. mlx-lm has the same shape in 4 bits. In both, each norm, RoPE and attention is replaced by one plain
operation, since on a CPU MLX would build a dozen. Times are medians of {ROUNDS} alternating rounds.

"""


def compare(path):
    """For our model and for mlx-lm's: the median seconds, in alternating rounds, and the dispatches."""
    steps = [graphs.token_step(model) for model in graphs.ours_and_mlx_lms(path)]
    times, counts = ([], []), [0, 0]
    for round_ in range(ROUNDS):
        for index, (rewind, step) in enumerate(steps):
            rewind()
            start = time.perf_counter()
            logits = step()
            times[index].append(time.perf_counter() - start)
            counts[index] = counts[index] if round_ else len(graphs.dispatches(logits))
            del logits
    return [*map(statistics.median, times)], counts


def measure():
    for preset, quant in MODELS:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(macs.host, "current", macs.M5())
            patch.setenv("KOPITIAM_CACHE", folder)
            metadata, tensors = model_contents(PRESETS[preset], quant)
            path = write_gguf(Path(folder) / "model.gguf", PRESETS[preset].architecture, tensors, metadata)
            for name, order in ORDERS.items():
                with graphs.untimed(order):
                    (ours, theirs), counts = graphs.with_real_launches(lambda: compare(path))  # noqa: B023
                times = f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{ours / theirs:.2f}x"
                yield f"{preset} {quant}", name, *times, *map(str, counts)
