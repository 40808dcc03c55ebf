"""One sequence's attention on MLX's operations."""

import itertools

import mlx.core as mx

from ...graph.nodes import Attention, Shape, TwoWay
from ...support import host
from .quantized import QuantizedRows

_NO_WINDOW = -1  # as MLX spells it
# On a GPU, MLX gives up to this many queries to its vector kernel, or else to unfused operations with an array mask.
_MOST_VECTOR_QUERIES = 8
_MOST_VECTOR_ROWS = 32  # That kernel takes this many, counting the queries of all the heads that share a key.
_VECTOR_HEAD_SIZES = {(64, 64), (96, 64), (96, 96), (128, 128), (192, 128), (256, 256)}  # of keys and values


class MlxAttention:
    """One layer's attention, with any window, cap or sinks.

    An array mask rules out MLX's fastest kernels, so keys that no query sees are sliced off instead, and queries that
    no fused kernel takes together are taken in runs.
    """

    def __init__(self, setting: Attention, dtype: mx.Dtype) -> None:
        self._setting = setting
        self._on_gpu = host.current.gpu_is_default()
        self._sinks = None if setting.sinks is None else mx.array(setting.sinks, dtype)

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, past: int, two_way: TwoWay = TwoWay.NONE
    ) -> mx.array:
        """Attend within one sequence. Each array is `[1, heads, tokens, size]`.

        The queries follow `past` earlier tokens, and the keys and values end with the queries' own.
        """
        count = queries.shape[2]
        if count == 1 or self._setting.cap or two_way & self._setting.layer_kind:
            return self._attend_run(queries, keys, values, past, two_way)
        starts = self._run_starts(queries, keys, values, past)
        if len(starts) == 1:
            return self._attend_run(queries, keys, values, past, two_way)
        results = []
        for start, stop in itertools.pairwise([*starts, count]):
            seen = slice(keys.shape[2] - count + stop)
            arrays = (queries[:, :, start:stop], keys[:, :, seen], values[:, :, seen])
            results.append(self._attend_run(*arrays, past + start, two_way))
        return mx.concatenate(results, axis=2)

    def _run_starts(self, queries: mx.array, keys: mx.array, values: mx.array, past: int) -> list[int]:
        """A run ends with a window's chunk, or where MLX's vector kernel would refuse more."""
        _, heads, count, key_size = queries.shape
        starts = {0}
        window = self._setting.window
        if window and self._setting.is_chunked:
            starts.update(range(-past % window, count, window))
        has_vector_kernel = self._on_gpu and (key_size, values.shape[3]) in _VECTOR_HEAD_SIZES
        most_queries = _MOST_VECTOR_ROWS * keys.shape[1] // heads
        if has_vector_kernel and most_queries and count <= _MOST_VECTOR_QUERIES:
            starts.update(range(0, count, most_queries))
        return sorted(starts)

    def _attend_run(self, queries: mx.array, keys: mx.array, values: mx.array, past: int, two_way: TwoWay) -> mx.array:
        setting = self._setting
        count = queries.shape[2]
        end = past + count
        first_key = first_seen(setting, past) if setting.window else 0
        if setting.window and end - first_key < keys.shape[2]:
            keys = keys[:, :, first_key - end :]
            values = values[:, :, first_key - end :]
        if setting.value_size:
            values = values[..., : setting.value_size]

        mask: mx.array | str | None = None if count == 1 else "causal"
        sliding_window = _NO_WINDOW
        if count > 1:
            window_moves = bool(setting.window) and first_seen(setting, end - 1) > first_key
            if two_way & setting.layer_kind:
                mask = _mask(setting, first_key, past, end, two_way) if window_moves else None
            elif setting.cap:
                mask = _mask(setting, first_key, past, end, two_way)
            elif window_moves and setting.window:
                sliding_window = setting.window
        if setting.cap:
            return capped_attention(queries, keys, values, setting.scale, setting.cap, mask)
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=setting.scale, mask=mask, window_size=sliding_window, sinks=self._sinks
        )


