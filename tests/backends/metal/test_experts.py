"""Experts that are expanded for `mx.gather_mm`, which is their way to an M5's tensor units."""

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend, candidates, choice, timing
from kopitiam_mlx.backends.metal.stage_contest import StageContest
from kopitiam_mlx.backends.mlx import slabs
from kopitiam_mlx.backends.mlx.packed import PackedMatrix
from kopitiam_mlx.backends.mlx.stage import CallShape, Stage
from kopitiam_mlx.formats.matrix import BlockWeights
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.formats.types import FORMATS
from kopitiam_mlx.reference import accuracy
from kopitiam_mlx.support import capacity

from ...helpers.builders import expected, normal, worst_error

EXPERTS = 3
CHOSEN = np.repeat([0, 2], [50, 20])  # No token chooses the second expert.


def routed_stage(matrix):
    return Stage((PackedMatrix(matrix),), None, mx.float16, mx.float16, mx.float16, EXPERTS)


@pytest.mark.parametrize("type_name", FORMATS)
def test_every_type_has_the_candidate_for_long_calls_only(type_name):
    stage = routed_stage(random_matrix(type_name, (EXPERTS * 8, 256)))
    assert "dequant16" in StageContest(stage, 64).names
    assert "dequant16" not in StageContest(stage, 63).names


@pytest.mark.parametrize("type_name", ["Q6_K", "IQ2_XXS", "F16"])
def test_each_slab_goes_to_a_sorted_gathering_product(gpu, monkeypatch, type_name):
    rows, columns = 21, 256 if type_name != "F16" else 250
    matrix = random_matrix(type_name, (EXPERTS * rows, columns))
    monkeypatch.setattr(slabs, "STACK_SLAB_BYTES", 8 * EXPERTS * 256 * 2)
    calls = []
    gather_mm = mx.gather_mm

    def noted(x, weights, **options):
        calls.append((x.shape[-2], weights.shape[-1], weights.dtype, options["sorted_indices"]))
        return gather_mm(x, weights, **options)

    monkeypatch.setattr(mx, "gather_mm", noted)
    x = normal(len(CHOSEN), columns, dtype=mx.float16)
    result = candidates.DEQUANT16.plan(routed_stage(matrix), CallShape.of(len(x)))(x, mx.array(CHOSEN, mx.uint32))
    by_expert = km.reference.linear(km.reference.as_float64(x), matrix).reshape(len(x), EXPERTS, rows)
    assert worst_error(result, by_expert[np.arange(len(x)), CHOSEN]) < accuracy.HALF_LIMIT
    assert calls == [(1, slab_rows, mx.float16, True) for slab_rows in (8, 8, 5)]


@pytest.mark.parametrize(("has_memory", "winner"), [(True, "dequant16"), (False, "gemm")])
def test_it_is_checked_and_wins_where_it_is_fastest_and_fits(gpu, monkeypatch, has_memory, winner):
    monkeypatch.setattr(timing.Trial, "seconds", lambda trial, name: 1 if name == "dequant16" else 2)
    stacks = [random_matrix("IQ4_NL", (EXPERTS * 64, 64), seed) for seed in range(3)]
    x = normal(len(CHOSEN), 64, dtype=mx.float16)
    chosen = np.random.default_rng(0).permutation(CHOSEN)

    def run():
        return MetalBackend().experts(stacks, EXPERTS, "silu")(x, mx.array(chosen)[:, None])[:, 0]

    run()
    with capacity.spared_only_if(lambda size: has_memory):
        result = run()
    blocks = [BlockWeights(*parts) for parts in zip(*(stack.split(EXPERTS) for stack in stacks), strict=True)]
    wanted = np.stack([expected(x, block) for block in blocks])[chosen, np.arange(len(x))]
    assert set(choice.chooser.choices.values()) == {winner}
    assert worst_error(result, wanted) < accuracy.HALF_LIMIT
