"""How many threads the loader and the CPU kernels use."""

import os

from .errors import InputError

MAX_THREADS = 256
_chosen: int | None = None


def set_threads(count: int | None) -> None:
    """Use `count` threads from now on. None restores the default: KOPITIAM_THREADS, or every core allowed."""
    global _chosen
    _chosen = None if count is None else _checked(count, "the thread count")


def thread_count() -> int:
    if _chosen is not None:
        return _chosen
    if setting := os.environ.get("KOPITIAM_THREADS"):
        return _checked(int(setting) if setting.isdecimal() else setting, "KOPITIAM_THREADS")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def _checked(count: object, name: str) -> int:
    if not isinstance(count, int) or not 1 <= count <= MAX_THREADS:
        raise InputError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {count!r}")
    return count
