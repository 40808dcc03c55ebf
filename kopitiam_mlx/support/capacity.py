"""Refusing work that can't fit in memory, before it starts."""

import contextlib
import contextvars
import errno
from collections.abc import Callable, Iterator

import mlx.core as mx

from ..errors import UnsupportedError
from . import host
from .text import byte_size

OPTIONAL_SHARE = 0.75  # The rest is left for the key-value cache and a prompt's activations.
# How MLX's allocators and Metal's command buffers say it, since they all raise a plain `RuntimeError`.
_OUT_OF_MEMORY_MESSAGES = ("malloc]", "Unable to allocate", "Insufficient Memory", "OutOfMemory")

Consent = Callable[[int], bool]  # It says whether this many bytes may be taken.

_owner_can_spare: contextvars.ContextVar[Consent] = contextvars.ContextVar("owner_can_spare")
_owner_can_lend: contextvars.ContextVar[Consent] = contextvars.ContextVar("owner_can_lend")


def usable_memory() -> int:
    """The bytes that work may take. macOS gives up caches on demand, so there it is what the GPU may wire."""
    metal = host.current.metal
    return (metal and metal.working_set) or host.current.memory()[1]


def require_memory(needed: int, what: str, advice: str) -> None:
    """Refuse work that needs more than is usable, with advice on what to do."""
    if needed > (usable := usable_memory()):
        raise UnsupportedError(
            f"{what} needs about {byte_size(needed)} of memory and {byte_size(usable)} is usable; {advice}"
        )


def gpu_can_spare(size: int) -> bool:
    """Whether this much more may be spent on speed alone, beside all that MLX holds now."""
    return _has_room(size, _owner_can_spare.get(None))


def gpu_can_lend(size: int) -> bool:
    """The same for memory that is given back before the next request, so that the longest context needs none of it."""
    return _has_room(size, _owner_can_lend.get(None))


def _has_room(size: int, consent: Consent | None) -> bool:
    if not size:
        return True
    if consent and not consent(size):
        return False
    return mx.get_active_memory() + size <= OPTIONAL_SHARE * usable_memory()


@contextlib.contextmanager
def spared_only_if(can_spare: Consent, can_lend: Consent | None = None) -> Iterator[None]:
    """Within this, the thread spends memory on speed only with the consent of whoever keeps the budget."""
    sparing = _owner_can_spare.set(can_spare)
    lending = _owner_can_lend.set(can_lend or can_spare)
    try:
        yield
    finally:
        _owner_can_spare.reset(sparing)
        _owner_can_lend.reset(lending)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is a failed allocation, from Python, the system, MLX or Metal."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)
