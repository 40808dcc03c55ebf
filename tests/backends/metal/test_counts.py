import sys

import mlx.core as mx
import pytest

from bench import dispatch_counts, metal_counts
from kopitiam_mlx.backends.metal import candidates
from kopitiam_mlx.backends.mlx.packed import PackedMatrix
from kopitiam_mlx.backends.mlx.stage import Stage
from kopitiam_mlx.formats.synthetic import random_matrix

from ...helpers import metal_dispatches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator runs on Linux")


def test_the_targets_are_met_and_the_report_has_these_counts():
    counts = metal_counts.measure()
    assert not list(metal_counts.misses(counts))
    step_counts = dispatch_counts.measure()
    assert not list(dispatch_counts.misses(step_counts))
    assert metal_counts.page_with(counts, step_counts) == metal_counts.PAGE.read_text()
    counts["Q4_K"][8] = counts["MLX"][8]._replace(bytes=counts["MLX"][8].bytes + 1)
    assert len(list(metal_counts.misses(counts))) == 1


def test_a_token_with_over_half_of_mlx_lms_dispatches_misses_its_target():
    counts = dispatch_counts.Dispatches(layers=2, ours=21, theirs=41, ours_with_drafts=0, theirs_with_drafts=0)
    assert len(list(dispatch_counts.misses({"Qwen3.5": counts}))) == 1


@pytest.mark.parametrize(
    ("view", "copies"),
    [
        (lambda x: x[1:], 0),
        (lambda x: x[:, 1:], 1),
        (lambda x: x.T.flatten(), 1),
        (lambda x: mx.concatenate([x, x]), 1),
    ],
    ids=["whole rows", "parts of rows", "a reshaped transpose", "two parts"],
)
def test_a_copy_before_a_kernel_is_counted(view, copies):
    def build():
        kernel = mx.fast.metal_kernel("empty", ["x"], ["y"], "")
        x = view(mx.array([[1.0, 2.0, 3.0]] * 3))
        one_thread = (1, 1, 1)
        return kernel(
            inputs=[x], output_shapes=[(1,)], output_dtypes=[x.dtype], grid=one_thread, threadgroup=one_thread
        )

    assert metal_dispatches.hidden_copies(build) == copies


def test_the_kernels_counted_are_our_first_choices():
    stage = Stage((PackedMatrix(random_matrix("Q6_K", (8, 256))),), None, None, None)
    assert {n: candidates.untimed_order(stage, n)[0].name for n in metal_counts.KERNELS} == metal_counts.KERNELS


def test_one_threadgroup_stands_for_all():
    shape = (512, 512)
    kernels = {2: "matvec", 8: "tile", 64: "gemm"}
    assert metal_counts.ours("Q4_K", *shape, kernels) == metal_counts.ours("Q4_K", *shape, kernels, sampling=False)
    for tokens in kernels:
        assert metal_counts.mlxs(tokens, *shape) == metal_counts.mlxs(tokens, *shape, sampling=False)


def test_mlxs_count_at_eight_tokens_is_what_its_source_says():
    """For each 128 columns of 32 rows, a lane reads x in 4 loads of 16 bytes, and 4 x (16 bytes, a scale, a bias)."""
    lanes = 3 * 512 * 512 // 128
    counts = metal_counts.mlxs(8, 512, 512)
    assert counts.bytes + counts.hidden_bytes == 144 * lanes + 3 * 8 * 512 * 2
