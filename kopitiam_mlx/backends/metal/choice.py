"""Choosing the fastest correct candidate for each shape, type and band of lengths, and remembering it on disk."""

import bisect
import contextlib
import functools
import hashlib
import json
import os
import threading
import time
from pathlib import Path

import mlx.core as mx

from ...storage import write_atomically
from ..base import dtype_name
from . import checks, kernels
from .candidates import CANDIDATES, STOCK, Candidate, Job

BANDS = (1, 2, 4, 8, 16, 24, 32, 128, 256)  # The longest length in each. The last stands for all longer ones too.
BUDGET_SECONDS = 1.5  # for the first use of a model; the choice that crosses it still ends
BUDGET_RENEWS_AFTER = 10.0  # seconds with nothing to choose
TIMING_SECONDS = 0.004  # Many times the fixed cost of an eval, which would hide the differences.
MAX_QUEUED = 16
ROUNDS = 3
MARGIN = 1.03  # A later candidate must win by this much.


def band(tokens: int) -> int:
    return BANDS[min(bisect.bisect_left(BANDS, tokens), len(BANDS) - 1)]


def keep_scales(candidate: Candidate, job: Job, tokens: int) -> None:
    """On a short call, expanding the scales for stock would take as long as the product."""
    if candidate.is_stock and tokens <= kernels.MAX_TILE_TOKENS:
        for matrix in job.matrices:
            matrix.keep_affine(candidate.precision)


class Chooser:
    def __init__(self, budget: float = BUDGET_SECONDS) -> None:
        self.budget = budget
        self.choices: dict[str, str] = {}  # made or recalled in this process
        self._spent = 0.0
        self._last_use = 0.0
        self._lock = threading.RLock()

    def choose(self, job: Job, tokens: int, dtype: mx.Dtype) -> Candidate:
        """`tokens` is a band, and `dtype` is x's."""
        first = job.matrices[0]
        key = (
            f"{checks.describe(job)} {first.rows}x{first.columns} {dtype_name(dtype)}>{dtype_name(job.dtype)}"
            f"{' (16-bit)' * job.allows_half}, band {tokens}"
        )
        with self._lock:
            if key not in self.choices:
                start = time.perf_counter()
                if start - self._last_use > BUDGET_RENEWS_AFTER:
                    self._spent = 0.0
                self.choices[key] = self._decide(key, job, tokens, dtype).name
                self._last_use = time.perf_counter()
                self._spent += self._last_use - start
            return CANDIDATES[self.choices[key]]

    def _decide(self, key: str, job: Job, tokens: int, dtype: mx.Dtype) -> Candidate:
        # Where stock has to dequantize by operations it can't win, and timing it would use up the budget.
        fitting = [c for c in CANDIDATES.values() if c.applies(job, tokens) and (job.stock_holds or not c.is_stock)]
        saved = self._read().get(key)
        for candidate in fitting:
            if candidate.name == saved and checks.passes(candidate, job, tokens, dtype):
                return candidate
        correct = (candidate for candidate in fitting if checks.passes(candidate, job, tokens, dtype))
        if self._spent > self.budget:  # A later run will time this one.
            return STOCK if job.stock_holds else next(correct, STOCK)
        winner = _fastest(list(correct), job, tokens, dtype)
        self._write(self._read() | {key: winner.name})
        return winner

    @functools.cached_property
    def path(self) -> Path:
        identity = f"{mx.device_info().get('device_name')} {mx.__version__} {kernels.source_digest()}"  # type: ignore[attr-defined]
        folder = os.environ.get("KOPITIAM_CACHE") or Path.home() / "Library" / "Caches" / "kopitiam-mlx"
        return Path(folder) / f"choices-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"

    def _read(self) -> dict[str, object]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}

    def _write(self, choices: dict[str, object]) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(choices, indent=1))


def _fastest(candidates: list[Candidate], job: Job, tokens: int, dtype: mx.Dtype) -> Candidate:
    if len(candidates) < 2:
        return next(iter(candidates), STOCK)
    x, experts = checks.random_input(job, tokens, dtype)
    kept = [dict(matrix.kept_affine) for matrix in job.matrices]
    times: dict[Candidate, float] = {}
    for candidate in candidates:
        keep_scales(candidate, job, tokens)
        try:
            times[candidate] = seconds_per_call(candidate, job, x, experts)
        except (RuntimeError, ValueError) as failure:
            if candidate is STOCK:
                raise
            checks.reject(checks.variant_name(candidate, job, tokens, dtype), str(failure))
    for matrix, earlier in zip(job.matrices, kept, strict=True):
        matrix.kept_affine = earlier
    return next((c for c, seconds in times.items() if seconds <= MARGIN * min(times.values())), STOCK)


def seconds_per_call(candidate: Candidate, job: Job, x: mx.array, experts: mx.array | None) -> float:
    def queue(calls: int) -> float:
        start = time.perf_counter()
        mx.eval([candidate.run(job, x, experts) for _ in range(calls)])
        return (time.perf_counter() - start) / calls

    queue(1)
    single = queue(1)
    calls = min(int(TIMING_SECONDS / single), MAX_QUEUED)
    return min(queue(calls) for _ in range(ROUNDS)) if calls else single


chooser = Chooser()
