"""Lossless speculation would hide a wrong drafter, so its logits are compared with those that llama.cpp gave."""

from dataclasses import replace

import numpy as np
import pytest

from kopitiam_mlx.engine.drafting import choosing
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.runner.cache_types import CacheType

from ..helpers.drafter_recipes import DRAFTERS, FOLDER, LENGTHS
from ..helpers.drafting import drafting_pair, error_in_guesses, guessed_logits
from ..helpers.oracle import oracle
from ..helpers.real_models import PEER_LOGITS
from ..helpers.runners import QUANTIZED_LOGITS

WITHOUT_SELECTOR = ["dflash-qwen35", "gemma4-assistant"]  # Rounding may change which tokens are candidates.


def error_of(name, backend, lengths=LENGTHS, **settings):
    target, ids, _ = oracle(DRAFTERS[name].target)
    wanted = np.load(FOLDER / f"{name}.npy")[: len(lengths)]
    sequences = drafting_pair(target, FOLDER / f"{name}.gguf", backend, **settings)
    return error_in_guesses(guessed_logits(sequences, ids[0].tolist(), lengths, wanted), wanted)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafters_logits_are_llama_cpps(name, backend_name):
    assert error_of(name, backend_name) < PEER_LOGITS


@pytest.mark.parametrize("name", ["dflash2-gemma4", "gemma4-assistant"])
def test_they_are_on_metal_too(name, kernels_win):
    assert error_of(name, "metal", LENGTHS[:1]) < PEER_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", WITHOUT_SELECTOR)
def test_they_stay_close_with_caches_of_8_bits(name, backend_name):
    assert error_of(name, backend_name, cache_type=CacheType.Q8_0) < QUANTIZED_LOGITS


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("dflash-qwen35", "dflash.attention.causal", True),
        ("dflash-qwen35", "dflash.target_layers", [2, 3]),
        ("dflash-qwen3", "dflash.attention.causal", False),
        ("dflash2-gemma4", "dflash.attention.sliding_window", 11),
        ("dflash2-gemma4", "selector_predecessor.weight", "selector_successor.weight"),
        ("dflash2-gemma4", "blk.1.ffn_conv_base", "blk.0.ffn_conv_base"),
        ("gemma4-assistant", "gemma4-assistant.rope.freq_base_swa", 1000.0),
        ("mtp-qwen35", "blk.3.nextn.hnorm.weight", "blk.3.nextn.enorm.weight"),
    ],
)
def test_a_seeded_fault_is_noticed(monkeypatch, name, key, value):
    """A setting gets another value, or a tensor gets the data of another."""
    file = open_model(FOLDER / f"{name}.gguf")
    if key in file.tensors:
        file.tensors[key] = replace(file.tensors[value], name=key)
    else:
        file.metadata[key] = value
    monkeypatch.setattr(choosing, "open_model", lambda path, role: file)
    assert error_of(name, "mlx") > 3 * PEER_LOGITS
