"""Gemma's text models."""

from .base import HEAD_NORMS, NORMS, Architecture

_NORMS = NORMS | {
    "after_attention": ("post_attention_norm", "post_attention_layernorm"),
    "before_block": ("ffn_norm", "pre_feedforward_layernorm"),
    "after_block": ("post_ffw_norm", "post_feedforward_layernorm"),
}

ARCHITECTURES = {
    "gemma3": Architecture(
        "gemma3_text",
        "bfloat16",
        _NORMS | HEAD_NORMS,
        scales_embedding=True,
        window_pattern=6,
        scale_by_width_at_depth=62,
    )
}
