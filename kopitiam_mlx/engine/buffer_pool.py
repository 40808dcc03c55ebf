"""MLX's limit on the freed buffers that it keeps for reuse. It has none by default, and growing caches leave many."""

import contextlib
import threading
from collections.abc import Iterator

import mlx.core as mx

_lock = threading.Lock()
_limits: list[int] = []
_earlier_limit = 0


@contextlib.contextmanager
def limited_buffer_pool(nbytes: int) -> Iterator[None]:
    """The limit is the whole process's, and engines close in any order. So the least of those in force applies."""
    global _earlier_limit
    with _lock:
        _limits.append(nbytes)
        replaced = mx.set_cache_limit(min(_limits))
        if len(_limits) == 1:
            _earlier_limit = replaced
    try:
        yield
    finally:
        with _lock:
            _limits.remove(nbytes)
            mx.set_cache_limit(min(_limits, default=_earlier_limit))
