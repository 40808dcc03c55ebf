"""Every architecture against logits that none of our code produced."""

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.bench.measure.model_reference import LogitsCheck
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.families import ARCHITECTURES
from kopitiam_mlx.models.loading import build_model
from kopitiam_mlx.reference import accuracy

from ..helpers.builders import worst_error
from ..helpers.model_faults import FAULTS, faulty_model, judged
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.oracle_recipes import RECIPES
from ..helpers.tiny_models import cached_logits
from ..helpers.vision_oracle import vision_oracle
from ..helpers.vision_recipes import VISION_RECIPES

ROUNDED_LOGITS = 0.08  # bfloat16 through a few layers. The seeded faults are all over 0.1.


def test_every_architecture_has_an_oracle():
    paths = [oracle(name).path for name in RECIPES] + [vision_oracle(name).path for name in VISION_RECIPES]
    assert {open_model(path).architecture for path in paths} == ARCHITECTURES.keys()


@pytest.mark.filterwarnings("error:This model runs as mlx-lm's layers")
@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", RECIPES)
def test_logits_are_transformers_for_a_prompt_and_for_cached_steps(name, backend_name):
    path, ids, wanted = oracle(name)
    model = km.load(path, dtype="float32", backend=backend_name)[0]
    assert worst_error(model(ids)[0], wanted["logits"]) < ORACLE_LOGITS
    assert worst_error(cached_logits(model, ids, 33)[0], wanted["logits"]) < ORACLE_LOGITS


# The simulator is slow. These have between them every way that a model uses the backend.
@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "phi3",
        "gemma3",
        "qwen35moe",
        "gpt-oss",
        "deepseek2",
        "nemotron_h_moe",
        "k2-horizon.experts",
        "llama.rotated",
    ],
)
def test_logits_are_transformers_on_metal(kernels_win, name):
    path, ids, wanted = oracle(name)
    model = km.load(path, dtype="float32", backend="metal")[0]
    assert worst_error(cached_logits(model, ids[:, :38], 33)[0], wanted["logits"][:38]) < ORACLE_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", RECIPES)
def test_the_default_dtype_is_kept_and_is_near(name, backend_name):
    path, ids, wanted = oracle(name)
    model = km.load(path, backend=backend_name)[0]
    logits = cached_logits(model, ids, 43)[0]
    assert logits.dtype == (mx.float32 if backend_name == "cpu" else model.description.dtype)
    assert np.median(accuracy.row_errors(logits, wanted["logits"])) < ROUNDED_LOGITS


@pytest.mark.parametrize("name", ["cpu", "mlx"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_oracle_catches_each_seeded_fault(fault, name):
    path, ids, wanted = oracle(FAULTS[fault].oracle)
    model = faulty_model(fault, describe(open_model(path), "float32"), name)
    assert worst_error(model(ids)[0], wanted["logits"]) > 1000 * ORACLE_LOGITS


@pytest.mark.parametrize("fault", FAULTS)
def test_the_harness_fails_each_seeded_fault_and_passes_the_sound_model(fault):
    description = describe(open_model(oracle(FAULTS[fault].oracle).path))
    check = LogitsCheck(description)
    assert judged(check, build_model(description, "cpu"))
    assert judged(check, build_model(description, "mlx"))
    assert not judged(check, faulty_model(fault, description, "cpu"))
