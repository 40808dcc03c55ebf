"""Giving memory that is no longer used back to the system."""

import ctypes
import gc
import sys

import mlx.core as mx


def return_unused_memory() -> None:
    """Free what only cycles keep alive, and then have MLX and the C library give up what they keep for reuse."""
    gc.collect()
    mx.clear_cache()
    library = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(library, "malloc_trim"):  # Only glibc has it.
        library.malloc_trim(0)
