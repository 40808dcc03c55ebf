"""DFlash2's choice of candidates, at a vocabulary larger than the tiny drafters'."""

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.models.drafters.dflash import greatest_columns

VOCABULARY = 20_011
COUNT = 16


def some_logits():
    """The rows' greatest are scattered, are neighbours, and are in the last run, which is short."""
    logits = np.random.default_rng(0).standard_normal((3, VOCABULARY), np.float32) - 20
    logits[1, 120 : 120 + COUNT] += 10
    logits[2, -COUNT:] += 10
    return logits


@pytest.mark.parametrize("library", [np, mx], ids=["numpy", "mlx"])
def test_the_candidates_are_those_that_a_whole_sort_finds(library):
    logits = some_logits()
    found = np.array(greatest_columns(library.array(logits), COUNT, library))
    assert np.sort(found).tolist() == np.sort(np.argsort(logits)[:, -COUNT:]).tolist()


def test_only_a_small_part_of_the_vocabulary_is_sorted(monkeypatch):
    partition = mx.argpartition
    widths = []
    monkeypatch.setattr(
        mx, "argpartition", lambda x, kth, axis: widths.append(x.shape[axis]) or partition(x, kth, axis)
    )
    greatest_columns(mx.array(some_logits()), COUNT, mx)
    assert max(widths) <= 2048


def test_nan_gives_real_tokens():
    assert greatest_columns(mx.full((1, VOCABULARY), np.nan), COUNT, mx).max() < VOCABULARY
