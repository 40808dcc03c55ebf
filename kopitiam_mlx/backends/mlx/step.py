"""One step's ragged batch, as the MLX lowering's operations see it."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import mlx.core as mx

from ...graph.nodes import Rope
from ...runner.interface import Segment
from .attention_layer import AttentionLayer
from .cache import MlxCache
from .quantized import QuantizedRows

Held = Any  # What a step's appending leaves for its own `attend`. Here it is a list of each sequence's keys or values.


class Step:
    """The tokens, positions and caches of one batch.

    Every value in a step is `[tokens, ...]`, with the segments' tokens end to end. Only the operations that use a cache
    look at the segments one by one.
    """

    def __init__(self, batch: Sequence[Segment]) -> None:
        self.batch = batch
        self.caches = [cast(MlxCache, segment.cache) for segment in batch]
        self.pasts = [segment.lender.length - 1 if segment.lender else segment.cache.length for segment in batch]
        self.lengths = [len(segment.tokens) for segment in batch]
        self.ends = list(itertools.accumulate(self.lengths))
        self.tokens = self.ends[-1]
        positions = [position for segment in batch for position in segment.positions]
        self.positions = positions[0] if self.tokens == 1 else mx.array(positions, mx.int32)
        self.long_rope = [segment.long_rope for segment in batch for _ in segment.positions]
        self.midpoint: mx.array | None = None  # It follows the attention that reads the middle KV buffer.

    def ids(self) -> mx.array:
        """All the tokens' ids. Some may be arrays that the last step hasn't computed yet."""
        parts = [segment.tokens for segment in self.batch]
        if not any(isinstance(part, mx.array) for part in parts):
            return mx.array(list(itertools.chain.from_iterable(parts)), mx.uint32)
        return mx.concatenate([mx.array(cast(mx.array, part), mx.uint32) for part in parts])

    def positions_on_axis(self, rope: Rope) -> mx.array:
        """All the tokens' positions on one of M-RoPE's axes."""
        by_segment = (rope.positions(segment.positions, segment.cells) for segment in self.batch)
        return mx.array(list(itertools.chain.from_iterable(by_segment)), mx.int32)

    def hidden_input(self) -> mx.array:
        """The hidden states that a draft layer takes beside the ids, or the images' rows."""
        return mx.concatenate([mx.asarray(cast(mx.array, segment.hidden_input)) for segment in self.batch])

    def split(self, rows: mx.array, axis: int = 0) -> list[mx.array]:
        """Split the tokens along this axis into one array for each segment."""
        return [rows] if len(self.ends) == 1 else list(mx.split(rows, self.ends[:-1], axis))

    def advance(self) -> None:
        """Have the caches count the step's tokens, once all its layers have been added to MLX's graph."""
        for cache, length in zip(self.caches, self.lengths, strict=True):
            cache.advance(length)

    # The operations that use a cache. Skipping the loops for a lone token saves 3% of its step's Python time.

    def append_kv(self, index: int, rows: mx.array) -> Held:
        """Append keys or values, `[tokens, heads, 1, size]`, to one buffer of each cache. Returns what each holds."""
        if self.tokens == 1:
            return [self.caches[0].append_kv(index, rows)]
        return [cache.append_kv(index, own) for cache, own in zip(self.caches, self._split_heads(rows), strict=True)]

    def append_quantized_kv(self, index: int, rows: mx.array) -> Held:
        """The same in 8 bits, where each index stands for three buffers."""
        parts = QuantizedRows.of(rows)
        held = [self.append_kv(buffer, part) for buffer, part in enumerate(parts, index * len(parts))]
        return list(map(QuantizedRows, *held))

    def borrow_kv(self, index: int) -> list[mx.array]:
        """The keys or values that one buffer of each segment's lender holds."""
        return [cast(MlxCache, segment.lender).filled(index) for segment in self.batch]

    def borrow_quantized_kv(self, index: int) -> list[QuantizedRows]:
        """The same in 8 bits."""
        count = len(QuantizedRows._fields)
        return list(map(QuantizedRows, *map(self.borrow_kv, range(index * count, (index + 1) * count))))

    def previous(self, rows: mx.array) -> mx.array:
        """For each token, the row of the one before it. A segment's first token gets zeros."""
        zeros = mx.zeros_like(rows[:1])
        return mx.concatenate([part for own in self.split(rows) for part in (zeros, own[:-1])])

    def attend(self, layer: AttentionLayer, queries: mx.array, keys: Held, values: Held) -> mx.array:
        """Run each sequence's attention. The queries and the result are `[tokens, heads, 1, size]`."""
        if self.tokens == 1:
            return layer.attend(queries, keys[0], values[0], self.pasts[0])
        two_ways = [segment.two_way for segment in self.batch]
        parts = list(map(layer.attend, self._split_heads(queries), keys, values, self.pasts, two_ways))
        if self.tokens > len(parts):
            parts = [part.swapaxes(0, 2) for part in parts]
        return mx.concatenate(parts)

    def recur(self, index: int, *inputs: mx.array) -> mx.array:
        """Take one recurrent layer through each sequence's tokens."""
        by_sequence = zip(*map(self.split, inputs), strict=True)
        return mx.concatenate([cache.recur(index, own) for cache, own in zip(self.caches, by_sequence, strict=True)])

    def _split_heads(self, rows: mx.array) -> list[mx.array]:
        """From `[tokens, heads, 1, size]` to each segment's `[1, heads, tokens, size]`, as attention takes them."""
        if self.tokens == len(self.ends):
            return self.split(rows)
        return self.split(rows.swapaxes(0, 2), axis=2)
