"""The contest for a stage in a band of lengths, and the work that its candidates are timed on."""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...support.capacity import gpu_can_lend, gpu_can_spare
from ..base import dtype_name
from ..mlx.slabs import MATMUL_TILE_ROWS, MOST_LIVE_BYTES
from ..mlx.stage import MIN_SORTED_CHOICES, CallShape, Stage, StagePlan
from . import checks
from .candidates import CANDIDATES, DEQUANT, STOCK, Candidate, fitting, untimed_order
from .contest import MOST_CALLS, Contest, TimedRun, chain

# Calls with similar numbers of tokens share a ranking. Each band is known by its longest length, and the last also
# stands for all longer ones.
BANDS = (1, 2, 3, 4, 8, 16, 24, 32, 128, 256)
# These count choices of an expert. The last is a long prefill chunk's, on which expanding the experts pays best.
ROUTED_BANDS = (7, 8, MIN_SORTED_CHOICES - 1, 256, 1024, 4096, 16384)

CHAIN_BYTES = 48 << 20  # A chain reads this much of the weights, which takes several times the fixed cost of an eval.
MEMORY_BOUND_TOKENS = 16  # With more tokens for each matrix, a call is bound by arithmetic, and its time grows.
MOST_WEIGHTS = 1 << 26  # A larger matrix, such as the output's, is timed on its first rows.
# The most that a block's trial holds: the copies, their scales in two dtypes, and the array that flushes the cache.
MOST_TRIAL_BYTES = 320 << 20
_LIVE_ACTIVATIONS = 4  # A chain may hold about this many copies of a call's x and of its result.
_RANDOM_ROWS = 64  # A longer x repeats these, since drawing all of it would make a slice long.


def band(stage: Stage, tokens: int) -> int:
    """The band that a call of this many tokens is in."""
    bands = _bands(stage)
    index = bisect.bisect_left(bands, tokens)
    return bands[min(index, len(bands) - 1)]


def _bands(stage: Stage) -> Sequence[int]:
    return ROUTED_BANDS if stage.expert_count else BANDS


class StageContest(Contest):
    """The candidates for one stage, on calls of about this many tokens."""

    fallback = STOCK.name  # Unprepared, it keeps no memory, and expands what it needs in each call.

    def __init__(self, stage: Stage, tokens: int) -> None:
        self.stage = stage
        self.band = band(stage, tokens)
        self.names = [candidate.name for candidate in fitting(stage, self.band)]
        half = f" or in {dtype_name(stage.half_dtype)}" if stage.half_dtype else ""
        experts = f"{stage.expert_count}x" if stage.expert_count else ""
        self.key = f"{checks.describe(stage)}{half} {experts}{stage.rows}x{stage.columns}, band {self.band}"

    def variant(self, name: str) -> str:
        return checks.variant_name(CANDIDATES[name], self.stage, self.band)

    def measure(self, name: str) -> checks.Measured:
        return checks.measure_stage(CANDIDATES[name], self.stage, self.band)

    def timed_runs(self, names: Sequence[str]) -> dict[str, TimedRun]:
        trial = StageTrial(self.stage, self.band)
        return {name: trial.run_of(CANDIDATES[name]) for name in names}

    def default_order(self) -> Sequence[str]:
        return [candidate.name for candidate in untimed_order(self.stage, self.band)]

    def likely(self) -> Iterator[Contest]:
        return (StageContest(self.stage, tokens) for tokens in _bands(self.stage))

    def is_kernel(self, name: str) -> bool:
        return CANDIDATES[name].is_kernel

    def fits(self, name: str) -> bool:
        return gpu_can_spare(CANDIDATES[name].extra_bytes(self.stage))

    def prepare(self, name: str) -> None:
        CANDIDATES[name].prepare(self.stage)

    def can_be_timed(self) -> bool:
        """A trial copies the whole of a stack of experts, and may expand scales for the copy."""
        stage = self.stage
        if not stage.expert_count:
            return True
        activation_bytes = _LIVE_ACTIVATIONS * self.band * (stage.columns + stage.rows) * mx.float32.size
        slab_bytes = MOST_LIVE_BYTES if DEQUANT.name in self.names else 0
        return gpu_can_lend(2 * stage.nbytes + activation_bytes + slab_bytes)


class _TrialCall(NamedTuple):
    copy: int  # which copy of the weights it reads
    routing: tuple[mx.array, ...]  # each token's expert, or nothing if the stage isn't routed


class StageTrial:
    """Copies of a stage's weights, and a chain of calls on them that reads no weight twice."""

    def __init__(self, stage: Stage, tokens: int) -> None:
        self._tokens = tokens
        self._x = checks.random_input(stage, _RANDOM_ROWS)[mx.arange(tokens) % _RANDOM_ROWS]
        mx.eval(self._x)
        rows = _timed_rows(stage)
        routings = _disjoint_routings(stage, tokens)
        call_count = _chain_length(stage, tokens, rows, calls_per_copy=len(routings))
        copy_count = math.ceil(call_count / len(routings))
        self._copies = [_copy_of(stage, rows) for _ in range(copy_count)]
        self._calls = [_TrialCall(copy, routing) for copy in range(copy_count) for routing in routings][:call_count]

    def run_of(self, candidate: Candidate) -> TimedRun:
        """The chain with this candidate. Its first call plans it, so that any failure counts as the candidate's."""
        planned_calls = functools.cache(lambda: self._planned_calls(candidate))
        return lambda: chain(planned_calls(), self._x)

    def _planned_calls(self, candidate: Candidate) -> list[Callable[[mx.array], mx.array]]:
        plans = []
        for stage in self._copies:
            candidate.prepare(stage)
            plans.append(candidate.plan(stage, CallShape.of(self._tokens)))
        return [_with_routing(plans[call.copy], call.routing) for call in self._calls]


def _with_routing(plan: StagePlan, routing: tuple[mx.array, ...]) -> Callable[[mx.array], mx.array]:
    return lambda x: plan(x, *routing)


def _timed_rows(stage: Stage) -> int:
    all_rows = stage.matrices[0].rows
    if stage.expert_count:
        return all_rows
    most_tiles = max(MOST_WEIGHTS // stage.columns // MATMUL_TILE_ROWS, 1)
    return min(all_rows, most_tiles * MATMUL_TILE_ROWS)


def _copy_of(stage: Stage, rows: int) -> Stage:
    return replace(stage, matrices=tuple(matrix.copy(rows) for matrix in stage.matrices))


def _disjoint_routings(stage: Stage, tokens: int) -> list[tuple[mx.array, ...]]:
    """A routing for each call that one copy can serve. A short call reads only some of the copy's experts."""
    if not stage.expert_count:
        return [()]
    calls = max(stage.expert_count // tokens, 1)
    shuffled = np.random.default_rng(0).permutation(stage.expert_count)
    return [(mx.array(np.sort(experts), mx.uint32),) for experts in np.resize(shuffled, (calls, tokens))]


def _chain_length(stage: Stage, tokens: int, rows: int, calls_per_copy: int) -> int:
    """The number of calls that take about as long as reading `CHAIN_BYTES` does."""
    copy_bytes = stage.nbytes * rows / stage.matrices[0].rows
    call_bytes = copy_bytes / calls_per_copy
    tokens_per_matrix = tokens / (stage.expert_count or 1)
    slowdown = max(tokens_per_matrix / MEMORY_BOUND_TOKENS, 1)
    return min(math.ceil(CHAIN_BYTES / call_bytes / slowdown), MOST_CALLS)
