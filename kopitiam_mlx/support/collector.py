"""Keeping Python's collector of cycles from slowing a command's start and end."""

import atexit
import contextlib
import gc
from collections.abc import Iterator

_RARE_THRESHOLD = 200_000  # new objects between collections, where Python's own is 700 or 2,000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """For start-up, which makes many objects that all stay. Each collection would only visit them again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_RARE_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def skip_collection_at_exit() -> None:
    """Leave what is still alive at exit to the system, which frees it all at once. Handlers of `atexit` still run."""
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
