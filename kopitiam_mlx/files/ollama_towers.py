"""The vision tower that Ollama embeds in a model's file, as the mmproj file that llama.cpp's converter would write."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from .model import ModelFile
from .ollama_layouts import renamed

_HALVES = [0.5, 0.5, 0.5]
_MOST_DEEPSTACK_LAYERS = 64
_GEMMA3_IMAGE_TOKENS = 256
_GEMMA3_NAMES = {
    "patch_embedding": "patch_embd",
    "position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm_input_projection": "input_projection",
    "mm_soft_emb_norm": "soft_emb_norm",
}
_QWEN_NAMES = {
    "pos_embed": "position_embd",
    "patch_embed": "patch_embd",
    "norm1": "ln1",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "v.merger.norm": "v.post_ln",
    "v.merger.linear_fc1": "mm.0",
    "v.merger.linear_fc2": "mm.2",
    "linear_fc1": "fc1",
    "linear_fc2": "fc2",
}


def embedded_projector(model: ModelFile) -> ModelFile:
    """The mmproj file that a model's `towers` amount to."""
    if model.architecture not in _TRANSLATIONS:
        raise model.unsupported(f"the vision tower that is embedded in {model.architecture} isn't supported")
    prefix = f"{model.architecture}.vision."
    stated = {key: value for key, value in model.metadata.items() if key.startswith(prefix)}
    metadata = {key.replace(prefix, "clip.vision."): value for key, value in stated.items()}
    metadata |= {"general.architecture": "clip", "clip.has_vision_encoder": True}
    text_width = model.get(f"{model.architecture}.embedding_length", int)
    defaults = {"projection_dim": text_width, "attention.layer_norm_epsilon": 1e-6}
    tower = _with_defaults(ModelFile(model.name, metadata, model.towers), defaults)
    return _TRANSLATIONS[model.architecture](tower, model)


def _with_defaults(tower: ModelFile, settings: Mapping[str, object]) -> ModelFile:
    defaults = {f"clip.vision.{key}": value for key, value in settings.items()}
    return replace(tower, metadata=defaults | tower.metadata)


def _gemma3(tower: ModelFile, model: ModelFile) -> ModelFile:
    tower = replace(tower, tensors=renamed(tower.tensors, _GEMMA3_NAMES))
    patches = tower.tensor("v.position_embd.weight").shape[0]
    tokens = max(model.get("gemma3.mm.tokens_per_image", int, _GEMMA3_IMAGE_TOKENS), 1)
    settings = {"projector.scale_factor": math.isqrt(patches // tokens), "image_mean": _HALVES, "image_std": _HALVES}
    return _with_defaults(tower, settings | {"projector_type": "gemma3"})


def _gemma4(tower: ModelFile, model: ModelFile) -> ModelFile:
    tensors = renamed(tower.tensors, {"model.vision_tower": "v"})
    if any(name.startswith("v.") and name.endswith(".input_min") for name in tensors):
        tensors.pop("v.clamp_data", None)  # It repeats them.
    settings = {"projector_type": "gemma4v", "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return _with_defaults(replace(tower, tensors=tensors), settings)


def _qwen(tower: ModelFile, model: ModelFile) -> ModelFile:
    deepstack_layers = tower.get("clip.vision.deepstack_visual_indexes", list, [])[:_MOST_DEEPSTACK_LAYERS]
    by_layer = {f"deepstack_merger.{place}": f"deepstack.{layer}" for place, layer in enumerate(deepstack_layers)}
    tower = replace(tower, tensors=renamed(tower.tensors, _QWEN_NAMES | by_layer))
    positions = tower.tensor("v.position_embd.weight").shape[0]
    settings = {
        "projector_type": "qwen3vl_merger",
        "feed_forward_length": tower.tensor("v.blk.0.ffn_up.weight").shape[0],
        "image_size": math.isqrt(positions) * tower.get("clip.vision.patch_size", int),
        "image_mean": _HALVES,
        "image_std": _HALVES,
    }
    for key, edge in (("image_min_pixels", "shortest_edge"), ("image_max_pixels", "longest_edge")):
        if pixels := tower.get(f"clip.vision.{edge}", int, 0):
            settings[key] = pixels
    return _with_defaults(tower, settings)


_TRANSLATIONS: dict[str, Callable[[ModelFile, ModelFile], ModelFile]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), _qwen),
}
