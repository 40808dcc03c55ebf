"""RoPE's factors. They are computed for a block of positions at a time, so that most steps only copy them."""

import functools
from collections.abc import Sequence

import numpy as np

from ....graph.nodes import Rope

BLOCK = 32
BLOCKS_KEPT = 256


class RopeFactors:
    """A cache of the cosines and sines of recent positions."""

    def __init__(self) -> None:
        self._block = functools.lru_cache(BLOCKS_KEPT)(_block)

    def fill(self, factors: np.ndarray, rope: Rope, positions: Sequence[int], is_long: bool) -> None:
        """Write each position's cosines and signed sines into `[tokens, 2, head size]`, for `heads.rotate`."""
        are_consecutive = isinstance(positions, range) and positions.step == 1
        if are_consecutive and len(positions) > BLOCK:
            numbers = range(positions[0] // BLOCK, positions[-1] // BLOCK + 1)
            blocks = np.concatenate([self._block(rope, number, is_long) for number in numbers])
            factors[:] = blocks[positions[0] % BLOCK :][: len(positions)]
            return
        for token, position in enumerate(positions):
            factors[token] = self._block(rope, position // BLOCK, is_long)[position % BLOCK]


def _block(rope: Rope, number: int, is_long: bool) -> np.ndarray:
    positions = np.arange(BLOCK) + number * BLOCK
    angles = rope.angles(positions, np.full(BLOCK, is_long))
    temperature = rope.temperature.at(positions)[:, None] if rope.temperature else 1
    first, second = rope.pairs
    factors = np.zeros((BLOCK, 2, rope.head_size), np.float32)
    factors[:, 0] = temperature  # for the elements that don't rotate
    factors[:, 0, first] = factors[:, 0, second] = np.cos(angles) * rope.magnitude * temperature
    sines = np.sin(angles) * rope.magnitude * temperature
    factors[:, 1, second] = sines
    factors[:, 1, first] = -sines
    return factors
