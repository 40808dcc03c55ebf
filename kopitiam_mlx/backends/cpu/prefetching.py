"""How to fetch weights ahead of their use. CPUs differ, so this is timed once for each. It changes no result."""

import copy
import functools
import time
from typing import Any

import numpy as np

from ...formats.synthetic import random_matrix
from ...jit.compiler import cpu_identity
from ...support import host
from ...support.arithmetic import ceil_div
from ...support.storage import Remembered
from ...support.threads import thread_count
from .instruction_sets import InstructionSet
from .linear import PanelMatrix, block_waves, streaming, tile_counts
from .runtime.memory import weight_memory
from .runtime.programs import Program, lock

CHOICES = [(level, distance) for level in (1, 2) for distance in (6144, 3072, 12288)]  # a cache level, and bytes ahead
LEAST_BYTES = 16 << 20  # Fewer weights than this stay in cache, where it makes no difference.
MOST_TIMED_BYTES = 192 << 20
ROUNDS = 15
MARGIN = 1.07  # A later choice must win by this much, which is how far a shared machine's load can move them.
_WIDTH, _PART_ROWS = 2048, 256
_loaded_bytes = 0


def note_loaded(matrix: PanelMatrix) -> None:
    global _loaded_bytes
    _loaded_bytes += matrix.records.nbytes
    if _loaded_bytes >= LEAST_BYTES:
        streaming[:] = chosen(matrix.layout.isa, thread_count())


@functools.cache
def chosen(isa: InstructionSet, threads: int) -> tuple[int, int]:
    remembered, key = Remembered("cpu", cpu_identity()), f"prefetch {isa.name}, {threads} threads"
    saved: Any = remembered.read().get(key)
    if saved not in [list(choice) for choice in CHOICES]:
        times = _times(isa)
        saved = list(min(CHOICES, key=lambda choice: max(times[choice], MARGIN * min(times.values()))))
        remembered.add(key, saved)
    return tuple(saved)


def _times(isa: InstructionSet) -> dict[tuple[int, int], float]:
    """One token through more Q4_K blocks than any cache holds, with the choices taking turns.

    One long stream would favour a longer distance than blocks do, whose streams start and stop.
    """
    part = PanelMatrix(random_matrix("Q4_K", (_PART_ROWS, _WIDTH), 0), isa)
    block_bytes = 3 * _WIDTH // _PART_ROWS * part.records.nbytes
    count = ceil_div(min(4 * host.current.cache_bytes(), MOST_TIMED_BYTES), block_bytes)
    x, out = np.ones((2, 1, _WIDTH), np.float32)
    samples: dict[tuple[int, int], list[float]] = {choice: [] for choice in CHOICES}
    with lock:
        blocks = (block_waves(x, 1, [_squared(part) for _ in range(3)], "silu", out) for _ in range(count))
        program = Program([wave for waves in blocks for wave in waves])
        for choice in CHOICES * ROUNDS:
            streaming[:], start = choice, time.perf_counter()
            program.run(tile_counts(1, 1))
            samples[choice].append(time.perf_counter() - start)
    table = np.array(list(samples.values()))  # A machine's speed drifts, so each round is its own yardstick.
    return dict(zip(CHOICES, np.median(table / np.median(table, axis=0), axis=1), strict=True))


def _squared(part: PanelMatrix) -> PanelMatrix:
    """The same rows over and over, which is quicker than drawing and packing new ones."""
    whole, copies = copy.copy(part), _WIDTH // _PART_ROWS
    whole.records = weight_memory((copies, *part.records.shape[1:]), part.records.dtype)
    whole.records.view(np.uint8)[:] = part.records.view(np.uint8)
    whole.tasks, whole.bias = part.tasks * copies, np.tile(part.bias, copies)
    return whole
