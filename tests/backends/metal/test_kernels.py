import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.metal import MetalBackend, kernels
from kopitiam_mlx.backends.metal.stage_contest import StageContest
from kopitiam_mlx.backends.mlx import slabs
from kopitiam_mlx.backends.mlx.packed import PackedMatrix
from kopitiam_mlx.backends.mlx.stage import CallShape, Stage
from kopitiam_mlx.formats.matrix import BlockWeights
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.formats.types import FORMATS
from kopitiam_mlx.reference import accuracy

from ...helpers.builders import DTYPES, REAL_IO, REAL_LAYER, assert_right, expected, normal, random_block, worst_error
from ...helpers.macs import break_source, forget_kernels
from ...helpers.metal_simulator import KernelFault

LENGTHS = {"matvec": 2, "tile": 11, "gemm": 37, "dequant": 33, "dequant16": 33, "stock16": 3}


def gated_error(kernel, first, second, activation, x):
    """Ragged: no tile divides 37 rows, and the 40 strips end part of the way round matvec's and tile's loops."""
    gate = random_matrix(first, (37, 1280), 1)
    up = random_matrix(second, (37, 1280), 2)
    stage = Stage((PackedMatrix(gate), PackedMatrix(up)), activation, x.dtype, mx.float32)
    result = kernel(stage, CallShape.of(*x.shape[:-1]))(x)
    x = km.reference.as_float64(x)
    wanted = km.reference.gated(km.reference.linear(x, gate), km.reference.linear(x, up), activation)
    return worst_error(result, wanted)


@pytest.mark.parametrize("kernel", [kernels.matvec, kernels.tile, kernels.gemm], ids=["matvec", "tile", "gemm"])
@pytest.mark.parametrize("index", range(len(FORMATS)), ids=list(FORMATS))
def test_every_type_as_gate_and_as_up(gpu, kernel, index):
    names = list(FORMATS)
    tokens = 1 + index % 4 if kernel is kernels.matvec else 5
    x = normal(tokens, 1280, dtype=DTYPES[index % 3])
    assert gated_error(kernel, names[index], names[index - 7], ("silu", "gelu")[index % 2], x) < accuracy.FLOAT32_LIMIT


@pytest.mark.parametrize(
    ("name", "tokens"),
    [*(("matvec", n) for n in (1, 2, 3, 4)), *(("tile", n) for n in (2, 8, 9, 17, 25, 32)), ("gemm", 17), ("gemm", 81)],
)
def test_every_tiling_of_the_tokens(gpu, name, tokens):
    weights = random_block(("Q4_0", "IQ4_NL", "Q6_K"), 160, 256)
    assert_right(km.GatedMLP(weights, MetalBackend(name)), normal(tokens, 160))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", LENGTHS)
def test_each_candidate_holds_on_real_activations(gpu, name, dtype):
    weights = km.load_weights(REAL_LAYER) if name != "stock16" else random_block("Q4_1", 576, 96)
    x = mx.array(REAL_IO["x"], dtype)[mx.arange(LENGTHS[name]) % 32]
    assert_right(km.GatedMLP(weights, MetalBackend(name)), x)


@pytest.mark.parametrize("types", ["F16", "Q4_1", "Q8_0"])
@pytest.mark.parametrize("name", ["dequant16", "stock16"])
def test_half_precision_candidates_stay_in_range(gpu, name, types):
    block = km.GatedMLP(random_block(types), MetalBackend(name))
    assert_right(block, normal(33, 64, dtype=mx.bfloat16) * 1e6)
    large = replace(block.weights, down=replace(block.weights.down, scale=1e-3))
    x = normal(33, 64, dtype=mx.float16) * 1000  # gate * up is near 1e6
    assert_right(km.GatedMLP(large, MetalBackend(name)), x)


def test_a_long_call_dequantizes_in_slabs(gpu, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 40 * 64 * 4)
    assert_right(km.GatedMLP(random_block(), MetalBackend("dequant")), normal(33, 64))


