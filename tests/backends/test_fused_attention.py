"""One sequence's attention is given to MLX in the forms that its fused kernels take."""

import mlx.core as mx
import numpy as np
import pytest

from kopitiam_mlx.backends.mlx.attention import MlxAttention
from kopitiam_mlx.graph.interpreter import attend
from kopitiam_mlx.graph.nodes import Attention
from kopitiam_mlx.support import host

from ..helpers import macs
from ..helpers.builders import normal, worst_error

PAST = 21


def seen_by(setting, position):
    window = setting.window or position + 1
    count = position % window + 1 if setting.is_chunked else window
    return slice(position + 1 - count, position + 1)


@pytest.mark.parametrize(
    ("setting", "heads", "count", "runs"),
    [
        (Attention(0.1), 8, 4, [4]),
        (Attention(0.1), 8, 7, [4, 3]),
        (Attention(0.1), 8, 9, [9]),
        (Attention(0.1), 4, 8, [8]),
        (Attention(0.1, window=6, sinks=np.arange(16.0) / 8), 16, 5, [2, 2, 1]),
        (Attention(0.1, window=12, is_chunked=True), 2, 20, [3, 12, 5]),
    ],
)
def test_queries_go_in_runs_that_need_no_array_mask(monkeypatch, setting, heads, count, runs):
    monkeypatch.setattr(host, "current", macs.M1())
    attention = mx.fast.scaled_dot_product_attention
    found_runs = []

    def recorded(queries, *arrays, **options):
        assert not isinstance(options["mask"], mx.array)
        found_runs.append(queries.shape[2])
        return attention(queries, *arrays, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", recorded)
    queries = normal(1, heads, count, 64)
    keys, values = (normal(1, 1, PAST + count, 64, seed=seed) for seed in (1, 2))
    found = MlxAttention(setting, mx.float32).attend(queries, keys, values, PAST)
    assert found_runs == runs

    for token in range(count):
        seen = seen_by(setting, PAST + token)
        arrays = queries[:, :, token : token + 1], keys[:, :, seen], values[:, :, seen]
        wanted = attend(setting, *(np.array(array, np.float64) for array in arrays))
        assert worst_error(found[0, :, token], wanted[0, :, 0]) < 1e-5
