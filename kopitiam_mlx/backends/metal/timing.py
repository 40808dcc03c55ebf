"""Timing a contest's candidates in turns, so that a change in the GPU's clock or load reaches them all alike."""

import time
from collections.abc import Generator, Sequence

import mlx.core as mx

from ...support import host
from ...support.capacity import is_out_of_memory
from . import checks
from .contest import Contest

LEAST_ROUNDS = 2  # A single turn may have been disturbed.
MOST_ROUNDS = 5
HOPELESS_FACTOR = 1.5  # After the least rounds, a candidate that is this much slower than the best gets no more turns.


class Trial:
    """Times single runs of a contest's candidates. As in a model, a run finds its weights out of cache."""

    def __init__(self, contest: Contest, names: Sequence[str]) -> None:
        self._runs = contest.timed_runs(names)
        self._warm: set[str] = set()
        flushed_bytes = 2 * host.current.cache_bytes()
        self._cache_flusher = mx.zeros((flushed_bytes // mx.float32.size,), mx.float32)

    def seconds(self, name: str) -> float:
        """The time of one run."""
        run = self._runs[name]
        if name not in self._warm:
            mx.eval(run())  # MLX may compile its own kernels for this shape.
            self._warm.add(name)
        mx.eval(self._cache_flusher.sum())
        start = time.perf_counter()
        mx.eval(run())
        return time.perf_counter() - start


def take_turns(contest: Contest, names: Sequence[str]) -> Generator[None, None, dict[str, float]]:
    """Return each candidate's shortest time, and yield before every turn. One that fails is rejected, and left out."""
    yield
    mx.synchronize()  # An error from work that is still running must reach its owner, and not count as a candidate's.
    trial = Trial(contest, names)
    shortest = dict.fromkeys(names, float("inf"))
    playing = list(names)
    for finished_rounds in range(1, MOST_ROUNDS + 1):
        for name in playing:
            yield
            try:
                shortest[name] = min(shortest[name], trial.seconds(name))
            except (RuntimeError, ValueError) as failure:
                if name == contest.fallback or is_out_of_memory(failure):
                    raise
                checks.reject(contest.variant(name), str(failure))
                del shortest[name]
        playing = [name for name in reversed(playing) if name in shortest]  # None is always the first to go.
        if finished_rounds >= LEAST_ROUNDS:
            playing = [name for name in playing if shortest[name] < HOPELESS_FACTOR * min(shortest.values())]
            if len(playing) < 2:
                break
    return shortest
