"""Gemma 4's drafter. Its layers make only queries, and read the keys and values in its target's cache.

Like a draft layer, it takes a token together with the hidden state from the position before.
"""

import functools
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...files.model import ModelFile
from ...graph.caching import with_borrowed_cache
from ...graph.nodes import Attention, Rope
from ...runner.cache_types import CacheType
from ...runner.interface import Runner
from ..describing.description import Description, describe
from ..describing.layer import Layer
from ..describing.parts import Built, Norm
from ..describing.reader import Definition, Reader
from ..describing.rope import read_window_rope
from ..families.gemma import SANDWICH_NORMS
from ..interface import Model
from ..modules.attention import GeneralAttention
from ..modules.small import Embedding
from .traced import TracedDrafter, hidden_input, mismatch, require_equal, targets_matrix


class AssistantLayer(nn.Module):
    """Gemma 4's dense layer."""

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cache=cache))
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return x * self.layer_scalar


class Gemma4Assistant(TracedDrafter):
    """Gemma 4's drafter."""

    def __init__(self, description: Description) -> None:
        super().__init__(description.depth, AssistantLayer)

    def runner(self, cache_type: CacheType) -> Runner:
        """Its segments need the target's cache as their `lender`. Logits are followed by the next hidden input."""
        lenders_layers = [layer.lenders_layer for layer in self.model.layers]
        return self.lowered(with_borrowed_cache(self.traced(self._guess, cache_type), lenders_layers))

    def _guess(self, ids: mx.array, caches: list[Any]) -> mx.array:
        width = self.description.hidden_input_width
        tokens = self.model.embed_tokens(ids) * width**0.5
        x = self.model.pre_projection(mx.concatenate([tokens, hidden_input(ids, width, tokens.dtype)], axis=-1))
        for layer, cache in zip(self.model.layers, caches, strict=True):
            x = layer(x, cache)
        x = self.model.norm(x)
        return mx.concatenate([self.lm_head(x), self.model.post_projection(x)], axis=-1)


def describe_assistant(file: ModelFile, target: Model) -> Description:
    """Describe the drafter in a file. It takes its target's embedding, and its own is only its head."""
    main = target.description
    require_equal(file, target, "architecture", "gemma4", main.file.architecture)
    width = main.file.get("gemma4.embedding_length", int)
    require_equal(file, target, "width", file.get("gemma4-assistant.embedding_length_out", int), width)
    metadata = file.metadata | {"gemma4-assistant.nextn_predict_layers": 0}  # It counts all its layers as those.
    family = functools.partial(_assistant, target=target, width=width)
    return replace(describe(replace(file, metadata=metadata), main.dtype, family=family), hidden_input_width=width)


def _assistant(model: Reader, target: Model, width: int) -> Definition:
    main = target.description
    require_equal(model.file, target, "number of tokens", model.vocabulary, main.vocabulary)
    window = model.positive("attention.sliding_window", int)
    require_equal(model.file, target, "window", window, main.window)
    model.ignore("attention.shared_kv_layers")
    model.ignore_tensors("masked_embd_")  # With these, only some of the logits would be computed.
    model.put("embed_tokens", Built(Embedding, (targets_matrix(target, "token_embd"), main.dtype)))
    model.put("pre_projection", model.matrix("nextn.pre_projection", model.hidden, 2 * width))
    model.put("post_projection", model.matrix("nextn.post_projection", width, model.hidden))
    model.put("norm", Norm(model.vector("output_norm.weight", model.hidden), model.epsilon))
    model.parts["lm_head"] = model.embedding

    global_rope = model.rope()
    window_rope = read_window_rope(model, model.read_head_size("_swa"))
    for layer in model.layers():
        layer.norms(SANDWICH_NORMS)
        if layer.is_windowed(default_period=6):
            _attention(layer, target, window_rope, window)
        else:
            _attention(layer, target, global_rope, None)
        layer.put("mlp", layer.block())
        layer.put("layer_scalar", layer.vector("layer_output_scale.weight", 1))
    return Definition("gemma4-assistant")


def _attention(layer: Layer, target: Model, rope: Rope, window: int | None) -> None:
    """It reads the target's last layer of its own kind."""
    model = layer.model
    widths = layer.attention_widths(model.read_head_size("_swa" if window else ""))
    targets_keys = target.description.cache_layout.kv_shapes[::2]
    lenders_layer = max((index for index, keys in enumerate(targets_keys) if keys.window == window), default=None)
    if lenders_layer is None:
        raise mismatch(model.file, target, f"the model has no layer of the same kind as its layer {layer.index}")
    keys = targets_keys[lenders_layer]
    wanted = f"{layer.key_heads} of {rope.head_size}"
    require_equal(model.file, target, "set of key heads", wanted, f"{keys.heads} of {keys.width // keys.heads}")

    def stand_in(x: mx.array) -> mx.array:
        return mx.zeros((*x.shape[:-1], widths.keys), x.dtype)

    # The token's own key would be the last in its window, and it has none.
    setting = Attention(window=window and max(window - 1, 1))
    layer.put("lenders_layer", lenders_layer)
    layer.put("self_attn", Built(GeneralAttention, (model.heads, layer.key_heads, setting)))
    layer.put_in(
        "self_attn",
        q_proj=layer.matrix("attn_q", widths.queries, model.hidden),
        k_proj=stand_in,
        v_proj=stand_in,
        o_proj=layer.matrix("attn_output", model.hidden, widths.queries),
        q_norm=layer.norm("attn_q_norm", rope.head_size),
        rope=rope,
        scale=1.0,
    )
