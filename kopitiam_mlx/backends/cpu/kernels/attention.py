"""Attention for prefill, in the manner of FlashAttention.

A task takes one *tile* of the queries that share a key head. A query is a (token, head) pair, and each has one lane of
a vector, so the softmax needs no work across lanes. The task goes through the keys in blocks, and keeps a running
maximum, sum of weights and weighted sum of values for each query.
"""

from typing import NamedTuple, TypeVar

from ....jit.compiler import Float
from ....jit.vectors import F32, I32, Address, Code, Value, Variable, exp
from ..runtime.memory import CACHE_LINE
from .heads import KvFormat
from .lanes import LaneArray, accumulator_count
from .maps import tanh
from .tables import ADDRESS, CAPACITY, LENGTH, SEQUENCE_WORDS, SequenceEntry, cache_entry, sequence_entry

KEY_BLOCK = 32
MASKED = -1e30  # the score of a key that a query doesn't see
MIN_TOTAL_WEIGHT = 1e-30  # A padding token sees no keys, and must not divide by zero.
_NEGLIGIBLE_SCORE = 60.0  # A score this far under the maximum gets no weight.

# The host counts tasks with Python integers, and a kernel finds its task with the same arithmetic on values.
Integer = TypeVar("Integer", int, Value)


class AttentionSpec(NamedTuple):
    """What the attention kernels are compiled for."""

    query_heads: int
    keys: KvFormat
    values: KvFormat
    is_chunked: bool = False
    cap: float | None = None
    has_sinks: bool = False

    @property
    def group(self) -> int:
        """The number of query heads that share a key head."""
        return self.query_heads // self.keys.heads

    @property
    def lanes(self) -> int:
        """The number of queries in a tile."""
        return self.keys.isa.panel_rows

    def capped(self, score: Value) -> Value:
        """The score after any soft cap."""
        return tanh(score * (1 / self.cap)) * self.cap if self.cap else score

    def tiles(self, length: Integer) -> Integer:
        """The number of tiles for each key head of a sequence with this many new tokens."""
        return (length * self.group + self.lanes - 1) // self.lanes


def first_visible(spec: AttentionSpec, position: Value, window: Value, seen_from: Value) -> Value:
    """The first position that the token at `position` attends to."""
    width = window.to(position.element)
    origin = seen_from.to(position.element)
    reach = (position - origin).at_least(0) % width if spec.is_chunked else width - 1
    return (position - reach).at_least(origin)


def softmax_weight(score: Value, peak: Value) -> Value:
    """`exp(score - peak)`, or zero where that is negligible, which keeps slow subnormal numbers out of the sums."""
    matters = score > (peak - _NEGLIGIBLE_SCORE).at_least(MASKED)
    weight = matters.where(exp(score - peak), 0.0)
    return score.fma(0.0, weight)  # A score that isn't finite becomes NaN, so that it is noticed in the logits.


