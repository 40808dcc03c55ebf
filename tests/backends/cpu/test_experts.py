"""Routed experts on the kernel for many tokens."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.backends.cpu import CpuBackend
from kopitiam_mlx.bench.measure.model_reference import ReferenceBackend
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.reference import accuracy

from ...helpers.builders import normal, worst_error

HIDDEN = 256
BULK_TYPES = ("Q4_K", "Q4_K", "Q6_K")


def stacks_of(types, experts, ffn=256):
    """Any gate, then up and down, each with a bias."""
    shapes = [(experts * ffn, HIDDEN)] * (len(types) - 1) + [(experts * HIDDEN, ffn)]
    stacks = [random_matrix(name, shape, seed) for seed, (name, shape) in enumerate(zip(types, shapes, strict=True))]
    rng = np.random.default_rng(0)
    return [replace(stack, bias=rng.normal(0, 0.1, stack.shape[0]).astype(np.float32)) for stack in stacks]


def choices(tokens, experts):
    return mx.array(np.random.default_rng(0).integers(experts, size=(tokens, 2)))


@pytest.mark.parametrize(
    ("types", "ffn"), [(BULK_TYPES, 512), (("Q4_K", "Q4_K", "Q8_0"), 96), (("Q8_0", "Q6_K"), 256)], ids=str
)
def test_any_mix_of_types_is_right(types, ffn):
    stacks = stacks_of(types, 5, ffn)
    x = normal(40, HIDDEN)
    found = CpuBackend().experts(stacks, 5, "silu")(x, choices(40, 5))
    assert worst_error(found, ReferenceBackend().experts(stacks, 5, "silu")(x, choices(40, 5))) < accuracy.INT8_LIMIT


def test_a_result_is_the_same_in_a_group_of_one_and_of_hundreds():
    experts = CpuBackend().experts(stacks_of(BULK_TYPES, 5), 5, "silu")
    x = normal(200, HIDDEN)
    chosen = np.zeros((200, 2), np.int32)
    crowded = experts(x, mx.array(chosen))
    chosen[:-1] = 1
    alone = experts(x, mx.array(chosen))
    assert mx.array_equal(alone[-1], crowded[-1])


@pytest.mark.parametrize(("count", "uses_bulk_kernel"), [(5, True), (32, False)])
def test_only_experts_that_get_many_tokens_use_the_bulk_kernel(count, uses_bulk_kernel):
    """The two kernels round differently, and a call of six tokens always gets the short one."""
    experts = CpuBackend().experts(stacks_of(BULK_TYPES, count), count, "silu")
    x = normal(40, HIDDEN)
    chosen = choices(40, count)
    is_rounded_alike = mx.array_equal(experts(x, chosen)[:6], experts(x[:6], chosen[:6])).item()
    assert is_rounded_alike != uses_bulk_kernel
