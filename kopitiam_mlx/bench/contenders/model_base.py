"""What the harness needs of anything that it times on a whole model."""

import abc
import ctypes
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from ...errors import KopitiamError

SelfTimedCall = Callable[[], float]  # It does the work once, and returns the seconds that count.
Extend = Callable[[list[int]], np.ndarray]  # It adds tokens to a sequence, and returns the logits after the last.


class CallError(KopitiamError):
    """A timed call failed. Its contender gets no time in that row, and the run goes on."""


@dataclass
class TimedWork:
    """What one timed call does: it prefills the uncached part of some prompts together, and then generates."""

    prompts: list[list[int]]
    cached_lengths: list[int]  # for each prompt, the tokens that are in the KV cache before the call starts
    generated: int  # tokens for each prompt
    # llama.cpp's states for the cached parts. Its set-ups share them, so that they needn't each prefill those.
    saved_states: dict[Hashable, ctypes.Array] = field(default_factory=dict)


class ModelContender(abc.ABC):
    """One way to run a whole model. The constructor loads it, or raises `UnsupportedError`."""

    description: str
    extend: Extend | None = None  # for checking its logits; None if its weights aren't the file's own

    @abc.abstractmethod
    def timed(self, work: TimedWork) -> SelfTimedCall:
        """Prefill the cached parts of the prompts, and return a call that does the rest each time it is called."""
