"""The CPU's sampler. Nothing is sorted: each filter is a threshold, found by bisection among the few candidates."""

import contextlib
from collections.abc import Callable, Iterator

from ...jit.compiler import Float
from ...jit.vectors import F32, I8, I16, I32, I64, VOID, Address, Code, Value, Variable, exp
from .base import NEGLIGIBLE

LANES, GROUPS = 16, 256
_NOTHING = float("-inf")


def choose(
    code: Code,
    spec: None,
    task: Value,
    thread: Value,
    *,
    logits: Address,
    allowed: Address,
    history: Address,
    history_length: Value,
    share: Float,
    xtc_threshold: Float,
    size: Value,
    biased: Address,
    biases: Address,
    bias_count: Value,
    penalties: Address,
    penalty_count: Value,
    count: Value,
    floor: Float,
    top_p: Float,
    coldness: Float,
    wants_total: Value,
    changed: Address,
    gaps: Address,
    tokens: Address,
    counts: Address,
    spare: Address,
    results: Address,
) -> None:
    """`allowed` is a byte for each token, or null. `coldness` is 1 / temperature. `counts` starts and ends as zeros."""
    peaks, whole = code.stack(4 * GROUPS), _Row(changed, size)
    (results + 8).store(_copied(logits, changed, size, peaks))
    with code.range(bias_count) as index:
        place = changed + 4 * (biased + 4 * index).load(I32).to(I64)
        place.store(place.load(F32) + (biases + 4 * index).load(F32))
    with code.range(penalty_count) as index:
        _penalise(changed, penalties + 16 * index, history, history_length, counts)
    with code.when(allowed.as_word() > 0), code.range(size) as token:
        (changed + 4 * token).store(
            (allowed + token).load(I8).equals(0).where(code.constant(_NOTHING, F32), (changed + 4 * token).load(F32))
        )

    with code.when((bias_count | penalty_count | allowed.as_word()) > 0):
        _copied(changed, changed, size, peaks)
    peak = peaks.load(F32, GROUPS).max()
    peaks.store(peaks.load(F32, GROUPS) - peak)
    with code.when(wants_total > 0):
        (results + 12).store(whole.sum(lambda values: _weights(values - peak)))

    # Top-p needs the weight of all that top-k keeps, even under the floor.
    bound, total = Variable(code, (top_p < 1.0).where(code.constant(_NOTHING, F32), floor)), Variable(code, peak * 0.0)
    with code.when(count <= GROUPS):  # At least `count` logits are no less than that many groups' greatest.
        bound.value = _Row(peaks, code.integer(GROUPS)).threshold(count.to(F32)).at_least(bound.value)
    with code.when((count >= size) & (top_p < 1.0)):  # All that lie further down weigh less than top-p drops.
        total.value = whole.sum(lambda values: _weights(values - peak))
        bound.value = _rough_log((1.0 - top_p) / size.to(F32)).at_least(floor)
    kept = _candidates(whole, peak, bound.value.at_least(-3e38), gaps, tokens)
    (results + 4).store(kept.length.to(I32))

    least, ceiling = Variable(code, code.constant(-3e38, F32)), Variable(code, code.constant(0, F32))
    with code.when(count < kept.length):
        least.value = kept.threshold(count.to(F32), None, spare)
    with code.when(top_p < 1.0):
        with kept.each() as (first, values):  # Bisection would otherwise compute these again and again.
            (changed + 4 * first).store((values >= least.value).where(_weights(values), 0.0))
        total.value = (total.value > 0.0).where(total.value, _Row(changed, kept.length).sum(lambda weights: weights))
        least.value = kept.threshold(top_p * total.value, changed, spare).at_least(least.value)
    lowest = least.value.at_least(floor)
    with code.when(xtc_threshold < 1.0):  # Of those over the threshold, only the least likely stays.
        likely = xtc_threshold * kept.sum(lambda values: (values >= lowest).where(_weights(values), 0.0))
        with kept.each() as (_, values):
            furthest = ((values >= lowest) & (_weights(values) >= likely)).where(-values, 0.0).max()
            ceiling.value = ceiling.value.at_most(-furthest)
    with kept.each() as (first, values):
        is_kept = (values >= lowest) & (values <= ceiling.value)
        (changed + 4 * first).store(is_kept.where(_weights((values - ceiling.value) * coldness), 0.0))
    index = _crossing(_Row(changed, kept.length), share)
    results.store((kept.length > 0).where((tokens + 4 * index).load(I32), 0))


def _weights(gaps: Value) -> Value:
    return exp(gaps.at_least(-NEGLIGIBLE))


def _rough_log(value: Value) -> Value:
    """No more than the logarithm."""
    return ((value.broadcast(1).view(I32) >> 23) - 127).to(F32).lane(0) * 0.6932


