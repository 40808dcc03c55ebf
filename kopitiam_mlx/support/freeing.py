"""Giving memory that is no longer used back to the system."""

import ctypes
import gc
import sys
from collections.abc import Callable

import mlx.core as mx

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
    library = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(library, "malloc_trim"):  # Only glibc has it.
        library.malloc_trim(0)
