"""Refusing work that can't fit in memory, before it starts."""

import mlx.core as mx

from ..errors import UnsupportedError
from . import host
from .text import byte_size

OPTIONAL_SHARE = 0.75  # The rest is left for the key-value cache and a prompt's activations.


def usable_memory() -> int:
    # macOS gives up caches on demand, so what counts there is how much the GPU may wire.
    metal = host.current.metal
    return (metal and metal.working_set) or host.current.memory()[1]


def require_memory(needed: int, what: str, advice: str) -> None:
    if needed > (usable := usable_memory()):
        raise UnsupportedError(
            f"{what} needs about {byte_size(needed)} of memory and {byte_size(usable)} is usable; {advice}"
        )


def gpu_can_spare(size: int) -> bool:
    """Whether this much more may be spent on speed alone, beside all that MLX holds now."""
    return not size or mx.get_active_memory() + size <= OPTIONAL_SHARE * usable_memory()
