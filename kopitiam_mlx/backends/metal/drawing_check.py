"""Checking the kernels that draw tokens, against a float64 version that sorts."""

import mlx.core as mx
import numpy as np

from ...runner import drawing
from ...runner.drawing import DrawRule, RowToDraw
from . import checks
from .drawing import DrawingKernels

_VOCABULARY = 2500  # It has several blocks for each simdgroup, and ends part way through one.
_DRAWS = 3  # for each rule
# The temperatures are high, so that a filter which keeps too many or too few changes most draws.
_RULES = (
    DrawRule(),
    DrawRule(temperature=1.5, depth=120),
    DrawRule(temperature=20, top_k=9, depth=1600),
    DrawRule(temperature=20, top_p=0.5, depth=1600),
    DrawRule(temperature=20, top_k=40, top_p=0.8, depth=1600),
    DrawRule(temperature=20, depth=2.95),
)


def passes(kernels: DrawingKernels) -> bool:
    """Whether the kernels are right."""
    return checks.checked("sampling", lambda: _measure(kernels))


def _measure(kernels: DrawingKernels) -> checks.Measured:
    """A wrong token counts as an error of 1."""
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (len(_RULES), _DRAWS, _VOCABULARY)).round(1).astype(np.float32)  # Many are equal.
    rows = []
    for rule, own_logits in zip(_RULES, map(mx.array, logits), strict=True):
        for row, (first_key, second_key) in enumerate(random.integers(1 << 32, size=(_DRAWS, 2)).tolist()):
            rows.append(RowToDraw(own_logits, row, rule._replace(first_key=first_key, second_key=second_key)))
    drawn = kernels(rows)
    mx.eval(drawn)

    errors = []
    exact_rows = np.concatenate(logits).astype(np.float64)
    for (_, _, rule), values, (token, log_total) in zip(rows, exact_rows, drawn, strict=True):
        errors.append(abs(float(log_total) / np.logaddexp.reduce(values) - 1))
        errors.append(float(int(token) != _expected_token(values, rule)))
    return checks.Measured(np.max(errors), checks.FLOAT32_LIMIT)


def _expected_token(logits: np.ndarray, rule: DrawRule) -> int:
    if not rule.temperature:
        return int(logits.argmax())
    depths = logits.max() - logits
    ranked = np.sort(depths)
    ranked = ranked[ranked <= ranked[rule.top_k - 1]]
    sums = np.exp(-ranked).cumsum()
    deepest = ranked[np.searchsorted(sums, rule.top_p * sums[-1], "right")] if rule.top_p < 1 else ranked[-1]
    weights = np.exp(-depths / rule.temperature) * (depths <= min(deepest, rule.depth))

    hashes = np.arange(len(logits), dtype=np.uint32)
    for key in (rule.first_key, rule.second_key):
        hashes ^= np.uint32(key)
        for shift, factor in drawing.HASH_STEPS:
            hashes = (hashes ^ (hashes >> shift)) * np.uint32(factor)
        hashes ^= hashes >> drawing.HASH_LAST_SHIFT
    return int(np.argmax(weights / -np.log1p(-((hashes >> 1) | 1).astype(np.float64) * drawing.UNIFORM_SCALE)))
