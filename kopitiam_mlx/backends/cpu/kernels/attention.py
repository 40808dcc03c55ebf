"""Attention for a prompt's many tokens. A vector's lanes are queries, so that softmax needs no work across lanes."""

from typing import NamedTuple

from ....jit.compiler import Float
from ....jit.vectors import F32, I32, Address, Code, Value, Variable, exp
from ..runtime.memory import CACHE_LINE
from .heads import ADDRESS, CACHE_WORDS, CAPACITY, FIRST_TOKEN, LENGTH, PAST, SEEN_FROM, SEQUENCE_WORDS, Stored
from .maps import tanh

KEY_BLOCK = 32
MASKED = -1e30


class Heads(NamedTuple):
    queries: int
    keys: Stored
    values: Stored
    is_chunked: bool = False
    cap: float | None = None
    has_sinks: bool = False

    @property
    def group(self) -> int:
        return self.queries // self.keys.heads

    @property
    def lanes(self) -> int:
        """One task takes this many of the (token, head) pairs that share a key head."""
        return self.keys.isa.panel_rows

    def capped(self, score: Value) -> Value:
        return tanh(score * (1 / self.cap)) * self.cap if self.cap else score

    def tiles(self, length: Value | int) -> Value | int:
        """The tasks for each key head of a sequence."""
        return (length * self.group + self.lanes - 1) // self.lanes


def earliest(heads: Heads, position: Value, window: Value, seen_from: Value) -> Value:
    """The first position that a token sees."""
    width, origin = window.to(position.element), seen_from.to(position.element)
    back = (position - origin).at_least(0) % width if heads.is_chunked else width - 1
    return (position - back).at_least(origin)


def shares_of(score: Value, peak: Value) -> Value:
    """Shares too small to matter become zero, which also keeps slow subnormal numbers out of the sums."""
    share = (score > (peak - 60.0).at_least(MASKED)).where(exp(score - peak), 0.0)
    return score.fma(0.0, share)  # A score that isn't finite must reach the logits.


