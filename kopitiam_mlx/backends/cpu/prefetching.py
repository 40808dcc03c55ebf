"""How to fetch weights ahead of their use. CPUs differ, so this is timed once for each. It changes no result."""

import copy
import functools
import math
import time
from typing import NamedTuple

import numpy as np

from ...formats.matrix import QuantizedMatrix
from ...formats.types import FORMATS
from ...jit.compiler import cpu_identity
from ...support import host
from ...support.arithmetic import ceil_div
from ...support.background import wait_for_background_work
from ...support.storage import Remembered
from ...support.threads import thread_count
from .instruction_sets import InstructionSet
from .linear import PanelMatrix, block_waves, prefetch_settings, tile_counts
from .runtime.memory import weight_memory
from .runtime.programs import Program, lock


class PrefetchSetting(NamedTuple):
    """How a product prefetches its weights."""

    level: int  # of the CPU's cache
    distance: int  # in bytes


CHOICES = [PrefetchSetting(level, distance) for level in (1, 2) for distance in (6144, 3072, 12288)]
LEAST_BYTES = 16 << 20  # Fewer weights than this stay in cache, where it makes no difference.
MOST_TIMED_BYTES = 192 << 20
ROUNDS = 15
EARLY_ROUNDS = 5  # These are enough if no choice has come even half of the way to beating the first.
MARGIN = 1.07  # A later choice must win by this much, which is how far a shared machine's load can move them.
_WIDTH = 2048  # of the square matrices that are timed
_PART_ROWS = 256
_WEIGHT_BYTE = 0x11  # The weights' values don't affect the time, so long as their scales are normal numbers.
_loaded_bytes = 0


def note_loaded(matrix: PanelMatrix) -> None:
    """Count a matrix's bytes, and tune the prefetching once the weights are too many for the CPU's caches."""
    global _loaded_bytes
    _loaded_bytes += matrix.records.nbytes
    if _loaded_bytes >= LEAST_BYTES:
        prefetch_settings[:] = chosen(matrix.layout.isa, thread_count())


@functools.cache
def chosen(isa: InstructionSet, threads: int) -> PrefetchSetting:
    """The best setting for this CPU, which is timed unless an earlier process has saved it."""
    remembered = Remembered("cpu", cpu_identity())
    key = f"prefetch {isa.name}, {threads} threads"
    saved = remembered.read().get(key)
    for choice in CHOICES:
        if saved == list(choice):
            return choice

    wait_for_background_work()
    times = _times(isa)
    good_enough = MARGIN * min(times.values())
    best = next(choice for choice in CHOICES if times[choice] <= good_enough)
    remembered.add(key, list(best))
    return best


def _times(isa: InstructionSet) -> dict[PrefetchSetting, float]:
    """Each choice's relative time for one token, through more Q4_K blocks than any cache holds.

    Timing one long stream would favour a longer distance than suits blocks, whose streams start and stop.
    """
    blocks = np.full((_PART_ROWS, FORMATS["Q4_K"].row_bytes(_WIDTH)), _WEIGHT_BYTE, np.uint8)
    part = PanelMatrix(QuantizedMatrix.from_bytes("timed", "Q4_K", blocks), isa)
    block_bytes = 3 * _WIDTH // _PART_ROWS * part.records.nbytes
    count = ceil_div(min(4 * host.current.cache_bytes(), MOST_TIMED_BYTES), block_bytes)
    x, out = np.ones((2, 1, _WIDTH), np.float32)
    rounds: list[list[float]] = []
    with lock:
        waves = []
        for _ in range(count):
            matrices = [_square_matrix(part) for _ in range(3)]
            waves += block_waves(x, tile=1, matrices=matrices, activation="silu", out=out)
        program = Program(waves)
        while len(rounds) < ROUNDS:
            rounds.append([_seconds(program, choice) for choice in CHOICES])
            times = _relative_times(rounds)
            if len(rounds) == EARLY_ROUNDS and times[0] <= math.sqrt(MARGIN) * times.min():
                break
    return dict(zip(CHOICES, times, strict=True))


def _seconds(program: Program, choice: PrefetchSetting) -> float:
    prefetch_settings[:] = choice
    start = time.perf_counter()
    program.run(tile_counts(tokens=1, tile=1))
    return time.perf_counter() - start


def _relative_times(rounds: list[list[float]]) -> np.ndarray:
    """A machine's speed drifts, so each choice's time is taken relative to the median of its own round."""
    table = np.array(rounds)
    return np.median(table / np.median(table, axis=1, keepdims=True), axis=0)


def _square_matrix(part: PanelMatrix) -> PanelMatrix:
    """A square matrix that repeats the part's rows, which is quicker than packing new ones."""
    copies = _WIDTH // _PART_ROWS
    whole = copy.copy(part)
    whole.records = weight_memory((copies, *part.records.shape[1:]), part.records.dtype)
    whole.records.view(np.uint8)[:] = part.records.view(np.uint8)
    whole.tasks = part.tasks * copies
    whole.bias = np.tile(part.bias, copies)
    return whole
