"""The check of a model that is too large to dequantize whole."""

import json
from dataclasses import replace

import numpy as np
import pytest

from kopitiam_mlx import reference
from kopitiam_mlx.bench.measure import model_reference, sampled_products
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.loading import build_model

from ..helpers.builders import worst_error
from ..helpers.model_faults import FAULTS, faulty_model, judged
from ..helpers.oracle import oracle
from ..helpers.tiny_models import write_tiny

X = np.random.default_rng(0).standard_normal((1, 23, 256))


@pytest.fixture(autouse=True)
def _every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(sampled_products, "MOST_WHOLE_WEIGHTS", 0)


def large_matrix(type_name):
    return replace(random_matrix(type_name, (1000, 256)), scale=1.5, bias=np.linspace(-1, 1, 1000, dtype=np.float32))


@pytest.mark.parametrize("type_name", ["Q4_K", "Q8_0", "F16"])
def test_a_product_is_right_with_only_a_sample_dequantized(monkeypatch, type_name):
    matrix = large_matrix(type_name)
    wanted = reference.linear(X, matrix)
    linear = reference.linear
    row_counts = []
    monkeypatch.setattr(reference, "linear", lambda x, part: row_counts.append(part.shape[0]) or linear(x, part))
    assert worst_error(sampled_products.product(X, matrix), wanted) < 1e-4
    assert row_counts == [sampled_products.SAMPLED_ROWS]


@pytest.mark.parametrize("wrong_rows", [slice(None), slice(-1, None), slice(1, None, 16)])
def test_a_fault_in_the_kernels_does_not_reach_the_reference(monkeypatch, wrong_rows):
    unrounded_product = sampled_products._unrounded_product

    def faulty(x, matrix):
        result = unrounded_product(x, matrix)
        result[:, wrong_rows] *= 1.02
        return result

    monkeypatch.setattr(sampled_products, "_unrounded_product", faulty)
    matrix = large_matrix("Q8_0")
    assert np.array_equal(sampled_products.product(X, matrix), reference.linear(X, matrix))


def test_the_check_still_fails_a_seeded_fault_and_reports_its_progress():
    description = describe(open_model(oracle(FAULTS["no RoPE"].oracle).path))
    fractions = []
    check = model_reference.LogitsCheck(description, fractions.append)
    assert judged(check, build_model(description, "cpu"))
    assert not judged(check, faulty_model("no RoPE", description, "cpu"))
    assert fractions == sorted(fractions)
    assert 0.5 < fractions[-1] <= 1


def test_a_reference_that_runs_out_of_time_is_declared(cli, no_waiting, tmp_path, monkeypatch):
    monkeypatch.setattr(model_reference, "MOST_SECONDS", -1)
    words = ("--whole-model", "--seq=4", "--gen=2", "--budget=0.01", "--contenders=cpu", "--no-quality")
    cli("bench", write_tiny(tmp_path, "llama", "Q8_0"), *words, "--json", tmp_path / "report.json")
    (row, _) = json.loads((tmp_path / "report.json").read_text())["workloads"][0]["rows"]
    answer = cli("show", tmp_path)[1].partition("Timed ")[2]
    assert row["results"][0]["error"] is None
    assert "NOT CHECKED" in answer
    assert "passed" not in answer
