"""RoPE's factors. They are computed for a block of positions at a time, so that most steps only copy them."""

import functools

import numpy as np

from ....graph.nodes import Rope

BLOCK = 32
BLOCKS_KEPT = 256


class Turns:
    def __init__(self) -> None:
        self._block = functools.lru_cache(BLOCKS_KEPT)(_block)

    def fill(self, factors: np.ndarray, rope: Rope, position: int, is_long: bool) -> None:
        """factors: `[tokens, 2, head size]`, such that a head turns into `head * first + head[partners] * second`."""
        while len(factors):
            known = self._block(rope, position // BLOCK, is_long)[position % BLOCK :][: len(factors)]
            factors[: len(known)] = known
            factors, position = factors[len(known) :], position + len(known)


def _block(rope: Rope, number: int, is_long: bool) -> np.ndarray:
    factors, positions = np.zeros((BLOCK, 2, rope.head_size), np.float32), np.arange(BLOCK) + number * BLOCK
    (first, second), angles, magnitude = rope.pairs, rope.angles(positions, np.full(BLOCK, is_long)), rope.magnitude
    factors[:, 0] = warmth = rope.temperature.at(positions)[:, None] if rope.temperature else 1
    factors[:, 0, first] = factors[:, 0, second] = np.cos(angles) * magnitude * warmth
    factors[:, 1, second] = sines = np.sin(angles) * magnitude * warmth
    factors[:, 1, first] = -sines
    return factors
