"""The CPU's sampling kernel, which follows the definition in `base.py`.

Nothing is sorted. One pass over the vocabulary gathers the few *candidates* that the filters might keep, and each
filter is then a threshold, which bisection finds among those.

A token's *score* is its logit minus the greatest logit, so it is at most zero. Its *weight* is `exp(score)`, which is
its probability before normalising.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

from ...jit.compiler import Float
from ...jit.vectors import F32, I8, I16, I32, I64, Address, Code, Value, Variable, exp
from ...runner.drawing import HASH_LAST_SHIFT, HASH_STEPS, MOST_UNIFORM, NEGLIGIBLE, UNIFORM_SCALE

LANES = 16
GROUPS = 256  # Token `t` is in group `t % GROUPS`. The groups' maxima give a cheap bound for top-k.
# The byte offsets of the results: two int32 and then three float32.
_TOKEN_AT, _CANDIDATE_COUNT_AT, _CHECK_AT, _TOTAL_WEIGHT_AT, _WINNERS_SHARE_AT = range(0, 20, 4)
# A penalty is the fields of `base.Penalty`: an int32 and then three float32.
_WINDOW_AT, _SCALE_AT, _ONCE_AT, _EACH_AT, _PENALTY_BYTES = range(0, 20, 4)

_EXCLUDED = float("-inf")  # the logit of padding, and of a token that the grammar forbids
_LOWEST_SCORE = -3e38  # Every token passes this threshold, unless it is excluded.
_LARGEST_FLOAT_BITS = 0x7F7FFFFF
_COARSE_INTERVAL = 1 << 21  # in bit patterns, which is a quarter of the floats between two powers of two
_LN_2_ROUNDED_UP = 0.6932
_SQRT_HALF_BITS = 0x3F3504F3


def sample(
    code: Code,
    spec: None,
    task: Value,
    thread: Value,
    *,
    # These change with each token.
    logits: Address,
    allowed: Address,
    history: Address,
    history_length: Value,
    first_key: Value,
    second_key: Value,
    xtc_threshold: Float,
    # These are fixed for a request.
    vocabulary: Value,
    biased_tokens: Address,
    biases: Address,
    bias_count: Value,
    penalties: Address,
    penalty_count: Value,
    top_k: Value,
    min_score: Float,
    top_p: Float,
    inverse_temperature: Float,
    wants_total_weight: Value,
    # These are scratch memory, and the results.
    work: Address,
    candidate_scores: Address,
    candidate_tokens: Address,
    occurrences: Address,
    spare: Address,
    results: Address,
) -> None:
    """Draw one token from `logits`, which is float32 `[vocabulary]`.

    `allowed` has a byte for each token, or is null. `history` and `biased_tokens` are int32 tokens. `min_score` is
    min-p as a score, and an `xtc_threshold` of 1 or more turns XTC off. An `inverse_temperature` of zero is greedy.

    Each scratch array has `vocabulary + GROUPS` numbers, and `spare` has twice that. `work` first holds the adjusted
    logits, and later the candidates' weights. `occurrences` starts and ends as zeros.
    """
    # Copy the logits, and apply the biases, the penalties and the grammar's mask.
    group_maxima = code.stack(4 * GROUPS)
    adjusted = _PaddedFloats(work, vocabulary)
    (results + _CHECK_AT).store(_copy_logits(logits, work, vocabulary, group_maxima))
    _add_biases(work, biased_tokens, biases, bias_count)
    with code.range(penalty_count) as index:
        _penalise(work, penalties + _PENALTY_BYTES * index, history, history_length, occurrences)
    _apply_mask(work, allowed, vocabulary)
    any_adjustment = (bias_count | penalty_count | allowed.as_word()) > 0
    with code.when(any_adjustment):
        _copy_logits(work, work, vocabulary, group_maxima)  # The maxima may have changed.

    peak = group_maxima.load(F32, GROUPS).max()
    group_maxima.store(group_maxima.load(F32, GROUPS) - peak)

    def vocabulary_weight() -> Value:
        return adjusted.sum(lambda values: _weights(values - peak))

    with code.when(wants_total_weight > 0):
        (results + _TOTAL_WEIGHT_AT).store(vocabulary_weight())

    # Gather the candidates. Top-p needs the weight of all that top-k keeps, even of those that min-p will drop.
    bound = code.variable((top_p < 1.0).where(code.constant(_EXCLUDED, F32), min_score))
    top_k_weight = code.variable(peak * 0.0)  # It is zero until it is known.
    with code.when(top_k <= GROUPS):
        # At least k scores reach the k-th greatest of the groups' maxima, so nothing below that is in the top k.
        maxima = _PaddedFloats(group_maxima, code.integer(GROUPS))
        bound.value = _threshold(maxima, top_k.to(F32)).at_least(bound.value)
    with code.when((top_k >= vocabulary) & (top_p < 1.0)):
        # The tokens that each weigh under `(1 - top_p) / vocabulary` together weigh less than top-p drops.
        top_k_weight.value = vocabulary_weight()
        bound.value = _log_lower_bound((1.0 - top_p) / vocabulary.to(F32)).at_least(min_score)
    candidates = _candidates(adjusted, peak, bound.value.at_least(_LOWEST_SCORE), candidate_scores, candidate_tokens)
    (results + _CANDIDATE_COUNT_AT).store(candidates.length.to(I32))

    # Top-k, top-p and min-p raise the lowest score that is kept, and XTC lowers the highest.
    cutoff = code.variable(code.constant(_LOWEST_SCORE, F32))
    highest = code.variable(code.constant(0, F32))
    weights = _PaddedFloats(work, candidates.length)
    with code.when(top_k < candidates.length):
        cutoff.value = _threshold(candidates, top_k.to(F32), spare=spare)
    with code.when(top_p < 1.0):
        with candidates.vectors() as (first, scores):  # Bisection would otherwise compute these in every round.
            work.store_at(first, (scores >= cutoff.value).where(_weights(scores), 0.0))
        top_k_weight.value = (top_k_weight.value > 0.0).where(top_k_weight.value, weights.sum())
        cutoff.value = _threshold(candidates, top_p * top_k_weight.value, work, spare).at_least(cutoff.value)
    lowest = cutoff.value.at_least(min_score)
    with code.when(xtc_threshold < 1.0):
        _exclude_top_choices(candidates, lowest, highest, xtc_threshold)

    # Apply the temperature, and run the race.
    with candidates.vectors() as (first, scores):
        is_kept = (scores >= lowest) & (scores <= highest.value)
        samples = _exponential_samples(candidate_tokens.load_at(first, I32, LANES), first_key, second_key)
        samples = (inverse_temperature > 0.0).where(samples, 1.0)
        work.store_at(first, is_kept.where(_weights((scores - highest.value) * inverse_temperature) / samples, 0.0))
    winner = _index_of_greatest(weights)
    (results + _TOKEN_AT).store((candidates.length > 0).where(candidate_tokens.load_at(winner, I32), 0))
    (results + _WINNERS_SHARE_AT).store(work.load_at(winner, F32) / weights.sum())


class _PaddedFloats:
    """An array of float32 that is padded to whole vectors, with excluded scores or with zero weights."""

    def __init__(self, start: Address, length: Value) -> None:
        self.code = start.code
        self.start = start
        self.length = length

    @contextlib.contextmanager
    def vectors(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the array. Yields the index of a vector's first element, and the vector."""
        with self.code.range(self.length, step=LANES) as first:
            yield first, self.start.load_at(first, F32, LANES)

    def sum(self, term: Callable[[Value], Value] = lambda values: values) -> Value:
        total = self.code.zeros(LANES)
        with self.vectors() as (_, values):
            total.value += term(values)
        return total.value.sum()


