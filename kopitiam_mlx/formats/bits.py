"""Taking GGUF blocks apart. `blocks` is always uint8 `[count, bytes]`.

NumPy is slow on short rows, so each helper moves whole words or looks rows up in a table.
"""

import functools

import numpy as np


def as_items(array: np.ndarray, size: int) -> np.ndarray:
    """The last axis as opaque items of `size` bytes, which NumPy copies whole."""
    return array.view(f"V{size}")


def span(blocks: np.ndarray, start: int, size: int, dtype: type = np.uint8) -> np.ndarray:
    """A contiguous copy of `size` bytes from each block."""
    return as_items(blocks[:, start : start + size], size).copy().view(dtype)


def half(blocks: np.ndarray, start: int) -> np.ndarray:
    return span(blocks, start, 2, np.float16)


def lookup(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """For each block, the rows of `table` that its indices name, end to end."""
    items = table.view(f"u{table[0].nbytes}").ravel()
    return items.take(indices, mode="wrap").view(table.dtype)


def in_words(packed: np.ndarray) -> np.ndarray:
    """The bytes as one run of words, for shifts that NumPy lacks vector loops for on single bytes."""
    return packed.reshape(-1).view(np.uint64 if packed.size % 8 == 0 else np.uint32)


def each_byte(value: int, words: np.ndarray) -> np.generic:
    return np.full(words.itemsize, value, np.uint8).view(words.dtype)[0]


def fields(packed: np.ndarray, width: int, run: int = 1, shift: int = 0) -> np.ndarray:
    """Split bytes into fields of `width` bits, one to a byte, moved left by `shift`.

    Each `run` bytes give their lowest fields first, then their next, and so on.
    """
    if run == 1:
        return lookup(_field_table(width, shift), packed)
    words = in_words(packed)
    mask = each_byte((2**width - 1) << shift, words)
    out = np.empty((packed.size // run, 8 // width), f"V{run}")
    for index in range(8 // width):
        right = index * width - shift
        moved = words >> right if right >= 0 else words << -right
        moved &= mask
        out[:, index] = as_items(moved, run)
    return out.view(np.uint8).reshape(len(packed), -1)


@functools.cache
def _field_table(width: int, shift: int) -> np.ndarray:
    table = (np.arange(256)[:, None] >> np.arange(0, 8, width)) % 2**width
    return (table << shift).astype(np.uint8)


def word_fields(words: np.ndarray, width: int) -> np.ndarray:
    """The four lowest fields of `width` bits from each word, one to a byte."""
    wide = words.astype(np.uint32)
    mask = 2**width - 1
    out = wide & mask
    for index in (1, 2, 3):
        out |= (wide << index * (8 - width)) & (mask << 8 * index)
    return out.view(np.uint8)
