"""Giving memory that is no longer used back to the system."""

import ctypes
import gc
import sys
from collections.abc import Callable

import mlx.core as mx

_M_ARENA_MAX = -8  # a parameter of glibc's `mallopt`
_releases: list[Callable[[], None]] = []


def when_freeing(release: Callable[[], None]) -> Callable[[], None]:
    """Register a function by which a backend gives up the memory that it keeps for reuse."""
    _releases.append(release)
    return release


def return_unused_memory() -> None:
    """Free what only cycles keep alive, and then have backends, MLX and the C library give up their spare memory."""
    gc.collect()
    for release in _releases:
        release()
    mx.clear_cache()
    if glibc := _glibc():
        glibc.malloc_trim(0)


def use_one_heap() -> None:
    """Call this before starting threads, in a process whose threads come and go.

    glibc gives each new thread a heap of its own, and `malloc_trim` can't return the free end of such a heap.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_ARENA_MAX, 1)


def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None)
    return library if sys.platform == "linux" and hasattr(library, "malloc_trim") else None
