"""DFlash and DFlash2, which guess a whole block of tokens in one pass.

A block is the last real token and then mask tokens, which all attend to each other and to the context. The context
never goes through the layers: each layer's keys and values for it come from the target's hidden states.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ...backends.base import Linear
from ...files.model import ModelFile
from ...graph import markers
from ...graph.caching import only_storing
from ...graph.nodes import Attention, Rope, TwoWay
from ...runner.cache_types import CacheType
from ...runner.interface import Array, Runner
from ..describing.description import Description, describe
from ..describing.layer import HEAD_NORMS, Layer
from ..describing.parts import Built, Norm
from ..describing.reader import Definition, Reader
from ..interface import Model
from ..modules.small import Embedding
from .traced import TracedDrafter, hidden_input, mismatch, require_equal, targets_matrix

_USUAL_BLOCK_SIZE = 16
_MOST_TAPS = 16
_RUN = 128  # logits. With this many, both of `greatest_columns`' sorts fit one of Metal's threadgroups.


class DFlashSettings(NamedTuple):
    """What a DFlash file says besides its layers."""

    target_layers: tuple[int, ...]  # whose outputs it takes
    block_size: int
    mask_token: int
    two_way: TwoWay
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None


class BlockConvolution(nn.Module):
    """DFlash2's convolutions along a block, before a branch and after it. A token's input adjusts their taps."""

    def __init__(self, taps: mx.array, product: Linear) -> None:
        """taps: `[2, taps, groups, channels in a group]`. The product gives one adjustment for each group."""
        super().__init__()
        self.taps = taps
        self.product = product

    def around(self, branch: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
        """Run a branch of the layer between the two."""
        adjustments = self.product(x).reshape(*self.taps.shape[:-1], 1)
        before, after = mx.split((self.taps + adjustments).flatten(2), 2)
        return _convolved(branch(_convolved(x, before)), after)


def _convolved(x: mx.array, weights: mx.array) -> mx.array:
    """weights: `[1, taps, channels]`. The first tap is for the token itself, and each next one looks further back."""
    total = x * weights[:, :1]
    for tap in range(1, weights.shape[1]):
        x = markers.mark("previous", [x], x.shape, dtype=x.dtype)
        total = total + x * weights[:, tap : tap + 1]
    return total


class DFlashLayer(nn.Module):
    """Qwen 3's layer, with DFlash2's convolutions if it has them."""

    def __call__(self, x: mx.array, cache: Any) -> mx.array:
        def attend(normed: mx.array) -> mx.array:
            return self.self_attn(normed, cache=cache) * self.value_scale

        if "attention_conv" not in self:
            x = x + attend(self.input_layernorm(x))
            return x + self.mlp(self.post_attention_layernorm(x))
        x = x + self.attention_conv.around(attend, self.input_layernorm(x))
        return x + self.mlp_conv.around(self.mlp, self.post_attention_layernorm(x))


def greatest_columns(logits: Array, count: int, library: Any) -> Array:
    """The columns of each row's greatest logits, in any order.

    On Metal `argpartition` sorts all that it is given, so it gets only the runs of logits whose maximums are greatest.
    """
    rows, vocabulary = logits.shape
    if vocabulary <= count * _RUN:
        return library.argpartition(logits, -count, axis=-1)[:, -count:]
    padded = library.pad(logits, [(0, 0), (0, -vocabulary % _RUN)], constant_values=-math.inf)
    maximums = padded.reshape(rows, -1, _RUN).max(axis=-1)
    runs = library.argpartition(maximums, -count, axis=-1)[:, -count:]
    columns = (runs[..., None] * _RUN + library.arange(_RUN, dtype=runs.dtype)).reshape(rows, -1)
    places = greatest_columns(library.take_along_axis(padded, columns, axis=-1), count, library)
    return library.minimum(library.take_along_axis(columns, places, axis=-1), vocabulary - 1)  # NaN may pick padding.


class Selector(nn.Module):
    """DFlash2's way to make a block's guesses agree. It scores each candidate as the successor of each one before."""

    def __init__(self, gate: Linear, predecessors: Linear, successors: Linear, candidates: int) -> None:
        super().__init__()
        self.gate = gate
        self.predecessors = predecessors
        self.successors = successors
        self.candidates = candidates

    def lattice(self, outputs: Array, last_token: int, library: Any) -> tuple[Array, Array]:
        """From a block's outputs for its masks to the candidates, `[masks, k]`, and their scores, `[masks, k, k]`.

        A score's second axis is the candidate before. For the first mask, each of those is the last real token.
        """
        count = self.candidates
        vocabulary = self.successors.source.shape[0]
        logits = outputs[:, :vocabulary]
        gates = outputs[:, None, vocabulary:]
        candidates = greatest_columns(logits, count, library)
        before = library.concatenate([library.full((1, count), last_token, candidates.dtype), candidates[:-1]])
        predecessors = library.asarray(self.predecessors.lookup(mx.array(before), mx.float32))
        successors = library.asarray(self.successors.lookup(mx.array(candidates), mx.float32))
        own_scores = library.take_along_axis(logits, candidates, axis=-1)
        return candidates, own_scores[:, None] + (predecessors * gates) @ successors.swapaxes(1, 2)


class DFlash(TracedDrafter):
    """A DFlash or DFlash2 drafter. Its two runners work on the same caches."""

    def __init__(self, description: Description) -> None:
        super().__init__(description.depth, DFlashLayer)
        self.settings: DFlashSettings = description.definition.config["settings"]
        self.selector: Selector | None = None

    def block_runner(self, cache_type: CacheType) -> Runner:
        """It runs blocks. With a selector, each token's logits are followed by its gates."""
        return self.lowered(self.traced(self._block, cache_type))

    def context_runner(self, cache_type: CacheType) -> Runner:
        """It stores the keys and values for a segment's `hidden_input`, whatever the segment's ids are."""
        return self.lowered(only_storing(self.traced(self._context, cache_type)))

    def _block(self, ids: mx.array, caches: list[Any]) -> mx.array:
        settings = self.settings
        x = self.model.embed_tokens(ids) * settings.embedding_scale
        for layer, cache in zip(self.model.layers, caches, strict=True):
            x = layer(x, cache)
        x = self.model.norm(x)
        logits = self.lm_head(x) * settings.logit_scale
        if settings.logit_cap:
            logits = mx.tanh(logits / settings.logit_cap) * settings.logit_cap
        return logits if self.selector is None else mx.concatenate([logits, self.selector.gate(x)], axis=-1)

    def _context(self, ids: mx.array, caches: list[Any]) -> mx.array:
        """Only what this stores is kept, and the sum is there so that the trace reaches it all."""
        total = self.model.embed_tokens(ids)
        states = hidden_input(ids, self.description.hidden_input_width, total.dtype)
        context = self.model.context_norm(self.model.context_proj(states))
        for layer, cache in zip(self.model.layers, caches, strict=True):
            total = total + layer.self_attn(context, cache=cache)
        return total


