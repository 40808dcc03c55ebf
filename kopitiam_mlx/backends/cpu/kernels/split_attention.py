"""Attention for decoding, in the manner of FlashDecoding. A vector's lanes run along a head.

The keys are cut at fixed positions into *splits*. A task of `attend_split` takes one split of one key head, and leaves
a *partial* result for each query: the weighted sum of the values, the peak score and the total weight. `merge_splits`
then combines them. So a token's result depends only on its own query and its keys, never on the rest of the batch.
"""

import math
from typing import NamedTuple

from ....jit.compiler import Float, Rest
from ....jit.vectors import F32, I8, I32, I64, Address, Code, Value, Variable, concatenated, exp, folded
from ..runtime.memory import CACHE_LINE
from .attention import MASKED, MIN_TOTAL_WEIGHT, AttentionSpec, Integer, first_visible, softmax_weight
from .code_products import CodeMultiplier, Factors
from .heads import KvFormat, magnitude_bits, peak_magnitude
from .tables import ADDRESS, CAPACITY, SequenceEntry, cache_entry, operand_row, sequence_entry

SPLIT = 128  # keys in a split
# These follow a partial's values, and start with its peak and its total weight. They fill a cache line.
_SUMMARY_FLOATS = 16
_ADDRESS_LANES = 8  # rows whose addresses are worked out at once


def split_count(end: Integer, length: Integer, window: Integer) -> Integer:
    """An upper bound on the splits that are seen by the `length` tokens before position `end`."""
    in_sequence = (end + SPLIT - 1) // SPLIT
    in_window = (window + length) // SPLIT + 2  # The window may start and end inside a split.
    return in_sequence.at_most(in_window) if isinstance(in_sequence, Value) else min(in_sequence, in_window)


def partial_bytes(spec: AttentionSpec) -> int:
    """The size of all the heads' partials, for one token and one split."""
    return spec.query_heads * _head_partial_bytes(spec)


def _head_partial_bytes(spec: AttentionSpec) -> int:
    return 4 * (spec.values.size + _SUMMARY_FLOATS)


def _greatest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, max(most, 1) + 1) if number % divisor == 0)


class _VisibleKeys(NamedTuple):
    """The part of a split that one token sees."""

    keys: Address  # a table of the address of each key in the split
    values: Address  # the same for the values
    start: Value
    stop: Value


