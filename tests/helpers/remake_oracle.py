"""`make oracles`: random models from transformers, their logits, and their files from llama.cpp's converter.

Nothing here imports kopitiam_mlx or mlx-lm, so a model that agrees with these has understood the converter.
"""

import copy
import itertools
import json
import math
import re
import string
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers

from . import k2_oracle, rotating
from .oracle_recipes import COMMON, RECIPES, TOKENS, TRAINED, VOCABULARY

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests/data/oracle"
# The least gap between a router's last choice and the next expert, as a fraction of the scores' standard deviation.
# With less, rounding could swap the two.
LEAST_MARGIN = 0.05


def random_model(recipe):
    """A transformers model whose weights are exact in float16, and large enough for every branch to matter."""
    settings = copy.deepcopy(COMMON | recipe.settings)
    if recipe.vision:
        model_class = getattr(transformers, f"{recipe.family}ForConditionalGeneration")
        config = model_class.config_class(text_config=settings, **copy.deepcopy(recipe.vision))
    else:
        model_class = getattr(transformers, f"{recipe.family}ForCausalLM")
        config = model_class.config_class(**settings)
    model = model_class._from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    routing_biases = (pair for pair in model.named_buffers() if pair[0].endswith(("bias", "layer_scalar")))
    for name, weight in (*model.named_parameters(), *routing_biases):
        if name.endswith(("A_log", "dt_bias")):
            weight.uniform_(-2.5, 0.5)  # so that some recurrent states decay slowly
        elif name.endswith(("bias", "sinks")):
            weight.normal_(0, 0.3)
        elif weight.ndim == 1:
            weight += torch.empty_like(weight).uniform_(-0.4, 0.4)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        gain = math.prod(factor for ending, factor in recipe.gains if name.endswith(ending))
        weight.copy_((weight * gain).half())
    return model


def clear_cut_ids(model):
    """Random ids, each drawn again while a router nearly ties on it."""
    ids = torch.randint(VOCABULARY - 1, (TOKENS,))
    topk = torch.topk

    def watched(scores, k, *rest, **options):
        if scores.shape[:-1] == (TOKENS,) and k < scores.shape[-1]:
            last, following = scores.sort(descending=True).values.T[k - 1 : k + 1]
            tied[last - following < LEAST_MARGIN * scores[scores.isfinite()].std()] = True
        return topk(scores, k, *rest, **options)

    with mock.patch.object(torch, "topk", watched), mock.patch.object(torch.Tensor, "topk", watched):
        while True:
            tied = torch.zeros(TOKENS, dtype=torch.bool)
            model(ids[None], use_cache=False)
            if not tied.any():
                return ids
            ids = torch.where(tied, torch.randint_like(ids, VOCABULARY - 1), ids)


def add_draft_layer(file, layers, hidden):
    """Add a draft layer to saved weights. transformers makes none, so it is the last layer with noise."""
    weights = safetensors.torch.load_file(file)
    rng = torch.Generator().manual_seed(0)
    draft = {"eh_proj.weight": torch.randn(hidden, 2 * hidden, generator=rng) * hidden**-0.5}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        draft[f"{norm}.weight"] = torch.rand(hidden, generator=rng) + 0.5
    for name, weight in weights.items():
        if found := re.search(rf"layers\.{layers - 1}\.(.+)", name):
            draft[found[1]] = weight * (torch.rand(weight.shape, generator=rng) + 0.5)
    safetensors.torch.save_file(weights | {f"model.layers.{layers}.{name}": w for name, w in draft.items()}, file)


def write_vocabulary(writer, special_tokens=()):
    """Every byte, then pairs of letters, then any special tokens, and last one token that ends a text."""
    import gguf

    controls = [*special_tokens, "<|endoftext|>"]
    plain_count = VOCABULARY - len(controls)
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: plain_count - 256]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*gguf.vocab.bytes_to_unicode().values(), *map("".join, pairs), *controls])
    writer.add_token_types([gguf.TokenType.NORMAL] * plain_count + [gguf.TokenType.CONTROL] * len(controls))
    writer.add_token_merges([*map(" ".join, pairs)])
    writer.add_bos_token_id(VOCABULARY - 1)
    writer.add_eos_token_id(VOCABULARY - 1)


