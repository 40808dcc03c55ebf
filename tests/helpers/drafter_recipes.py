"""A tiny drafter of each kind, in the words of its publisher's configuration, and the oracle that it drafts for."""

from pathlib import Path
from typing import NamedTuple

from .oracle_recipes import BASE, COMMON, RECIPES, VOCABULARY

FOLDER = Path(__file__).parents[1] / "data/drafters"
# Each drafter guesses after this many of its oracle's ids. The first are within any window, and the last far past it.
LENGTHS = (5, 6, 9, 20, 41)
GUESSES = 5


class DrafterRecipe(NamedTuple):
    """How to make one drafter."""

    target: str  # the name of an oracle
    architecture: str | None  # the publisher's class, or None for the target's own draft layer
    settings: dict


_DFLASH = COMMON | {"intermediate_size": 32, "head_dim": 16, "rms_norm_eps": 1e-6, "rope_theta": BASE}
_BLOCK = {"block_size": 8, "mask_token_id": VOCABULARY - 2}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
_SELECTOR = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 6}
_SQUASHED = {"output_multiplier": 0.7, "final_logit_softcapping": 3.0}
_ASSISTANT = {
    "hidden_size": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 3,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "use_double_wide_mlp": False,
    "final_logit_softcapping": None,
}

DRAFTERS = {
    "dflash-qwen35": DrafterRecipe(
        "qwen35", "DFlashDraftModel", _DFLASH | {"dflash_config": _BLOCK | {"target_layer_ids": [0, 1]}}
    ),
    "dflash-qwen3": DrafterRecipe(
        "qwen3",
        "DFlashDraftModel",
        _DFLASH
        | {"is_causal": True, "has_embed_tokens": True, "partial_rotary_factor": 0.5, "has_sinks": True}
        | {"dflash_config": _BLOCK | {"target_layer_ids": [0], "attention_value_scale": 0.6}},
    ),
    "dflash2-gemma4": DrafterRecipe(
        "gemma4",
        "DFlash2DraftModel",
        _DFLASH | _WINDOWED | {"dflash_config": _BLOCK | _SELECTOR | _SQUASHED | {"target_layer_ids": [0, 2]}},
    ),
    "gemma4-assistant": DrafterRecipe(
        "gemma4", "Gemma4AssistantForCausalLM", COMMON | RECIPES["gemma4"].settings | _ASSISTANT
    ),
    "mtp-qwen35": DrafterRecipe("qwen35", None, {}),
}
