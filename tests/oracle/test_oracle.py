"""Every architecture against logits that none of our code produced."""

import pytest

import kopitiam_mlx as km
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.architectures import ARCHITECTURES
from kopitiam_mlx.models.description import describe

from ..builders import worst_error
from ..models.tiny_models import cached_logits
from .faults import FAULTS, faulty_model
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
