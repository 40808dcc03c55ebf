"""Dividing a model's layers among machines, and counting their memory as one budget."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..models.describing.description import Description
from ..models.running.footprint import Footprint, StepSize
from ..runner.cache_types import CacheType
from ..runner.layout import CacheLayout

_LENGTHS = [2**power for power in range(21)]


def split_layers(bytes_before: Mapping[int, int], memories: Sequence[int]) -> list[range]:
    """Each machine's layers, such that the fullest one is as empty as it can be.

    `bytes_before` gives the weights before each layer at which a cut may be, from 0 to the model's depth.
    """
    depth = max(bytes_before)

    @functools.cache
    def best_from(machine: int, start: int) -> tuple[float, tuple[int, ...]]:
        """The least greatest fullness of this machine and the later ones, and where each of them stops."""
        if machine == len(memories):
            return (0 if start == depth else math.inf), ()
        options: list[tuple[float, tuple[int, ...]]] = [(math.inf, (depth,))]
        later_cuts = [layer for layer in bytes_before if layer > start]
        for stop in later_cuts:
            later_fullness, later_stops = best_from(machine + 1, stop)
            fullness = (bytes_before[stop] - bytes_before[start]) / memories[machine]
            options.append((max(fullness, later_fullness), (stop, *later_stops)))
        return min(options)

    _, stops = best_from(0, 0)
    return [range(start, stop) for start, stop in itertools.pairwise((0, *stops))]


def whole_cache_bytes(free_bytes: int, own: CacheLayout, whole: CacheLayout) -> int:
    """The most bytes of whole caches, whatever their lengths, for which one machine's parts fit in its free memory."""
    fractions = [
        size(own, length) / size(whole, length)
        for size in (CacheLayout.cache_bytes, CacheLayout.checkpoint_bytes, CacheLayout.undo_bytes)
        for length in _LENGTHS
        if size(own, length)
    ]
    return int(free_bytes / max(fractions)) if fractions else 2**62


class PooledMemory(NamedTuple):
    """What the machines have beside their weights."""

    cache_bytes: int  # of whole caches, when the first machine is full
    least_free_bytes: int  # on any one machine


class PooledFootprint(Footprint):
    """A model's footprint in a budget that stands for all the machines together."""

    def __init__(
        self, description: Description, backend: Backend[Any], cache_type: CacheType, memory: PooledMemory
    ) -> None:
        super().__init__(description, backend, cache_type)
        self._memory = memory
        self.budget = self.weight_bytes + memory.cache_bytes

    def with_cache_type(self, cache_type: CacheType) -> Footprint:
        return PooledFootprint(self._description, self._backend, cache_type, self._memory)

    def pool_bytes(self, budget: int) -> int:
        """Each process has set its own aside."""
        return 0

    def step_bytes(self, size: StepSize) -> int:
        """Every machine needs all of a step's activations, so they take the same fraction of the whole budget."""
        return super().step_bytes(size) * self._memory.cache_bytes // self._memory.least_free_bytes
