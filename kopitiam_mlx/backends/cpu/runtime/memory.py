"""Aligned memory for weights and for scratch."""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ....support.arithmetic import round_up

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
# Matrices share arenas so that small ones lie on huge pages too, where they stream faster. An arena is freed with
# its last matrix, and the part not yet handed out costs nothing.
ARENA_BYTES = 16 * HUGE_PAGE

_MAX_SHARED_BYTES = ARENA_BYTES // 4  # A larger matrix would waste too much of an arena's end, so it has its own pages.
_MIN_SCRATCH_BITS = 24  # Scratch is mapped in powers of two from 16 MiB, so that it seldom has to grow.

_lock = threading.Lock()
_arena = np.empty(0, np.uint8)
_scratch: dict[str, np.ndarray] = {}


def _mapped(size: int, huge: bool) -> np.ndarray:
    """Zeros that take memory only once they are written."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # Only some Linux kernels have them.
            region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def _pages(size: int, huge: bool = False) -> np.ndarray:
    """Mapped zeros that start at the edge of a huge page."""
    return _aligned(_mapped(size + HUGE_PAGE, huge), HUGE_PAGE)[:size]


def _aligned(memory: np.ndarray, alignment: int) -> np.ndarray:
    """The bytes from the first aligned address on."""
    return memory[-memory.ctypes.data % alignment :]


def _size(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start at the edge of a cache line."""
    size = _size(shape, dtype)
    memory = _aligned(np.zeros(size + CACHE_LINE, np.uint8), CACHE_LINE)
    return memory[:size].view(dtype).reshape(shape)


def own_pages(shape: tuple[int, ...]) -> np.ndarray:
    """Bytes that go back to the system when they are freed. KV caches that come and go would fragment the heap.

    They aren't padded to a huge page's edge, because a limit on address space would count the padding.
    """
    size = math.prod(shape)
    return _mapped(size, huge=size >= HUGE_PAGE).reshape(shape)


def weight_memory(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeroed, aligned memory for a matrix, on huge pages where the system has them."""
    global _arena
    size = _size(shape, dtype)
    with _lock:
        if size > _MAX_SHARED_BYTES:
            memory = _pages(size, huge=True)
        else:
            if size > _arena.size:
                _arena = _pages(ARENA_BYTES, huge=True)
            memory = _arena[:size]
            _arena = _arena[round_up(size, CACHE_LINE) :]
    return memory.view(dtype).reshape(shape)


def scratch(name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Temporary memory that all programs share under this name. Use it only while holding `programs.lock`."""
    size = _size(shape, dtype)
    with _lock:
        if name not in _scratch or _scratch[name].size < size:
            _scratch[name] = _pages(1 << max(size.bit_length(), _MIN_SCRATCH_BITS))
        return _scratch[name][:size].view(dtype).reshape(shape)


def return_spare_pages() -> None:
    """Give the scratch's pages to the system, and let the latest arena go with its matrices. Hold `programs.lock`."""
    global _arena
    with _lock:
        _arena = np.empty(0, np.uint8)
        for memory in _scratch.values():
            mapping: Any = memory.base
            mapping.base.obj.madvise(mmap.MADV_DONTNEED)  # Programs keep their addresses, so it stays mapped.
