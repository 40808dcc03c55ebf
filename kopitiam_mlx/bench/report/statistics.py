"""Estimates and their 95% confidence intervals. Nothing here assumes that times follow any distribution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEAST_SAMPLES = 6  # With fewer, even the whole range covers the median less than 95% of the time.
UNSETTLED = 0.25  # A ratio whose interval is wider than this on either side isn't stated.
DRIFT = 0.10
_RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """The interval's longer side, as a share of the value."""
        return max(self.high - self.value, self.value - self.low) / self.value


def median(samples: Sequence[float]) -> Estimate:
    """The interval is the closest pair of order statistics that each leave at most 2.5% outside."""
    ordered, count = sorted(samples), len(samples)
    skipped, ways, outside = 0, count, 1 + count
    while 40 * outside <= 2**count:
        skipped += 1
        ways = ways * (count - skipped) // (skipped + 1)
        outside += ways
    return Estimate(float(np.median(ordered)), ordered[skipped], ordered[-1 - skipped])


def mean(values: np.ndarray, weights: np.ndarray) -> Estimate:
    """Of at least 16 values, which is enough for Student's t to be near its expansion in 1 / n."""
    centre, count = float(np.average(values, weights=weights)), len(values)
    margin = (1.96 + 2.6 / (count - 1)) * math.sqrt(np.average((values - centre) ** 2, weights=weights) / (count - 1))
    return Estimate(centre, centre - margin, centre + margin)


def ratio(numerator: Sequence[float], denominator: Sequence[float]) -> Estimate:
    return mean_ratio([(numerator, denominator)])


def mean_ratio(pairs: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Estimate:
    """The geometric mean of ratios of medians. Its bootstrap is seeded, so that a report always reads the same."""
    rng = np.random.default_rng(0)

    def log_medians(samples: Sequence[float]) -> np.ndarray:
        """That of the samples, and then of each resample."""
        return np.log(np.median(np.vstack([samples, rng.choice(samples, (_RESAMPLES, len(samples)))]), axis=1))

    value, *resampled = np.exp(np.mean([log_medians(above) - log_medians(below) for above, below in pairs], axis=0))
    return Estimate(float(value), *np.quantile(resampled, [0.025, 0.975]).tolist())


def drift(samples: Sequence[float]) -> float:
    """How much slower the second half ran than the first, or zero if that is small or could be chance."""
    half = len(samples) // 2
    if half < LEAST_SAMPLES:
        return 0.0
    change = ratio(samples[half:], samples[:half])
    certain = change.low > 1 or change.high < 1
    return change.value - 1 if certain and abs(math.log(change.value)) > math.log1p(DRIFT) else 0.0