def describe_dflash(file: ModelFile, target: Model) -> Description:
    """Describe the drafter in a file. Unless it has its own, it shares its target's embedding and head."""
    main = target.description
    hidden = main.file.tensor("token_embd.weight").shape[-1]
    require_equal(file, target, "width", file.get("dflash.embedding_length", int), hidden)
    metadata = dict(file.metadata)
    metadata.pop("dflash.attention.causal", None)  # A `Reader` would refuse it, as it does a model that only embeds.
    tensors = {"token_embd.weight": main.file.tensor("token_embd.weight")} | file.tensors
    family = functools.partial(_dflash, original=file, target=target)
    dtype = mx.float32 if main.dtype == mx.float32 else mx.bfloat16  # Inner hidden states can overflow float16.
    description = describe(ModelFile(file.name, metadata, tensors), dtype, family=family)

    parts = dict(description.parts)
    if "token_embd.weight" not in file.tensors:
        parts["model.embed_tokens"] = Built(Embedding, (targets_matrix(target, "token_embd"), dtype))
    if "output.weight" not in file.tensors:
        parts["lm_head"] = targets_matrix(target, "output" if "output.weight" in main.file.tensors else "token_embd")
    return replace(description, parts=parts, hidden_input_width=hidden * len(_target_layers(file, target)))