class _Row:
    """Floats that are padded to whole vectors with something harmless."""

    def __init__(self, start: Address, length: Value) -> None:
        self.code, self.start, self.length = start.code, start, length

    @contextlib.contextmanager
    def each(self) -> Iterator[tuple[Value, Value]]:
        with self.code.range(self.length, step=LANES) as first:
            yield first, (self.start + 4 * first).load(F32, LANES)

    def sum(self, term: Callable[[Value], Value]) -> Value:
        total = self.code.zeros(LANES)
        with self.each() as (_, values):
            total.value += term(values)
        return total.value.sum()

    def threshold(self, wanted: Value, weights: Address | None = None, spare: Address | None = None) -> Value:
        """The greatest value, of these that are at most zero, such that those from it up weigh as much as is wanted.

        Without weights each counts as one. With room to spare, a long row is soon cut down to what is still in doubt.
        """
        code = self.code
        # The bits of a size rise with it, so bisecting them ends on a value that is there.
        low, high = Variable(code, code.constant(0, I32)), Variable(code, code.constant(0x7F7FFFFF, I32))

        def weight(at: Address | None, first: Value) -> Value:
            return code.constant(1, F32, LANES) if at is None else (at + 4 * first).load(F32, LANES)

        def bisect(row: _Row, at: Address | None, before: Value, until: int) -> None:
            with code.loop() as leave_if:
                leave_if(high.value - low.value <= until)
                middle, total = (low.value + high.value) >> 1, code.zeros(LANES)
                with row.each() as (first, values):
                    total.value += (values >= -middle.view(F32)).where(weight(at, first), 0.0)
                is_enough = before + total.value.sum() >= wanted
                low.value, high.value = is_enough.where(low.value, middle + 1), is_enough.where(middle, high.value)

        bisect(self, weights, wanted * 0.0, 0 if spare is None else 1 << 21)
        if spare is not None:
            doubtful, before = (
                (_Growing(spare + 4 * half * (self.length + LANES)) for half in range(2)),
                code.zeros(LANES),
            )
            own_values, own_weights = doubtful
            with self.each() as (first, values):
                is_over = values > -low.value.view(F32)
                before.value += is_over.where(weight(weights, first), 0.0)
                is_doubtful = (values >= -high.value.view(F32)) & (values <= -low.value.view(F32))
                own_values.add(values, is_doubtful)
                own_weights.add(weight(weights, first), is_doubtful)
            bisect(own_values.row(), own_weights.start, before.value.sum(), 0)
        return -low.value.view(F32)


class _Growing:
    def __init__(self, start: Address) -> None:
        self.start, self._length = start, Variable(start.code, start.code.integer(0))

    def add(self, values: Value, is_kept: Value) -> None:
        code, bits = self.start.code, is_kept.view(I16).lane(0)
        with code.when(bits.equals(0) ^ 1):
            target = self.start + 4 * self._length.value
            code.call(f"llvm.masked.compressstore.v{LANES}i32", VOID, values.view(I32).raw, target.raw, is_kept.raw)
            self._length.value += bits.generic("ctpop").to(I64, signed=False)

    def row(self) -> _Row:
        (self.start + 4 * self._length.value).store(self.start.code.constant(_NOTHING, F32, LANES))
        return _Row(self.start, self._length.value)


def _copied(logits: Address, out: Address, size: Value, peaks: Address) -> Value:
    """Pads the copy, and finds each group's greatest. Returns zero, or NaN if any logit isn't finite."""
    code, whole = out.code, size // GROUPS * GROUPS
    check, greatest = code.zeros(4 * LANES), Variable(code, code.constant(_NOTHING, F32, GROUPS))
    with code.range(whole, step=GROUPS) as first:
        (out + 4 * first).store(values := (logits + 4 * first).load(F32, GROUPS))
        greatest.value = values.at_least(greatest.value)
        for part in values.split(GROUPS // 4 // LANES):
            check.value = part.fma(0.0, check.value)
    (out + 4 * size).store(code.constant(_NOTHING, F32, GROUPS))
    last = Variable(code, check.value.sum())
    with code.range(size, whole) as token:
        (out + 4 * token).store(value := (logits + 4 * token).load(F32))
        last.value += value * 0.0
    peaks.store((out + 4 * whole).load(F32, GROUPS).at_least(greatest.value))
    return last.value


def _penalise(logits: Address, penalty: Address, history: Address, length: Value, counts: Address) -> None:
    code, (scale, once, each) = logits.code, ((penalty + at).load(F32) for at in (4, 8, 12))
    start = (length - penalty.load(I32).to(I64)).at_least(0)
    with code.range(length, start) as position:
        times = counts + 4 * (history + 4 * position).load(I32).to(I64)
        times.store(times.load(F32) + 1.0)
    with code.range(length, start) as position:
        at = 4 * (history + 4 * position).load(I32).to(I64)
        old, seen = (logits + at).load(F32), (counts + at).load(F32)
        (logits + at).store((seen > 0.0).where((old > 0.0).where(old / scale, old * scale) - once - each * seen, old))
        (counts + at).store(seen * 0.0)


def _candidates(row: _Row, peak: Value, bound: Value, gaps: Address, tokens: Address) -> _Row:
    """Those that lie no further than the bound under the peak, in order."""
    own_gaps, own_tokens = _Growing(gaps), _Growing(tokens)
    with row.each() as (first, values):
        own_gaps.add(values - peak, is_kept := values - peak >= bound)
        own_tokens.add(row.code.constant(range(LANES), I32) + first.to(I32), is_kept)
    return own_gaps.row()


def _crossing(weights: _Row, share: Value) -> Value:
    """Where the running sum passes this share of the total, or else the last weight that isn't zero."""
    code = weights.code
    left, chosen = Variable(code, share * weights.sum(lambda values: values)), Variable(code, code.integer(0))
    before = Variable(code, left.value)
    with weights.each() as (first, values), code.when(left.value >= 0.0), code.when((part := values.sum()) > 0.0):
        chosen.value, before.value, left.value = first, left.value, left.value - part
    with code.range(chosen.value + LANES, chosen.value) as index:
        weight = (weights.start + 4 * index).load(F32)
        with code.when((before.value >= 0.0) & (weight > 0.0)):
            chosen.value, before.value = index, before.value - weight
    return chosen.value
