"""Checking our attention kernel, and timing it against attending to one sequence at a time."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ... import reference
from ...graph.interpreter import attend
from ...graph.nodes import Attention
from ...reference import accuracy
from ...runner.interface import Segment
from ...runner.layout import CacheLayout, KvShape
from ...support.capacity import gpu_can_lend
from ..base import dtype_name
from ..mlx import quantized
from ..mlx.attention_layer import AttentionLayer, HeadLayout
from ..mlx.cache import MlxCache
from ..mlx.shared_step import MOST_KEYS, SharedStep
from ..mlx.step import Step
from . import checks
from .attention import AttentionKernel
from .contest import PLAIN, Contest, TimedRun, chain

KERNEL = "kernel"
BANDS = (1, 3, 8)  # counts of sequences. The last also stands for any more.
_TIMED_LAYERS = 4
_TIMED_KEYS = MOST_KEYS // 2
_SAMPLE_WINDOW = 45  # It takes the kernel's loop round more than once, and ends it part way.
_SAMPLE_PASTS = (50, 0, 7)  # The first outgrows the window. More sequences repeat the last.
_SAMPLE_STEPS = 2  # The second finds rows in the tails.


def band(sequences: int) -> int:
    """The count of sequences that stands for this one."""
    return next((most for most in BANDS if sequences <= most), BANDS[-1])


class AttentionContest(Contest):
    """Appending to the caches of a band of short sequences, and attending to them."""

    names = (KERNEL, PLAIN)

    def __init__(self, heads: HeadLayout, sequences: int) -> None:
        self._heads = heads
        self._sequences = band(sequences)
        self.key = f"{self.variant(KERNEL)} {heads.query_count}/{heads.key_count} heads, band {self._sequences}"

    def variant(self, name: str) -> str:
        heads = self._heads
        cache = " q8_0" if heads.is_quantized else ""
        cap = " capped" if heads.is_capped else ""
        sizes = f"{heads.key_size}x{heads.cached_value_size}>{heads.value_size}"
        return f"attention{cap} {sizes} {dtype_name(heads.dtype)}{cache}"

    def likely(self) -> Iterable[Contest]:
        return [AttentionContest(self._heads, sequences) for sequences in BANDS if sequences > 1]

    def measure(self, name: str) -> checks.Measured:
        """The sample fills every input of a launch, and has grouped heads, a window, sinks and a draft."""
        heads = self._heads._replace(query_count=4, key_count=2)
        setting = _setting(heads)._replace(window=_SAMPLE_WINDOW, sinks=np.linspace(-1, 2, heads.query_count))
        layer = AttentionLayer(setting, heads)
        kernel = AttentionKernel(heads)
        pasts = [*_SAMPLE_PASTS, *[_SAMPLE_PASTS[-1]] * kernel.most_sequences][: kernel.most_sequences]
        lengths = [2, *[1] * (len(pasts) - 1)]
        random = np.random.default_rng(0)
        sequences = [
            _Sample(heads, past + _SAMPLE_STEPS * length, random) for past, length in zip(pasts, lengths, strict=True)
        ]
        caches = [sample.cache(past) for sample, past in zip(sequences, pasts, strict=True)]
        for _ in range(_SAMPLE_STEPS):
            batch = list(map(_segment, caches, lengths))
            tokens = [(sample, at) for sample, each in zip(sequences, batch, strict=True) for at in each.positions]
            by_token = [sample.token(at) for sample, at in tokens]
            queries, keys, values = (mx.stack(list(rows)) for rows in zip(*by_token, strict=True))
            step = SharedStep(batch, range(len(batch)), {heads: kernel})
            result = _attended(step, layer, 0, keys, values, queries)
            step.advance()
        expected = np.stack([sample.attention_at(at, setting) for sample, at in tokens])
        errors = accuracy.row_errors(result, expected)
        return checks.Measured(errors.max(), checks.limit(heads.dtype))

    def can_be_timed(self) -> bool:
        heads = self._heads
        numbers = heads.key_count * (heads.key_size + heads.cached_value_size)
        return gpu_can_lend(2 * self._sequences * _TIMED_LAYERS * _TIMED_KEYS * numbers * heads.dtype.size)

    def timed_runs(self, names: Sequence[str]) -> dict[str, TimedRun]:
        return {name: self._timed_run(name) for name in names}

    def _timed_run(self, name: str) -> TimedRun:
        heads = self._heads
        layer = AttentionLayer(_setting(heads), heads)
        caches = [_empty_cache(heads, _TIMED_LAYERS, _TIMED_KEYS + 1) for _ in range(self._sequences)]
        for cache in caches:
            cache.advance(_TIMED_KEYS)
        batch = [_segment(cache, 1) for cache in caches]
        sample = _Sample(heads, self._sequences, np.random.default_rng(0))
        kernels = {heads: AttentionKernel(heads)}

        def run() -> mx.array:
            step = SharedStep(batch, range(len(batch)), kernels) if name == KERNEL else Step(batch)
            layers = (
                functools.partial(_attended, step, layer, number, sample.keys, sample.values)
                for number in range(_TIMED_LAYERS)
            )
            return chain(layers, sample.queries)

        return run


class _Sample:
    """One sequence's random queries, keys and values, each `[tokens, heads, 1, size]`."""

    def __init__(self, heads: HeadLayout, tokens: int, random: np.random.Generator) -> None:
        def normal(count: int, size: int) -> mx.array:
            return mx.array(random.standard_normal((tokens, count, 1, size), np.float32), heads.dtype)

        self._heads = heads
        self.queries = normal(heads.query_count, heads.key_size)
        self.keys = normal(heads.key_count, heads.key_size)
        self.values = normal(heads.key_count, heads.cached_value_size)

    def token(self, position: int) -> tuple[mx.array, mx.array, mx.array]:
        return self.queries[position], self.keys[position], self.values[position]

    def cache(self, length: int) -> MlxCache:
        """A cache that holds the first tokens."""
        cache = _empty_cache(self._heads, layers=1, capacity=len(self.keys))
        if length:
            step = Step([_segment(cache, length)])
            _appended(step, self._heads, 0, self.keys[:length])
            _appended(step, self._heads, 1, self.values[:length])
            step.advance()
        return cache

    def attention_at(self, position: int, setting: Attention) -> np.ndarray:
        """In float64, from the keys and values as a cache rounds them."""
        seen = slice(max(position + 1 - _SAMPLE_WINDOW, 0), position + 1)
        keys, values = (self._as_cached(rows[seen]).swapaxes(0, 2) for rows in (self.keys, self.values))
        return attend(setting, reference.as_float64(self.queries[position])[None], keys, values)[0]

    def _as_cached(self, rows: mx.array) -> np.ndarray:
        if self._heads.is_quantized:
            rows = quantized.QuantizedRows.of(rows).expanded()[..., : rows.shape[-1]]
        return reference.as_float64(rows)


