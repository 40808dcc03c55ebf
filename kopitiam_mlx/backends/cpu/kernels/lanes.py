"""What the attention kernels for many queries share. Each query has one lane of a vector."""

import math
from collections.abc import Callable

from ....jit.vectors import F32, Address, Code, Value, Variable, interleaved
from ..instruction_sets import InstructionSet

_UNROLL = 4


def accumulator_count(isa: InstructionSet) -> int:
    """As many accumulators as fill half of the registers. Each takes two."""
    return isa.registers // 4


class LaneArray:
    """float32 `[count, lanes]` on the stack, where a lane belongs to one query."""

    def __init__(self, code: Code, count: int, lanes: int, zeroed: bool = False) -> None:
        self.start = code.stack(4 * count * lanes)
        self.count = count
        self.lanes = lanes
        self._side = math.gcd(count, lanes // 2)  # of the squares that are transposed, whose rows fit a register
        if zeroed:
            with code.range(count) as index:
                self.vector(index).store(code.constant(0, F32, lanes))

    def vector(self, index: Value) -> Address:
        """Where all the lanes of one index are."""
        return self.start + index * (4 * self.lanes)

    def element(self, index: Value, lane: Value) -> Address:
        """Where one lane of one index is."""
        return self.vector(index) + 4 * lane

    def read_rows(self, row_of: Callable[[Value], Address], factor: Value) -> None:
        """Fill each lane from its own row of floats, times a factor."""
        code = self.start.code
        side = self._side
        with code.range(self.lanes, step=side) as lane:
            rows = [row_of(lane + offset) for offset in range(side)]
            with code.range(self.count, step=side) as index:
                for offset, column in enumerate(_transposed([row.load_at(index, F32, side) for row in rows])):
                    self.element(index + offset, lane).store(column * factor)

    def write_rows(self, row_of: Callable[[Value], Address], factors: Value) -> None:
        """Copy each lane to its own row of floats, times its own factor."""
        code = self.start.code
        side = self._side
        stored_factors = code.stack(4 * self.lanes)
        stored_factors.store(factors)
        with code.range(self.lanes, step=side) as lane:
            rows = [row_of(lane + offset) for offset in range(side)]
            own_factors = stored_factors.load_at(lane, F32, side)
            with code.range(self.count, step=side) as index:
                columns = [self.element(index + offset, lane).load(F32, side) * own_factors for offset in range(side)]
                for row, values in zip(rows, _transposed(columns), strict=True):
                    row.store_at(index, values)

    def accumulate(self, sums: list[Variable], scalars: list[Address], stride: int, count: Value | None = None) -> None:
        """`sums[i] += self[j] * scalars[i][j * stride]`, for every j, or for those under `count`."""
        unroll = _UNROLL if count is None else 1
        with self.start.code.range(self.count if count is None else count, step=unroll) as first:
            for offset in range(unroll):
                term = first + offset
                vector = self.vector(term).load(F32, self.lanes)
                for total, own_scalars in zip(sums, scalars, strict=True):
                    total.value = vector.fma(own_scalars.load_at(term * stride, F32), total.value)


def _transposed(square: list[Value]) -> list[Value]:
    """The columns of a square of vectors, whose side is a power of two."""
    half = len(square) // 2
    for _ in range(half.bit_length()):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [part for pair in pairs for part in interleaved(pair).split(2)]
    return square
