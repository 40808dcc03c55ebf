"""A step in which short sequences share their cache updates, and their launches of an attention kernel."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from ...graph.nodes import Node, ancestors
from ...runner.interface import Segment
from ..plans import plan_cache
from .attention import first_seen
from .attention_layer import AttentionLayer, HeadLayout
from .cache import MlxCache
from .quantized import BUFFER_DTYPES, QuantizedRows
from .step import Step
from .tails import TAIL_ROWS, SharedTails, Tail

MOST_TOKENS = 8  # of one sequence. Each reads the keys by itself, as in MLX's own kernel for up to this many.
# MLX divides one head's keys among threadgroups from 1,024 or 4,096 of them, depending on the chip. Ours never does.
MOST_KEYS = 2048


class KeyRanges(NamedTuple):
    """Where one token's keys and values are: some rows of its sequence's own buffers, and then some of the tails."""

    token: int  # in the step
    sequence: int  # in the launch
    buffer_rows: int
    first_own_row: int
    own_rows: int
    first_tail_row: int
    tail_rows: int


class SharedAttention(Protocol):
    """A kernel that attends for the tokens of several sequences."""

    most_sequences: int

    def table(self, ranges: Sequence[KeyRanges]) -> mx.array:
        """The array that describes a launch's tokens."""

    def __call__(
        self, layer: AttentionLayer, queries: mx.array, table: mx.array, buffers: Sequence[mx.array]
    ) -> mx.array:
        """Attend for the table's tokens. `buffers` has the tails' keys and values, and then each sequence's own."""


Kernels = Mapping[HeadLayout, SharedAttention]
# It gives the kernel for these heads and this many sequences, or None where MLX's operations are to be used.
SharedAttentionPlanner = Callable[[HeadLayout, int], SharedAttention | None]


class StepMaker:
    """Makes the steps of one graph: shared where a kernel is chosen for every layer, and otherwise plain."""

    def __init__(self, outputs: Sequence[Node], planner: SharedAttentionPlanner) -> None:
        nodes = ancestors(outputs)
        attentions = [node for node in nodes if node.operation == "attention"]
        read = {source for node in attentions for source in node.inputs[1:]}
        appended = {node for node in nodes if node.operation == "kv_append"}
        # A drafter may read another model's cache, or fill one that its own step doesn't read.
        self._can_share = read == appended
        self._planner = planner
        self._head_layouts = set(map(HeadLayout.of, attentions))
        self._kernels_for = plan_cache(self._plan)

    def step_for(self, batch: Sequence[Segment]) -> Step:
        """The step that runs this batch."""
        sharing = [number for number, segment in enumerate(batch) if _can_share(segment)]
        kernels = self._kernels_for(len(sharing)) if sharing and self._can_share else None
        return SharedStep(batch, sharing, kernels) if kernels else Step(batch)

    def _plan(self, sequences: int) -> Kernels | None:
        kernels = {}
        for heads in self._head_layouts:
            kernel = self._planner(heads, sequences)
            if kernel is None:
                return None
            kernels[heads] = kernel
        return kernels


def _can_share(segment: Segment) -> bool:
    """Whether a segment decodes a few tokens of a short sequence."""
    tokens = len(segment.tokens)
    is_decoding = segment.logits_wanted == tokens and not segment.two_way
    return is_decoding and tokens <= MOST_TOKENS and segment.cache.length + tokens <= MOST_KEYS


class _Appended(NamedTuple):
    """What appending one layer's keys or values leaves for its attention."""

    indices: range  # of the KV buffers
    held: dict[int, Any]  # all the keys or values of each segment that doesn't share


class _SegmentRun(NamedTuple):
    """Neighbouring segments that one launch serves, or a single segment that doesn't share, which has no table."""

    segments: Sequence[int]
    table: mx.array | None


