"""Every tower against image rows that none of our code produced."""

import numpy as np
import pytest

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS
from ..helpers.vision_oracle import encoded, projector_of, vision_oracle
from ..helpers.vision_recipes import VISION_RECIPES


def oracle_error(name, projector):
    oracle = vision_oracle(name)
    rows = np.concatenate([encoded(projector, picture) for picture in oracle.pictures])
    return worst_error(rows, oracle.rows)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", VISION_RECIPES)
def test_rows_are_transformers(name, backend_name):
    assert oracle_error(name, projector_of(name, backend_name)) < ORACLE_LOGITS


@pytest.mark.parametrize("name", ["gemma3", "qwen3vlmoe", "gemma4.per-layer"])
def test_rows_are_transformers_on_metal(kernels_win, name):
    assert oracle_error(name, projector_of(name, "metal")) < ORACLE_LOGITS
