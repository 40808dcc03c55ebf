"""A tiny model of each architecture, in the words of transformers' configurations."""

from typing import NamedTuple

VOCABULARY = 320
TOKENS = 48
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
    """How to make one oracle."""

    family: str  # the prefix of transformers' class names
    settings: dict
    gains: tuple = ()  # pairs of a weight's ending and a factor, to make a feature visible in the logits
    vision: dict | None = None  # the settings beside the text model's, for a multimodal class
    converter: dict | None = None  # the converter's arguments
    written: dict | None = None  # GGUF settings that the converter leaves implied
    has_draft_layer: bool = False
    is_rotated: bool = False  # with `prism.hadamard`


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

_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
_BIASED = _EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
_UNGROUPED = _BIASED | {"n_group": 1, "topk_group": 1}
_TIED = {"tie_word_embeddings": True}
_PLAIN = _TIED | {"rope_parameters": _rope()}
_YARN = _rope("yarn", factor=64.0, **_SHORT)
_MSCALES = {"mscale": 0.7, "mscale_all_dim": 0.7}
_FUSED = {"fuse_qkv": True}
_ALL_FUSED = _FUSED | {"fuse_gate_up_exps": True}


def _layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


_DELTA = _layers("linear_attention", "linear_attention", "full_attention") | {
    "full_attention_interval": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": _rope(partial_rotary_factor=0.5),
}
_SECTIONS = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN35 = _DELTA | _TIED | {"rope_parameters": _rope(partial_rotary_factor=0.5, **_SECTIONS)}
_QWEN35 |= {"linear_key_head_dim": 16}  # llama.cpp loads only keys of the values' size.
_GATED_ATTENTION = (("self_attn.o_proj.weight", 4.0),)
_GEMMA4 = _layers(*["sliding_attention", "full_attention"] * 2) | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "intermediate_size": 32,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "rope_parameters": {
        "sliding_attention": _rope(),
        "full_attention": _rope("proportional", 2000.0, partial_rotary_factor=0.25),
    },
}
_GEMMA4_INPUTS = {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_EXPERTS = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_UNSCALED_ATTENTION = (("q_norm.weight", 0.25),)
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "rope_parameters": _YARN | _MSCALES,
}
_MAMBA = {"head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 24, "n_groups": 2}
_GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2, "logits_scaling": 3.0}
_GRANITE_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "position_embedding_type": "nope"}
_CONVOLUTIONS = _PLAIN | _layers("conv", "full_attention", "conv")
_LFM3 = _layers("conv", "sliding_attention", "full_attention") | {
    "head_dim": 32,
    "sliding_window": WINDOW,
    "intermediate_size": 32,
    "rope_parameters": _GEMMA4["rope_parameters"],
}
_K2 = {"head_dim": 16, "rms_norm_eps": 1e-5, "intermediate_size": 32, "layernorm_num_groups": 2}
_K2_EXPERTS = _EXPERTS | {
    "num_experts": 4,
    "num_shared_experts": 1,
    "mlp_only_layers": [0],
    "router_scaling_factor": 1.5,
    "mova_num_experts": 6,
    "mova_num_experts_per_tok": 3,
    "attention_gate_func": "softplus",
    "query_key_norm": True,
    "rope_head_dim": 8,
}
_VISION_TOWER = {"hidden_size": 16, "intermediate_size": 16}

