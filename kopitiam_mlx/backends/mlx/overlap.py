"""Starting a step while the one before it is still running, so that neither waits and no KV buffer is copied.

MLX decides whether to update a buffer in place as it queues the update, and it copies one that any unfinished work
reads. It queues up to ten command buffers, which is more than a small model's whole step. So a step is queued in
halves, each once the same half of the step before has finished. The device has the other half to work on meanwhile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx


class Milestones(NamedTuple):
    """Arrays that are ready once a step has finished with the first half of its KV buffers, and with all of them."""

    midpoint: mx.array
    end: mx.array


def milestone_after(arrays: Sequence[mx.array]) -> mx.array:
    """A scalar that is ready once these are, and that then keeps none of their memory."""
    return mx.depends(mx.array(0), list(arrays))


def start_after(earlier: Sequence[Milestones], midpoint: mx.array | None, end: mx.array) -> None:
    """Start a step whose caches were last used by the earlier steps. With no midpoint, it is queued all at once."""
    if midpoint is not None:
        mx.eval([step.midpoint for step in earlier])
        mx.async_eval(midpoint)
    mx.eval([step.end for step in earlier])
    mx.async_eval(end)