class SharedStep(Step):
    """The segments whose numbers are in `sharing` keep their new rows in shared tails. The others go one by one.

    MLX copies an array that it updates while a command that reads it is still queued. So in each layer the rows are
    first scattered to the tails, then any nearly full tail moves to its own buffers, and only then does attention read.
    """

    def __init__(self, batch: Sequence[Segment], sharing: Sequence[int], kernels: Kernels) -> None:
        super().__init__(batch)
        self._kernels = kernels
        self._others = sorted(set(range(len(batch))).difference(sharing))
        self._shared = _gather_tails({self.caches[number]: self.lengths[number] for number in sharing})
        self._own_buffers = [cache.buffers for cache in self.caches]
        self._parts: dict[tuple[Any, ...], list[_SegmentRun]] = {}
        self._tails: dict[int, Tail] = {}  # as attention finds them
        self._moving: dict[int, Tail] = {}  # the tails that are emptied in this step, as they were before it
        tokens: list[int] = []
        tail_rows: list[int] = []
        for number in sharing:
            tail = self.caches[number].tail
            assert tail
            self._tails[number] = tail
            length = self.lengths[number]
            used = self.pasts[number] - tail.start
            tokens += self._tokens_of(number)
            tail_rows += range(tail.first_row + used, tail.first_row + used + length)
            if used + 2 * length > TAIL_ROWS:  # Another step like this one wouldn't fit.
                self._moving[number] = tail
                self._tails[number] = replace(tail, start=self.pasts[number] + length)
        self._tail_rows = mx.array(tail_rows, mx.uint32)
        self._sharing_tokens = mx.array(tokens, mx.uint32) if self._others else None

    def advance(self) -> None:
        super().advance()
        for number in self._moving:
            self.caches[number].tail = self._tails[number]

    def append_kv(self, index: int, rows: mx.array) -> _Appended:
        self._shared.buffers[index][self._tail_rows] = rows[self._sharing_tokens] if self._others else rows
        for number, tail in self._moving.items():
            end = self.pasts[number] + self.lengths[number]
            self.caches[number].write_kv(index, tail.start, tail.rows(index, end))
        held = {number: self.caches[number].append_kv(index, self._own(rows, number)) for number in self._others}
        return _Appended(range(index, index + 1), held)

    def append_quantized_kv(self, index: int, rows: mx.array) -> _Appended:
        indices = range(index * len(BUFFER_DTYPES), (index + 1) * len(BUFFER_DTYPES))
        parts = list(map(self.append_kv, indices, QuantizedRows.of(rows)))
        held = {number: QuantizedRows(*(part.held[number] for part in parts)) for number in self._others}
        return _Appended(indices, held)

    def attend(self, layer: AttentionLayer, queries: mx.array, keys: _Appended, values: _Appended) -> mx.array:
        kernel = self._kernels[layer.heads]
        indices = (*keys.indices, *values.indices)
        tails = [self._shared.buffers[index] for index in indices]
        results = []
        for segments, table in self._parts_for(layer, indices[0]):
            if table is None:
                (number,) = segments
                arrays = (self._own(queries, number), keys.held[number], values.held[number])
                results.append(layer.attend(*arrays, self.pasts[number], self.batch[number].two_way).swapaxes(0, 2))
            else:
                own = [self._own_buffers[number][index] for number in segments for index in indices]
                results.append(kernel(layer, queries, table, tails + own))
        return mx.concatenate(results)

    def _tokens_of(self, number: int) -> range:
        return range(self.ends[number] - self.lengths[number], self.ends[number])

    def _own(self, rows: mx.array, number: int) -> mx.array:
        """From `[tokens, heads, 1, size]` to one segment's `[1, heads, tokens, size]`."""
        tokens = self._tokens_of(number)
        return rows[tokens.start : tokens.stop].swapaxes(0, 2)

    def _parts_for(self, layer: AttentionLayer, index: int) -> list[_SegmentRun]:
        """Buffers with the same window hold the same positions, so the layers of one kind share their tables."""
        buffer_window = self.caches[0].layout.kv_shapes[index].window
        kind = (layer.heads, layer.setting.window, layer.setting.is_chunked, buffer_window)
        if kind not in self._parts:
            self._parts[kind] = self._new_parts(layer, index)
        return self._parts[kind]

    def _new_parts(self, layer: AttentionLayer, index: int) -> list[_SegmentRun]:
        kernel = self._kernels[layer.heads]
        parts = []
        for is_sharing, group in itertools.groupby(range(len(self.batch)), self._tails.__contains__):
            neighbours = list(group)
            if not is_sharing:
                parts += [_SegmentRun([number], None) for number in neighbours]
                continue
            for start in range(0, len(neighbours), kernel.most_sequences):
                segments = neighbours[start : start + kernel.most_sequences]
                ranges = [
                    token_ranges
                    for sequence, number in enumerate(segments)
                    for token_ranges in self._key_ranges(layer, index, number, sequence)
                ]
                parts.append(_SegmentRun(segments, kernel.table(ranges)))
        return parts

    def _key_ranges(self, layer: AttentionLayer, index: int, number: int, sequence: int) -> list[KeyRanges]:
        """For each token of one segment."""
        cache = self.caches[number]
        tail = self._tails[number]
        ranges = []
        for position, token in enumerate(self._tokens_of(number), self.pasts[number]):
            first = first_seen(layer.setting, position)
            first_in_tail = min(max(tail.start, first), position + 1)
            ranges.append(
                KeyRanges(
                    token,
                    sequence,
                    buffer_rows=cache.buffers[index].shape[2],
                    first_own_row=first - cache.first_position(index),
                    own_rows=first_in_tail - first,
                    first_tail_row=tail.first_row + max(first_in_tail - tail.start, 0),
                    tail_rows=position + 1 - first_in_tail,
                )
            )
        return ranges


def _gather_tails(new_tokens: Mapping[MlxCache, int]) -> SharedTails:
    """Give all these caches slots in the same tails, each with space for its new tokens.

    Any other cache leaves, and keeps the arrays as they are now. If this step fails, it then can't have spoiled them.
    """
    in_use = (cache.tail.shared for cache in new_tokens if cache.tail)
    shared = next((tails for tails in in_use if tails.suits(len(new_tokens))), None)
    shared = shared or SharedTails(next(iter(new_tokens)).buffers, len(new_tokens))
    for holder in list(shared.holders.values()):
        if holder not in new_tokens:
            holder.release_tail()
    for cache, tokens in new_tokens.items():
        tail = cache.tail
        if not (tail and tail.shared is shared and cache.length + tokens - tail.start <= TAIL_ROWS):
            cache.take_tail(shared)
    return shared
