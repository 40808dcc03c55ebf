"""Gemma 4's text model, dense or with experts."""

import numpy as np

from ...graph.nodes import Rope, TwoWay
from ..describing.layer import Layer
from ..describing.parts import Norm, Table
from ..describing.reader import Definition, Reader, layer_type
from ..describing.rope import read_window_rope
from .gemma import SANDWICH_NORMS

_EXPERTS_NORMS = {
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def gemma4(model: Reader) -> Definition:
    """Windowed and global layers have heads of different sizes, and the last layers may share earlier KV caches."""
    model.window = model.positive("attention.sliding_window", int)
    shared_kv_layers = model.optional("attention.shared_kv_layers", int) or 0
    first_sharing_layer = max(model.depth - shared_kv_layers, 0)
    has_experts = model.has_experts()
    per_layer_width = model.optional("embedding_length_per_layer_input", int) or 0
    global_rope = model.rope()
    window_rope = None
    layer_types = []

    model.ends()
    for layer in model.layers():
        is_windowed = layer.is_windowed(default_period=6)
        layer_types.append(layer_type(is_windowed))
        if is_windowed:
            head_size = model.read_head_size("_swa")
            window_rope = window_rope or read_window_rope(model, head_size)
            rope = window_rope
        else:
            head_size = model.read_head_size()
            rope = global_rope
        shares_kv = layer.index >= first_sharing_layer
        if shares_kv and layer_types[-1] not in layer_types[:first_sharing_layer]:
            raise model.file.error(f"layer {layer.index} shares keys, but no earlier layer of its kind has any")

        layer.norms(SANDWICH_NORMS)
        _attention(layer, head_size, rope, window=model.window if is_windowed else None, shares_kv=shares_kv)
        output_scale = layer.optional_vector("layer_output_scale.weight", 1)
        layer.put("mlp", layer.block())
        layer.put("layer_scalar", output_scale)
        if has_experts:
            _experts(layer)
        if per_layer_width:
            _per_layer_input(layer, per_layer_width)
    if per_layer_width:
        _per_layer_embeddings(model, per_layer_width)

    config = {
        "layer_types": layer_types,
        "sliding_window": model.window,
        "num_kv_shared_layers": shared_kv_layers,
        "hidden_size_per_layer_input": per_layer_width,
        "enable_moe_block": has_experts,
        "final_logit_softcapping": model.optional("final_logit_softcapping", float),
    }
    return Definition("gemma4_text", config, two_way_layers=TwoWay.WINDOWED)


def _attention(layer: Layer, head_size: int, rope: Rope, *, window: int | None, shares_kv: bool) -> None:
    widths = layer.attention_widths(head_size)
    is_fused = layer.has("attn_qkv")
    keys_are_values = not is_fused and not layer.has("attn_v")
    rows = {"attn_q": widths.queries}
    if is_fused or not shares_kv:
        rows["attn_k"] = widths.keys
        if not keys_are_values:
            rows["attn_v"] = widths.keys
    matrices = dict(zip(rows, layer.projections("attn_qkv", rows), strict=True))

    layer.put_in(
        "self_attn",
        q_proj=matrices["attn_q"],
        o_proj=layer.matrix("attn_output", layer.model.hidden, widths.queries),
        q_norm=layer.norm("attn_q_norm", head_size),
        rope=rope,
        head_dim=head_size,
    )
    if shares_kv:
        # Some files have these even though the layer doesn't use them.
        for stem in ("attn_k", "attn_v", "attn_k_norm"):
            layer.model.ignore_tensors(f"{layer.prefix}{stem}.")
        return
    layer.put_in(
        "self_attn",
        v_proj=matrices.get("attn_v"),
        k_proj=matrices["attn_k"],
        k_norm=layer.norm("attn_k_norm", head_size),
        n_kv_heads=layer.key_heads,
        use_k_eq_v=keys_are_values,
    )
    layer.add_kv_cache(widths.keys, layer.key_heads, window)


def _experts(layer: Layer) -> None:
    """Here `.scale` doesn't scale a matrix. The router's scales its input, and down's scales each expert's weight."""
    model = layer.model
    count = model.expert_counts().total
    model.expect("expert_weights_norm", True)
    layer.norms(_EXPERTS_NORMS)
    layer.put("experts.switch_glu", layer.experts())
    router = layer.matrix("ffn_gate_inp", count, model.hidden, scaled=False)
    expert_scales = layer.optional_vector("ffn_down_exps.scale", count)
    if expert_scales is None:
        expert_scales = np.ones(count, np.float32)
    input_scale = layer.vector("ffn_gate_inp.scale", model.hidden)
    layer.put_in("router", proj=router, scale=input_scale, per_expert_scale=expert_scales)


def _per_layer_input(layer: Layer, width: int) -> None:
    hidden = layer.model.hidden
    layer.put("per_layer_input_gate", layer.matrix("inp_gate", width, hidden))
    layer.put("per_layer_projection", layer.matrix("proj", hidden, width))
    layer.put("post_per_layer_input_norm", layer.norm("post_norm"))


def _per_layer_embeddings(model: Reader, width: int) -> None:
    total_width = width * model.depth
    model.put("embed_tokens_per_layer", Table(model.matrix("per_layer_token_embd", model.vocabulary, total_width)))
    model.put("per_layer_model_projection", model.matrix("per_layer_model_proj", total_width, model.hidden))
    model.put("per_layer_projection_norm", Norm(model.vector("per_layer_proj_norm.weight", width), model.epsilon))
