"""What goes round the ring. A cache is known by a number, and every process does the same to its own part of it."""

import enum

import msgspec

HEARTBEAT_SECONDS = 0.05  # A waiting `recv` spins, so an idle process sleeps for this long between messages.
HEARTBEAT_PATIENCE = 10  # seconds
STEP_PATIENCE = 300  # A chunk of prefill may take minutes on a slow machine.


class Action(enum.Enum):
    """What is done to a cache. The values name the methods of `SequenceCache`, except for the first and the last."""

    NEW = "new"
    RESERVE = "reserve"
    CHECKPOINT = "checkpoint"
    KEEP_CHECKPOINTS = "keep_checkpoints"
    TRUNCATE = "truncate"
    FORK = "fork"
    SETTLE = "settle"
    DROP = "drop"


class CacheCommand(msgspec.Struct, array_like=True):
    """One change to a cache."""

    action: Action
    cache: int
    arguments: list[int | list[int]] = []
    twin: int = 0  # the number of the cache that a fork makes


class SharedSegment(msgspec.Struct, array_like=True):
    """A `Segment`, as every process needs it."""

    cache: int
    tokens: list[int]
    positions: list[int]
    rows_wanted: int  # of the final hidden states, for the last tokens
    long_rope: bool
    is_prompt: bool
    has_drafts: bool


class StepFailure(msgspec.Struct, array_like=True):
    """Why a process couldn't take its part in a step."""

    description: str
    is_out_of_memory: bool


class RingMessage(msgspec.Struct, array_like=True):
    """The changes to caches since the last message, and then a step. One with no step is a heartbeat."""

    commands: list[CacheCommand]
    segments: list[SharedSegment] = []
    rows: list[bytes] = []  # for each segment, float32 `[tokens, width]`: what the last process made of it
    failure: StepFailure | None = None  # of the step, in an earlier process
    is_last: bool = False

    def encode(self) -> bytes:
        """The message as bytes."""
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "RingMessage":
        """The opposite of `encode`."""
        return msgspec.msgpack.decode(data, type=cls)
