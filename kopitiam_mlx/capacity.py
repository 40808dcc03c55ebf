"""Refusing work that can't fit in memory, before it starts."""

import mlx.core as mx
import psutil

from .errors import UnsupportedError
from .text import byte_size


def usable_memory() -> int:
    if mx.metal.is_available():  # macOS gives up caches on demand, so what counts is how much the GPU may wire.
        return int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])
    return psutil.virtual_memory().available


def require_memory(needed: int, what: str, advice: str) -> None:
    if needed > (usable := usable_memory()):
        raise UnsupportedError(
            f"{what} needs about {byte_size(needed)} of memory and {byte_size(usable)} is usable; {advice}"
        )
