"""Timing candidates as a model runs them: each call waits for the one before, and finds its weights out of cache."""

import itertools
import math
import time
from dataclasses import replace

import mlx.core as mx
import numpy as np

from ...support import host
from ..mlx.operations import Stage
from .candidates import Candidate, Plan
from .checks import random_input

CHAIN_BYTES = 48 << 20  # of weights. Reading them takes several times the fixed cost of an eval.
MOST_CALLS = 16
MOST_WEIGHTS = 1 << 26  # A larger matrix, such as the output's, is timed on its first rows.
MOST_TRIAL_BYTES = 320 << 20  # for a block: the copies, their scales in two dtypes, and what empties the cache
ROUNDS = 3
ENOUGH_SECONDS = 0.01  # After one chain this long, noise no longer matters.


class Trial:
    """Copies of a stage's weights, for a chain of calls that reads none of them twice."""

    def __init__(self, stage: Stage, tokens: int) -> None:
        first, count = stage.matrices[0], stage.expert_count or 1
        rows = first.rows if stage.expert_count else min(first.rows, max(MOST_WEIGHTS // first.columns // 64, 1) * 64)
        calls_in_copy = max(count // tokens, 1)  # A short call reads only some of the experts.
        call_bytes = sum(matrix.nbytes for matrix in stage.matrices) * rows / first.rows / calls_in_copy
        # A long call is bound by arithmetic, and takes longer than its bytes do.
        calls = min(math.ceil(CHAIN_BYTES / call_bytes / max(tokens / count / 16, 1)), MOST_CALLS)
        self.tokens, self.x = tokens, random_input(stage, tokens)
        self.copies = [
            replace(stage, matrices=tuple(matrix.copy(rows) for matrix in stage.matrices))
            for _ in range(math.ceil(calls / calls_in_copy))
        ]
        shuffled = np.resize(np.random.default_rng(0).permutation(count), (calls_in_copy, tokens))
        choices = [(mx.array(np.sort(row), mx.uint32),) if stage.expert_count else () for row in shuffled]
        self._calls = list(itertools.product(range(len(self.copies)), choices))[:calls]
        self._filler = mx.zeros((host.current.cache_bytes() // 2,), mx.float32)  # twice the cache

    def seconds(self, candidate: Candidate) -> float:
        plans = []
        for stage in self.copies:
            candidate.prepare(stage)
            plans.append(candidate.plan(stage, (self.tokens,), (self.tokens,)))
        mx.eval(plans[0](self.x, *self._calls[0][1]))  # MLX may compile its own kernels for this shape.
        times: list[float] = []
        while len(times) < ROUNDS and sum(times) < ENOUGH_SECONDS:
            mx.eval(self._filler.sum())
            start = time.perf_counter()
            mx.eval(self._chain(plans))
            times.append(time.perf_counter() - start)
        return min(times)

    def _chain(self, plans: list[Plan]) -> mx.array:
        """Metal orders two dispatches only if one reads what the other wrote, so each x comes from the last result."""
        x, always = self.x, mx.array(True)
        for copy, experts in self._calls:
            x = mx.where(always, self.x, plans[copy](x, *experts)[:, :1].astype(x.dtype))
        return x
