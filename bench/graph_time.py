"""The Python time to build a decoding step's graph for Metal, beside mlx-lm's. No GPU is needed, and none is timed."""

import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from kopitiam_mlx.backends.metal import candidates
from kopitiam_mlx.backends.mlx.tails import TAIL_ROWS
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from tests.helpers import macs
from tests.helpers import metal_graphs as graphs

MODELS = (("smollm2-135m", "Q4_K_M"), ("llama-3.2-1b", "Q4_0"), ("qwen2.5-1.5b", "Q4_K_M"))
ORDERS = {"our kernels": candidates.fitting, "untimed defaults": candidates.untimed_order}
SEQUENCES = (1, 4, 32)
ROUNDS = 50
COLUMNS = ("Shape", "Stages take", "Sequences", "Ours, ms", "mlx-lm's, ms", "Ratio", "Our dispatches", "mlx-lm's")
PREAMBLE = f"""# Building one decoding step's graph for Metal

This is Python's time on a Linux CPU, and says nothing of a GPU's. The graphs are the ones that a Mac would be given,
and are never run. mlx-lm has the same shape in 4 bits. In both, each norm, RoPE and attention is replaced by one plain
operation, since on a CPU MLX would build a dozen. Times are medians of {ROUNDS} alternating rounds.

Each of our sequences has its own KV cache. These are short, so they share their stores, and a launch of attention
serves 12 of them. Once in {TAIL_ROWS} steps each also takes two stores of its own in every layer, which these figures
leave out. A concatenation counts as one dispatch, though Metal copies each part. mlx-lm pads its sequences into one
cache, which it copies whenever one joins or leaves.

"""


class Measured(NamedTuple):
    """The median time to build one step's graph, and the kernels that a GPU would be given for it."""

    seconds: float
    dispatches: int


def _side_by_side(steps):
    times = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, own_times in zip(steps, times, strict=True):
            step.rewind()
            start = time.perf_counter()
            logits = step.build()
            own_times.append(time.perf_counter() - start)
            del logits
    return [Measured(statistics.median(own), step.gpu_dispatches()) for step, own in zip(steps, times, strict=True)]


def _rows_for(path):
    our_model, their_model = graphs.ours_and_mlx_lms(path)
    rows = []
    for sequences in SEQUENCES:
        steps = [graphs.our_decode_step(our_model, sequences), graphs.mlx_lms_decode_step(their_model, sequences)]
        ours, theirs = _side_by_side(steps)
        milliseconds = [f"{each.seconds * 1e3:.2f}" for each in (ours, theirs)]
        ratio = f"{ours.seconds / theirs.seconds:.2f}x"
        rows.append([str(sequences), *milliseconds, ratio, str(ours.dispatches), str(theirs.dispatches)])
    return rows


def measure():
    """Yield the rows of reports/graph-time.md."""
    for preset, quant in MODELS:
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setattr(macs.host, "current", macs.M5())
            patch.setenv("KOPITIAM_CACHE", folder)
            metadata, tensors = model_contents(PRESETS[preset], quant)
            path = write_gguf(Path(folder) / "model.gguf", PRESETS[preset].architecture, tensors, metadata)
            for name, order in ORDERS.items():
                with graphs.untimed(order):
                    rows = graphs.with_real_launches(functools.partial(_rows_for, path))
                for row in rows:
                    yield f"{preset} {quant}", name, *row