@pytest.mark.parametrize("name", ["matvec", "tile", "gemm"])
def test_an_input_at_an_odd_offset(gpu, monkeypatch, name):
    x = normal(LENGTHS[name] * 64 + 1, dtype=mx.float16)[1:].reshape(-1, 64)
    assert_right(km.GatedMLP(random_block(), MetalBackend(name)), x)
    if gpu:
        gpu.skew = 4
        assert_right(km.GatedMLP(random_block(), MetalBackend(name)), x)
        forget_kernels()
        break_source(monkeypatch, "tokens", "reinterpret_cast<ulong>(x) % 16 != 0", "false")
        with pytest.raises(KernelFault, match="misaligned"):
            km.GatedMLP(random_block(), MetalBackend(name))(x)


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_a_single_product(kernels_win, tokens):
    matrix = random_matrix("Q6_K", (19, 256))
    x = normal(tokens, 256)
    wanted = km.reference.linear(km.reference.as_float64(x), matrix)
    assert worst_error(get_backend("metal").linear(matrix)(x), wanted) < accuracy.FLOAT32_LIMIT


def routed_error(backend, types, tokens, dtype=mx.float32):
    """The worst error as a fraction of its limit. No token chooses the second of the four experts."""
    stacks = [
        random_matrix(types, shape, seed) for seed, shape in enumerate([(4 * 96, 64), (4 * 96, 64), (4 * 64, 96)])
    ]
    x = normal(tokens, 64, dtype=dtype)
    chosen = np.random.default_rng(0).random((tokens, 3)).argsort()[:, :2]
    chosen += chosen > 0
    experts = [BlockWeights(*parts) for parts in zip(*(stack.split(4) for stack in stacks), strict=True)]
    wanted = np.stack([expected(x, expert) for expert in experts], axis=1)[np.arange(tokens)[:, None], chosen]
    backend = get_backend(backend)
    result = backend.experts(stacks, 4, "silu")(x[None], mx.array(chosen)[None])
    assert result.dtype == dtype
    return worst_error(result[0], wanted) / accuracy.error_limit(experts[0], dtype, backend.name)


@pytest.mark.parametrize("types", ["Q4_0", "IQ4_NL"])
@pytest.mark.parametrize("tokens", [1, 6, 60])
def test_routed_experts(backend, types, tokens):
    assert routed_error(backend, types, tokens) < 1


@pytest.mark.parametrize("tokens", [3, 60])
@pytest.mark.parametrize(
    ("types", "dtype"), [("Q8_0", mx.bfloat16), ("Q4_1", mx.bfloat16), ("MXFP4", mx.float16), ("F16", mx.float16)]
)
def test_routed_experts_in_mlx_lms_form(gpu, types, dtype, tokens):
    assert routed_error(MetalBackend("stock16"), types, tokens, dtype) < 1


def routed_down(columns):
    matrix = random_matrix("Q8_0", (3 * 37, columns))
    return matrix, Stage((PackedMatrix(matrix),), None, mx.float32, mx.float32, expert_count=3)


@pytest.mark.parametrize("columns", [512, 704, 768, 1408, 1536, 2880])  # as in real models
def test_an_experts_down_keeps_nine_in_ten_lanes_busy(columns):
    strips = columns // 32
    lanes = kernels.team_lanes(routed_down(columns)[1])
    assert strips / (math.ceil(strips / lanes) * lanes) > 0.9


