"""The lattices that IQ1 to IQ3 index. The points themselves come from `gguf`."""

import numpy as np

from ..jit.vectors import I8, I64, Value, concatenated


def signed(magnitudes: tuple[int, ...], bits: int) -> tuple[int, ...]:
    """A codebook in which a code's top bit is its sign and the rest picks a magnitude."""
    padded = magnitudes + (0,) * (2 ** (bits - 1) - len(magnitudes))
    return padded + tuple(-magnitude for magnitude in padded)


def points(grid: str, indices: Value) -> Value:
    """The indexed points, end to end. A coordinate is given as its rank among the values that the grid uses."""
    from gguf import quants

    source = getattr(quants, grid)
    source.init_grid()
    ranks = np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint8)
    table, size = indices.code.table(ranks.tobytes()), ranks.shape[1]
    starts = (indices.lane(lane).to(I64, signed=False) * size for lane in range(indices.lanes))
    return concatenated([(table + start).load(I8, size) for start in starts])
