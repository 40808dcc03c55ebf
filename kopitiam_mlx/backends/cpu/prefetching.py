"""How to fetch weights ahead of their use. CPUs differ, so this is timed once for each. It changes no result."""

import functools
import time
from typing import Any

import numpy as np

from ...formats.synthetic import random_matrix
from ...jit.compiler import cpu_identity
from ...support import host
from ...support.storage import Remembered
from ...support.threads import thread_count
from .instruction_sets import InstructionSet
from .linear import PanelMatrix, product_waves, streaming, tile_counts
from .runtime.memory import aligned_zeros, weight_memory
from .runtime.programs import Program, lock

CHOICES = [(level, distance) for level in (1, 2) for distance in (6144, 3072, 12288)]  # a cache level, and bytes ahead
LEAST_BYTES = 16 << 20  # Fewer weights than this stay in cache, where it makes no difference.
MOST_TIMED_BYTES = 192 << 20
ROUNDS = 15
MARGIN = 1.01  # A later choice must win by this much.
_COLUMNS = 2048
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
    """One token through more Q4_K weights than any cache holds, with the choices taking turns."""
    matrix = PanelMatrix(random_matrix("Q4_K", (256, _COLUMNS), 0), isa)
    copies = min(2 * host.current.cache_bytes(), MOST_TIMED_BYTES) // matrix.records.nbytes
    many = weight_memory((copies, matrix.records.nbytes), np.uint8)
    many[:] = matrix.records.reshape(-1).view(np.uint8)
    matrix.records = many.view(matrix.records.dtype).reshape(1, -1, matrix.records.shape[2])
    matrix.tasks, matrix.bias = matrix.tasks * copies, aligned_zeros((1, 256 * copies), np.float32)
    samples: dict[tuple[int, int], list[float]] = {choice: [] for choice in CHOICES}
    with lock:
        program = Program(product_waves(np.ones((1, _COLUMNS), np.float32), 1, [matrix], [matrix.bias.copy()]))
        for choice in CHOICES * ROUNDS:
            streaming[:], start = choice, time.perf_counter()
            program.run(tile_counts(1, 1))
            samples[choice].append(time.perf_counter() - start)
    table = np.array(list(samples.values()))  # A machine's speed drifts, so each round is its own yardstick.
    return dict(zip(CHOICES, np.median(table / np.median(table, axis=0), axis=1), strict=True))
