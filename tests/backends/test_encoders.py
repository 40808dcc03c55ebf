"""Attention among an image's patches, and programs on their rows, at lengths that take several slices."""

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.backends import cpu, get_backend
from kopitiam_mlx.backends.cpu import instruction_sets
from kopitiam_mlx.backends.cpu.kernels.full_attention import FullAttentionSpec, attend_to_all
from kopitiam_mlx.backends.mlx import encoder as mlx_encoder
from kopitiam_mlx.graph.row_graphs import trace_rows

from ..helpers import cross_compiling
from ..helpers.builders import worst_error
from ..helpers.vision_oracle import finished

FLOAT32_ERROR = 1e-5
SCALE = 0.4


@pytest.fixture(autouse=True)
def _short_slices(monkeypatch):
    monkeypatch.setattr(cpu.encoder, "_THREAD_SLICE_WORK", 1)
    monkeypatch.setattr(mlx_encoder, "_MULTIPLICATIONS_PER_ROW", 1 << 12)


def attention_error(encoder, length, size):
    queries, keys, values = np.random.default_rng(length).normal(size=(3, length, 3, size))
    weights = np.exp(SCALE * np.einsum("qhd,khd->qhk", queries, keys))
    wanted = np.einsum("qhk,khd->qhd", weights / weights.sum(axis=-1, keepdims=True), values)
    attending = encoder.attend(*(array.astype(np.float32) for array in (queries, keys, values)), SCALE)
    return worst_error(finished(attending), wanted.reshape(length, -1))


@pytest.mark.parametrize("length", [1, 37, 128, 261])
@pytest.mark.parametrize("isa", [isa.name for isa in instruction_sets.available()])
def test_attention_is_right_with_each_instruction_set(isa, length, monkeypatch):
    monkeypatch.setenv("KOPITIAM_ISA", isa)
    assert attention_error(get_backend("cpu").encoder(), length, size=24) < FLOAT32_ERROR


def test_attention_compiles_to_vector_instructions_for_apples_cpus():
    spec = FullAttentionSpec(instruction_sets.INSTRUCTION_SETS["arm-dot"], head_size=72)
    assert "fmla" in cross_compiling.assembly(attend_to_all, spec, "arm-dot")


def test_attention_is_right_on_mlx():
    assert attention_error(get_backend("mlx").encoder(), 261, size=24) < FLOAT32_ERROR


def test_a_gpu_widens_heads_of_72_for_its_fused_kernel_and_gives_the_same(gpu, monkeypatch):
    attend = mx.fast.scaled_dot_product_attention
    sizes = set()

    def watched(queries, *rest, **options):
        sizes.add(queries.shape[-1])
        return attend(queries, *rest, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    assert attention_error(get_backend("metal").encoder(), 37, size=72) < FLOAT32_ERROR
    assert sizes == {80}


@pytest.mark.parametrize("name", ["cpu", "mlx"])
def test_a_program_gives_each_output_for_rows_of_several_slices(name):
    graph = trace_rows(lambda x, y: [x + y, (x * y).reshape(5, 8)], [(40,), (40,)])
    x, y = np.random.default_rng(0).normal(size=(2, 601, 40)).astype(np.float32)
    sums, products = finished(get_backend(name).encoder().lower(graph)([x, y]))
    assert np.array_equal(sums, x + y)
    assert np.array_equal(products, (x * y).reshape(-1, 5, 8))