class _Selection:
    """An array of 32-bit numbers that grows by the chosen lanes of vectors."""

    def __init__(self, start: Address) -> None:
        self.start = start
        self._length = start.code.variable(0)

    def append(self, values: Value, is_chosen: Value) -> None:
        lane_bits = is_chosen.view(I16).lane(0)
        with self.start.code.when(~lane_bits.equals(0)):
            (self.start + 4 * self._length.value).store_compressed(values.view(I32), is_chosen)
            self._length.value += lane_bits.count_ones().to(I64, signed=False)

    def as_scores(self) -> _PaddedFloats:
        self.start.store_at(self._length.value, self.start.code.constant(_EXCLUDED, F32, LANES))
        return _PaddedFloats(self.start, self._length.value)


def _weights(scores: Value) -> Value:
    return exp(scores.at_least(-NEGLIGIBLE))


def _log_lower_bound(value: Value) -> Value:
    """A number no greater than the logarithm of a value below 1, from the float's exponent alone."""
    exponent = (value.broadcast(1).view(I32) >> 23) - 127
    return exponent.to(F32).lane(0) * _LN_2_ROUNDED_UP


def _copy_logits(logits: Address, out: Address, vocabulary: Value, group_maxima: Address) -> Value:
    """Copy and pad the logits, and store each group's maximum. Returns zero, or NaN if any logit isn't finite."""
    code = out.code
    tail_start = vocabulary // GROUPS * GROUPS
    # Zero times a logit is NaN unless the logit is finite, and a sum keeps the NaN.
    checks = code.zeros(4 * LANES)
    maxima = code.variable(code.constant(_EXCLUDED, F32, GROUPS))
    with code.range(tail_start, step=GROUPS) as first:
        values = logits.load_at(first, F32, GROUPS)
        out.store_at(first, values)
        maxima.value = values.at_least(maxima.value)
        for part in values.split(GROUPS // (4 * LANES)):
            checks.value = part.fma(0.0, checks.value)

    out.store_at(vocabulary, code.constant(_EXCLUDED, F32, GROUPS))
    check = code.variable(checks.value.sum())
    with code.range(vocabulary, start=tail_start) as token:
        logit = logits.load_at(token, F32)
        out.store_at(token, logit)
        check.value += logit * 0.0
    group_maxima.store(out.load_at(tail_start, F32, GROUPS).at_least(maxima.value))
    return check.value


def _add_biases(logits: Address, tokens: Address, biases: Address, count: Value) -> None:
    with logits.code.range(count) as index:
        logit = logits + 4 * tokens.load_at(index, I32).to(I64)
        logit.store(logit.load(F32) + biases.load_at(index, F32))


def _penalise(logits: Address, penalty: Address, history: Address, length: Value, occurrences: Address) -> None:
    """Apply one penalty to the tokens in its window, at the end of the history."""
    code = logits.code
    scale, once, each = ((penalty + offset).load(F32) for offset in (_SCALE_AT, _ONCE_AT, _EACH_AT))
    window = (penalty + _WINDOW_AT).load(I32).to(I64)
    start = (length - window).at_least(0)
    with code.range(length, start=start) as position:
        token = history.load_at(position, I32).to(I64)
        occurrences.store_at(token, occurrences.load_at(token, F32) + 1.0)
    # A token's count is cleared at its first occurrence, so a repeated token is penalised only once.
    with code.range(length, start=start) as position:
        token = history.load_at(position, I32).to(I64)
        logit = logits.load_at(token, F32)
        count = occurrences.load_at(token, F32)
        scaled = (logit > 0.0).where(logit / scale, logit * scale)
        logits.store_at(token, (count > 0.0).where(scaled - once - each * count, logit))
        occurrences.store_at(token, count * 0.0)


def _apply_mask(logits: Address, allowed: Address, vocabulary: Value) -> None:
    code = logits.code
    with code.when(allowed.as_word() > 0), code.range(vocabulary) as token:
        is_forbidden = (allowed + token).load(I8).equals(0)
        logits.store_at(token, is_forbidden.where(code.constant(_EXCLUDED, F32), logits.load_at(token, F32)))


def _candidates(logits: _PaddedFloats, peak: Value, bound: Value, scores: Address, tokens: Address) -> _PaddedFloats:
    """Store the scores that reach the bound, and their tokens, in the vocabulary's order. Returns the scores."""
    kept_scores = _Selection(scores)
    kept_tokens = _Selection(tokens)
    with logits.vectors() as (first, values):
        is_kept = values - peak >= bound
        kept_scores.append(values - peak, is_kept)
        kept_tokens.append(logits.code.constant(range(LANES), I32) + first.to(I32), is_kept)
    return kept_scores.as_scores()


def _threshold(
    scores: _PaddedFloats, wanted: Value, weights: Address | None = None, spare: Address | None = None
) -> Value:
    """The greatest score such that the scores from it upwards weigh at least `wanted`.

    Without `weights` each score weighs one, which finds the k-th greatest. With `spare` memory, a coarse search comes
    first, and the rest of the search reads only the scores that are still undecided.
    """
    code = scores.code
    # Positive floats sort in the same order as their bit patterns, so this bisects the bits of the negated score.
    # That ends exactly on one of the scores.
    low = code.variable(code.constant(0, I32))
    high = code.variable(code.constant(_LARGEST_FLOAT_BITS, I32))

    def as_score(bits: Value) -> Value:
        return -bits.view(F32)

    def load_weights(source: Address | None, first: Value) -> Value:
        return code.constant(1, F32, LANES) if source is None else source.load_at(first, F32, LANES)

    def bisect(searched: _PaddedFloats, source: Address | None, weight_above: Value, interval: int) -> None:
        with code.loop() as leave_if:
            leave_if(high.value - low.value <= interval)
            middle = (low.value + high.value) >> 1
            total = code.zeros(LANES)
            with searched.vectors() as (first, values):
                total.value += (values >= as_score(middle)).where(load_weights(source, first), 0.0)
            is_enough = weight_above + total.value.sum() >= wanted
            new_low = is_enough.where(low.value, middle + 1)
            new_high = is_enough.where(middle, high.value)
            low.value = new_low
            high.value = new_high

    bisect(scores, weights, weight_above=wanted * 0.0, interval=0 if spare is None else _COARSE_INTERVAL)
    if spare is not None:
        above = code.zeros(LANES)
        undecided_scores = _Selection(spare)
        undecided_weights = _Selection(spare + 4 * (scores.length + LANES))
        with scores.vectors() as (first, values):
            is_above = values > as_score(low.value)
            above.value += is_above.where(load_weights(weights, first), 0.0)
            is_undecided = (values >= as_score(high.value)) & (values <= as_score(low.value))
            undecided_scores.append(values, is_undecided)
            undecided_weights.append(load_weights(weights, first), is_undecided)
        bisect(undecided_scores.as_scores(), undecided_weights.start, weight_above=above.value.sum(), interval=0)
    return as_score(low.value)


def _exclude_top_choices(candidates: _PaddedFloats, lowest: Value, highest: Variable, threshold: Value) -> None:
    """XTC: of the kept tokens whose probability reaches the threshold, only the least likely stays."""
    kept_weight = candidates.sum(lambda scores: (scores >= lowest).where(_weights(scores), 0.0))
    threshold_weight = threshold * kept_weight
    with candidates.vectors() as (_, scores):
        is_top_choice = (scores >= lowest) & (_weights(scores) >= threshold_weight)
        least_likely = -is_top_choice.where(-scores, 0.0).max()
        highest.value = highest.value.at_most(least_likely)


def _exponential_samples(tokens: Value, *keys: Value) -> Value:
    hashes = tokens
    for key in keys:
        hashes ^= key.to(I32)
        for shift, factor in HASH_STEPS:
            hashes = (hashes ^ (hashes >> shift)) * factor
        hashes ^= hashes >> HASH_LAST_SHIFT
    uniform = (((hashes >> 1) | 1).to(F32) * UNIFORM_SCALE).at_most(MOST_UNIFORM)
    rest = 1.0 - uniform
    lost_in_rounding = uniform - (1.0 - rest)
    return lost_in_rounding / rest - _log(rest)


def _log(value: Value) -> Value:
    """The logarithm of positive normal numbers, to float32's accuracy."""
    # value = 2**exponent * mantissa, with a mantissa so near to 1 that the series for 2 * atanh(ratio) is short.
    exponent = (value.view(I32) - _SQRT_HALF_BITS).shift_signed(23)
    mantissa = (value.view(I32) - (exponent << 23)).view(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = square.fma(2 / 9, 2 / 7)
    for coefficient in (2 / 5, 2 / 3, 2.0):
        series = series.fma(square, coefficient)
    return exponent.to(F32).fma(math.log(2), series * ratio)


def _index_of_greatest(weights: _PaddedFloats) -> Value:
    """The first, if several are equal."""
    code = weights.code
    greatest = code.zeros(LANES)
    indices = code.zeros(LANES, I32)
    with weights.vectors() as (first, values):
        own_indices = code.constant(range(LANES), I32) + first.to(I32)
        indices.value = (values > greatest.value).where(own_indices, indices.value)
        greatest.value = values.at_least(greatest.value)
    is_greatest = greatest.value >= greatest.value.max()
    return is_greatest.where(indices.value, weights.length.to(I32)).reduce(Value.at_most).to(I64)
