"""The oracle's files as Ollama's converter writes them, in its published models or in those made with it lately."""

import hashlib
import json

import numpy as np

from .oracle import oracle
from .rewriting import contents_of
from .vision_oracle import vision_oracle

_UNUSED = np.zeros(32, np.float32)


def _rename(contents, *pairs):
    """Each pair is a text in llama.cpp's names of tensors, and the one that Ollama has in its place."""
    for old, new in pairs:
        contents.tensors = {name.replace(old, new): tensor for name, tensor in contents.tensors.items()}


def _move(contents, old, new):
    contents.settings[new] = contents.settings.pop(old)


def _drop(contents, *keys):
    for key in keys:
        del contents.settings[key]


def _llama(contents):
    head_size = contents.settings["attention.key_length"]
    share = contents.settings["embedding_length"] // contents.settings["attention.head_count"]
    contents.settings |= {"attention.head_dim": head_size, "rope.dimension_count": share}


def _llama4(contents):
    _llama(contents)
    _move(contents, "attention.sliding_window", "attention.chunk_size")
    _drop(contents, "attention.rope_pattern")
    contents.settings["use_qk_norm"] = True
    contents.tensors["v.class_embedding"] = _UNUSED


def _gemma3(contents):
    _drop(contents, "attention.layer_norm_rms_epsilon", "rope.scaling.type", "rope.scaling.factor")
    _move(contents, "rope.freq_base", "rope.global.freq_base")
    _move(contents, "rope.freq_base_swa", "rope.local.freq_base")
    contents.settings |= {"context_length": 131_072, "final_logit_softcapping": 30.0}
    for key, extra in {"tokens": "<placeholder>", "token_type": 4, "scores": 0.0}.items():
        contents.metadata[f"tokenizer.ggml.{key}"].append(extra)


