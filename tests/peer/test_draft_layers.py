"""Lossless speculation would hide a wrong draft layer, so its logits are compared with llama.cpp's."""

import numpy as np
import pytest

from ..helpers.drafter_recipes import DRAFTERS, FOLDER, LENGTHS
from ..helpers.drafting import drafting_pair, error_in_guesses, guessed_logits
from ..helpers.oracle import oracle
from ..helpers.oracle_recipes import RECIPES
from ..helpers.real_models import PEER_LOGITS

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.has_draft_layer])
def test_a_draft_layers_logits_are_llama_cpps(name, backend_name):
    from ..helpers.llama_drafters import draft_layer_guesses

    path, ids, _ = oracle(name)
    ids = ids[0].tolist()
    wanted = draft_layer_guesses(path, path, ids)
    found = guessed_logits(drafting_pair(path, None, backend_name), ids, LENGTHS, wanted)
    assert error_in_guesses(found, wanted) < PEER_LOGITS


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_recorded_logits_of_a_drafter_are_llama_cpps(name):
    from ..helpers.llama_drafters import guesses_of

    assert error_in_guesses(np.load(FOLDER / f"{name}.npy"), guesses_of(name)) < PEER_LOGITS
