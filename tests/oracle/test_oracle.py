"""Every architecture against logits that none of our code produced."""

import pytest

import kopitiam_mlx as km
from kopitiam_mlx.bench.measure.model_reference import LogitsCheck
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.description import describe
from kopitiam_mlx.models.families import ARCHITECTURES
from kopitiam_mlx.models.model import build_model

from ..builders import worst_error
from ..models.tiny_models import cached_logits
from .faults import FAULTS, faulty_model, judged
from .fixtures import ORACLE_LOGITS, oracle


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_transformers_for_a_prompt_and_for_cached_steps(backend, name):
    path, ids, wanted = oracle(name)
    model = km.load(path, dtype="float32", backend=backend)[0]
    if backend != "metal":  # The simulator is slow, and the next call has a long prompt too.
        assert worst_error(model(ids)[0], wanted["logits"]) < ORACLE_LOGITS
    length = 38 if backend == "metal" else None
    assert worst_error(cached_logits(model, ids[:, :length], 33)[0], wanted["logits"][:length]) < ORACLE_LOGITS


@pytest.mark.parametrize("name", ["cpu", "mlx"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_oracle_catches_each_seeded_fault(fault, name):
    path, ids, wanted = oracle(FAULTS[fault][0])
    model = faulty_model(fault, describe(open_model(path), "float32"), name)
    assert worst_error(model(ids)[0], wanted["logits"]) > 1000 * ORACLE_LOGITS


@pytest.mark.parametrize("fault", FAULTS)
def test_the_harness_fails_each_seeded_fault_and_passes_the_sound_model(fault):
    description = describe(open_model(oracle(FAULTS[fault][0])[0]))
    check = LogitsCheck(description)
    assert judged(check, build_model(description, "cpu"))
    assert judged(check, build_model(description, "mlx"))
    assert not judged(check, faulty_model(fault, description, "cpu"))
