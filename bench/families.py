"""Each family beside llama.cpp, as a few layers of realistic width. Needs torch, as `make oracles` does."""

import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from kopitiam_mlx.bench.report import figures
from kopitiam_mlx.bench.report.records import read_report
from tests.helpers.oracle_recipes import RECIPES

PREAMBLE = """# Each family against llama.cpp

Each is its [oracle's recipe](../tests/helpers/oracle_recipes.py) at a width of 1,024 with real head sizes,
converted and quantized to Q4_K_M by llama.cpp (gpt-oss has MXFP4 experts). They have 2 to 7 layers and a tiny
vocabulary, so this shows each kind of layer and not a real model's tokens a second. It also flatters our prefill, which
skips the last layer's queries and attention: in a deep model they are a far smaller part. The method is
`bench --whole-model`'s, and a figure is the speed-up over the fastest of llama.cpp's settings, with its 95% interval.

"""
COLUMNS = ["Architecture", "Prompt of 512", "Generation after it"]
# These recipes are left out, since another report or row covers their layers.
COVERED = (
    "llama",
    "qwen2",
    "qwen35",
    "qwen3moe",
    "phi3",
    "qwen2.yarn",
    "gemma3.irregular",
    "deepseek2.lite",
    "deepseek2.glm",
    "llama.rotated",
    "qwen35.rotated",
    "k2-horizon",  # transformers can't make K2 Horizon.
    "k2-horizon.experts",
)
# Every recipe gets these settings.
EVERYWHERE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 4}
# These replace a recipe's own settings, where it has them.
WIDER = {
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar", "qk_nope_head_dim", "v_head_dim", "ssm_state_size"), 128),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "sliding_window"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 512),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_latent_size", "kv_lora_rank"), 512),
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts", "linear_num_value_heads"), 16),
    **dict.fromkeys(("global_head_dim", "hidden_size_per_layer_input"), 256),
    **dict.fromkeys(("qk_rope_head_dim", "mamba_head_dim", "mamba_d_head"), 64),
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads"), 32),
    **dict.fromkeys(("block_ff_dim", "intermediate_size_mlp"), 3072),
    **dict.fromkeys(("attention_chunk_size", "floor_scale"), 8192),
    "linear_num_key_heads": 8,
    "q_lora_rank": 768,
}
MROPE_SECTIONS = {"qwen35moe": [11, 11, 10], "qwen3vl": [24, 20, 20]}


def widened(name):
    """The oracle's recipe at a realistic width, without the features that llama.cpp lacks."""
    recipe = RECIPES[name]
    settings = recipe.settings | EVERYWHERE | {key: size for key, size in WIDER.items() if recipe.settings.get(key)}
    if "num_local_experts" in settings:
        settings["intermediate_size"] = 1024
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if name in MROPE_SECTIONS:
        settings["rope_parameters"] = settings["rope_parameters"] | {"mrope_section": MROPE_SECTIONS[name]}
    if name in ("olmo2", "qwen2moe"):  # llama.cpp wants an output matrix.
        settings["tie_word_embeddings"] = False
    if name == "gpt-oss":  # llama.cpp always truncates.
        settings["rope_parameters"] = settings["rope_parameters"] | {"truncate": True}
    if name == "phi3.window":
        settings["sliding_window"] = None  # llama.cpp has none.
    return recipe._replace(settings=settings, written=None)


def write(name, folder):
    """Convert and quantize a random model of the widened recipe, and return its path."""
    import torch

    from tests.helpers import remake_oracle as remake

    remake.find_converter()
    from tests.helpers.real_models import quantize

    recipe = widened(name)
    unquantized = folder / "F16.gguf"
    with torch.no_grad():
        torch.manual_seed(0)
        remake.convert(remake.random_model(recipe), recipe, unquantized)
    path = folder / f"{name}.gguf"
    quantize(unquantized, path, "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")
    return path


def _cell(line):
    if line.speedup:
        return "{:.2f}x ({:.2f} to {:.2f})".format(*line.speedup)
    return "unsettled" if line.is_unsettled else "no correct pair"


def _speedup_cells(path, folder):
    report = folder / "report.json"
    arguments = [path, "--whole-model", "--no-quality", "--budget", "0.5", "--json", report, "--force"]
    subprocess.run([sys.executable, "-m", "kopitiam_mlx.bench", *arguments], check=False, stdout=subprocess.DEVNULL)
    (workload,) = read_report(str(report)).workloads
    return [_cell(line) for line in figures.lines(workload) if line.entrant.name == "cpu"]


def measure(names=()):
    """Yield a row of reports/families.md for each of the named recipes, or for all that aren't covered elsewhere."""
    names = names or [name for name in RECIPES if name not in COVERED]
    # llama.cpp's converter brings its own version of `gguf`, so it runs in a process of its own.
    converter = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            path = converter.submit(write, name, Path(folder)).result()
            yield [f"`{name.removesuffix('.window')}`", *_speedup_cells(path, Path(folder))]


if __name__ == "__main__":
    for row in measure(sys.argv[1:]):
        print(*row, sep=" | ", flush=True)
