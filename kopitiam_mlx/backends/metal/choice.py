"""Ranking the correct candidates for each shape, type and band of lengths, and remembering that on disk."""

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

from ...support import host
from ...support.capacity import gpu_can_spare
from ...support.storage import write_atomically
from ..base import dtype_name
from ..mlx.operations import SORTED_FROM, Job
from . import checks, kernels
from .candidates import STOCK, Candidate, fitting, untimed_order
from .timing import Trial

# The longest length in each. The last stands for all longer ones too.
BANDS = (1, 2, 3, 4, 8, 16, 24, 32, 128, 256)
ROUTED_BANDS = (7, 8, SORTED_FROM - 1, 256, 1024, 4096)  # in choices of an expert
BUDGET_SECONDS = 1.5  # for the first use of a model; the choice that crosses it still ends
BUDGET_RENEWS_AFTER = 10.0  # seconds with nothing to choose
MARGIN = 1.03  # A later candidate must win by this much.


def band(job: Job, tokens: int) -> int:
    bands = ROUTED_BANDS if job.expert_count else BANDS
    return bands[min(bisect.bisect_left(bands, tokens), len(bands) - 1)]


class Chooser:
    def __init__(self, budget: float = BUDGET_SECONDS) -> None:
        self.budget = budget
        self.choices: dict[str, str] = {}  # the latest for each key
        self._rankings: dict[str, list[Candidate]] = {}
        self._spent = 0.0
        self._last_use = 0.0
        self._lock = threading.RLock()

    def choose(self, job: Job, tokens: int) -> Candidate:
        """The best that is right and has room, prepared for this job. `tokens` is a band."""
        first = job.matrices[0]
        half = f" or in {dtype_name(job.half)}" if job.half else ""
        key = (
            f"{checks.describe(job)}{half} {f'{job.expert_count}x' * bool(job.expert_count)}{job.rows}x{first.columns}"
        )
        key = f"{key}, band {tokens}"
        with self._lock:
            if key not in self._rankings:
                self._rankings[key] = self._recalled(key, job, tokens) or self._ranked(key, job, tokens)
            for candidate in self._rankings[key]:
                if gpu_can_spare(candidate.extra_bytes(job)) and checks.passes(candidate, job, tokens):
                    candidate.prepare(job)
                    break
            else:
                candidate = STOCK  # It expands what it needs in each call.
            self.choices[key] = candidate.name
            return candidate

    def _recalled(self, key: str, job: Job, tokens: int) -> list[Candidate]:
        saved, usable = self._read().get(key), fitting(job, tokens)
        names = saved if isinstance(saved, list) else []
        return [candidate for name in names for candidate in usable if candidate.name == name]

    def _ranked(self, key: str, job: Job, tokens: int) -> list[Candidate]:
        start = time.perf_counter()
        if start - self._last_use > BUDGET_RENEWS_AFTER:
            self._spent = 0.0
        too_large = job.expert_count and not gpu_can_spare(2 * sum(matrix.nbytes for matrix in job.matrices))
        if self._spent > self.budget or too_large:  # A later run may time this one.
            ranking = untimed_order(job, tokens)
        else:
            ranking = _fastest_first([c for c in fitting(job, tokens) if checks.passes(c, job, tokens)], job, tokens)
            self._write(self._read() | {key: [candidate.name for candidate in ranking]})
        self._last_use = time.perf_counter()
        self._spent += self._last_use - start
        return ranking

    @functools.cached_property
    def path(self) -> Path:
        identity = f"{host.current.metal} {mx.__version__} {kernels.source_digest()}"  # type: ignore[attr-defined]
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


def _fastest_first(candidates: list[Candidate], job: Job, tokens: int) -> list[Candidate]:
    if len(candidates) < 2:
        return candidates
    trial, times = Trial(job, tokens), {}
    for candidate in candidates:
        try:
            times[candidate] = trial.seconds(candidate)
        except (RuntimeError, ValueError) as failure:
            if candidate is STOCK:
                raise
            checks.reject(checks.variant_name(candidate, job, tokens), str(failure))
    del trial
    mx.clear_cache()  # Or MLX would keep the copies' memory.
    fastest = min(times.values(), default=0)
    return sorted(times, key=lambda candidate: max(times[candidate], MARGIN * fastest))


chooser = Chooser()
