"""IQ1 to IQ3, whose weights are points of a lattice. They stay in memory as indices, and kernels look the points up.

A step of 32 weights decodes to 4-bit codes: the rank of a point's coordinate, under a sign or a flag. It is stored as
the low byte of each index, a word of any signs, and a *rest* of 1 to 3 bytes: from its lowest bit, the indices' high
bits, any flags, and for each group a number `n` that makes its scale `2 * n + 1`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..jit.vectors import I8, I32, Value, concatenated
from ..support.arithmetic import ceil_div


@dataclass(frozen=True)
class Lattice:
    grid: str  # `gguf`'s name for it
    size: int  # weights in a point
    high_bits: int  # of an index, above its low byte
    groups: int  # in a step
    flags: int = 0  # in a step. IQ1 has these in place of signs: each shifts its share of the weights.

    @property
    def points(self) -> int:
        return 32 // self.size

    @property
    def words(self) -> int:
        """Of a step's low bytes and signs."""
        return self.points // 4 + (not self.flags)

    @property
    def scale_bits(self) -> int:
        return 3 if self.flags else 4

    @property
    def scales_at(self) -> int:
        return self.points * self.high_bits + self.flags

    @property
    def rest_bytes(self) -> int:
        return ceil_div(self.scales_at + self.groups * self.scale_bits, 8)

    def table(self, columns: tuple[int, ...]) -> np.ndarray:
        """A uint32 for each point. Its nibble `n` has the rank in column `columns[n]`, if the point is that wide."""
        ranks = _ranks(self.grid)
        nibbles = [ranks[:, column] << np.uint32(4 * n) for n, column in enumerate(columns) if column < self.size]
        return np.bitwise_or.reduce(nibbles)

    def rest(self, high: Value | None, scales: Value, flags: Value | None = None) -> Value:
        """For a block of 8 steps, from a byte for each of those fields."""
        words, at = scales.code.constant(0, I32, 8), 0
        for values, width in ((high, self.high_bits), (flags, 1), (scales, self.scale_bits)):
            for first in range(0 if values is None else values.lanes // 8):
                words |= values.pick(range(first, values.lanes, values.lanes // 8)).to(I32, False) << at  # type: ignore[union-attr]
                at += width
        return words.view(I8).pick([byte for byte in range(32) if byte % 4 < self.rest_bytes])

    def stored(self, low: Value, signs: Value, columns: tuple[int, ...]) -> list[Value]:
        """Each step's words, as bytes. Bit `4 * n + j` of the signs is for nibble `n` of the step's word `j`."""
        order = [8 * (bit % 4) + columns[bit // 4] for bit in range(32)]
        steps = zip(low.split(8), signs.split(8), strict=True)
        return [own if self.flags else concatenated([own, (bits.pick(order) > 0).view(I8)]) for own, bits in steps]

    def codes(self, word: int, stored: Sequence[Any], rest: Any, look_up: Callable[[Any], Any], shift: int) -> Any:
        """The eight codes in one of a step's four words, in any kind of 32-bit arrays.

        A word of two points has the second's nibbles `shift` bits above the first's.
        """

        def point(number: int) -> Any:
            index = stored[number // 4] >> 8 * (number % 4) & 255
            high = (rest >> number * self.high_bits & 2**self.high_bits - 1) << 8
            return look_up(index | high if self.high_bits else index)

        ranks = point(word) if self.size == 8 else point(2 * word) | point(2 * word + 1) << shift
        if self.flags:
            return ranks | (0 - (rest >> self.scales_at - self.flags + word % self.flags & 1) & 0x11111111) << 3
        return ranks | (stored[-1] >> word & 0x11111111) << 3

    def scale(self, rest: Any, group: int) -> Any:
        return (rest >> self.scales_at + group * self.scale_bits & 2**self.scale_bits - 1) * 2 + 1


def signed(magnitudes: tuple[int, ...], negated: tuple[int, ...] = ()) -> tuple[int, ...]:
    """A codebook in which a code's top bit is its sign, and the rest picks a magnitude."""
    padding = (0,) * (8 - len(magnitudes))
    return magnitudes + padding + (negated or tuple(-magnitude for magnitude in magnitudes)) + padding


@functools.cache
def _ranks(grid: str) -> np.ndarray:
    """Each coordinate as its rank among the values that the grid uses."""
    from gguf import quants

    source = getattr(quants, grid)
    source.init_grid()
    return np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint32)