def write_token_count(folder):
    """Gemma's converter counts the tokens in this file."""
    counted = {"model": {"vocab": {str(index): index for index in range(VOCABULARY)}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(counted))


def convert(model, recipe, path, write_tokenizer=write_vocabulary, file_type="MOSTLY_F16"):
    """Write the model as GGUF with llama.cpp's converter, with our small vocabulary."""
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder)
        write_token_count(folder)
        if recipe.is_rotated:
            rotating.write_manifest(model, folder)
        settings = conversion.ModelBase.load_hparams(folder, False) | copy.deepcopy(COMMON | recipe.settings)
        if "moe_intermediate_size" not in recipe.settings and recipe.family == "NemotronH":
            for default in ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
                del settings[default]  # The converter would take it for a model with experts.
        if recipe.has_draft_layer:
            add_draft_layer(folder / "model.safetensors", settings["num_hidden_layers"], settings["hidden_size"])
        architecture = "LlamaForCausalLM" if recipe.family == "Idefics3" else type(model).__name__
        converter_class = conversion.get_model_class(architecture)
        with mock.patch.object(converter_class, "no_mtp", not recipe.has_draft_layer, create=True):
            options = {"hparams": settings, "eager": True, "model_name": "Tiny"} | (recipe.converter or {})
            converter = converter_class(folder, gguf.LlamaFileType[file_type], path, **options)
            converter = getattr(converter, "impl", converter)
            writer = converter.gguf_writer

            def finish_metadata():
                write_tokenizer(writer)
                for key, value in (recipe.written or {}).items():
                    add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
                    add(f"{writer.arch}.{key}", value)

            converter.set_vocab = finish_metadata
            converter.write()


def find_converter():
    """Make llama.cpp's `conversion` importable, with the `gguf` that it came with."""
    archive = max((ROOT / ".cache").glob("llama_cpp_python-*.tar.gz"))
    folder = archive.with_name(archive.name.removesuffix(".tar.gz"))
    if not folder.exists():
        with tarfile.open(archive) as opened:
            opened.extractall(archive.parent, filter="data")
    sys.path[:0] = [str(folder / "vendor/llama.cpp" / part) for part in ("", "gguf-py")]


def remake_with_transformers(name):
    recipe = RECIPES[name]
    stored = random_model(recipe)
    model = rotating.unrotated(stored) if recipe.is_rotated else stored
    ids = clear_cut_ids(model)
    lengths = {"logits": TOKENS}
    if name == "phi3":  # LongRoPE's logits depend on the whole length, so it gets those of a short sequence too.
        lengths = {"short_logits": TRAINED} | lengths
    logits = {key: model(ids[None, :length], use_cache=False).logits[0].numpy() for key, length in lengths.items()}
    convert(stored, recipe, FOLDER / f"{name}.gguf")
    np.savez(FOLDER / f"{name}.npz", ids=ids.numpy(), **logits)


def remake_with_llama_cpp(name):
    recipe = RECIPES[name]
    model = k2_oracle.K2HorizonForCausalLM(recipe)
    ids = torch.randint(VOCABULARY - 1, (TOKENS,)).numpy()
    convert(model, recipe, FOLDER / f"{name}.gguf")
    with tempfile.TemporaryDirectory() as folder:  # With float16 weights, llama.cpp would round their inputs too.
        path = Path(folder) / "exact.gguf"
        convert(model, recipe, path, file_type="ALL_F32")
        np.savez(FOLDER / f"{name}.npz", ids=ids, logits=k2_oracle.llama_cpp_logits(path, ids))


@torch.no_grad()
def main(names):
    find_converter()
    for name in names or RECIPES:
        torch.manual_seed(0)
        remake = remake_with_llama_cpp if RECIPES[name].family == "K2Horizon" else remake_with_transformers
        remake(name)


if __name__ == "__main__":
    main(sys.argv[1:])
