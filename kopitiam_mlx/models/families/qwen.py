"""Qwen 2 and 3."""

from .base import HEAD_NORMS, NORMS, Architecture

ARCHITECTURES = {
    "qwen2": Architecture("qwen2", "bfloat16"),
    "qwen3": Architecture("qwen3", "bfloat16", NORMS | HEAD_NORMS),
    "qwen3moe": Architecture("qwen3_moe", "bfloat16", NORMS | HEAD_NORMS, routed=True),
}
