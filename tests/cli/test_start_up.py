"""What a new process imports in order to reply, and the limits that it can start under."""

import pytest

from ..helpers.builders import python
from ..helpers.tiny_models import write_tiny

LIMITED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))
path = sys.argv[1]
"""
GENERATE = """
from kopitiam_mlx.cli import main
assert main(["generate", path, "hello", "-n", "1", "--backend", sys.argv[2]]) == 0
print("\\nimported:", sorted({"mlx_lm", "transformers", "huggingface_hub"} & sys.modules.keys()))
"""
THEN_MLX_LM = """
import kopitiam_mlx as km
from kopitiam_mlx.models import load_for_engine
load_for_engine(path, backend="mlx")
cache_module = sys.modules["mlx_lm.models.cache"]
from mlx_lm.generate import stream_generate
import mlx_lm
assert mlx_lm.models.cache is cache_module
assert not hasattr(mlx_lm.models, "no_such_model")
assert isinstance(mlx_lm.generate(*km.load(path, backend="mlx"), "hello", max_tokens=1), str)
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_generate_needs_neither_transformers_nor_many_open_files(tmp_path, backend_name):
    finished = python("-c", LIMITED + GENERATE, write_tiny(tmp_path, "llama"), backend_name, input="")
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.endswith("imported: []\n")


def test_all_of_mlx_lm_can_be_imported_after_its_models_under_a_low_limit_on_open_files(tmp_path):
    finished = python("-c", LIMITED + THEN_MLX_LM, write_tiny(tmp_path, "llama"))
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout == "(1024, 1024)\n"
