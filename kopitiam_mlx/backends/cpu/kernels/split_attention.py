"""Attention for a few tokens. The keys are split at fixed positions, and a task reads its share for all its queries.

A token's result depends only on its own query and the keys that it sees, never on the other tokens of a step.
"""

import math
from typing import Any

from ....jit.compiler import Float, Rest
from ....jit.vectors import F32, I32, I64, Address, Code, Value, Variable, exp, folded
from ..runtime.memory import CACHE_LINE
from .attention import MASKED, Heads, earliest, shares_of
from .heads import ADDRESS, CACHE_WORDS, CAPACITY, FIRST_TOKEN, LENGTH, PAST, SEEN_FROM, SEQUENCE_WORDS, Stored
from .maps import row

SPLIT = 128
_SUMMARY = 16  # floats after a partial result, which start with its peak score and its total weight


def split_count(end: Any, length: Any, window: Any) -> Any:
    """No fewer than the splits that a run's tokens see. For numbers, and for a kernel's values."""
    whole, windowed = (end + SPLIT - 1) // SPLIT, (window + length) // SPLIT + 2
    return whole.at_most(windowed) if isinstance(whole, Value) else min(whole, windowed)


def partial_bytes(heads: Heads) -> int:
    """For one token and one split."""
    return heads.queries * 4 * (heads.values.size + _SUMMARY)


def _greatest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, max(most, 1) + 1) if number % divisor == 0)


