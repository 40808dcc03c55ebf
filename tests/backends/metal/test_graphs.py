"""What a Mac is given to run: how many dispatches, and how much memory they hold at once."""

import math

import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.backends.metal import MetalBackend, candidates, choice
from kopitiam_mlx.backends.metal.fusing.contest import FusionContest
from kopitiam_mlx.backends.mlx import slabs
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.support import host

from ...helpers import macs, metal_simulator
from ...helpers import metal_graphs as graphs
from ...helpers.builders import normal, random_block
from ...helpers.tiny_models import write_tiny

KERNEL = "CustomKernel"
PRODUCT = "QuantizedMatmul"
FUSED = "Compiled"


@pytest.fixture(autouse=True)
def _on_a_mac(monkeypatch):
    monkeypatch.setattr(host, "current", host.current if host.current.metal else macs.M1())


def dispatches(function, *arguments):
    """The names of the call's dispatches, sorted. Any eval or copy to the host would raise."""
    mx.eval(arguments)
    return sorted(graphs.with_real_launches(lambda: graphs.dispatches(function(*arguments))))


@pytest.mark.parametrize(("name", "tokens"), [("matvec", 1), ("matvec", 4), ("tile", 8), ("tile", 32), ("gemm", 300)])
def test_our_block_is_two_dispatches(name, tokens):
    block = km.GatedMLP(random_block(), MetalBackend(name))
    x = normal(1, tokens, 64, dtype=mx.float16)
    assert dispatches(block, x) == [KERNEL] * 2
    assert dispatches(mx.compile(lambda x: block(x)), x) == [KERNEL] * 2


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("types", ["Q4_0", "Q4_K", "Q8_0", "MXFP4", "dense"])
def test_stock16_is_the_one_operation_that_mlx_lm_runs(types, dtype):
    stored = {mx.float16: "F16", mx.bfloat16: "BF16"}[dtype] if types == "dense" else types
    linear = MetalBackend("stock16").linear(random_matrix(stored, (64, 256)))
    assert dispatches(linear, normal(1, 1, 256, dtype=dtype)) == ["Matmul" if types == "dense" else PRODUCT]


def test_the_guard_against_overflow_is_only_where_float16_follows_a_wider_dtype():
    block = km.GatedMLP(random_block("Q4_0"), MetalBackend("stock16"))
    assert dispatches(block, normal(1, 64, dtype=mx.bfloat16)) == [FUSED, *[PRODUCT] * 3]
    guard = ["Abs", "Max", FUSED, FUSED]
    assert dispatches(block, normal(1, 64, dtype=mx.float16)) == sorted([FUSED, *[PRODUCT] * 3, *guard])


@pytest.mark.parametrize("order", [candidates.fitting, candidates.untimed_order])
@pytest.mark.parametrize(("variant", "quant"), [("llama", "Q4_1"), ("qwen2", "Q4_1"), ("qwen3moe", "Q8_0")])
def test_even_unfused_a_token_takes_no_more_dispatches_than_in_mlx_lm(tmp_path, monkeypatch, variant, quant, order):
    monkeypatch.setattr(FusionContest, "names", ["plain"])

    def counts():
        ours, theirs = graphs.ours_and_mlx_lms(write_tiny(tmp_path, variant, quant, {"rope.scaling.type": "none"}))
        yield graphs.our_decode_step(ours).gpu_dispatches()
        # The runner gives logits in float32, as a sampler takes them.
        yield graphs.mlx_lms_decode_step(theirs).gpu_dispatches() + 1

    with graphs.untimed(order):
        ours, theirs = graphs.with_real_launches(lambda: list(counts()))
    assert 20 < ours <= theirs


def test_experts_are_two_dispatches_for_a_token_and_sorted_for_a_prompt():
    stacks = [random_matrix("Q4_0", (8 * 64, 64), seed) for seed in range(3)]
    with graphs.untimed(candidates.fitting):
        experts = MetalBackend().experts(stacks, 8, "silu")
        assert dispatches(experts, normal(1, 64), mx.array([[5, 2]], mx.uint32)) == [KERNEL] * 2
        prompt = dispatches(experts, normal(40, 64), mx.arange(80, dtype=mx.uint32).reshape(40, 2) % 8)
        assert prompt.count(KERNEL) == 2
        assert prompt.count("ArgSort") == 2
        assert [name for key, name in choice.chooser.choices.items() if "band 256" in key] == ["gemm"] * 2


def most_live_slab_bytes(block, x):
    """The peak of the slabs' memory, by the rule in MLX's transforms.cpp and metal/device.cpp.

    On the chips that queue the most, a batch ends after 50 operations or 50 Mi elements named. What it names is held
    until it has run, and MLX goes on queueing until more than ten are waiting.
    Views name their whole buffer, and count once.
    """
    buffer_of = {}
    elements = {}
    slab_bytes = {}
    batches = [set()]
    operations = 0
    for record in metal_simulator.exported(block, x):
        arrays = *record["inputs"], record["outputs"][0]
        elements |= {name: math.prod(shape) for name, shape, _ in arrays}
        names = [buffer_of.get(name, name) for name, *_ in arrays]
        if record["name"] in graphs.VIEWS:
            buffer_of[names[-1]] = names[0]
            continue
        if record["name"] == KERNEL:
            slab_bytes[names[-1]] = elements[names[-1]] * arrays[-1][2].size
        batches[-1].update(names)
        operations += 1
        if operations > 50 or sum(map(elements.get, batches[-1])) >> 20 > 50:
            batches.append(set())
            operations = 0
    waiting = (set().union(*batches[start : start + 11]) for start in range(len(batches)))
    return max(sum(slab_bytes.get(name, 0) for name in names) for names in waiting)


def test_slabs_that_metal_holds_at_once_are_bounded(monkeypatch):
    block = km.GatedMLP(random_block("IQ4_NL", 4096, 14336), MetalBackend("dequant"))
    x = normal(40, 4096)

    def live():
        macs.forget_kernels()
        return most_live_slab_bytes(block, x)

    assert 8 * slabs.SLAB_BYTES < live() <= slabs.MOST_LIVE_BYTES - slabs._ballast().nbytes
    monkeypatch.setattr(slabs, "_ballast", lambda: mx.zeros((1,), mx.uint8))
    assert live() > 2 * slabs.MOST_LIVE_BYTES


def test_slabs_of_experts_stay_within_the_same_bound(monkeypatch):
    stacks = [random_matrix("IQ4_NL", (128 * 1024, 1024))] * 3
    experts = MetalBackend("dequant").experts(stacks, 128, "silu")
    chosen = mx.arange(1024, dtype=mx.uint32).reshape(-1, 2) % 128

    def live():
        macs.forget_kernels()
        return most_live_slab_bytes(lambda x: experts(x, chosen), normal(512, 1024))

    assert slabs.STACK_SLAB_BYTES <= live() <= slabs.MOST_LIVE_BYTES - slabs._ballast().nbytes
    monkeypatch.setattr(slabs, "_command_buffers_for_each", lambda slab_bytes: 1)
    assert live() > slabs.MOST_LIVE_BYTES


def test_slabs_that_the_mlx_backend_holds_at_once_are_bounded():
    linear = get_backend("mlx").linear(random_matrix("Q6_K", (32768, 4096)))
    x = normal(1, 4096)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(linear(x))
    assert mx.get_peak_memory() - before < slabs.MOST_LIVE_BYTES  # The whole matrix is twice that.
