"""The gradient with respect to x is right on `metal`, whichever candidate runs a stage."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend, candidates, choice
from kopitiam_mlx.backends.mlx import MlxBackend
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.reference import accuracy

from ...helpers import macs
from ...helpers import metal_graphs as graphs
from ...helpers.builders import normal, random_block, worst_error
from ...helpers.tiny_models import write_tiny

# A length and a dtype that each candidate takes.
CALLS = {
    "matvec": (1, mx.float32),
    "tile": (8, mx.float32),
    "gemm": (33, mx.float32),
    "dequant": (33, mx.float32),
    "dequant16": (33, mx.float16),
    "stock16": (1, mx.float16),
    "stock": (1, mx.float32),
}
LIMITS = {mx.float32: 1e-4, mx.float16: accuracy.HALF_LIMIT, mx.bfloat16: accuracy.BFLOAT16_LIMIT}


def dense_product(matrix):
    weights = mx.array(km.reference.dequantize(matrix))
    return lambda x: x @ weights.T


def dense_block(weights):
    gate, up, down = map(dense_product, weights.matrices)
    return lambda x: down(nn.silu(gate(x)) * up(x))


def gradient_of_squares(function):
    """The loss depends on the result, so the gradient is right only if the result is too."""
    return mx.grad(lambda x: mx.square(function(x).astype(mx.float32)).sum())


def pulled_back(function, x, cotangent):
    _, (gradient,) = mx.vjp(function, [x], [cotangent])
    return gradient


def assert_same_gradient(function, wanted_function, x):
    found = gradient_of_squares(function)(x)
    assert found.dtype == x.dtype
    assert worst_error(found, gradient_of_squares(wanted_function)(x.astype(mx.float32))) < LIMITS[x.dtype]


@pytest.mark.parametrize("name", candidates.CANDIDATES)
def test_a_block_has_the_right_gradient(gpu, name):
    tokens, dtype = CALLS[name]
    weights = random_block()
    block = km.GatedMLP(weights, MetalBackend(name))
    assert_same_gradient(block, dense_block(weights), normal(tokens, 64, dtype=dtype))


@pytest.mark.parametrize("name", ["matvec", "tile", "gemm", "dequant"])
def test_a_type_that_mlx_cannot_read_has_the_right_gradient(gpu, name):
    tokens, dtype = CALLS[name]
    weights = random_block("IQ4_NL")
    block = km.GatedMLP(weights, MetalBackend(name))
    assert_same_gradient(block, dense_block(weights), normal(tokens, 64, dtype=dtype))


@pytest.mark.parametrize("name", ["matvec", "tile", "gemm", "dequant", "stock"])
def test_a_linear_has_the_right_gradient(gpu, name):
    tokens, dtype = CALLS[name]
    matrix = random_matrix("Q8_0", (96, 64))
    assert_same_gradient(MetalBackend(name).linear(matrix), dense_product(matrix), normal(tokens, 64, dtype=dtype))


def test_the_function_has_the_right_gradient(kernels_win):
    weights = random_block()
    assert_same_gradient(
        lambda x: km.swiglu_mlp(x, *weights.matrices, backend="metal"), dense_block(weights), normal(1, 64)
    )


def test_stages_with_different_winners_have_the_right_gradient(gpu):
    weights = random_block()
    with macs.ordered_by(lambda contest: ["stock" if contest.stage.activation else "matvec"]):
        assert_same_gradient(km.GatedMLP(weights, "metal"), dense_block(weights), normal(1, 64))
    assert list(choice.chooser.choices.values()) == ["stock", "matvec"]


@pytest.mark.parametrize("size", [0, 1e-9, 1e9])
@pytest.mark.parametrize("name", ["stock16", "dequant16"])
def test_scaling_x_into_float16_does_not_spoil_the_gradient(gpu, name, size):
    matrix = random_matrix("F16", (96, 64))
    x = normal(33, 64, dtype=mx.bfloat16) * size
    cotangent = normal(33, 96, dtype=mx.bfloat16, seed=1)
    found = pulled_back(MetalBackend(name).linear(matrix), x, cotangent)
    wanted = pulled_back(dense_product(matrix), x.astype(mx.float32), cotangent.astype(mx.float32))
    assert worst_error(found, wanted) < LIMITS[mx.bfloat16]


@pytest.mark.parametrize(("name", "tokens"), [("matvec", 3), ("gemm", 64), ("dequant", 64)])
def test_experts_have_the_right_gradient(gpu, name, tokens):
    stacks = [random_matrix("Q4_0", (128, 64), seed) for seed in range(3)]
    ours = MetalBackend(name).experts(stacks, 2, "silu")
    wanted = MlxBackend().experts(stacks, 2, "silu")
    experts = (mx.arange(tokens)[:, None] + mx.arange(2)) % 2
    assert_same_gradient(lambda x: ours(x, experts), lambda x: wanted(x, experts), normal(tokens, 64))


def test_products_by_head_have_the_right_gradient(gpu):
    stack = random_matrix("Q4_0", (128, 64))
    assert_same_gradient(MetalBackend("matvec").per_head(stack, 2), MlxBackend().per_head(stack, 2), normal(3, 2, 64))


def kernel_of_zeros(*definition):
    return lambda output_shapes, output_dtypes, **launch: list(map(mx.zeros, output_shapes, output_dtypes))


@pytest.mark.parametrize("compiled", ["the block", "the gradient"])
@pytest.mark.parametrize("name", ["matvec", "tile", "gemm"])
def test_a_kernels_gradient_is_right_under_compile(gpu, monkeypatch, name, compiled):
    # The simulator can't run on a compiled graph's placeholders. A given cotangent needs no result from the kernels.
    if gpu:
        monkeypatch.setattr(mx.fast, "metal_kernel", kernel_of_zeros)
    tokens, _ = CALLS[name]
    weights = random_block()
    block = km.GatedMLP(weights, MetalBackend(name))
    x = normal(tokens, 64)
    cotangent = normal(tokens, 64, seed=1)
    if compiled == "the block":
        found = pulled_back(mx.compile(lambda x: block(x)), x, cotangent)
    else:
        found = mx.compile(lambda x: pulled_back(block, x, cotangent))(x)
    assert worst_error(found, pulled_back(dense_block(weights), x, cotangent)) < LIMITS[mx.float32]


@pytest.mark.parametrize("name", candidates.CANDIDATES)
def test_mlx_builds_the_gradient_around_real_launches(gpu, name):
    tokens, dtype = CALLS[name]
    block = km.GatedMLP(random_block(), MetalBackend(name))
    x = normal(tokens, 64, dtype=dtype)
    gradients = [
        gradient_of_squares(block),
        gradient_of_squares(mx.compile(lambda x: block(x))),
        mx.compile(gradient_of_squares(block)),
    ]
    assert graphs.with_real_launches(lambda: [gradient(x).shape for gradient in gradients]) == [x.shape] * 3


@pytest.mark.parametrize("variant", ["llama", "qwen3moe"])
def test_the_engines_step_spends_nothing_on_gradients(gpu, tmp_path, variant):
    def operations():
        model, _ = graphs.ours_and_mlx_lms(write_tiny(tmp_path, variant, "Q8_0", {"rope.scaling.type": "none"}))
        step = graphs.our_decode_step(model)
        step.rewind()
        return graphs.operations(*step.build())

    with graphs.untimed(candidates.fitting):
        names = graphs.with_real_launches(operations)
    assert "CustomKernel" in names
    assert "CustomTransforms" not in names
