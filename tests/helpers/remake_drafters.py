"""`make drafter-oracles`: drafters of random weights, as llama.cpp's converter writes them."""

import copy
import json
import tempfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import transformers

from .drafter_recipes import DRAFTERS, FOLDER
from .oracle_recipes import COMMON, RECIPES, VOCABULARY
from .remake_oracle import convert, find_converter, random_model, write_token_count, write_vocabulary


def dflash_shapes(settings):
    """The weights of a published DFlash checkpoint. transformers has no class for one."""
    hidden = settings["hidden_size"]
    ffn = settings["intermediate_size"]
    head = settings["head_dim"]
    queries = settings["num_attention_heads"] * head
    keys = settings["num_key_value_heads"] * head
    own = settings["dflash_config"]
    shapes = {
        "fc.weight": (hidden, hidden * len(own["target_layer_ids"])),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "mlp.gate_proj.weight": (ffn, hidden),
        "mlp.up_proj.weight": (ffn, hidden),
        "mlp.down_proj.weight": (hidden, ffn),
    }
    if settings.get("has_sinks"):
        layer["self_attn.attention_sink_bias"] = (settings["num_attention_heads"],)
    if settings.get("has_embed_tokens"):
        shapes |= dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), (VOCABULARY, hidden))
    if rank := own.get("selector_rank"):
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        for table in ("predecessor", "successor"):
            shapes[f"candidate_selector.{table}_codebook"] = (VOCABULARY, rank)
        taps = own["conv_kernel_size"]
        for branch in ("attention_conv", "mlp_conv"):
            layer[f"{branch}.base_kernel"] = (2, taps, hidden)
            layer[f"{branch}.kernel_projection.weight"] = (2 * taps * hidden // own["conv_group_size"], hidden)
    for index in range(settings["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def assistant_shapes(settings):
    text = transformers.Gemma4TextConfig(**copy.deepcopy(settings))
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=COMMON["hidden_size"])
    weights = transformers.Gemma4AssistantForCausalLM(config).state_dict()
    return {name: weight.shape for name, weight in weights.items() if name != "lm_head.weight"}


def random_weight(name, shape):
    """It is exact in float16, and large enough for its branch to matter."""
    if len(shape) == 1:
        return torch.empty(shape).uniform_(0.6, 1.4).half().float()
    deviation = 0.5 if name.endswith(("base_kernel", "codebook")) else shape[-1] ** -0.5
    return (torch.randn(shape) * deviation).half().float()


def convert_drafter(recipe, path):
    import conversion
    import gguf

    settings = copy.deepcopy(recipe.settings) | {"architectures": [recipe.architecture]}
    is_dflash = "dflash_config" in settings
    shapes = dflash_shapes(settings) if is_dflash else assistant_shapes(recipe.settings)
    target = RECIPES[recipe.target]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = {name: random_weight(name, shape) for name, shape in shapes.items()}
        if not is_dflash:
            settings["backbone_hidden_size"] = COMMON["hidden_size"]
            weights |= {name: weight / 4 for name, weight in weights.items() if "q_norm" in name}  # It has no scale.
        safetensors.torch.save_file(weights, folder / "model.safetensors")
        # The converter reads the target's configuration from here, and the drafter's is given to it.
        target_settings = COMMON | target.settings | {"architectures": [f"{target.family}ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(target_settings))
        write_token_count(folder)
        converter = conversion.get_model_class(recipe.architecture)(
            folder,
            gguf.LlamaFileType.MOSTLY_F16,
            path,
            hparams=settings,
            eager=True,
            model_name="Tiny",
            target_model_dir=folder,
        )

        def finish_metadata():
            write_vocabulary(converter.gguf_writer)
            if is_dflash:
                converter.gguf_writer.add_mask_token_id(settings["dflash_config"]["mask_token_id"])

        converter.set_vocab = finish_metadata
        converter.write()


def convert_draft_layer(target, path):
    """What the converter's `--mtp` writes."""
    import conversion

    model = random_model(target)
    converter_class = conversion.get_model_class(type(model).__name__)
    filter_tensors = converter_class.filter_tensors

    def as_published(item):
        """Qwen keeps the layer under `mtp.`, which is how the converter knows it."""
        name = item[0].replace(f"model.layers.{target.settings['num_hidden_layers']}.", "mtp.layers.0.")
        return filter_tensors((name, item[1]))

    with mock.patch.multiple(converter_class, mtp_only=True, filter_tensors=staticmethod(as_published)):
        convert(model, target, path)


@torch.no_grad()
def main():
    find_converter()
    for name, recipe in DRAFTERS.items():
        torch.manual_seed(0)
        if recipe.architecture:
            convert_drafter(recipe, FOLDER / f"{name}.gguf")
        else:
            convert_draft_layer(RECIPES[recipe.target], FOLDER / f"{name}.gguf")


if __name__ == "__main__":
    main()