# By GGUF's name for the architecture, with any variant after a dot.
RECIPES = {
    "llama": Recipe("Llama", {"head_dim": 32, "rope_parameters": _LLAMA3}),
    "qwen2": Recipe("Qwen2", {"rope_parameters": _rope()}),
    "qwen3": Recipe(
        "Qwen3", {"head_dim": 32, "tie_word_embeddings": True, "rope_parameters": _rope("yarn", factor=64.0, **_SHORT)}
    ),
    "qwen3moe": Recipe("Qwen3Moe", {"head_dim": 32, "rope_parameters": _rope(), **_EXPERTS}),
    "phi3": Recipe("Phi3", {"rope_parameters": _LONG, **_SHORT}),
    "gemma3": Recipe("Gemma3", _GEMMA),
    "qwen35": Recipe("Qwen3_5", _QWEN35 | {"mtp_num_hidden_layers": 1}, _GATED_ATTENTION, has_draft_layer=True),
    "qwen35moe": Recipe(
        "Qwen3_5Moe",
        _QWEN35 | _SHARED | {"mtp_num_hidden_layers": 1},
        _GATED_ATTENTION,
        converter=_ALL_FUSED,
        has_draft_layer=True,
    ),
    "qwen3next": Recipe("Qwen3Next", _DELTA | _TIED | _SHARED, _GATED_ATTENTION),
    "gemma4": Recipe("Gemma4", _GEMMA4 | _GEMMA4_INPUTS, _UNSCALED_ATTENTION),
    "gemma4.experts": Recipe("Gemma4", _GEMMA4 | _GEMMA4_EXPERTS, _UNSCALED_ATTENTION, converter=_FUSED),
    "gpt-oss": Recipe(
        "GptOss",
        _LOCAL | {"head_dim": 16, "sliding_window": WINDOW, "rope_parameters": _YARN | {"truncate": False}},
        (("gate_up_proj", 4.0), ("down_proj", 0.1)),  # Some values then pass the clamp.
    ),
    "deepseek2": Recipe(
        "DeepseekV3", _LATENT | _BIASED | {"q_lora_rank": 32, "n_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}
    ),
    "deepseek2.lite": Recipe(
        "DeepseekV2",
        _LATENT | _UNGROUPED | {"q_lora_rank": None, "norm_topk_prob": False, "scoring_func": "softmax"},
        converter=_FUSED,
    ),
    "deepseek2.glm": Recipe(
        "Glm4MoeLite",
        _LATENT
        | _UNGROUPED
        | {"q_lora_rank": 32, "num_nextn_predict_layers": 1, "rope_parameters": _rope()}
        | {"scoring_func": "sigmoid"},
        has_draft_layer=True,
    ),
    "glm4moe": Recipe(
        "Glm4Moe",
        _UNGROUPED
        | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 1}
        | {"num_nextn_predict_layers": 1, "rope_parameters": _rope(partial_rotary_factor=0.5)},
        converter=_FUSED,
        has_draft_layer=True,
    ),
    "nemotron_h": Recipe("NemotronH", _MAMBA | {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4}),
    "nemotron_h_moe": Recipe(
        "NemotronH",
        _MAMBA
        | _UNGROUPED
        | {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4}
        | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    ),
    "mistral3": Recipe(
        "Ministral3",
        _TIED
        | {
            "head_dim": 16,
            "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.6},
        },
    ),
    "llama.experts": Recipe("Mixtral", _PLAIN | _LOCAL, converter=_FUSED),
    "qwen2moe": Recipe("Qwen2Moe", _PLAIN | _SHARED | {"norm_topk_prob": False}, converter=_FUSED),
    "lfm2": Recipe("Lfm2", _CONVOLUTIONS | {"block_ff_dim": 96, "block_auto_adjust_ff_dim": False}),
    "lfm2moe": Recipe("Lfm2Moe", _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1}),
    "lfm3": Recipe("Lfm3", _LFM3),
    "k2-horizon": Recipe("K2Horizon", _K2 | {"rope_parameters": _YARN}),
    "k2-horizon.experts": Recipe("K2Horizon", _K2 | _PLAIN | _K2_EXPERTS),
    "qwen35.rotated": Recipe(
        "Qwen3_5",
        _QWEN35 | _layers("linear_attention", "full_attention") | {"full_attention_interval": 2},
        _GATED_ATTENTION,
        is_rotated=True,
    ),
    "llama.rotated": Recipe("Llama", {"intermediate_size": 32, "rope_parameters": _rope()}, is_rotated=True),
    "granite": Recipe("Granite", _PLAIN | _GRANITE),
    "granitehybrid": Recipe(
        "GraniteMoeHybrid",
        _PLAIN | _GRANITE | _GRANITE_MAMBA | _LOCAL | _layers("mamba", "attention") | {"shared_intermediate_size": 64},
    ),
    "qwen3vl": Recipe(
        "Qwen3VL",
        {"head_dim": 16, "rope_parameters": _rope(**_SECTIONS)},
        vision={"vision_config": _VISION_TOWER | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}},
    ),
    "smollm3": Recipe("SmolLM3", _PLAIN | {"num_hidden_layers": 4, "intermediate_size": 32}),
    "gemma2": Recipe(
        "Gemma2",
        {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": WINDOW, "rope_parameters": _rope(base=1e4)}
        | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    ),
    "gemma3.irregular": Recipe(
        "Gemma3",
        _GEMMA | _layers("full_attention", "sliding_attention", "sliding_attention") | {"final_logit_softcapping": 4.0},
        written={"attention.sliding_window_pattern": [False, True, True]},
    ),
    "olmo2": Recipe("Olmo2", _PLAIN),
    "glm4": Recipe("Glm4", _TIED | {"head_dim": 32, "rope_parameters": _rope(partial_rotary_factor=0.5)}),
    "llama4": Recipe(
        "Llama4",
        _PLAIN
        | _LOCAL
        | {"head_dim": 16, "num_hidden_layers": 4, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
        | {"intermediate_size_mlp": 32, "attention_chunk_size": 18, "floor_scale": 10, "attn_scale": 0.5},
        written={
            "attention.sliding_window": 18,
            "attention.temperature_length": 10,
            "attention.temperature_scale": 0.5,
        },
    ),
    "muse-glimmer": Recipe(
        "MuseGlimmer",
        {"head_dim": 16, "num_hidden_layers": 4, "intermediate_size": 32, "sliding_window": WINDOW}
        | {
            "qk_scale_factor": 1.3,
            "output_multiplier": 0.7,
            "final_logit_softcapping": 3.0,
            "rope_parameters": _rope(),
        },
        vision={
            "vision_config": _VISION_TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
            "out_hidden_size": 64,
        },
    ),
    "phi3.window": Recipe("Phi3", _PLAIN | {"sliding_window": WINDOW, "original_max_position_embeddings": 2048}),
    "qwen2.yarn": Recipe(
        "Qwen2", _TIED | {"rope_parameters": _YARN | {"attention_factor": 1.2, "beta_fast": 4.0}}, converter=_FUSED
    ),
}
