"""The architectures that run whole, and how each differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# A layer's norms, by their role: the tensor's name in GGUF and the module's in mlx-lm.
_NORMS = {
    "before_attention": ("attn_norm", "input_layernorm"),
    "before_block": ("ffn_norm", "post_attention_layernorm"),
}
_HEAD_NORMS = {"query": ("attn_q_norm", "self_attn.q_norm"), "key": ("attn_k_norm", "self_attn.k_norm")}
_GEMMA_NORMS = {
    "after_attention": ("post_attention_norm", "post_attention_layernorm"),
    "before_block": ("ffn_norm", "pre_feedforward_layernorm"),
    "after_block": ("post_ffw_norm", "post_feedforward_layernorm"),
}


@dataclass(frozen=True)
class Architecture:
    module: str  # in mlx_lm.models
    dtype: str = "float16"  # bfloat16 where activations are known to pass float16's range
    norms: Mapping[str, tuple[str, str]] = field(default_factory=lambda: _NORMS)
    adjacent_rope_pairs: bool = False  # llama.cpp's converter permutes Q and K so that RoPE's pairs are neighbours
    fused_qkv: bool = False
    routed: bool = False
    scales_embedding: bool = False
    window_pattern: int = 0  # Every n-th layer sees everything, and the others a window. Zero for no windows.
    scale_by_width_at_depth: int = 0  # At this many layers, attention is scaled by hidden / heads, not the head size.


ARCHITECTURES = {
    "llama": Architecture("llama", adjacent_rope_pairs=True),
    "qwen2": Architecture("qwen2", "bfloat16"),
    "qwen3": Architecture("qwen3", "bfloat16", _NORMS | _HEAD_NORMS),
    "qwen3moe": Architecture("qwen3_moe", "bfloat16", _NORMS | _HEAD_NORMS, routed=True),
    "phi3": Architecture("phi3", fused_qkv=True),
    "gemma3": Architecture(
        "gemma3_text",
        "bfloat16",
        _NORMS | _HEAD_NORMS | _GEMMA_NORMS,
        scales_embedding=True,
        window_pattern=6,
        scale_by_width_at_depth=62,
    ),
}