def _dflash(model: Reader, original: ModelFile, target: Model) -> Definition:
    require_equal(original, target, "number of tokens", model.vocabulary, target.description.vocabulary)
    settings = _read_settings(model, original, target)
    model.ignore("rope.dimension_sections")  # All of its pairs are in M-RoPE's first section.
    rope = model.rope()
    model.ends()
    model.put("context_proj", model.matrix("fc", model.hidden, model.hidden * len(settings.target_layers)))
    model.put("context_norm", Norm(model.vector("enc.output_norm.weight", model.hidden), model.epsilon))
    has_selector = model.has_tensor("selector_hidden.weight")
    for layer in model.layers():
        layer.norms()
        _attention(layer, rope)
        layer.put("mlp", layer.block())
        if has_selector:
            layer.put("attention_conv", _convolution(layer, "attn_conv"))
            layer.put("mlp_conv", _convolution(layer, "ffn_conv"))
    if has_selector:
        model.parts["selector"] = _selector(model)
    return Definition("dflash", {"settings": settings})


def _target_layers(file: ModelFile, target: Model) -> tuple[int, ...]:
    """The file counts the layers whose inputs it takes, and we count those whose outputs they are."""
    inputs = file.get("dflash.target_layers", list)
    depth = target.description.depth
    if not inputs or any(type(layer) is not int or layer < 1 for layer in inputs):
        raise file.error("dflash.target_layers must be a list of positive whole numbers")
    if max(inputs) > depth:
        raise mismatch(file, target, f"it reads the output of layer {max(inputs)}, and the model has {depth}")
    return tuple(layer - 1 for layer in inputs)


def _read_settings(model: Reader, original: ModelFile, target: Model) -> DFlashSettings:
    block_size = model.get("block_size", int, _USUAL_BLOCK_SIZE)
    mask_token = original.get("tokenizer.ggml.mask_token_id", int)
    if block_size < 2:
        raise original.error(f"dflash.block_size is {block_size}, which leaves no place for a guess")
    if not 0 <= mask_token < model.vocabulary:
        raise original.error(f"its mask token, {mask_token}, isn't among the {model.vocabulary:,} tokens")
    return DFlashSettings(
        target_layers=_target_layers(original, target),
        block_size=block_size,
        mask_token=mask_token,
        two_way=TwoWay.NONE if original.get("dflash.attention.causal", bool, False) else TwoWay.ALL,
        embedding_scale=model.optional("embedding_scale", float) or 1.0,
        logit_scale=model.optional("logit_scale", float) or 1.0,
        logit_cap=model.optional("final_logit_softcapping", float),
    )


def _attention(layer: Layer, rope: Rope) -> None:
    model = layer.model
    window = model.optional("attention.sliding_window", int)
    is_windowed = layer.is_windowed(default_period=0)
    sinks = layer.optional_vector("attn_sinks.weight", model.heads)
    layer.attention(rope, general=Attention(window=window if is_windowed else None, sinks=sinks), head_norms=HEAD_NORMS)
    layer.put("value_scale", model.optional("attention.value_scale", float) or 1.0)


def _convolution(layer: Layer, stem: str) -> Built:
    model = layer.model
    taps = model.positive("conv_kernel_size", int)
    group_size = model.positive("conv_group_size", int)
    groups, remainder = divmod(model.hidden, group_size)
    if remainder or taps > _MOST_TAPS:
        raise model.file.unsupported(f"a convolution of {taps} taps in groups of {group_size} isn't supported")
    base = layer.vector(f"{stem}_base", 2 * taps * model.hidden).reshape(2, taps, groups, group_size)
    return Built(BlockConvolution, (base, layer.matrix(f"{stem}_proj", 2 * taps * groups, model.hidden)))


def _selector(model: Reader) -> Built:
    rank = model.positive("selector_rank", int)
    candidates = model.positive("selector_top_k", int)
    if candidates > min(model.vocabulary, model.hidden):
        raise model.file.error(f"dflash.selector_top_k is {candidates}, which is too many candidates")
    gate = model.matrix("selector_hidden", rank, model.hidden)
    predecessors = model.matrix("selector_predecessor", model.vocabulary, rank)
    successors = model.matrix("selector_successor", model.vocabulary, rank)
    return Built(Selector, (gate, predecessors, successors, candidates))
