"""Counts the dispatches of a decoding step on our kernels and in mlx-lm, for reports/metal-counts.md."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from kopitiam_mlx.bench.workloads.presets import Preset
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.bench.workloads.whole_models import model_contents
from tests.helpers import macs, metal_dispatches
from tests.helpers import metal_graphs as graphs
from tests.helpers.oracle import oracle

# A token of each of these may take at most half of mlx-lm's dispatches. The values are the oracles' names.
HELD_TO_HALF = {
    "Qwen3 with experts": "qwen3moe",
    "Gemma 4 with experts": "gemma4.experts",
    "Qwen3.5": "qwen35",
    "Qwen3.5 with experts": "qwen35moe",
    "gpt-oss": "gpt-oss",
}
LLAMA_LAYER = "One Llama layer"
MOST_FOR_LLAMA_LAYER = 12
DRAFT_STEP_TOKENS = 4
COLUMNS = ["Model", "Layers", "One token", "In mlx-lm", "Target", f"{DRAFT_STEP_TOKENS} tokens", "In mlx-lm"]


class Dispatches(NamedTuple):
    """A model's dispatches for one token, and for one with its drafts."""

    layers: int
    ours: int
    theirs: int
    ours_with_drafts: int
    theirs_with_drafts: int


def _counted(path):
    ours, theirs = graphs.with_real_launches(lambda: graphs.ours_and_mlx_lms(path))
    return Dispatches(
        layers=len(theirs.layers),
        ours=len(metal_dispatches.our_step(ours)),
        theirs=len(metal_dispatches.mlx_lms_step(theirs)),
        ours_with_drafts=len(metal_dispatches.our_step(ours, [DRAFT_STEP_TOKENS])),
        theirs_with_drafts=len(metal_dispatches.mlx_lms_step(theirs, DRAFT_STEP_TOKENS)),
    )


def _llama(folder, layers):
    preset = Preset("llama", hidden=256, ffn=512, layers=layers, heads=4, key_heads=2, vocabulary=300, tied=True)
    metadata, tensors = model_contents(preset, "Q4_K_M")
    return write_gguf(Path(folder) / f"{layers}.gguf", preset.architecture, tensors, metadata)


def measure():
    """The counts by the model's name. Llama's layer is what a third one adds to two."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch, macs.kernels_first():
        patch.setattr(macs.host, "current", macs.M1())
        patch.setenv("KOPITIAM_CACHE", folder)
        counts = {name: _counted(oracle(oracle_name).path) for name, oracle_name in HELD_TO_HALF.items()}
        deeper = _counted(_llama(folder, layers=3))
        shallower = _counted(_llama(folder, layers=2))
    return {LLAMA_LAYER: Dispatches(*(more - fewer for more, fewer in zip(deeper, shallower, strict=True))), **counts}


def _target(name, counts):
    return MOST_FOR_LLAMA_LAYER if name == LLAMA_LAYER else counts.theirs // 2


def misses(counts):
    """Yield a line for each target that is missed."""
    for name, own in counts.items():
        if own.ours > _target(name, own):
            yield f"{name}: {own.ours} dispatches for a token, over the target of {_target(name, own)}"


def rows(counts):
    """The rows of the report's table."""
    return [
        list(map(str, [name, own.layers, own.ours, own.theirs, _target(name, own), *own[-2:]]))
        for name, own in counts.items()
    ]
