"""The kinds of attention that mlx-lm lacks, or writes in a way that can't be traced.

Loading sets each module's projections, norms and `rope`. Masks and caches are mlx-lm's, which have no types.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...backends.mlx.attention import capped_attention
from ...errors import UnsupportedError
from ...graph import markers
from ...graph.nodes import Attention


class GeneralAttention(nn.Module):
    """Llama's attention, with any of: head norms, a temperature, a window or chunks, capped scores, and a gate."""

    def __init__(self, heads: int, key_heads: int, kind: Attention) -> None:
        super().__init__()
        self.heads = heads
        self.key_heads = key_heads
        self.window = kind.window
        self.is_chunked = kind.is_chunked
        self.cap = kind.cap
        self.sinks = kind.sinks  # Only a trace heeds them, because only drafters have them.
        self.q_norm = None
        self.k_norm = None
        self.temperature = None
        self.gate = None  # It gives a factor for each head's result, or for each of its numbers.

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        """Attend over x: `[batch, tokens, hidden]`. `mask` is the causal one that mlx-lm's model made."""
        offset = _offset_of(cache)
        queries = self.rope(_split_heads(self.q_proj(x), self.heads, self.q_norm), offset)
        keys = self.rope(_split_heads(self.k_proj(x), self.key_heads, self.k_norm), offset)
        if self.temperature is not None:
            queries = self.temperature(queries, offset)
        if not markers.is_tracing():
            mask = self._mask(x, mask, cache)  # It depends on the cache's length before the update.
        values = _split_heads(self.v_proj(x), self.key_heads)
        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)

        if markers.is_tracing():
            kind = Attention(self.scale, self.window, self.is_chunked, self.cap, self.sinks)
            out = markers.attention(queries, keys, values, kind)
        elif self.cap:
            if not isinstance(keys, mx.array):
                raise UnsupportedError("attention with capped scores can't use a quantized cache (kv_bits)")
            out = capped_attention(queries, keys, values, self.scale, self.cap, mask)
        else:
            out = _mlx_lm_base().scaled_dot_product_attention(queries, keys, values, cache, self.scale, mask)
        out = out.swapaxes(1, 2)
        if self.gate is not None:
            out = out * mx.unflatten(self.gate(x), -1, (self.heads, -1))
        return self.o_proj(out.flatten(2))

    def _mask(self, x: mx.array, causal_mask: Any, cache: Any) -> Any:
        if self.window and self.is_chunked:
            return _chunked_mask(self.window, x.shape[1], causal_mask, cache)
        if self.window or self.cap:
            return _mlx_lm_base().create_attention_mask(x, cache, self.window, return_array=bool(self.cap))
        return causal_mask


class LatentAttention(nn.Module):
    """DeepSeek's MLA. Queries are moved into the latent's space, so that all heads share one key and one value."""

    def __init__(self, heads: int, scale: float) -> None:
        super().__init__()
        self.heads = heads
        self.scale = scale

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        """Attend over x: `[batch, tokens, hidden]`."""
        offset = _offset_of(cache)
        kv_rank = self.kv_a_layernorm.weight.size
        latent, key_rope = mx.split(self.kv_a_proj_with_mqa(x)[:, None], [kv_rank], axis=-1)
        values = self.kv_a_layernorm(latent)
        keys = mx.concatenate([values, self.rope(key_rope, offset)], axis=-1)

        queries = mx.unflatten(self._project_queries(x), -1, (self.heads, -1))
        nope_size = queries.shape[-1] - key_rope.shape[-1]  # the part of a head that RoPE leaves alone
        query_nope, query_rope = mx.split(queries, [nope_size], axis=-1)
        query_latent = self.embed_q(query_nope).swapaxes(1, 2)
        queries = mx.concatenate([query_latent, self.rope(query_rope.swapaxes(1, 2), offset)], axis=-1)

        if cache is not None:
            keys, values = cache.update_and_fetch(keys, values)
        out = _mlx_lm_base().scaled_dot_product_attention(queries, keys, values, cache, self.scale, mask)
        return self.o_proj(self.unembed_out(out.swapaxes(1, 2)).flatten(2))

    def _project_queries(self, x: mx.array) -> mx.array:
        if "q_proj" in self:
            return self.q_proj(x)
        return self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))


@functools.cache
def _mlx_lm_base() -> ModuleType:
    """It is imported late because `inspect` describes a model without mlx-lm, which is optional and slow to import."""
    return importlib.import_module("mlx_lm.models.base")


def _offset_of(cache: Any) -> int | mx.array:
    """The position of the first new token. A batch's cache has one for each sequence."""
    return 0 if cache is None else cache.offset


def _split_heads(x: mx.array, heads: int, norm: nn.Module | None = None) -> mx.array:
    """From `[batch, tokens, heads * head_size]` to `[batch, heads, tokens, head_size]`."""
    x = mx.unflatten(x, -1, (heads, -1))
    if norm is not None:
        x = norm(x)
    return x.swapaxes(1, 2)


def _chunked_mask(chunk: int, tokens: int, causal_mask: Any, cache: Any) -> Any:
    """A mask with which each token sees back only to the last multiple of `chunk`."""
    offset = _offset_of(cache)
    if isinstance(offset, int) and offset + tokens <= chunk:
        return causal_mask
    if hasattr(cache, "max_size"):
        raise UnsupportedError("a rotating cache (max_kv_size) can't go past the first chunk of attention")
    cached = offset if isinstance(offset, int) else cache.size()
    start = mx.array(offset).reshape(-1, 1, 1, 1)
    query_positions = start + mx.arange(tokens)[:, None]
    key_positions = start + mx.arange(-cached, tokens)  # A batch's padding gets negative positions, which hides it.
    chunk_starts = query_positions - query_positions % chunk
    return (key_positions <= query_positions) & (key_positions >= chunk_starts)
