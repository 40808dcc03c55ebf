"""The block in float64. `accuracy` says how far a result may be from it."""

from .block import as_float64, dequantize, feed_forward, gated, gelu, linear, silu, swiglu_mlp

__all__ = ["as_float64", "dequantize", "feed_forward", "gated", "gelu", "linear", "silu", "swiglu_mlp"]
