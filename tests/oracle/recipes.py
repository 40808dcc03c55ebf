"""A tiny model of each architecture, in the words of transformers' configurations."""

from typing import NamedTuple

VOCABULARY, TOKENS = 320, 48
TRAINED = 32  # LongRoPE's short range
WINDOW = 12
BASE = 500.0  # Low, so that most of RoPE's pairs turn within these few tokens.
COMMON = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}


class Recipe(NamedTuple):
    family: str  # of transformers' classes
    settings: dict


def _rope(kind="default", base=BASE, **more):
    return {"rope_type": kind, "rope_theta": base, **more}


_SHORT = {"original_max_position_embeddings": TRAINED}
_LLAMA3 = _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT)
_LONG = _rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    long_factor=[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    **_SHORT,
)
_GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": WINDOW,
    "num_hidden_layers": 7,
    "layer_types": [*["sliding_attention"] * 5, "full_attention", "sliding_attention"],
    "rope_parameters": {"sliding_attention": _rope(), "full_attention": _rope("linear", 300.0, factor=8.0)},
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}

# By GGUF's name for the architecture.
RECIPES = {
    "llama": Recipe("Llama", {"head_dim": 32, "rope_parameters": _LLAMA3}),
    "qwen2": Recipe("Qwen2", {"rope_parameters": _rope()}),
    "qwen3": Recipe(
        "Qwen3", {"head_dim": 32, "tie_word_embeddings": True, "rope_parameters": _rope("yarn", factor=64.0, **_SHORT)}
    ),
    "qwen3moe": Recipe("Qwen3Moe", {"head_dim": 32, "rope_parameters": _rope(), **_EXPERTS}),
    "phi3": Recipe("Phi3", {"rope_parameters": _LONG, **_SHORT}),
    "gemma3": Recipe("Gemma3", _GEMMA),
}