def attend(
    code: Code,
    spec: AttentionSpec,
    task: Value,
    thread: Value,
    *,
    queries: Address,
    query_stride: Value,
    out: Address,
    out_stride: Value,
    sequences: Address,
    staged_keys: Address,
    staged_values: Address,
    staged_capacity: Value,
    key_caches: Address,
    value_caches: Address,
    window: Value,
    layer_kind: Value,
    scale: Float,
    sinks: Address,
) -> None:
    """Attend for one tile of queries. queries, out: float32 `[tokens, heads, head size]`.

    The keys and values of earlier tokens are in the sequence's caches, and those of this batch are staged.
    """
    number, own_task = _find_sequence(spec, sequences, task)
    sequence = SequenceEntry.load(sequence_entry(sequences, number.value))
    lanes = spec.lanes
    tiles = spec.tiles(sequence.length)
    key_head = own_task.value // tiles
    # Later tiles see more keys. They go first, so that the threads finish at about the same time.
    first_query = (tiles - 1 - own_task.value % tiles) * lanes
    query_count = (sequence.length * spec.group - first_query).at_most(lanes)

    def head_of(lane: Value) -> Value:
        return key_head * spec.group + (first_query + lane) % spec.group

    def offset_of(lane: Value, token_stride: Value, head_size: int) -> Value:
        token = sequence.first_token + (first_query + lane) // spec.group
        return token * token_stride + head_of(lane) * 4 * head_size

    def query_row(lane: Value) -> Address:
        """A lane past the last query repeats it."""
        return queries + offset_of(lane.at_most(query_count - 1), query_stride, spec.keys.size)

    tile_queries = LaneArray(code, spec.keys.size, lanes)
    tile_queries.read_rows(query_row, scale)
    totals = LaneArray(code, spec.values.size, lanes, zeroed=True)

    # Each lane sees the keys from `first_seen` to `last_seen`, and the whole tile those from `start` up to `stop`.
    positions = (code.constant(range(lanes), I32) + first_query.to(I32)) // spec.group + sequence.past.to(I32)
    last_seen = sequence.last_seen(positions, layer_kind)
    first_seen = first_visible(spec, positions, window, sequence.seen_from)
    start = first_visible(spec, sequence.past + first_query // spec.group, window, sequence.seen_from)
    stop = sequence.last_seen(sequence.past + (first_query + query_count - 1) // spec.group, layer_kind) + 1

    block_rows = code.stack(KEY_BLOCK * max(spec.keys.size, spec.values.size) * 4)

    def load_block(kv_format: KvFormat, caches: Address, staged: Address, block: Value) -> None:
        """Widen a block of keys or values into `block_rows`, as float32 `[KEY_BLOCK, head size]`."""
        cache = cache_entry(caches, number.value)
        row_bytes = kv_format.row_bytes
        capacity = cache.word(CAPACITY)
        cached_start = cache.word(ADDRESS) + key_head * capacity * row_bytes
        staged_start = (
            staged.as_word() + (key_head * staged_capacity + sequence.first_token - sequence.past) * row_bytes
        )
        ring_start = block // capacity * capacity  # A block wraps at most once, which saves a division for each key.
        with code.range(KEY_BLOCK) as row:
            key = (block + row).at_least(start).at_most(stop - 1)
            slot = (key - ring_start < capacity).where(key - ring_start, key - ring_start - capacity)
            is_cached = key < sequence.past
            source = code.address(is_cached.where(cached_start + slot * row_bytes, staged_start + key * row_bytes))
            for offset in range(0, row_bytes, CACHE_LINE):
                (source + (KEY_BLOCK * row_bytes + offset)).prefetch()
            (block_rows + row * 4 * kv_format.size).store(kv_format.load(source))

    scores = LaneArray(code, KEY_BLOCK, lanes)
    peak = code.variable(code.constant(MASKED, F32, lanes))
    total_weight = code.zeros(lanes)
    if spec.has_sinks:  # A sink is one more key, whose value is zero.
        with code.range(lanes) as lane:
            sink = sinks + 4 * head_of(lane)
            scores.element(code.integer(0), lane).store(sink.load(F32))
        peak.value = scores.start.load(F32, lanes)
        total_weight.value = code.constant(1, F32, lanes)

    # Blocks start at fixed positions, so the result doesn't depend on how a prompt is cut into chunks.
    with code.range(stop, start=start // KEY_BLOCK * KEY_BLOCK, step=KEY_BLOCK) as block:
        load_block(spec.keys, key_caches, staged_keys, block)
        earlier_peak = peak.value
        _score_block(spec, tile_queries, block_rows, block, first_seen, last_seen, scores, peak)
        rescale = exp(earlier_peak - peak.value)
        total_weight.value *= rescale
        with code.range(KEY_BLOCK) as row:
            weight = softmax_weight(scores.vector(row).load(F32, lanes), peak.value)
            scores.vector(row).store(weight)
            total_weight.value += weight
        load_block(spec.values, value_caches, staged_values, block)
        _add_weighted_values(spec, scores, block_rows, rescale, totals)

    def result_row(lane: Value) -> Address:
        """The result of a lane past the last query goes where nothing reads it."""
        own_row = out + offset_of(lane, out_stride, spec.values.size)
        return code.address((lane < query_count).where(own_row.as_word(), block_rows.as_word()))

    totals.write_rows(result_row, factors=1.0 / total_weight.value.at_least(MIN_TOTAL_WEIGHT))


def _find_sequence(spec: AttentionSpec, sequences: Address, task: Value) -> tuple[Variable, Variable]:
    """A task's sequence, and its index among that sequence's tasks, which follow those of the sequence before."""
    code = task.code
    number = code.variable(0)
    own_task = code.variable(task)
    with code.loop() as leave_if:
        tasks = spec.tiles(sequences.word(number.value * SEQUENCE_WORDS + LENGTH)) * spec.keys.heads
        leave_if(own_task.value < tasks)
        following = number.value + 1
        remaining = own_task.value - tasks
        number.value = following
        own_task.value = remaining
    return number, own_task


def _score_block(
    spec: AttentionSpec,
    queries: LaneArray,
    keys: Address,
    block: Value,
    first_seen: Value,
    last_seen: Value,
    scores: LaneArray,
    peak: Variable,
) -> None:
    """Store the masked scores of the block of keys that starts at position `block`, and raise the running maximum."""
    code = keys.code
    size = spec.keys.size
    count = accumulator_count(spec.keys.isa)
    with code.range(KEY_BLOCK, step=count) as row:
        sums = [code.zeros(spec.lanes) for _ in range(count)]
        queries.accumulate(sums, [keys + (row + index) * 4 * size for index in range(count)], stride=1)
        for index, total in enumerate(sums):
            key = (block + row + index).to(I32)
            score = spec.capped(total.value)
            is_seen = (first_seen <= key) & (last_seen >= key)
            score = is_seen.where(score, MASKED)
            scores.vector(row + index).store(score)
            peak.value = peak.value.at_least(score)


def _add_weighted_values(
    spec: AttentionSpec, weights: LaneArray, values: Address, rescale: Value, totals: LaneArray
) -> None:
    """`totals = totals * rescale + values.T @ weights`, for one block."""
    code = values.code
    count = accumulator_count(spec.keys.isa)
    with code.range(spec.values.size, step=count) as dim:
        sums = [code.variable(totals.vector(dim + index).load(F32, spec.lanes) * rescale) for index in range(count)]
        weights.accumulate(sums, [values + 4 * (dim + index) for index in range(count)], stride=spec.values.size)
        for index, total in enumerate(sums):
            totals.vector(dim + index).store(total.value)
