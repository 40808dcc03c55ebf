"""The simulator catches what it claims to, and runs MLX's own kernels to MLX's results."""

import sys

import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends.metal import MetalBackend

from ...helpers.builders import assert_right, normal, random_block, worst_error
from ...helpers.metal_simulator import Counter, KernelFault, Simulator, Target, mlx_kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator runs on Linux")

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
COPY = "y[i] = x[i];"
# The body, the header, and what the simulator must say.
FAULTS = {
    "constant to device": ("const device float* p = few; y[i] = p[0];", "", "changes address space|cannot initialize"),
    "cast between spaces": ("y[i] = ((const device float*)few)[0];", "", "between address spaces|address space"),
    "device pointer with no space": ("const float* p = x; y[i] = p[0];", "", "address space|cannot initialize"),
    "thread pointer with no space": ("float a[1] = {1}; float* p = a; y[i] = p[0];", "", "no address space"),
    "reference in a header": (COPY, "void set(float& v) { v = 1; }", "no address space"),
    "program-scope data": ("y[i] = table[i % 2];", "static const float table[2] = {1, 2};", "program-scope"),
    "static local": ("static float kept = 1; y[i] = kept;", "", "static variable"),
    "double in a header": (COPY, "float wide(float v) { double d = v; return d; }", "double"),
    "lambda in a header": (COPY, "template <typename T> T f(T v) { return [=] { return v; }(); }", "lambda"),
    "goto": ("goto end; end: y[i] = 0;", "", "goto"),
    "C++17": ("if constexpr (true) y[i] = 0;", "", r"before C\+\+17"),
    "the C++ library": ("y[i] = std::abs(x[i]);", "", "std"),
    "mixed min": ("y[i] = min(1, i);", "", "no matching function"),
    "implicit bfloat": ("bfloat b = x[i]; y[i] = float(b);", "", "conversion to bfloat"),
    "vector cast": ("int4 whole = 1; y[i] = ((float4)whole).x;", "", "vector cast"),
    "not ASCII": (f"{COPY} // é", "", "ASCII"),
    "a prelude's function": (COPY, "float ceildiv(float v) { return v; }", "redefinition of 'ceildiv'"),
    "a prelude's type": (COPY, "struct Limits {};", "redefinition of 'Limits'"),
    "a prelude's macro": (COPY, "#define MLX_MTL_PRAGMA_UNROLL", "redefined"),
    "read past the end": ("y[i] = x[i + 1];", "", "out of bounds"),
    "read before the start": ("y[i] = x[int(i) - 1];", "", "out of bounds"),
    "write past the end": (f"{COPY} y[i + 1] = 0;", "", "out of bounds"),
    "thread array": ("float a[4] = {0}; y[i] = a[i % 5];", "", "out of bounds"),
    "threadgroup array": (
        "threadgroup float t[63]; threadgroup float* p = t; p[i] = 0; y[i] = 0;",
        "",
        "out of bounds",
    ),
    "misaligned vector": ("float4 v = *(const device float4*)(x + 2); y[i] = v.x;", "", "misaligned"),
    "wide shift": ("y[i] = float(1u << i);", "", "shift"),
    "missing barrier": (
        "threadgroup float t[64]; t[i] = x[i]; y[i] = t[63 - i];",
        "",
        "order of the threads|unwritten",
    ),
    "barrier without its flag": (
        "threadgroup float t[64]; t[i] = x[i]; threadgroup_barrier(mem_flags::mem_none); y[i] = t[0];",
        "",
        "doesn't order",
    ),
    "early return": (f"{COPY} if (i > 9) return; {BARRIER}", "", "not reached by every thread"),
    "two barriers": (f"{COPY} if (i < 32) {BARRIER}\n else {BARRIER}", "", "not reached by every thread"),
    "divergent simd_sum": ("if (i % 2) y[i] = simd_sum(x[i]);\n else y[i] = simd_sum(1.0f);", "", "diverge"),
    "shuffle from nowhere": ("y[i] = metal::simd_shuffle(x[i], 32);", "", "inactive lane"),
    "too much threadgroup memory": ("threadgroup float t[8193]; t[i] = 0; y[i] = t[i];", "", "32 KiB"),
    "unwritten output": (f"if (i != 7) {COPY}", "", "unwritten"),
    "racing writes": (f"{COPY} y[0] = x[i];", "", "order of the threads"),
}


def launch(body, header="", threads=64, simulator=None):
    kernel = (simulator or Simulator()).metal_kernel(
        "seeded", ["x", "few"], ["y"], f"const uint i = thread_position_in_grid.x;\n{body}", f"{header}\n"
    )
    inputs = [mx.arange(threads, dtype=mx.float32), mx.ones(4)]
    return kernel(
        inputs=inputs,
        grid=(threads, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[(threads,)],
        output_dtypes=[mx.float32],
    )[0]


def test_a_sound_kernel_runs():
    result = launch(f"threadgroup float t[64]; t[i] = x[i]; {BARRIER} y[i] = t[63 - i] + simd_sum(few[0]);")
    assert result.tolist() == [63 - index + 32 for index in range(64)]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_seeded_fault_is_caught(fault):
    body, header, message = FAULTS[fault]
    with pytest.raises(KernelFault, match=message):
        launch(body, header)


def test_too_many_threads_are_caught():
    with pytest.raises(KernelFault, match="256 threads"):
        launch(COPY, threads=288)


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize("tokens", [2, 7, 19], ids=["qmv_fast", "qmv_mma", "qmm_t"])
def test_mlxs_own_kernels_agree_with_quantized_matmul(tokens, bits):
    x = normal(tokens, 512)
    weights = mx.quantize(normal(64, 512, seed=1), 32, bits)
    result = mlx_kernels.quantized_matmul(Simulator(strict=False), x, *weights, bits)
    assert worst_error(result, mx.quantized_matmul(x, *weights, group_size=32, bits=bits)) < 1e-5


def test_each_read_and_write_of_a_device_buffer_is_counted():
    body = """threadgroup float t[64]; t[i] = x[i] + x[i] + few[0];
        const float4 wide = *(const device float4*)(x + 4); if (i % 2) y[i] = wide.x + t[i];"""
    counter = Counter()
    launch(body, simulator=counter)
    assert counter.launches[0].traffic == {"x": (24 * 64, 0), "y": (0, 4 * 32)}
    assert counter.launches[0].threadgroup_bytes == 4 * 64


@pytest.mark.arm
@pytest.mark.parametrize(("candidate", "tokens"), [("matvec", 1), ("tile", 9), ("gemm", 33), ("dequant16", 33)])
def test_the_simulator_runs_on_arm_linux(simulator, candidate, tokens):
    simulator.target = Target("aarch64", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"))
    block = km.GatedMLP(random_block(("IQ4_NL", "F16", "Q5_1")), MetalBackend(candidate))
    assert_right(block, normal(tokens, 64, dtype=mx.bfloat16))