def attend_split(
    code: Code,
    heads: Heads,
    task: Value,
    thread: Value,
    *,
    queries: Address,
    query_stride: Value,
    partials: Address,
    most_splits: Value,
    counts: Address,
    sequences: Address,
    new_keys: Address,
    new_values: Address,
    room: Value,
    key_caches: Address,
    value_caches: Address,
    window: Value,
    scale: Float,
) -> None:
    """partials: `[tokens, most_splits, heads]`. `counts` gets each token's number of splits."""
    number, rest = Variable(code, code.integer(0)), Variable(code, task)
    with code.loop() as leave_if:
        sequence = sequences + number.value * 8 * SEQUENCE_WORDS
        first_token, length, past, seen_from = map(sequence.word, (FIRST_TOKEN, LENGTH, PAST, SEEN_FROM))
        splits = split_count(past + length, length, window)
        leave_if(rest.value < splits * heads.keys.heads)
        number.value, rest.value = number.value + 1, rest.value - splits * heads.keys.heads
    key_head, split = rest.value // splits, rest.value % splits
    start = (earliest(heads, past, window, seen_from) // SPLIT + split) * SPLIT

    def rows_of(stored: Stored, caches: Address, new: Address) -> Address:
        """The address of each position's row."""
        cache, table, size = caches + number.value * 8 * CACHE_WORDS, code.stack(8 * SPLIT), stored.row_bytes
        capacity = cache.word(CAPACITY)
        old = cache.word(ADDRESS) + key_head * capacity * size
        fresh = new.as_word() + (key_head * room + first_token - past) * size
        with code.range(SPLIT, step=8) as at:
            keys = (code.constant(range(8), I64) + (start + at)).at_most(past + length - 1)
            slots = keys - (start + at).at_most(past + length - 1) // capacity * capacity
            slots = (slots < capacity).where(slots, slots - capacity)
            (table + 8 * at).store((keys < past).where(slots * size + old, keys * size + fresh))
        return table

    keys, values = rows_of(heads.keys, key_caches, new_keys), rows_of(heads.values, value_caches, new_values)
    together = _greatest_divisor(heads.group, heads.keys.isa.registers // 4)
    scores, result_bytes = code.stack(4 * together * SPLIT), partial_bytes(heads) // heads.queries
    with code.range(first_token + length, first_token) as token, code.range(heads.group, step=together) as first:
        position, head = past + token - first_token, key_head * heads.group + first
        low = (earliest(heads, position, window, seen_from) - start).at_least(0).at_most(SPLIT)
        high = (position + 1 - start).at_most(SPLIT).at_least(low)
        own_queries = queries + (token * query_stride + head * 4 * heads.keys.size)
        results = partials + ((token * most_splits + split) * heads.queries + head) * result_bytes
        _score(heads, together, own_queries, keys, values, scores, low, high)
        with code.range(together) as index:
            summary = results + (index * result_bytes + 4 * heads.values.size)
            _soften(heads, scores + index * 4 * SPLIT, scale, summary, low, high)
        _gather(heads, together, scores, keys, values, results, low, high)
        with code.when((split + head).equals(0)):
            (counts + 8 * token).store(splits)


def _score(
    heads: Heads,
    together: int,
    queries: Address,
    keys: Address,
    values: Address,
    scores: Address,
    low: Value,
    high: Value,
) -> None:
    """A few keys at a time, by `together` queries. Meanwhile the values are fetched."""
    code, stored, isa = queries.code, heads.keys, heads.keys.isa
    lanes = math.gcd(stored.size, isa.lanes)
    count = 4 if 4 * together <= isa.registers * 3 // 4 else 2
    parts, item = code.stack(4 * together * lanes * lanes // count), stored.row_bytes // stored.size
    with code.range(high, low // lanes * lanes, lanes) as block:
        with code.range(lanes // count) as part:
            rows = [code.address(keys.word(block + part * count + key)) for key in range(count)]
            for key in range(count):
                for line in range(0, heads.values.row_bytes, CACHE_LINE):
                    (code.address(values.word(block + part * count + key)) + line).prefetch(level=2)
            sums = [[code.zeros(lanes) for _ in rows] for _ in range(together)]
            unrolled = lanes * _greatest_divisor(stored.size // lanes, 4)
            with code.range(stored.size, step=unrolled) as first:
                for dim in (first + offset for offset in range(0, unrolled, lanes)):
                    loaded = [isa.load_floats(at + dim * item, stored.dtype, lanes) for at in rows]
                    for index, totals in enumerate(sums):
                        query = (queries + 4 * (index * stored.size + dim)).load(F32, lanes)
                        for key_part, total in zip(loaded, totals, strict=True):
                            total.value = key_part.fma(query, total.value)
            for index, totals in enumerate(sums):
                place = parts + (index * (lanes // count) + part) * 4 * lanes
                place.store(folded([total.value for total in totals], lanes, lanes // count))
        with code.range(together) as head:
            whole = (parts + head * (4 * lanes * lanes // count)).load(F32, lanes * lanes // count)
            (scores + 4 * (head * SPLIT + block)).store(folded([whole], lanes // count, 1))


def _soften(heads: Heads, scores: Address, scale: Value, summary: Address, low: Value, high: Value) -> None:
    """Scores become weights, relative to the greatest of this split."""
    code, lanes = scores.code, heads.keys.isa.lanes
    peaks, total = Variable(code, code.constant(MASKED, F32, lanes)), code.zeros(lanes)
    with code.range(high, low // lanes * lanes, lanes) as block:
        places = code.constant(range(lanes), I32) + block.to(I32)
        score = heads.capped((scores + 4 * block).load(F32, lanes) * scale)
        score = ((places >= low.to(I32)) & (places < high.to(I32))).where(score, MASKED)
        (scores + 4 * block).store(score)
        peaks.value = score.at_least(peaks.value)
    peak = peaks.value.max()
    with code.range(high, low // lanes * lanes, lanes) as block:
        (scores + 4 * block).store(shares := shares_of((scores + 4 * block).load(F32, lanes), peak))
        total.value += shares
    summary.store(peak)
    (summary + 4).store(total.value.sum())


def _gather(
    heads: Heads, together: int, weights: Address, keys: Address, values: Address, out: Address, low: Value, high: Value
) -> None:
    """The weighted sums of the values. Meanwhile the next split's keys are fetched."""
    code, stored, isa = out.code, heads.values, heads.values.isa
    lanes, item = math.gcd(stored.size, isa.lanes), stored.row_bytes // stored.size
    width = lanes * _greatest_divisor(stored.size // lanes, isa.registers * 3 // 4 // together)
    fetched = heads.keys.row_bytes * width // stored.size
    with code.range(stored.size, step=width) as first:
        sums = [[code.zeros(lanes) for _ in range(0, width, lanes)] for _ in range(together)]
        with code.range(high, low) as key:
            source = code.address(values.word(key)) + first * item
            ahead = code.address(keys.word(key)) + (SPLIT * heads.keys.row_bytes + first // width * fetched)
            for line in range(0, fetched, CACHE_LINE):
                (ahead + line).prefetch(level=2)
            loaded = [isa.load_floats(source + dim * item, stored.dtype, lanes) for dim in range(0, width, lanes)]
            for index, totals in enumerate(sums):
                weight = (weights + 4 * (index * SPLIT + key)).load(F32)
                for part, total in zip(loaded, totals, strict=True):
                    total.value = part.fma(weight, total.value)
        for index, totals in enumerate(sums):
            for place, total in enumerate(totals):
                (out + 4 * (index * (stored.size + _SUMMARY) + first + place * lanes)).store(total.value)


def merge_splits(
    code: Code,
    heads: Heads,
    token: Value,
    thread: Value,
    *,
    partials: Address,
    most_splits: Value,
    counts: Address,
    tokens: Value,
    sinks: Address,
    rows: Rest,
) -> None:
    """One task for each token. A split that it doesn't see adds exactly nothing."""
    size, stride = heads.values.size, partial_bytes(heads)
    with code.when(token < tokens), code.range(heads.queries) as head:
        first = partials + (token * most_splits * stride + head * (stride // heads.queries))
        sink = (sinks + 4 * head).load(F32) if heads.has_sinks else code.constant(MASKED, F32)
        peak = Variable(code, sink)
        with code.range(counts.word(token) * stride, step=stride) as at:
            peak.value = (first + (at + 4 * size)).load(F32).at_least(peak.value)
        weight, total = Variable(code, exp(sink - peak.value) * float(heads.has_sinks)), code.zeros(size)
        with code.range(counts.word(token) * stride, step=stride) as at:
            fade = shares_of((first + (at + 4 * size)).load(F32), peak.value)
            weight.value = fade.fma((first + (at + 4 * size + 4)).load(F32), weight.value)
            total.value = (first + at).load(F32, size).fma(fade, total.value)
        inverse = 1.0 / weight.value.at_least(1e-30)  # A padding token sees no keys.
        (row(rows, 0, token, thread) + head * 4 * size).store(total.value * inverse)