class QuantizedAttention:
    """One layer's attention over keys and values in 8 bits.

    MLX's fused attention can't read those, so this is two quantized products with a softmax between them. The cache is
    never expanded, but all of a segment's scores are held, in float32.
    """

    def __init__(self, setting: Attention, value_size: int) -> None:
        self._setting = setting
        self._value_size = value_size
        self._on_gpu = host.current.gpu_is_default()
        self._sinks = None if setting.sinks is None else mx.array(setting.sinks[:, None, None], mx.float32)

    def attend(
        self, queries: mx.array, keys: QuantizedRows, values: QuantizedRows, past: int, two_way: TwoWay = TwoWay.NONE
    ) -> mx.array:
        """Attend within one sequence, as `MlxAttention.attend` does. The queries and the result are float32."""
        setting = self._setting
        _, heads, count, _ = queries.shape
        end = past + count
        first_key = first_seen(setting, past)
        if end - first_key < keys.codes.shape[2]:
            keys = keys.latest(end - first_key)
            values = values.latest(end - first_key)

        grouped = self._grouped_shape(heads, keys.codes.shape[1], count)
        by_head = (1, heads, count, -1)
        scale = setting.scale / setting.cap if setting.cap else setting.scale
        scores = keys.scores((queries * scale).reshape(grouped)).reshape(by_head)
        if setting.cap:
            scores = mx.tanh(scores) * setting.cap
        if count > 1:
            scores = mx.where(_mask(setting, first_key, past, end, two_way), scores, mx.finfo(scores.dtype).min)
        weights = mx.softmax(scores, axis=-1)
        # Slicing a latent out of the cached keys would copy it, so the whole keys are summed and the sums are sliced.
        out = values.weighted_sums(weights.reshape(grouped)).reshape(by_head)[..., : self._value_size]
        if self._sinks is None:
            return out
        weight_of_keys = mx.sigmoid(mx.logsumexp(scores, axis=-1, keepdims=True) - self._sinks)  # A sink has the rest.
        return out * weight_of_keys

    def _grouped_shape(self, heads: int, key_heads: int, count: int) -> Shape:
        """How the queries that share a key head go into a product.

        On a GPU they are a batch, as in mlx-lm, because MLX divides a long sum among threadgroups only for fewer than
        four rows. On a CPU they are rows, because a batch would copy the cache for each.
        """
        group = heads // key_heads
        return (1, key_heads, group, count, -1) if self._on_gpu else (1, key_heads, 1, group * count, -1)


def first_seen(setting: Attention, position: int) -> int:
    """The first token that the one at this position attends to."""
    window = setting.window or position + 1
    return position - position % window if setting.is_chunked else max(position - window + 1, 0)


def _mask(setting: Attention, first_key: int, past: int, end: int, two_way: TwoWay) -> mx.array:
    """`[queries, keys]`: whether each token from `past` up to `end` sees each one from `first_key` on."""
    keys = mx.arange(first_key, end)
    last_seen = mx.array([end - 1]) if two_way & setting.layer_kind else mx.arange(past, end)
    is_earlier = keys <= last_seen[:, None]
    if not setting.window:
        return is_earlier
    first_keys = mx.array([first_seen(setting, position) for position in range(past, end)])
    return (first_keys[:, None] <= keys) & is_earlier


def capped_attention(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, cap: float, mask: mx.array | str | None
) -> mx.array:
    """Attention whose scores are `cap * tanh(score / cap)`, for which MLX has no fused kernel."""
    assert not isinstance(mask, str)
    grouped = mx.unflatten(queries * (scale / cap), 1, (keys.shape[1], -1))
    scores = mx.tanh(grouped @ keys[:, :, None].swapaxes(-1, -2)) * cap
    if mask is not None:
        scores = mx.where(mx.expand_dims(mask, -3), scores, mx.finfo(scores.dtype).min)
    return (mx.softmax(scores, axis=-1, precise=True) @ values[:, :, None]).flatten(1, 2)
