import pytest

from kopitiam_mlx.formats.types import FORMATS


@pytest.mark.parametrize("name", ["cpu", "mlx", "llama.cpp:pack"])
@pytest.mark.parametrize("quant", FORMATS)
def test_loading_a_block(benchmark, contender, quant, name):
    entrant = contender(name, quant)
    benchmark.group = f"load {quant}"
    benchmark.extra_info["file_bytes"] = entrant.weights.nbytes
    assert benchmark.pedantic(entrant.load, rounds=5, warmup_rounds=1) is not None
