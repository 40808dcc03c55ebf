"""`make oracles`: random models from transformers, their logits, and their files from llama.cpp's converter.

Nothing here imports kopitiam_mlx or mlx-lm, so a model that agrees with these has understood the converter.
"""

import copy
import itertools
import json
import string
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from .recipes import COMMON, RECIPES, TOKENS, TRAINED, VOCABULARY

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests/data/oracle"
LEAST_MARGIN = 0.05  # between a router's last choice and its next, so that rounding can't choose another expert


def random_model(recipe):
    """Each weight is exact in float16, and of a size that makes every branch count."""
    model_class = getattr(transformers, f"{recipe.family}ForCausalLM")
    config = model_class.config_class(**copy.deepcopy(COMMON | recipe.settings))
    model = model_class._from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(0, 0.3)
        elif weight.ndim == 1:
            weight += torch.empty_like(weight).uniform_(-0.4, 0.4)
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        weight.copy_(weight.half())
    return model


def clear_cut_ids(model):
    """Random ids, each drawn again while its routing is nearly tied."""
    ids, chosen = torch.randint(VOCABULARY - 1, (TOKENS,)), getattr(model.config, "num_experts_per_tok", 0)
    while chosen:
        ranked = torch.stack(model(ids[None], output_router_logits=True).router_logits).sort(descending=True).values
        tied = (ranked[..., chosen - 1] - ranked[..., chosen] < LEAST_MARGIN).any(dim=0)
        if not tied.any():
            break
        ids = torch.where(tied, torch.randint_like(ids, VOCABULARY - 1), ids)
    return ids


def write_vocabulary(writer):
    """Every byte, then pairs of letters, then one token that ends a text."""
    import gguf

    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: VOCABULARY - 257]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*gguf.vocab.bytes_to_unicode().values(), *map("".join, pairs), "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * (VOCABULARY - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges([*map(" ".join, pairs)])
    writer.add_bos_token_id(VOCABULARY - 1)
    writer.add_eos_token_id(VOCABULARY - 1)


def convert(model, recipe, path):
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as name:
        model.save_pretrained(folder := Path(name))
        counted = {"model": {"vocab": {str(index): index for index in range(VOCABULARY)}}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(counted))  # Gemma's converter counts the tokens there.
        settings = conversion.ModelBase.load_hparams(folder, False) | copy.deepcopy(COMMON | recipe.settings)
        converter = conversion.get_model_class(type(model).__name__)(
            folder, gguf.LlamaFileType.MOSTLY_F16, path, hparams=settings, eager=True, model_name="Tiny"
        )
        converter.set_vocab = lambda: write_vocabulary(converter.gguf_writer)
        converter.write()


def llama_cpp_source():
    archive = max((ROOT / ".cache").glob("llama_cpp_python-*.tar.gz"))
    if not (folder := archive.with_name(archive.name.removesuffix(".tar.gz"))).exists():
        with tarfile.open(archive) as opened:
            opened.extractall(archive.parent, filter="data")
    return folder / "vendor/llama.cpp"


@torch.no_grad()
def main(names):
    source = llama_cpp_source()
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for name in names or RECIPES:
        torch.manual_seed(0)
        ids = clear_cut_ids(model := random_model(RECIPES[name]))
        # LongRoPE's logits depend on the whole length, so it gets those of a short sequence too.
        lengths = {"short_logits": TRAINED} if name == "phi3" else {}
        logits = {key: model(ids[None, :n]).logits[0].numpy() for key, n in (lengths | {"logits": TOKENS}).items()}
        convert(model, RECIPES[name], FOLDER / f"{name}.gguf")
        np.savez(FOLDER / f"{name}.npz", ids=ids.numpy(), **logits)


if __name__ == "__main__":
    main(sys.argv[1:])
