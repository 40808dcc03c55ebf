"""The ways in which an architecture can differ from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# A layer's norms, by their role: the tensor's name in GGUF and the module's in mlx-lm.
NORMS = {
    "before_attention": ("attn_norm", "input_layernorm"),
    "before_block": ("ffn_norm", "post_attention_layernorm"),
}
HEAD_NORMS = {"query": ("attn_q_norm", "self_attn.q_norm"), "key": ("attn_k_norm", "self_attn.k_norm")}


@dataclass(frozen=True)
class Architecture:
    module: str  # in mlx_lm.models
    dtype: str = "float16"  # bfloat16 where activations are known to pass float16's range
    norms: Mapping[str, tuple[str, str]] = field(default_factory=lambda: NORMS)
    adjacent_rope_pairs: bool = False  # llama.cpp's converter permutes Q and K so that RoPE's pairs are neighbours
    fused_qkv: bool = False
    routed: bool = False
    scales_embedding: bool = False
    window_pattern: int = 0  # Every n-th layer sees everything, and the others a window. Zero for no windows.
    scale_by_width_at_depth: int = 0  # At this many layers, attention is scaled by hidden / heads, not the head size.
