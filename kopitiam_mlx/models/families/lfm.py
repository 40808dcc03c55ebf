"""Liquid's LFM2 and LFM3. Both run as mlx-lm's LFM2 with experts."""

import mlx.core as mx
import mlx.nn as nn

from ...graph.nodes import Attention
from ..describing.layer import HEAD_NORMS, GatingFunction, Layer
from ..describing.parts import Built
from ..describing.reader import Definition, Reader
from ..describing.rope import read_window_rope
from ..modules.small import NormedBranch

_NORMS = {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}


def lfm2(model: Reader) -> Definition:
    """Most layers have a short gated convolution in place of attention. The model may have experts."""
    rope = model.rope()
    taps = model.positive("shortconv.l_cache", int)
    dense_layers = model.leading_dense_layers()
    model.expect("expert_gating_func", GatingFunction.SIGMOID.value)
    model.read_experts_norm()
    model.ends(norm="embedding_norm", norm_stem="token_embd_norm", has_head=False)
    for layer in model.layers():
        layer.norms(_NORMS)
        if layer.key_heads:
            layer.attention(rope, head_norms=("q_layernorm", "k_layernorm"), output="out_proj")
        else:
            _short_convolution(layer, taps)
        if layer.index < dense_layers:
            layer.put("feed_forward", layer.block())
        else:
            _experts(layer)
    return _definition(model, taps, dense_layers)


def lfm3(model: Reader) -> Definition:
    """LFM2, with a gate on each head of attention, a window in some layers, and usually a norm after each branch."""
    model.window = model.positive("attention.sliding_window", int)
    global_rope = model.rope()
    window_rope = read_window_rope(model, model.head_size)
    taps = model.positive("shortconv.l_cache", int)
    model.ends(norm="embedding_norm", has_head=False)
    for layer in model.layers():
        layer.norms(_NORMS)
        is_windowed = model.get("attention.sliding_window_pattern", bool, layer=layer.index)
        if layer.key_heads:
            kind = Attention(window=model.window if is_windowed else None)
            layer.attention(window_rope if is_windowed else global_rope, general=kind, head_norms=HEAD_NORMS)
            gate = layer.matrix("attn_gate", model.heads, model.hidden)
            layer.put("self_attn.gate", Built(nn.Sequential, (gate, mx.sigmoid)))
        else:
            _short_convolution(layer, taps)
        layer.put("feed_forward", layer.block())
        if layer.has("post_attention_norm"):
            _norm_after(layer, "self_attn.o_proj" if layer.key_heads else "conv.out_proj", "post_attention_norm")
            _norm_after(layer, "feed_forward", "post_ffw_norm")
    return _definition(model, taps, dense_layers=model.depth)


def _norm_after(layer: Layer, path: str, stem: str) -> None:
    branch = layer.take(path)
    layer.put(path, Built(NormedBranch))
    layer.put_in(path, branch=branch, norm=layer.norm(stem))


def _definition(model: Reader, taps: int, dense_layers: int) -> Definition:
    config = {
        "full_attn_idxs": [layer.index for layer in model.layers() if layer.key_heads],
        "num_dense_layers": dense_layers,
        "conv_L_cache": taps,
        "routed_scaling_factor": model.optional("expert_weights_scale", float) or 1.0,
        "conv_bias": False,
        "use_expert_bias": False,
    }
    if dense_layers >= model.depth:  # A dense model runs as one whose experts never start.
        config |= {"num_experts": 0, "num_experts_per_tok": 0}
    return Definition("lfm2_moe", config)


def _short_convolution(layer: Layer, taps: int) -> None:
    hidden = layer.model.hidden
    layer.put_in(
        "conv",
        conv=layer.convolution("shortconv.conv", hidden, taps),
        in_proj=layer.matrix("shortconv.in_proj", 3 * hidden, hidden),
        out_proj=layer.matrix("shortconv.out_proj", hidden, hidden),
    )
    layer.add_recurrent_cache(hidden, taps)


def _experts(layer: Layer) -> None:
    bias = layer.routing_bias()
    layer.put_in(
        "feed_forward",
        gate=layer.router_matrix(),
        switch_mlp=layer.experts(),
        expert_bias=bias,
        use_expert_bias=bias is not None,
    )
