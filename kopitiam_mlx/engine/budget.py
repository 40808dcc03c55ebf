"""How much memory the weights leave for caches, and the context that fits in it."""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx

from ..errors import UnsupportedError
from ..models.stepping.base import Stepper
from ..support import host
from ..support.text import byte_size

FREE_SHARE = 0.75  # of the memory that is available once the weights are loaded
WORKING_SHARE = 0.1  # of a GPU's budget, left for a step's activations
LEAST_PREFIX_BYTES, MOST_PREFIX_BYTES = 512 << 20, 8 << 30


class Budget(NamedTuple):
    total: int
    caches: int  # the part for running sequences and the prefix cache together
    prefixes: int  # the most of that which the prefix cache may have
    context: int


def budget_for(model: Any, stepper: Stepper[Any], total: int | None = None, prefixes: int | None = None) -> Budget:
    weights, metal = stepper.weight_bytes, host.current.metal
    if stepper.is_lazy and metal:
        weights = max(weights, mx.get_active_memory())
    if total is None:
        total = (metal and metal.working_set) or weights + int(FREE_SHARE * host.current.memory()[1])
    caches = total - weights - int(WORKING_SHARE * total * stepper.is_lazy)
    context = bisect.bisect_right(range(1, model.description.context + 1), caches, key=stepper.sequence_bytes)
    if context < min(2, model.description.context):
        raise UnsupportedError(
            f"the weights take {byte_size(weights)} of a budget of {byte_size(total)}, which leaves no room for a cache"
        )
    if prefixes is None:
        prefixes = min(max(2 * stepper.sequence_bytes(context), LEAST_PREFIX_BYTES), MOST_PREFIX_BYTES)
    return Budget(total, caches, min(prefixes, caches), context)


@contextlib.contextmanager
def wired() -> Iterator[None]:
    """Without this, macOS may page a large model out between tokens."""
    metal = host.current.metal
    earlier = mx.set_wired_limit(metal.working_set or 0) if metal else None
    try:
        yield
    finally:
        mx.synchronize()
        if earlier is not None:
            mx.set_wired_limit(earlier)