def _setting(heads: HeadLayout) -> Attention:
    return Attention(heads.key_size**-0.5, cap=1.5 if heads.is_capped else None, value_size=heads.value_size)


def _empty_cache(heads: HeadLayout, layers: int, capacity: int) -> MlxCache:
    sizes = [heads.key_size, heads.cached_value_size] * layers
    forms = [
        form for size in sizes for form in quantized.buffer_forms(size, None if heads.is_quantized else heads.dtype)
    ]
    shapes = tuple(KvShape(heads.key_count * form.width, heads=heads.key_count) for form in forms)
    layout = CacheLayout(shapes, heads.dtype.size, recurrent_numbers=0, recurrent_input_numbers=0)
    cache = MlxCache(layout, [form.empty(heads.key_count) for form in forms], recurrent_layers=[])
    cache.reserve(capacity)
    return cache


def _segment(cache: MlxCache, tokens: int) -> Segment:
    return Segment(cache, [0] * tokens, range(cache.length, cache.length + tokens), logits_wanted=tokens)


def _appended(step: Step, heads: HeadLayout, index: int, rows: mx.array) -> Any:
    return step.append_quantized_kv(index, rows) if heads.is_quantized else step.append_kv(index, rows)


def _attended(
    step: Step, layer: AttentionLayer, number: int, keys: mx.array, values: mx.array, queries: mx.array
) -> mx.array:
    """What the layer with this number does in a step."""
    held_keys = _appended(step, layer.heads, 2 * number, keys)
    held_values = _appended(step, layer.heads, 2 * number + 1, values)
    return step.attend(layer, queries, held_keys, held_values)
