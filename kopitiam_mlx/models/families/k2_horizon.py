"""IFM's K2 Horizon. mlx-lm lacks it, so this is its DeepSeek with our own attention and norms."""

import math
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from ...graph.nodes import Attention, Rope
from ..describing.layer import NORMS, GatingFunction, Layer, read_routing
from ..describing.parts import Built, Float32, ModelPart, Norm
from ..describing.reader import Definition, Reader
from ..modules.attention import GeneralAttention
from ..modules.router import RoutedValues, Router
from ..modules.small import GroupedNorm
from .deepseek import dense_then_routed

_LN2 = math.log(2)


def k2_horizon(model: Reader) -> Definition:
    """Llama, with norms in groups. It may have a gate on attention, experts, and experts that make the values."""
    rope = model.rope()
    groups = model.optional("attention.group_norm_groups", int) or 1
    if model.hidden % groups:
        raise model.file.error(f"a width of {model.hidden} can't be normalized in {groups} groups")
    model.expect("moe_every_n_layers", 1)
    model.ends()
    model.put("norm", _in_groups(Norm(model.vector("output_norm.weight", model.hidden), model.epsilon), groups))
    for layer in model.layers():
        for path, stem in NORMS.items():
            layer.put(path, _in_groups(layer.norm(stem), groups))
        _attention(layer, rope)
    return Definition("deepseek_v3", dense_then_routed(model, GatingFunction.SIGMOID))


def _in_groups(norm: Norm, groups: int) -> Norm | Built:
    return norm if groups == 1 else Built(GroupedNorm, (norm.weight, groups, norm.epsilon))


def _attention(layer: Layer, rope: Rope) -> None:
    model = layer.model
    widths = layer.attention_widths(model.head_size)
    has_value_experts = layer.has("attn_v_exps")
    layer.put("self_attn", Built(GeneralAttention, (model.heads, layer.key_heads, Attention())))
    layer.put_in(
        "self_attn",
        q_proj=_normed_heads(layer, "attn_q", model.heads),
        k_proj=_normed_heads(layer, "attn_k", layer.key_heads),
        v_proj=_routed_values(layer) if has_value_experts else layer.matrix("attn_v", widths.keys, model.hidden),
        o_proj=layer.matrix("attn_output", model.hidden, widths.queries),
        rope=rope,
        scale=model.head_size**-0.5,
    )
    if layer.has("attn_gate"):
        gate = layer.matrix("attn_gate", widths.queries, model.hidden)
        layer.put("self_attn.gate", Built(nn.Sequential, (gate, _softplus_in_base_2)))
    layer.add_kv_cache(widths.keys, layer.key_heads)


def _normed_heads(layer: Layer, stem: str, heads: int) -> ModelPart:
    """The projection, and then any norm, which has its own weights for each head."""
    width = heads * layer.model.head_size
    projection = layer.matrix(stem, width, layer.model.hidden)
    if not layer.has(f"{stem}_norm"):
        return projection
    return Built(nn.Sequential, (projection, _in_groups(layer.norm(f"{stem}_norm", width), heads)))


def _softplus_in_base_2(x: mx.array) -> mx.array:
    return mx.logaddexp(x * _LN2, 0) / _LN2


def _routed_values(layer: Layer) -> Built:
    model = layer.model
    count = model.positive("attention.value_expert_count", int)
    chosen = model.positive("attention.value_expert_used_count", int)
    if chosen > count:
        raise model.file.error(f"a token can't choose {chosen} of {count} value experts")
    routing = replace(read_routing(model, GatingFunction.SIGMOID), chosen=chosen, groups=1, kept_groups=1)
    scorer = layer.matrix("attn_v_gate", count, model.hidden)
    bias = None if scorer.bias is None else Float32(scorer.bias)  # It sways the choice, and isn't the product's.
    router = Built(Router, (replace(scorer, bias=None), bias, routing))
    experts = layer.stack("attn_v_exps", count, layer.key_heads * model.head_size, model.hidden)
    return Built(RoutedValues, (router, experts, count))
