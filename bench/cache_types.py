"""What the q8_0 KV cache costs: in quality beside llama.cpp's, in time on the CPU, and in work and memory on Metal.

`python -m bench.cache_types PART [MODEL]` prints one part, which is `quality`, `speed` or `metal`.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from kopitiam_mlx.backends.cpu import instruction_sets
from kopitiam_mlx.backends.metal import candidates
from kopitiam_mlx.bench.measure import quality
from kopitiam_mlx.bench.measure.cache_costs import cache_costs
from kopitiam_mlx.bench.workloads.presets import PRESETS
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.loading import build_model
from kopitiam_mlx.models.running.footprint import StepSize
from kopitiam_mlx.models.running.runtime import runner_for
from kopitiam_mlx.runner.cache_types import CacheType
from kopitiam_mlx.support.text import byte_size
from tests.helpers import macs
from tests.helpers import metal_graphs as graphs
from tests.helpers.real_models import smollm2
from tests.helpers.runners import new_cache, segment, some_ids

from .markdown import table

WINDOWS = 4
DEPTH = 8000
PREFILLED = 16  # Copies of these tokens' rows fill the rest of the cache.
ROUNDS = 30
METAL_PRESET = "llama-3.2-1b"
METAL_STEPS = {"Decoding a token": 1, "A prefill chunk of 512": 512}


def quality_part(path):
    """Each program's divergence from its own f16 cache."""
    file = open_model(path)
    windows = quality.windows_of(quality.read_text(None), [file])[:WINDOWS]
    found = {}
    for name in ("cpu", "llama.cpp"):
        _, quantized = cache_costs(name, Path(path), describe(file), list(CacheType), windows, lambda *_: None)
        found[name] = quantized.quality
    rows = []
    for name, scores in found.items():
        divergence = scores.divergence
        interval = f"{divergence.low:.5f} to {divergence.high:.5f}"
        ratio = divergence.value / found["llama.cpp"].divergence.value
        rows.append([name, f"{divergence.value:.5f}", interval, f"{scores.agreement.value:.1%}", f"{ratio:.2f}x"])
    return f"""## Quality

This is the KL divergence of each program with its q8_0 cache from the same program with its f16 cache, for
{Path(path).name} on {found["cpu"].tokens:,} scored tokens. Both programs round activations to 8 bits, and any change
to the cache changes that rounding, so each figure includes some of that noise.

{table(["Program", "KL", "95% interval", "Same top token", "Over llama.cpp's"], rows)}"""


def speed_part(path):
    """The time of a decoding step deep in a sequence, on each instruction set that this CPU has."""
    rows = []
    for isa in instruction_sets.available():
        with mock.patch.dict(os.environ, KOPITIAM_ISA=isa.name):
            plain, quantized = _decoding_seconds(build_model(describe(open_model(path)), "cpu"))
        rows.append([isa.name, f"{plain * 1e3:.1f}", f"{quantized * 1e3:.1f}", f"{plain / quantized:.2f}x"])
    return f"""## Decoding on the CPU

This is one token of {Path(path).name} after {DEPTH:,} in the cache. Times are medians of {ROUNDS} alternating rounds.

{table(["Instruction set", "f16, ms", "q8_0, ms", "Speed-up"], rows)}"""


def _decoding_seconds(model):
    runners = [runner_for(model, cache_type=cache_type) for cache_type in CacheType]
    caches = list(map(_deep_cache, runners))
    times = [[] for _ in runners]
    for _ in range(ROUNDS):
        for runner, cache, own_times in zip(runners, caches, times, strict=True):
            start = time.perf_counter()
            runner.forward([segment(cache, [5])])
            own_times.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def _deep_cache(runner):
    cache = new_cache(runner, DEPTH + ROUNDS)
    runner.forward([segment(cache, some_ids(PREFILLED), logits_wanted=0)])
    for buffer in cache._buffers:
        buffer[:] = buffer[:, np.arange(buffer.shape[1]) % PREFILLED]
    cache.advance(DEPTH - PREFILLED)
    return cache


def metal_part(_path=None):
    """The dispatches and the memory of a step on Metal, for a synthetic model."""
    preset = PRESETS[METAL_PRESET]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(macs.host, "current", macs.M5())
        patch.setenv("KOPITIAM_CACHE", folder)
        metadata, tensors = model_contents(preset, "Q4_0")
        path = write_gguf(Path(folder) / "model.gguf", preset.architecture, tensors, metadata)
        with graphs.untimed(candidates.untimed_order):
            rows = graphs.with_real_launches(functools.partial(_metal_rows, path))
    return f"""## Dispatches and memory on Metal

These are counts for {METAL_PRESET}, and say nothing of a GPU's speed. The graphs are the ones that a Mac would be
given, and are never run. The token is decoded in a short sequence, where our kernel reads a q8_0 cache. Otherwise
attention with q8_0 is two quantized products and a softmax, and holds all of a step's scores in float32. The memory is
the budget's estimate at a context of {DEPTH:,} tokens.

{table(["Step", "Cache", "Dispatches", "The step's memory", "The cache's memory"], rows)}"""


def _metal_rows(path):
    model = build_model(describe(open_model(path)), "metal")
    rows = []
    for work, tokens in METAL_STEPS.items():
        for cache_type in CacheType:
            footprint = model.runtime.footprint.with_cache_type(cache_type)
            dispatches = graphs.our_decode_step(model, cache_type=cache_type, tokens=tokens).gpu_dispatches()
            step_bytes = footprint.step_bytes(StepSize(tokens, logit_rows=1, context=DEPTH))
            cache_bytes = footprint.cache_layout.cache_bytes(DEPTH)
            rows.append([work, cache_type, str(dispatches), byte_size(step_bytes), byte_size(cache_bytes)])
    return rows


PARTS = {"quality": quality_part, "speed": speed_part, "metal": metal_part}


def page():
    """The text of reports/cache-types.md."""
    path = smollm2("Q4_K_M", "1.7B")
    return "\n".join(["# The q8_0 KV cache\n", *(part(path) for part in PARTS.values())])


if __name__ == "__main__":
    name, *given = sys.argv[1:] or [""]
    if name not in PARTS:
        sys.exit(__doc__)
    print(PARTS[name](*given or [smollm2("Q4_K_M", "1.7B")]))