def attend(
    code: Code,
    heads: Heads,
    task: Value,
    thread: Value,
    *,
    queries: Address,
    query_stride: Value,
    out: Address,
    out_stride: Value,
    sequences: Address,
    new_keys: Address,
    new_values: Address,
    room: Value,
    key_caches: Address,
    value_caches: Address,
    window: Value,
    scale: Float,
    sinks: Address,
) -> None:
    """Each sequence's tasks follow those of the one before. queries, out: float32 `[tokens, heads, size]`."""
    number, rest = Variable(code, code.integer(0)), Variable(code, task)
    with code.loop() as leave_if:
        own_tasks = heads.tiles(sequences.word(number.value * SEQUENCE_WORDS + LENGTH)) * heads.keys.heads
        leave_if(rest.value < own_tasks)
        number.value, rest.value = number.value + 1, rest.value - own_tasks
    sequence, lanes, size, isa = (
        sequences + number.value * 8 * SEQUENCE_WORDS,
        heads.lanes,
        heads.keys.size,
        heads.keys.isa,
    )
    first_token, length, past, seen_from = map(sequence.word, (FIRST_TOKEN, LENGTH, PAST, SEEN_FROM))
    tiles = code.integer(heads.tiles(length))
    key_head, first = rest.value // tiles, (tiles - 1 - rest.value % tiles) * lanes  # Longest first, to end level.
    count = (length * heads.group - first).at_most(lanes)

    def place(lane: Value, token_stride: Value, head_size: int) -> Value:
        token, head = (first + lane) // heads.group, (first + lane) % heads.group
        return (first_token + token) * token_stride + (key_head * heads.group + head) * 4 * head_size

    transposed, totals = (_Columns(code, stored.size, lanes, zeroed=True) for stored in (heads.keys, heads.values))
    with code.range(count) as lane, code.range(size) as dim:
        transposed.element(dim, lane).store((queries + (place(lane, query_stride, size) + 4 * dim)).load(F32) * scale)

    last_seen = (code.constant(range(lanes), I32) + first.to(I32)) // heads.group + past.to(I32)

    first_seen, start = (earliest(heads, at, window, seen_from) for at in (last_seen, past + first // heads.group))
    stop = past + (first + count - 1) // heads.group + 1

    rows = code.stack(KEY_BLOCK * max(size, heads.values.size) * 4)

    def widen_rows(stored: Stored, caches: Address, new: Address, block: Value) -> None:
        cache, row_bytes = caches + number.value * 8 * CACHE_WORDS, stored.row_bytes
        capacity = cache.word(CAPACITY)
        old = cache.word(ADDRESS) + key_head * capacity * row_bytes
        fresh = new.as_word() + (key_head * room + first_token - past) * row_bytes
        lap = block // capacity * capacity
        with code.range(KEY_BLOCK) as row:
            key = (block + row).at_least(start).at_most(stop - 1)
            slot = (key - lap < capacity).where(key - lap, key - lap - capacity)
            source = code.address((key < past).where(old + slot * row_bytes, fresh + key * row_bytes))
            for offset in range(0, row_bytes, CACHE_LINE):
                (source + (KEY_BLOCK * row_bytes + offset)).prefetch()
            (rows + row * 4 * stored.size).store(isa.load_floats(source, stored.dtype, stored.size))

    scores = _Columns(code, KEY_BLOCK, lanes)
    peak, weight = Variable(code, code.constant(MASKED, F32, lanes)), code.zeros(lanes)
    if heads.has_sinks:
        with code.range(lanes) as lane:
            sink = sinks + 4 * (key_head * heads.group + (first + lane) % heads.group)
            scores.element(code.integer(0), lane).store(sink.load(F32))
        peak.value, weight.value = scores.start.load(F32, lanes), code.constant(1, F32, lanes)
    tile = 8 if isa.registers * isa.lanes >= 16 * lanes else 4
    # Blocks start at fixed positions, so that where a prompt is cut changes nothing.
    with code.range(stop, start // KEY_BLOCK * KEY_BLOCK, KEY_BLOCK) as block:
        widen_rows(heads.keys, key_caches, new_keys, block)
        earlier_peak = peak.value
        with code.range(KEY_BLOCK, step=tile) as row:
            sums = [code.zeros(lanes) for _ in range(tile)]
            _accumulate(code, sums, transposed, rows + row * 4 * size, sum_stride=4 * size, term_stride=4)
            for index, total in enumerate(sums):
                key = (block + row + index).to(I32)
                score = heads.capped(total.value)
                score = ((first_seen <= key) & (last_seen >= key)).where(score, MASKED)
                scores.vector(row + index).store(score)
                peak.value = peak.value.at_least(score)
        fade = exp(earlier_peak - peak.value)
        weight.value *= fade
        with code.range(KEY_BLOCK) as row:
            share = shares_of(scores.vector(row).load(F32, lanes), peak.value)
            scores.vector(row).store(share)
            weight.value += share
        widen_rows(heads.values, value_caches, new_values, block)
        with code.range(heads.values.size, step=tile) as dim:
            sums = [Variable(code, totals.vector(dim + index).load(F32, lanes) * fade) for index in range(tile)]
            _accumulate(code, sums, scores, rows + 4 * dim, sum_stride=4, term_stride=4 * heads.values.size)
            for index, total in enumerate(sums):
                totals.vector(dim + index).store(total.value)

    inverse = 1.0 / weight.value.at_least(1e-30)  # A padding token sees no keys.
    with code.range(count) as lane, code.range(heads.values.size) as dim:
        result = totals.element(dim, lane).load(F32) * inverse.lane(lane)
        (out + (place(lane, out_stride, heads.values.size) + 4 * dim)).store(result)


class _Columns:
    """`count` float32 vectors on the stack."""

    def __init__(self, code: Code, count: int, lanes: int, zeroed: bool = False) -> None:
        self.start, self.count, self.lanes = code.stack(4 * count * lanes), count, lanes
        if zeroed:
            with code.range(count) as index:
                self.vector(index).store(code.constant(0, F32, lanes))

    def vector(self, index: Value) -> Address:
        return self.start + index * (4 * self.lanes)

    def element(self, index: Value, lane: Value) -> Address:
        return self.vector(index) + 4 * lane


def _accumulate(
    code: Code, sums: list[Variable], vectors: _Columns, scalars: Address, sum_stride: int, term_stride: int
) -> None:
    """`sums[i] += vectors[j] * scalars[i, j]`, for every j."""
    with code.range(vectors.count, step=4) as first:
        for term in (first + offset for offset in range(4)):
            vector = vectors.vector(term).load(F32, vectors.lanes)
            for index, total in enumerate(sums):
                total.value = vector.fma((scalars + (term * term_stride + index * sum_stride)).load(F32), total.value)
