"""Llama 4's text model. mlx-lm's own needs a special cache, so this is its Llama with Llama 4's experts."""

from types import SimpleNamespace

import mlx.nn as nn
import numpy as np

from ...graph.nodes import Attention, Temperature
from ..describing.layer import Layer
from ..describing.parts import Built, Norm
from ..describing.reader import PLACEHOLDER_SIZE, Definition, Reader
from ..describing.rope import temperature_alone

_DEFAULT_CHUNK = 8192
_MAVERICK_EXPERTS = 128  # Maverick has no norms of Q and K. Only Ollama's files say so, so we go by its experts.


def llama4(model: Reader) -> Definition:
    """Three layers in four have RoPE and attend within chunks. The fourth sees everything, and has a temperature."""
    rope = model.rope(adjacent_pairs=True)
    model.window = max(model.get("attention.sliding_window", int, _DEFAULT_CHUNK), 0)
    is_chunked = model.window > 0
    temperature_scale = model.positive("attention.temperature_scale", float, 0.1)
    temperature_length = model.positive("attention.temperature_length", int, _DEFAULT_CHUNK)
    temperature = None
    if is_chunked:
        temperature = temperature_alone(Temperature(temperature_scale, temperature_length, shift=1), model.head_size)
    head_norm = None
    if model.get("use_qk_norm", bool, default=model.get("expert_count", int, 0) != _MAVERICK_EXPERTS):
        head_norm = Norm(np.ones(model.head_size, np.float32), model.epsilon)

    model.ends()
    for layer in model.layers():
        layer.norms()
        has_rope_by_default = not (is_chunked and layer.ends_period(4))
        if model.get("attention.rope_pattern", bool, has_rope_by_default, layer=layer.index):
            layer.attention(rope, general=Attention(window=model.window or None, is_chunked=is_chunked))
            layer.put_in("self_attn", q_norm=head_norm, k_norm=head_norm)
        else:
            layer.attention(None, general=Attention())
            layer.put("self_attn.temperature", temperature)
        if layer.has_router:
            _experts(layer)
        else:
            layer.put("mlp", layer.block())
    return Definition("llama")


def _experts(layer: Layer) -> None:
    layer.model.expect("expert_used_count", 1)
    layer.model.expect("expert_weights_norm", False)
    layer.put("mlp", Built(_empty_moe))
    layer.put_in("mlp", router=layer.router_matrix(), experts=layer.experts(), shared_expert=layer.block("shared"))


def _empty_moe() -> nn.Module:
    from mlx_lm.models.llama4 import MoE

    config = SimpleNamespace(
        num_experts_per_tok=1, num_local_experts=1, hidden_size=PLACEHOLDER_SIZE, intermediate_size=PLACEHOLDER_SIZE
    )
    return MoE(config)
