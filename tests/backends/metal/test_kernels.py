from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx import accuracy
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.metal import MetalBackend, candidates, checks, kernels
from kopitiam_mlx.backends.packed import PackedMatrix
from kopitiam_mlx.formats.matrix import BlockWeights
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.formats.types import FORMATS

from ...builders import DTYPES, REAL_IO, REAL_LAYER, assert_right, expected, normal, random_block, worst_error
from ...metal_simulator import KernelFault

LENGTHS = {"matvec": 2, "tile": 11, "dequant": 33, "dequant16": 33, "stock16": 3}


def gated_error(kernel, first, second, activation, x):
    """Ragged: no tile divides 21 rows, and the 40 steps end part of the way round both kernels' loops."""
    gate, up = random_matrix(first, (21, 1280), 1), random_matrix(second, (21, 1280), 2)
    result = kernel([PackedMatrix(gate), PackedMatrix(up)], activation, x, mx.float32)
    x = km.reference.as_float64(x)
    return worst_error(
        result, getattr(km.reference, activation)(km.reference.linear(x, gate)) * km.reference.linear(x, up)
    )


@pytest.mark.parametrize(("kernel", "tokens"), [(kernels.matvec, 1), (kernels.tile, 5)], ids=["matvec", "tile"])
@pytest.mark.parametrize("index", range(len(FORMATS)), ids=list(FORMATS))
def test_every_type_as_gate_and_as_up(gpu, kernel, tokens, index):
    names = list(FORMATS)
    x = normal(tokens, 1280, dtype=DTYPES[index % 3])
    assert gated_error(kernel, names[index], names[index - 7], ("silu", "gelu")[index % 2], x) < accuracy.FLOAT32_LIMIT


@pytest.mark.parametrize("tokens", [2, 8, 9, 17, 25, 32])
def test_every_number_of_token_tiles(gpu, tokens):
    assert_right(
        km.GatedMLP(random_block(("Q4_0", "IQ4_NL", "Q5_1"), 160, 96), MetalBackend("tile")), normal(tokens, 160)
    )


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", LENGTHS)
def test_each_candidate_holds_on_real_activations(gpu, name, dtype):
    weights = km.load_weights(REAL_LAYER) if name != "stock16" else random_block("Q4_1", 576, 96)
    x = mx.array(REAL_IO["x"], dtype)[mx.arange(LENGTHS[name]) % 32]
    assert_right(km.GatedMLP(weights, MetalBackend(name)), x)


@pytest.mark.parametrize("name", ["dequant16", "stock16"])
def test_half_precision_candidates_stay_in_range(gpu, name):
    weights = random_block("F16")
    x = normal(33, 64, dtype=mx.bfloat16) * 1e6
    assert_right(km.GatedMLP(weights, MetalBackend(name)), x)


def test_a_long_call_dequantizes_in_slabs(gpu, monkeypatch):
    monkeypatch.setattr(candidates, "DEQUANTIZED_SLAB", 40 * 64)
    assert_right(km.GatedMLP(random_block(), MetalBackend("dequant")), normal(33, 64))


def test_an_input_at_an_odd_offset(gpu):
    x = normal(65, dtype=mx.float16)[1:].reshape(1, 64)
    assert_right(km.GatedMLP(random_block(), MetalBackend("matvec")), x)


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_a_single_product(kernels_win, tokens):
    matrix, x = random_matrix("Q6_K", (19, 256)), normal(tokens, 256)
    wanted = km.reference.linear(km.reference.as_float64(x), matrix)
    assert worst_error(get_backend("metal").linear(matrix)(x), wanted) < accuracy.FLOAT32_LIMIT


@pytest.mark.parametrize("types", ["Q4_0", "IQ4_NL"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_routed_experts(backend, types, tokens):
    stacks = [
        random_matrix(types, shape, seed) for seed, shape in enumerate([(4 * 96, 64), (4 * 96, 64), (4 * 64, 96)])
    ]
    x, chosen = normal(tokens, 64), np.random.default_rng(0).random((tokens, 4)).argsort()[:, :2]
    experts = [BlockWeights(*parts) for parts in zip(*(stack.split(4) for stack in stacks), strict=True)]
    wanted = np.array([[expected(x[token], experts[e]) for e in row] for token, row in enumerate(chosen)])
    result = get_backend(backend).experts(stacks, 4, "silu")(x, mx.array(chosen))
    assert worst_error(result, wanted) < accuracy.error_limit(experts[0], mx.float32, backend)


BREAKAGES = {
    "matvec's reduction": ("matvec", "simd_sum(first_sums[r])", "first_sums[r]", "matvec"),
    "matvec's stride": ("matvec", "index += 32", "index += 64", "matvec"),
    "matvec's row guard": ("matvec", " && row < uint(rows)", "", "matvec"),
    "tile's reduction": ("tile", "plane < SIMDGROUPS * MATRICES", "plane < MATRICES", "tile"),
    "tile's barrier": ("tile", "threadgroup_barrier(mem_flags::mem_threadgroup);", "", "tile"),
    "tile's column guard": ("tile", "start + lane_row / 2 < steps", "true", "tile"),
    "the codebook's barrier": ("weights", "threadgroup_barrier(mem_flags::mem_threadgroup);", "", "matvec"),
    "the words' alignment": ("weights", "Step::bits % 4 == 0 ? 4", "Step::bits % 4 != 2 ? 4", "matvec"),
    "the dot product": ("weights", " + step.scale[1] * sums[1]", "", "matvec"),
    "the activation": ("result", "z < 0.0f", "z > 0.0f", "tile"),
    "dequantize's scale": ("dequantize", " * first_finish[0]", "", "dequant"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_kernel_is_caught_here_and_by_its_first_use_check(simulator, monkeypatch, breakage):
    file, right, wrong, candidate = BREAKAGES[breakage]
    source = kernels.source
    assert right in source(file)
    monkeypatch.setattr(
        kernels, "source", lambda name: source(name).replace(right, wrong) if name == file else source(name)
    )
    weights = random_block(("IQ4_NL", "Q5_0", "F32"), 1312, 32)
    weights = BlockWeights(
        replace(weights.gate.rows(0, 21), scale=2), weights.up.rows(0, 21), random_matrix("F32", (1312, 21))
    )
    with pytest.raises((AssertionError, KernelFault)):
        assert_right(km.GatedMLP(weights, MetalBackend(candidate)), normal(LENGTHS[candidate], 1312))
    job = candidates.Job((PackedMatrix(weights.gate), PackedMatrix(weights.up)), "silu", mx.float32)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not checks.passes(candidates.CANDIDATES[candidate], job, LENGTHS[candidate], mx.float32)
