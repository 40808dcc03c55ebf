import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.bench.measure import block_run
from kopitiam_mlx.bench.workloads.presets import DEFAULT_PRESET, PRESETS
from kopitiam_mlx.bench.workloads.synthetic import block_tensors, write_gguf


@pytest.fixture
def contender(tmp_path):
    """Makes one of the harness's contenders for a synthetic file, or skips with the reason."""

    def make(name, quant):
        shape = PRESETS[DEFAULT_PRESET]
        weights = km.load_weights(
            write_gguf(tmp_path / "m.gguf", "llama", block_tensors(shape.hidden, shape.ffn, quant))
        )
        found = block_run.available([name], weights, mx.float32)[name]
        return pytest.skip(found) if isinstance(found, str) else found

    return make
