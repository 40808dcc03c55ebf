"""`gemm` with a 16-bit tile of weights."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend, kernels
from kopitiam_mlx.backends.metal.stage_contest import StageContest
from kopitiam_mlx.backends.mlx.packed import PackedMatrix
from kopitiam_mlx.backends.mlx.stage import CallShape, Stage
from kopitiam_mlx.formats.matrix import QuantizedMatrix
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.reference import accuracy

from ...helpers.builders import assert_right, normal, random_block, worst_error

TOKENS = 33


def stage_of(*matrices, half_dtype=mx.float16):
    activation = "silu" if len(matrices) == 2 else None
    return Stage(tuple(map(PackedMatrix, matrices)), activation, mx.float16, mx.float32, half_dtype)


def product_error(matrix):
    x = normal(TOKENS, matrix.shape[1], dtype=mx.float16)
    result = kernels.gemm(stage_of(matrix), CallShape.of(TOKENS))(x)
    return worst_error(result, km.reference.linear(km.reference.as_float64(x), matrix))


@pytest.mark.parametrize(
    ("types", "half_dtype", "wanted"),
    [
        (["Q4_K", "Q6_K"], mx.float16, mx.float16),
        (["Q8_0"], mx.bfloat16, mx.float16),
        (["Q8_0"], None, mx.float32),
        (["BF16"], mx.float16, mx.bfloat16),
        (["MXFP4"], mx.float16, mx.bfloat16),
        (["F32"], mx.float16, mx.float32),
        (["F16", "BF16"], mx.float16, mx.float32),
    ],
    ids=str,
)
def test_the_tile_has_16_bits_where_precision_and_range_allow(types, half_dtype, wanted):
    stage = stage_of(*(random_matrix(name, (8, 256)) for name in types), half_dtype=half_dtype)
    assert kernels.gemm_weight_dtype(stage) == wanted


def test_the_weights_are_rounded_once_and_summed_in_float32(gpu):
    rounding = 2.0**-11
    assert accuracy.FLOAT32_LIMIT < product_error(random_matrix("Q6_K", (37, 1280))) < rounding


@pytest.mark.parametrize("exponent", [-40, 40])
def test_mxfp4_outside_float16s_range_stays_exact(gpu, exponent):
    blocks = np.random.default_rng(0).integers(256, size=(37, 2, 17), dtype=np.uint8)
    blocks[..., 0] = 127 + exponent  # A block starts with its scale.
    matrix = QuantizedMatrix.from_bytes("w", "MXFP4", blocks.reshape(37, -1))
    assert product_error(matrix) < accuracy.FLOAT32_LIMIT


def test_x_and_the_hidden_values_may_be_past_float16s_range(gpu):
    weights = random_block("Q4_1")
    assert_right(km.GatedMLP(weights, MetalBackend("gemm")), normal(TOKENS, 64, dtype=mx.bfloat16) * 1e6)
    large = replace(weights, down=replace(weights.down, scale=1e-3))
    x = normal(TOKENS, 64, dtype=mx.float16) * 1000  # gate * up is near 1e6
    assert_right(km.GatedMLP(large, MetalBackend("gemm")), x)


def test_each_dtype_of_tile_has_its_own_check():
    matrix = random_matrix("Q8_0", (8, 64))
    stages = [stage_of(matrix), stage_of(matrix, half_dtype=None)]
    assert len({StageContest(stage, TOKENS).variant("gemm") for stage in stages}) == 2
