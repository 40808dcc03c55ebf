"""K2 Horizon, which transformers lacks: random weights under its checkpoints' names, and llama.cpp's logits."""

import json

import safetensors.torch
import torch

from .oracle_recipes import COMMON


class K2HorizonForCausalLM:
    """As much of a transformers model as the converter needs. Its weights are exact in float16."""

    def __init__(self, recipe):
        self.config = COMMON | recipe.settings | {"architectures": [type(self).__name__]}
        self.weights = {name: _random(name, shape).half().float() for name, shape in _shapes(self.config).items()}

    def save_pretrained(self, folder):
        (folder / "config.json").write_text(json.dumps(self.config))
        safetensors.torch.save_file(self.weights, folder / "model.safetensors")


def _random(name, shape):
    if name.endswith("bias"):
        return torch.randn(shape) * 0.3
    if len(shape) == 1:
        return 0.6 + 0.8 * torch.rand(shape)
    return torch.randn(shape) * shape[-1] ** -0.5


def _shapes(config):
    hidden = config["hidden_size"]
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    for index in range(config["num_hidden_layers"]):
        has_experts = "num_experts" in config and index not in config["mlp_only_layers"]
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer |= _within("self_attn", _attention(config, has_experts))
        layer |= _within("mlp", _experts(config) if has_experts else _block(hidden, config["intermediate_size"]))
        shapes |= _within(f"model.layers.{index}", layer)
    return shapes


def _within(path, shapes):
    return {f"{path}.{name}": shape for name, shape in shapes.items()}


def _attention(config, has_experts):
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    shapes = {"q_proj.weight": (queries, hidden), "k_proj.weight": (keys, hidden), "o_proj.weight": (hidden, queries)}
    if config.get("query_key_norm"):
        shapes |= {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}
    if config.get("attention_gate_func"):
        shapes["attn_gate_proj.weight"] = (queries, hidden)
    if not has_experts:
        return shapes | {"v_proj.weight": (keys, hidden)}
    count = config["mova_num_experts"]
    shapes |= {"v_router.weight": (count, hidden), "v_router.bias": (count,)}
    return shapes | {f"v_experts.{expert}.weight": (keys, hidden) for expert in range(count)}


def _block(hidden, ffn):
    return {"gate_proj.weight": (ffn, hidden), "up_proj.weight": (ffn, hidden), "down_proj.weight": (hidden, ffn)}


def _experts(config):
    count = config["num_experts"]
    block = _block(config["hidden_size"], config["moe_intermediate_size"])
    shapes = {"gate.weight": (count, config["hidden_size"]), "gate.bias": (count,), **_within("shared_experts", block)}
    for expert in range(count):
        shapes |= _within(f"experts.{expert}", block)
    return shapes


def llama_cpp_logits(path, ids):
    """The logits of a float32 file. With a float32 cache too, llama.cpp rounds nothing."""
    import llama_cpp

    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32, "flash_attn": False}
    model = llama_cpp.Llama(str(path), n_ctx=256, n_threads=1, logits_all=True, verbose=False, **exact)
    model.eval(ids.tolist())
    return model.scores[: len(ids)].copy()