def attend_split(
    code: Code,
    spec: AttentionSpec,
    task: Value,
    thread: Value,
    *,
    queries: Address,
    query_stride: Value,
    partials: Address,
    most_splits: Value,
    split_counts: Address,
    sequences: Address,
    staged_keys: Address,
    staged_values: Address,
    staged_capacity: Value,
    key_caches: Address,
    value_caches: Address,
    window: Value,
    layer_kind: Value,
    scale: Float,
) -> None:
    """Attend to one split of one key head, for each of a sequence's new tokens and a few query heads at a time.

    queries: float32 `[tokens, heads, head size]`. partials: `[tokens, most_splits, heads]`. `split_counts` gets each
    token's number of splits.
    """
    # Find this task's sequence. Each one's tasks follow those of the one before.
    number = code.variable(0)
    own_task = code.variable(task)
    with code.loop() as leave_if:
        sequence = SequenceEntry.load(sequence_entry(sequences, number.value))
        first_token, length, past, seen_from, _ = sequence
        splits = split_count(past + length, length, window)
        tasks = splits * spec.keys.heads
        leave_if(own_task.value < tasks)
        following = number.value + 1
        remaining = own_task.value - tasks
        number.value = following
        own_task.value = remaining
    key_head = own_task.value // splits
    split = own_task.value % splits
    split_start = (first_visible(spec, past, window, seen_from) // SPLIT + split) * SPLIT

    def row_addresses(kv_format: KvFormat, caches: Address, staged: Address) -> Address:
        """A table of where each position of the split is, whether in the cache's ring or still staged."""
        cache = cache_entry(caches, number.value)
        table = code.stack(8 * SPLIT)
        row_bytes = kv_format.row_bytes
        capacity = cache.word(CAPACITY)
        cached_start = cache.word(ADDRESS) + key_head * capacity * row_bytes
        staged_start = staged.as_word() + (key_head * staged_capacity + first_token - past) * row_bytes
        with code.range(SPLIT, step=_ADDRESS_LANES) as first:
            last_position = past + length - 1
            positions = (code.constant(range(_ADDRESS_LANES), I64) + (split_start + first)).at_most(last_position)
            ring_start = (split_start + first).at_most(last_position) // capacity * capacity
            slots = positions - ring_start
            slots = (slots < capacity).where(slots, slots - capacity)
            is_cached = positions < past
            table.store_at(
                first, is_cached.where(slots * row_bytes + cached_start, positions * row_bytes + staged_start)
            )
        return table

    keys = row_addresses(spec.keys, key_caches, staged_keys)
    values = row_addresses(spec.values, value_caches, staged_values)
    planes = CodeMultiplier.of(spec.keys).planes if spec.keys.is_quantized else 1  # Each has its own accumulators.
    head_count = _greatest_divisor(spec.group, spec.keys.isa.registers // 4 // planes)  # query heads that share a load
    scores = code.stack(4 * head_count * SPLIT)
    head_bytes = _head_partial_bytes(spec)
    with code.range(first_token + length, start=first_token) as token, code.range(spec.group, step=head_count) as first:
        position = past + token - first_token
        head = key_head * spec.group + first
        start = (first_visible(spec, position, window, seen_from) - split_start).at_least(0).at_most(SPLIT)
        stop = (sequence.last_seen(position, layer_kind) + 1 - split_start).at_most(SPLIT).at_least(start)
        visible = _VisibleKeys(keys, values, start, stop)
        own_queries = queries + (token * query_stride + head * 4 * spec.keys.size)
        results = partials + ((token * most_splits + split) * spec.query_heads + head) * head_bytes

        products = _QuantizedProducts if spec.keys.is_quantized else _FloatProducts
        _score(spec, products(spec.keys, head_count, own_queries), visible, scores)
        with code.range(head_count) as index:
            summary = results + (index * head_bytes + 4 * spec.values.size)
            _scores_to_weights(spec, scores + index * 4 * SPLIT, scale, visible, summary)
        sum_values = _sum_weighted_codes if spec.values.is_quantized else _sum_weighted_values
        sum_values(spec, head_count, scores, visible, results)
        with code.when((split + head).equals(0)):
            split_counts.set_word(token, splits)


class _FloatProducts:
    """Multiplies a few heads' queries by keys that are cached as floats."""

    def __init__(self, kv_format: KvFormat, head_count: int, queries: Address) -> None:
        self.head_count = head_count
        self.lanes = math.gcd(kv_format.size, kv_format.isa.lanes)
        self._format = kv_format
        self._queries = queries

    def add(self, key_rows: list[Address], sums: list[list[Variable]]) -> None:
        """Add to `sums[head][key]` a vector whose lanes add up to that dot product."""
        kv_format = self._format
        lanes = self.lanes
        unrolled = lanes * _greatest_divisor(kv_format.size // lanes, 4)
        with self._queries.code.range(kv_format.size, step=unrolled) as first:
            for offset in range(0, unrolled, lanes):
                dim = first + offset
                key_parts = [
                    kv_format.isa.load_floats(row + dim * kv_format.item_bytes, kv_format.dtype, lanes)
                    for row in key_rows
                ]
                for index, head_sums in enumerate(sums):
                    query = self._queries.load_at(index * kv_format.size + dim, F32, lanes)
                    for key_part, total in zip(key_parts, head_sums, strict=True):
                        total.value = key_part.fma(query, total.value)

    def finished(self, head: Value, scores: Value) -> Value:
        """One head's scores, from the sums of those lanes."""
        return scores


class _QuantizedProducts:
    """The same for keys in 8 bits. It first rounds each query to factors, with a scale of its own."""

    def __init__(self, kv_format: KvFormat, head_count: int, queries: Address) -> None:
        code = queries.code
        self.head_count = head_count
        self._multiplier = CodeMultiplier.of(kv_format)
        self.lanes = math.gcd(kv_format.group // self._multiplier.depth, kv_format.isa.lanes)
        self._format = kv_format
        self._queries = Factors(code, self._multiplier, head_count * kv_format.size)
        self._query_scales = code.stack(4 * head_count)
        with code.range(head_count) as head:
            query = queries.load_at(head * kv_format.size, F32, kv_format.size)
            peak = peak_magnitude(query)
            self._queries.store(head * kv_format.size, query, peak)
            self._query_scales.store_at(head, Factors.scale(peak))

    def add(self, key_rows: list[Address], sums: list[list[Variable]]) -> None:
        kv_format = self._format
        with self._query_scales.code.range(kv_format.size // kv_format.group) as group:
            for key, row in enumerate(key_rows):
                scale = kv_format.scale_address(row, group).load(F32)
                for head, head_sums in enumerate(sums):
                    dots = self._group_dots(row, head, first=group * kv_format.group)
                    head_sums[key].value = dots.to(F32).fma(scale, head_sums[key].value)

    def _group_dots(self, key_row: Address, head: int, first: Value) -> Value:
        multiplier = self._multiplier
        count = multiplier.depth * self.lanes
        totals = [first.code.constant(0, I32, self.lanes)] * multiplier.planes
        for offset in range(0, self._format.group, count):
            codes = key_row.load_at(first + offset, I8, count)
            planes = self._queries.load(first + (head * self._format.size + offset), count)
            totals = [multiplier.dots(total, codes, plane) for total, plane in zip(totals, planes, strict=True)]
        return multiplier.joined(totals)

    def finished(self, head: Value, scores: Value) -> Value:
        return scores * self._query_scales.load_at(head, F32)


def _score(
    spec: AttentionSpec, products: _FloatProducts | _QuantizedProducts, visible: _VisibleKeys, scores: Address
) -> None:
    """Store `[head_count, SPLIT]` dot products of queries and keys, and meanwhile prefetch the values.

    Keys go in blocks of one vector's lanes. Within a block, a few keys at a time are multiplied by all the queries.
    Their sums across lanes are begun at once, and finished for the whole block together.
    """
    code = scores.code
    head_count = products.head_count
    lanes = products.lanes
    key_count = 4 if 4 * head_count <= spec.keys.isa.accumulators else 2
    passes = lanes // key_count
    unfinished = code.stack(4 * head_count * passes * lanes)  # float32 `[head_count, keys in a block, passes]`
    with code.range(visible.stop, start=visible.start // lanes * lanes, step=lanes) as block:
        with code.range(passes) as part:
            key_rows = [code.address(visible.keys.word(block + part * key_count + key)) for key in range(key_count)]
            for key in range(key_count):
                for line in range(0, spec.values.row_bytes, CACHE_LINE):
                    (code.address(visible.values.word(block + part * key_count + key)) + line).prefetch(level=2)

            sums = [[code.zeros(lanes) for _ in key_rows] for _ in range(head_count)]
            products.add(key_rows, sums)
            for index, head_sums in enumerate(sums):
                target = unfinished + (index * passes + part) * 4 * lanes
                target.store(folded([total.value for total in head_sums], run=lanes, left=passes))
        with code.range(head_count) as head:
            block_sums = (unfinished + head * (4 * passes * lanes)).load(F32, passes * lanes)
            block_scores = products.finished(head, folded([block_sums], run=passes, left=1))
            (scores + 4 * (head * SPLIT + block)).store(block_scores)


def _scores_to_weights(
    spec: AttentionSpec, scores: Address, scale: Value, visible: _VisibleKeys, summary: Address
) -> None:
    """Turn one query's scores into softmax weights, relative to this split's peak, and store the partial's summary."""
    code = scores.code
    lanes = spec.keys.isa.lanes
    peaks = code.variable(code.constant(MASKED, F32, lanes))
    total = code.zeros(lanes)
    with code.range(visible.stop, start=visible.start // lanes * lanes, step=lanes) as block:
        keys = code.constant(range(lanes), I32) + block.to(I32)
        score = spec.capped(scores.load_at(block, F32, lanes) * scale)
        is_seen = (keys >= visible.start.to(I32)) & (keys < visible.stop.to(I32))
        score = is_seen.where(score, MASKED)
        scores.store_at(block, score)
        peaks.value = score.at_least(peaks.value)
    peak = peaks.value.max()
    with code.range(visible.stop, start=visible.start // lanes * lanes, step=lanes) as block:
        weights = softmax_weight(scores.load_at(block, F32, lanes), peak)
        scores.store_at(block, weights)
        total.value += weights
    summary.store(peak)
    (summary + 4).store(total.value.sum())


def _sum_weighted_values(
    spec: AttentionSpec, head_count: int, weights: Address, visible: _VisibleKeys, out: Address
) -> None:
    """Store each query's weighted sum of the values, and meanwhile prefetch the next split's keys.

    Each pass over the values covers as much of their width as the accumulators can hold.
    """
    code = out.code
    kv_format = spec.values
    isa = kv_format.isa
    lanes = math.gcd(kv_format.size, isa.lanes)
    width = lanes * _greatest_divisor(kv_format.size // lanes, isa.accumulators // head_count)
    dims = range(0, width, lanes)
    with code.range(kv_format.size, step=width) as first:
        sums = [[code.zeros(lanes) for _ in dims] for _ in range(head_count)]
        with code.range(visible.stop, start=visible.start) as key:
            source = code.address(visible.values.word(key)) + first * kv_format.item_bytes
            _prefetch_next_split(spec, visible, key, first, width)
            value_parts = [isa.load_floats(source + dim * kv_format.item_bytes, kv_format.dtype, lanes) for dim in dims]
            for index, head_sums in enumerate(sums):
                weight = weights.load_at(index * SPLIT + key, F32)
                for value_part, total in zip(value_parts, head_sums, strict=True):
                    total.value = value_part.fma(weight, total.value)
        for index, head_sums in enumerate(sums):
            for dim, total in zip(dims, head_sums, strict=True):
                out.store_at(index * (kv_format.size + _SUMMARY_FLOATS) + first + dim, total.value)


def _prefetch_next_split(
    spec: AttentionSpec, visible: _VisibleKeys, key: Value, first: Value, width: int, keys: int = 1
) -> None:
    """Prefetch a share of some keys of the next split, in the pass over `width` of the values' numbers from `first`."""
    share_bytes = keys * spec.keys.row_bytes * width // spec.values.size
    key_row = key.code.address(visible.keys.word(key))
    ahead = key_row + (SPLIT * spec.keys.row_bytes + first // width * share_bytes)
    for line in range(0, share_bytes, CACHE_LINE):
        (ahead + line).prefetch(level=2)


def _sum_weighted_codes(
    spec: AttentionSpec, head_count: int, weights: Address, visible: _VisibleKeys, out: Address
) -> None:
    """The same for values in 8 bits, a few keys at a time. A whole split's sums fit in int32."""
    code = out.code
    kv_format = spec.values
    isa = kv_format.isa
    multiplier = CodeMultiplier.of(kv_format)
    depth = multiplier.depth
    whole = math.gcd(kv_format.size, kv_format.group)  # numbers that are sure to have one scale
    lanes = math.gcd(whole, isa.lanes)
    width = lanes * _greatest_divisor(whole // lanes, isa.accumulators // (head_count * multiplier.planes))
    factors = Factors(code, multiplier, head_count * SPLIT)
    factor_scales = code.stack(4 * head_count)
    with code.range(kv_format.size, step=width) as first:
        with code.when((first % kv_format.group).equals(0)):
            value_scales = _value_scales(kv_format, visible, first // kv_format.group)
            with code.range(head_count) as head:
                factor_scales.store_at(head, _round_weights(isa.lanes, weights, head, value_scales, visible, factors))

        sums = [[code.zeros(width, I32) for _ in range(multiplier.planes)] for _ in range(head_count)]
        with code.range(visible.stop, start=visible.start // depth * depth, step=depth) as key:
            _prefetch_next_split(spec, visible, key, first, width, keys=depth)
            rows = [code.address(visible.values.word(key + row)) for row in range(depth)]
            codes = _interleaved_codes(rows, first, width)
            for index, head_sums in enumerate(sums):
                for plane, total in zip(factors.load(index * SPLIT + key, depth), head_sums, strict=True):
                    in_every_lane = plane.view(I32).pick([0] * width).view(plane.element)
                    total.value = multiplier.dots(total.value, codes, in_every_lane)
        for index, head_sums in enumerate(sums):
            result = multiplier.joined([total.value for total in head_sums]).to(F32) * factor_scales.load_at(index, F32)
            out.store_at(index * (kv_format.size + _SUMMARY_FLOATS) + first, result)


def _interleaved_codes(rows: list[Address], first: Value, width: int) -> Value:
    """A code from each row in turn. They are loaded as words, because LLVM would widen a short vector of bytes."""
    words = concatenated([(row + first).load(I32, width // 4) for row in rows])
    return words.view(I8).pick([row * width + lane for lane in range(width) for row in range(len(rows))])


def _value_scales(kv_format: KvFormat, visible: _VisibleKeys, group: Value) -> Address:
    """float32 `[SPLIT]`: one group's scale in each of the visible values, and zero for the rest."""
    code = group.code
    scales = code.stack(4 * SPLIT)
    scales.store(code.constant(0, F32, SPLIT))
    with code.range(visible.stop, start=visible.start) as key:
        row = code.address(visible.values.word(key))
        scales.store_at(key, kv_format.scale_address(row, group).load(F32))
    return scales


def _round_weights(
    lanes: int, weights: Address, head: Value, value_scales: Address, visible: _VisibleKeys, out: Factors
) -> Value:
    """Store one head's weights times the values' scales as factors, and return the scale of those."""
    code = weights.code
    first_block = visible.start // lanes * lanes

    def scaled(block: Value) -> Value:
        return weights.load_at(head * SPLIT + block, F32, lanes) * value_scales.load_at(block, F32, lanes)

    peaks = code.variable(magnitude_bits(code.constant(0, F32, lanes)))
    with code.range(visible.stop, start=first_block, step=lanes) as block:
        peaks.value = peaks.value.at_least(magnitude_bits(scaled(block)))
    peak = peaks.value.max().view(F32)
    with code.range(visible.stop, start=first_block, step=lanes) as block:
        out.store(head * SPLIT + block, scaled(block), peak)
    return Factors.scale(peak)


def merge_splits(
    code: Code,
    spec: AttentionSpec,
    token: Value,
    thread: Value,
    *,
    partials: Address,
    most_splits: Value,
    split_counts: Address,
    tokens: Value,
    sinks: Address,
    rows: Rest,
) -> None:
    """Combine one token's partials into its result. A split that the token doesn't see adds exactly nothing."""
    size = spec.values.size
    stride = partial_bytes(spec)
    peak_at = 4 * size
    with code.when(token < tokens), code.range(spec.query_heads) as head:
        first = partials + (token * most_splits * stride + head * _head_partial_bytes(spec))
        sink = sinks.load_at(head, F32) if spec.has_sinks else code.constant(MASKED, F32)
        peak = code.variable(sink)
        with code.range(split_counts.word(token) * stride, step=stride) as offset:
            peak.value = (first + (offset + peak_at)).load(F32).at_least(peak.value)

        sink_count = 1.0 if spec.has_sinks else 0.0
        total_weight = code.variable(exp(sink - peak.value) * sink_count)
        total = code.zeros(size)
        with code.range(split_counts.word(token) * stride, step=stride) as offset:
            rescale = softmax_weight((first + (offset + peak_at)).load(F32), peak.value)
            split_weight = (first + (offset + peak_at + 4)).load(F32)
            total_weight.value = rescale.fma(split_weight, total_weight.value)
            total.value = (first + offset).load(F32, size).fma(rescale, total.value)
        inverse_weight = 1.0 / total_weight.value.at_least(MIN_TOTAL_WEIGHT)
        (operand_row(rows, 0, token, thread) + head * 4 * size).store(total.value * inverse_weight)