@pytest.mark.parametrize("columns", [704, 512, 1024], ids=["8 lanes", "16 lanes", "32 lanes"])
def test_each_size_of_team_is_right(gpu, columns):
    matrix, stage = routed_down(columns)
    x = normal(2, columns)
    result = kernels.matvec(stage, CallShape.of(2))(x, mx.array([2, 0], mx.uint32))
    by_expert = km.reference.linear(km.reference.as_float64(x), matrix).reshape(2, 3, -1)
    assert worst_error(result, by_expert[[0, 1], [2, 0]]) < accuracy.FLOAT32_LIMIT


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
BREAKAGES = {
    "matvec's reduction": ("sums", "metal::simd_sum(value)", "value", "matvec"),
    "matvec's stride": ("sums", "start += lanes", "start += 2 * lanes", "matvec"),
    "matvec's row guard": ("sums", " && row < first.rows", "", "matvec"),
    "matvec's tokens": ("sums", "= uint(t)", "= 0u", "matvec"),
    "tile's reduction": ("tile", "plane < SIMDGROUPS * MATRICES", "plane < MATRICES", "tile"),
    "tile's barrier": ("tile", BARRIER, "", "tile"),
    "tile's sharing of block words": ("tile", "km_load_rows<8, 8>", "km_load_rows<8, 2>", "tile"),
    "gemm's first barrier": ("gemm", f"{BARRIER}  // The last", "//", "gemm"),
    "gemm's second barrier": ("gemm", f"{BARRIER}  // These", "//", "gemm"),
    "gemm's token guard": ("gemm", "token < end && ", "", "gemm"),
    "gemm's pairing of gate and up": ("gemm", "(r + 2) % 4", "(r + 1) % 4", "gemm"),
    "the codebook's barrier": ("opening", BARRIER, "", "matvec"),
    "the column guard": ("weights", "index == held ? scale : 0.0f", "scale", "tile"),
    "the words' alignment": ("weights", "Strip::stored % 4 == 0", "Strip::bits % 4 != 3", "matvec"),
    "the dot product": ("weights", "i % 16 == 15 || ", "i > 15 && ", "matvec"),
    "the groups' fields": ("weights", "part * Strip::fields : 0", "0 : 0", "gemm"),
    "the activation": ("tokens", "z < 0.0f", "z > 0.0f", "tile"),
    "x's column guard": ("tokens", "metal::min(index, strips - 1)", "index", "matvec"),
    "dequantize's scale": ("dequantize", " * scale)", ")", "dequant"),
}
ROUTED_BREAKAGES = {
    "matvec's expert": ("matvec", "size_t(experts[first_token]) * rows", "0", "matvec"),
    "matvec's teams": ("sums", "apart = lanes / 2", "apart = 16", "matvec"),
    "gemm's expert": ("gemm", "size_t(group) * rows", "0", "gemm"),
    "gemm's later tiles": ("gemm", "first_token += 32", "first_token += 64", "gemm"),
    "the search for an expert": ("tokens", "experts[middle] < expert", "experts[middle] <= expert", "gemm"),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_kernel_is_caught_here_and_by_its_first_use_check(simulator, monkeypatch, breakage):
    *change, candidate = BREAKAGES[breakage]
    break_source(monkeypatch, *change)
    needs_long_blocks = "block words" in breakage or "groups" in breakage
    up_type = "Q6_K" if needs_long_blocks else "Q5_0"
    columns = 1280 if needs_long_blocks else 1312
    gate = replace(random_matrix("IQ4_NL", (21, columns)), scale=2)
    up = random_matrix(up_type, (21, columns))
    weights = BlockWeights(gate, up, random_matrix("F32", (columns, 21)))
    with pytest.raises((AssertionError, KernelFault)):
        assert_right(km.GatedMLP(weights, MetalBackend(candidate)), normal(LENGTHS[candidate], columns))
    stage = Stage((PackedMatrix(gate), PackedMatrix(up)), "silu", mx.float32, mx.float32)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not StageContest(stage, LENGTHS[candidate]).passes(candidate)


@pytest.mark.parametrize("breakage", ROUTED_BREAKAGES)
def test_broken_routing_is_caught_here_and_by_its_first_use_check(simulator, monkeypatch, breakage):
    *change, candidate = ROUTED_BREAKAGES[breakage]
    break_source(monkeypatch, *change)
    tokens = 60 if candidate == "gemm" else 3
    with pytest.raises((AssertionError, KernelFault)):
        assert routed_error(MetalBackend(candidate), "Q4_0", tokens) < 1
    stage = Stage((PackedMatrix(random_matrix("Q4_0", (64, 64))),), None, mx.float32, mx.float32, expert_count=4)
    with pytest.warns(RuntimeWarning, match="failed its check"):
        assert not StageContest(stage, 2 * tokens).passes(candidate)
