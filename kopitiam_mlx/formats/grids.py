"""The lattices that IQ1 to IQ3 index, as tables of codes. The points themselves come from `gguf`."""

import functools

import numpy as np

from .bits import fields


def signed(magnitudes: tuple[int, ...], bits: int) -> tuple[int, ...]:
    """A codebook in which a code's top bit is its sign and the rest picks a magnitude."""
    padded = magnitudes + (0,) * (2 ** (bits - 1) - len(magnitudes))
    return padded + tuple(-magnitude for magnitude in padded)


@functools.cache
def grid(name: str) -> np.ndarray:
    """uint8 `[points, 4 or 8]`: each coordinate's rank among the values that the grid uses."""
    from gguf import quants

    source = getattr(quants, name)
    source.init_grid()
    return np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint8)


@functools.cache
def parity_signs(shift: int) -> np.ndarray:
    """uint8 `[128, 8]`: seven stored sign bits and an eighth that makes their count even, moved left by `shift`."""
    stored = np.arange(128, dtype=np.uint8)[:, None]
    return fields(stored | (np.bitwise_count(stored) & 1) << 7, 1, shift=shift)


@functools.cache
def iq1_grid(mirrored: bool) -> np.ndarray:
    """IQ1's grid, then a second copy for a negative offset: either mirrored, or with bit 2 of each code set."""
    points = grid("IQ1_S")
    return np.concatenate([points, 2 - points if mirrored else points | 4])
