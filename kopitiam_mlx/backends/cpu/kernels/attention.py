"""Causal attention over a cache, with a vector's lanes as queries, so that softmax needs no work across lanes."""

from dataclasses import dataclass

from ....jit.compiler import Float
from ....jit.vectors import F32, I32, Address, Code, Value, Variable, exp
from ..instruction_sets import InstructionSet
from ..runtime.memory import CACHE_LINE

KEY_BLOCK = 32
MASKED = -1e30
# What changes from call to call is read from a table of words, with each sequence's left padding at its end.
PAST, CAPACITY, KEYS, VALUES, STATE_WORDS = range(5)


@dataclass(frozen=True)
class Heads:
    isa: InstructionSet
    size: int
    queries: int
    keys: int  # and values
    dtype: str  # of the cache

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def row_bytes(self) -> int:
        return self.size * (4 if self.dtype == "float32" else 2)


def attend(
    code: Code,
    spec: tuple[Heads, int],
    task: Value,
    thread: Value,
    *,
    queries: Address,
    query_stride: Value,
    new_keys: Address,
    new_values: Address,
    state: Address,
    paddings: Address,
    length: Value,
    window: Value,
    scale: Float,
    out: Address,
) -> None:
    """One task takes `lanes` of the (token, head) pairs that share a key head.

    queries, out: float32 `[batch * length, heads, size]`. The cache is `[batch, key heads, capacity, size]`, and the
    new keys and values, which follow it, are `[batch, key heads, length, size]`.
    """
    heads, lanes = spec
    size, pairs, past = heads.size, length * heads.group, state.word(PAST)
    tiles = (pairs + lanes - 1) // lanes
    sequence_head, first = task // tiles, (tiles - 1 - task % tiles) * lanes  # Longest first, to end level.
    sequence, count = sequence_head // heads.keys, (pairs - first).at_most(lanes)

    def place(lane: Value, token_stride: Value | int) -> Value:
        token, head = (first + lane) // heads.group, (first + lane) % heads.group
        return (sequence * length + token) * token_stride + (sequence_head % heads.keys * heads.group + head) * 4 * size

    transposed, totals = (_Columns(code, size, lanes, zeroed=True) for _ in range(2))
    with code.range(count) as lane, code.range(size) as dim:
        transposed.element(dim, lane).store((queries + (place(lane, query_stride) + 4 * dim)).load(F32) * scale)

    last_seen = (code.constant(range(lanes), I32) + first.to(I32)) // heads.group + past.to(I32)
    first_seen = (last_seen - window.to(I32) + 1).at_least(paddings.word(sequence).to(I32))
    start = (past + first // heads.group - window + 1).at_least(paddings.word(sequence))
    stop = past + (first + count - 1) // heads.group + 1

    rows = code.stack(KEY_BLOCK * size * 4)

    def widen_rows(cached: Value, new: Address, block: Value) -> None:
        old = cached + sequence_head * state.word(CAPACITY) * heads.row_bytes
        fresh = new.as_word() + (sequence_head * length - past) * heads.row_bytes
        with code.range(KEY_BLOCK) as row:
            key = (block + row).at_most(stop - 1)
            source = code.address((key < past).where(old, fresh) + key * heads.row_bytes)
            for offset in range(0, heads.row_bytes, CACHE_LINE):
                (source + (KEY_BLOCK * heads.row_bytes + offset)).prefetch()
            (rows + row * 4 * size).store(heads.isa.load_floats(source, heads.dtype, size))

    scores = _Columns(code, KEY_BLOCK, lanes)
    peak, weight = Variable(code, code.constant(MASKED, F32, lanes)), code.zeros(lanes)
    tile = 8 if heads.isa.registers * heads.isa.lanes >= 16 * lanes else 4
    with code.range(stop, start, KEY_BLOCK) as block:
        widen_rows(state.word(KEYS), new_keys, block)
        earlier_peak = peak.value
        with code.range(KEY_BLOCK, step=tile) as row:
            sums = [code.zeros(lanes) for _ in range(tile)]
            _accumulate(code, sums, transposed, rows + row * 4 * size, sum_stride=4 * size, term_stride=4)
            for index, total in enumerate(sums):
                key = (block + row + index).to(I32)
                score = ((first_seen <= key) & (last_seen >= key)).where(total.value, MASKED)
                scores.vector(row + index).store(score)
                peak.value = peak.value.at_least(score)
        fade = exp(earlier_peak - peak.value)
        weight.value *= fade
        with code.range(KEY_BLOCK) as row:
            score = scores.vector(row).load(F32, lanes)
            # Shares too small to matter become zero, which also keeps slow subnormal numbers out of the sums.
            share = (score > (peak.value - 60.0).at_least(MASKED)).where(exp(score - peak.value), 0.0)
            scores.vector(row).store(share)
            weight.value += share
        widen_rows(state.word(VALUES), new_values, block)
        with code.range(size, step=tile) as dim:
            sums = [Variable(code, totals.vector(dim + index).load(F32, lanes) * fade) for index in range(tile)]
            _accumulate(code, sums, scores, rows + 4 * dim, sum_stride=4, term_stride=4 * size)
            for index, total in enumerate(sums):
                totals.vector(dim + index).store(total.value)

    inverse = 1.0 / weight.value.at_least(1e-30)  # A padding token sees no keys.
    with code.range(count) as lane, code.range(size) as dim:
        result = totals.element(dim, lane).load(F32) * inverse.lane(lane)
        (out + (place(lane, 4 * size * heads.queries) + 4 * dim)).store(result)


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