def _gemma4(contents):
    _rename(contents, ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"))
    contents.tensors |= {"a.conv1d.0.weight": _UNUSED, "mm.a.fc.weight": _UNUSED}


def _gpt_oss(contents):
    contents.architecture = "gptoss"
    _drop(contents, "rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length")
    _rename(contents, ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm"))


def _mistral3(contents):
    _move(contents, "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim")
    _move(contents, "attention.temperature_scale", "rope.scaling_beta")
    contents.settings |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
    contents.tensors |= {"v.patch_conv.weight": _UNUSED, "mm.norm.weight": _UNUSED}


def _glm4moelite(contents):
    contents.architecture = "glm4moelite"
    settings = contents.settings
    for key in ("attention.key_length", "attention.value_length"):
        settings[key], settings[f"{key}_mla"] = settings[f"{key}_mla"], settings[key]
    settings["attention.head_count_kv"] = settings["attention.head_count"]
    settings["block_count"] -= settings.pop("nextn_predict_layers")
    _drop(contents, "expert_group_count", "expert_group_used_count")
    draft_prefix = f"blk.{settings['block_count']}."
    contents.tensors = {name: tensor for name, tensor in contents.tensors.items() if not name.startswith(draft_prefix)}


def _lfm2(contents):
    _rename(contents, ("token_embd_norm", "output_norm"))


def _nemotron(contents):
    contents.architecture = "nemotron_h_omni"
    _drop(contents, "moe_latent_size")
    _rename(contents, ("latent_down", "latent_in"), ("latent_up", "latent_out"))
    contents.tensors |= {"mtp.layers.0.mixer.experts.0.up_proj.weight": _UNUSED, "v.cls_embd": _UNUSED}


def _qwen3moe(contents):
    contents.settings["norm_top_k_prob"] = contents.settings.pop("expert_weights_norm", True)


def _qwen3vl(contents):
    contents.settings["rope.mrope_section"] = contents.settings.pop("rope.dimension_sections")[:3]
    _drop(contents, "n_deepstack_layers")


def _qwen3next(contents):
    settings = contents.settings
    heads = settings["attention.head_count_kv"]
    recurrent = settings.pop("attention.recurrent_layers")
    settings["attention.head_count_kv"] = [0 if is_recurrent else heads for is_recurrent in recurrent]
    _rename(contents, ("ssm_dt.bias", "ssm_dt"))


def _qwen3next_as_qwen35(contents):
    contents.architecture = "qwen35moe"
    _drop(contents, "attention.recurrent_layers")


def _qwen35(contents):
    _qwen3next(contents)
    settings = contents.settings
    sections = settings["rope.dimension_sections"][:3]
    settings |= dict.fromkeys(("mrope_sections", "rope.mrope_section", "rope.dimension_sections"), sections)
    settings |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
    settings["block_count"] -= settings.pop("nextn_predict_layers", 0)
    _rename(contents, (f"blk.{settings['block_count']}.", "mtp.layers.0."))


# By the oracle's name, and any variant of the layout after a space.
LAYOUTS = {
    "llama": _llama,
    "llama4": _llama4,
    "gemma3": _gemma3,
    "gemma4.experts": _gemma4,
    "gpt-oss": _gpt_oss,
    "mistral3": _mistral3,
    "deepseek2.glm": _glm4moelite,
    "lfm2": _lfm2,
    "nemotron_h_moe": _nemotron,
    "qwen3moe": _qwen3moe,
    "qwen3vl": _qwen3vl,
    "qwen3next": _qwen3next,
    "qwen3next lately": _qwen3next_as_qwen35,
    "qwen35": _qwen35,
}


def _converted(path, change):
    contents = contents_of(path)
    contents.metadata["tokenizer.ggml.scores"] = [0.0] * len(contents.metadata["tokenizer.ggml.tokens"])
    change(contents)
    return contents


def blob_contents(name):
    """What Ollama's file holds, for one of `LAYOUTS`."""
    return _converted(oracle(name.split()[0]).path, LAYOUTS[name])


def _gemma3_tower(tower, model):
    _drop(tower, "vision.projector.scale_factor")
    model.settings["mm.tokens_per_image"] = 9
    _rename(tower, ("_embd", "_embedding"), ("post_ln", "post_layernorm"), (".ln", ".layer_norm"))
    _rename(tower, ("attn_out", "attn_output"), ("ffn_up", "mlp.fc1"), ("ffn_down", "mlp.fc2"), ("mm.", "mm.mm_"))


def _gemma4_tower(tower, model):
    _drop(tower, "vision.projector_type", "vision.image_size", "vision.image_mean", "vision.image_std")
    _rename(tower, ("v.std_", "model.vision_tower.std_"))


def _qwen_tower(tower, model):
    tensors = tower.tensors
    frames = np.stack([tensors.pop("v.patch_embd.weight"), tensors.pop("v.patch_embd.weight.1")], axis=2)
    tensors["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
    for name in [name for name in tensors if "attn_qkv" in name]:
        for letter, part in zip("qkv", np.split(tensors.pop(name), 3), strict=True):
            tensors[name.replace("qkv", letter)] = part
    deepstack_layers = np.flatnonzero(tower.settings.pop("vision.is_deepstack_layers", [])).tolist()
    if deepstack_layers:
        tower.settings["vision.deepstack_visual_indexes"] = deepstack_layers
    _rename(tower, *((f"deepstack.{layer}.", f"deepstack_merger.{at}.") for at, layer in enumerate(deepstack_layers)))
    _rename(tower, ("patch_embd", "patch_embed"), ("position_embd", "pos_embed"), (".ln", ".norm"))
    _rename(tower, ("ffn_up", "mlp.fc1"), ("ffn_down", "mlp.fc2"), ("mm.0", "v.merger.fc1"), ("mm.2", "v.merger.fc2"))
    _rename(tower, (".fc", ".linear_fc"), ("post_ln", "merger.norm"))
    _drop(tower, "vision.image_size", "vision.feed_forward_length")
    _move(tower, "vision.image_min_pixels", "vision.shortest_edge")
    _move(tower, "vision.image_max_pixels", "vision.longest_edge")


# By the name of the vision oracle: the changes to its model, and those to its tower.
TOWERS = {
    "gemma3": (_gemma3, _gemma3_tower),
    "gemma4": (_gemma4, _gemma4_tower),
    "gemma4.per-layer": (_gemma4, _gemma4_tower),
    "qwen3vl": (_qwen3vl, _qwen_tower),
    "qwen35": (_qwen35, _qwen_tower),
}


def seeing_blob_contents(name):
    """What Ollama's one file holds, for one of `TOWERS`."""
    change_model, change_tower = TOWERS[name]
    model = _converted(vision_oracle(name).path, change_model)
    tower = contents_of(vision_oracle(name).mmproj)
    change_tower(tower, model)
    _drop(tower, "vision.projection_dim")
    model.settings |= {key: value for key, value in tower.settings.items() if key.startswith("vision.")}
    model.tensors |= tower.tensors
    return model


def put_in_ollama(store, name, config=None, **layers):
    """Add a model to a store, and return the path of its blob. Each keyword is a kind of layer, and gives its bytes."""

    def stored(media_type, data):
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.{media_type}", "digest": f"sha256:{digest}", "size": len(data)}

    listed = {kind: stored(f"ollama.image.{kind}", data) for kind, data in layers.items()}
    settings = stored("docker.container.image.v1+json", json.dumps(config or {}).encode())
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": settings, "layers": list(listed.values())}))
    return store / "blobs" / listed["model"]["digest"].replace(":", "-")
