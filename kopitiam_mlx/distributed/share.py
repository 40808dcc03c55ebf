"""One process's run of layers, with its part of each sequence's cache."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from ..runner.cache import SequenceCache
from ..runner.interface import Array, Runner, Segment
from ..runner.layout import CacheLayout
from ..support.capacity import is_out_of_memory, spared_only_if
from .messages import HEARTBEAT_SECONDS, STEP_PATIENCE, Action, CacheCommand, RingMessage, SharedSegment, StepFailure
from .ring import Ring

_BEATS_BEFORE_IDLE_WORK = 10


class Share:
    """Runs some of a model's layers. `whole_layout` is that of a cache with all the layers."""

    def __init__(self, runner: Runner, whole_layout: CacheLayout, is_last: bool) -> None:
        self.runner = runner
        self._whole_layout = whole_layout
        self._is_last = is_last
        self._caches: dict[int, SequenceCache] = {}
        self._lost_caches: dict[int, StepFailure] = {}  # why a change to each failed

    def obey(self, command: CacheCommand) -> None:
        """Change this process's part of a cache."""
        if command.action is Action.NEW:
            self._caches[command.cache] = self.runner.new_cache()
            self._caches[command.cache].rules = self._whole_layout
        elif command.action is Action.DROP:
            self._caches.pop(command.cache, None)
            self._lost_caches.pop(command.cache, None)
        else:
            result = getattr(self._caches[command.cache], command.action.value)(*command.arguments)
            if command.action is Action.FORK:
                self._caches[command.twin] = result

    def run(self, segments: Sequence[SharedSegment], rows: Sequence[bytes]) -> list[bytes]:
        """Take the segments through these layers. The first process is given no rows."""
        batch = []
        for index, segment in enumerate(segments):
            count = len(segment.tokens)
            batch.append(
                Segment(
                    self._caches[segment.cache],
                    segment.tokens,
                    segment.positions,
                    logits_wanted=segment.rows_wanted if self._is_last else count,
                    long_rope=segment.long_rope,
                    is_prompt=segment.is_prompt,
                    has_drafts=segment.has_drafts,
                    hidden_input=as_input(rows[index], count, self.runner) if rows else None,
                )
            )
        with no_memory_to_spare():
            outputs = self.runner.forward(batch)
            self.runner.wait()
        return [b"" if output.logits is None else np.asarray(output.logits).tobytes() for output in outputs]

    def follow(self, ring: Ring) -> None:
        """In any process but the first, do as the messages say until the last one."""
        idle_work = self.idle_work()
        idle_beats = 0
        while True:
            message = RingMessage.decode(ring.receive(STEP_PATIENCE))
            self._take_part(message)
            ring.send(message.encode(), STEP_PATIENCE)
            if message.is_last:
                return
            if message.segments:
                idle_beats = 0
                idle_work = self.idle_work()
                continue
            idle_beats += 1
            wake_at = time.monotonic() + HEARTBEAT_SECONDS
            if idle_beats > _BEATS_BEFORE_IDLE_WORK:
                with contextlib.suppress(Exception):  # No reply depends on this work.
                    next(idle_work, None)
            time.sleep(max(wake_at - time.monotonic(), 0))

    def idle_work(self) -> Iterator[None]:
        """The runner's, within this process's memory."""
        slices = self.runner.idle_work()
        while True:
            with no_memory_to_spare():
                if next(slices, StopIteration) is StopIteration:
                    return
            yield

    def _take_part(self, message: RingMessage) -> None:
        for command in message.commands:
            try:
                self.obey(command)
            except Exception as error:  # The next step that needs the cache fails, and its job starts again.
                lost = command.twin or command.cache
                self._caches.pop(lost, None)
                self._lost_caches[lost] = self._lost_caches.get(command.cache) or _failure_from(error)
        for segment in message.segments:
            message.failure = message.failure or self._lost_caches.get(segment.cache)
        if message.segments and not message.failure:
            try:
                message.rows = self.run(message.segments, message.rows)
            except Exception as error:
                message.failure = _failure_from(error)


def _failure_from(error: Exception) -> StepFailure:
    return StepFailure(f"{type(error).__name__}: {error}", is_out_of_memory(error))


def as_input(rows: bytes, tokens: int, runner: Runner) -> Array:
    """A message's rows, as a runner's hidden input."""
    array = np.frombuffer(rows, np.float32).reshape(tokens, -1)
    return mx.array(array) if runner.is_async else array


def no_memory_to_spare() -> contextlib.AbstractContextManager[None]:
    """The budget has promised all of each machine's free memory to the caches, so no kernel may keep any."""
    return spared_only_if(lambda size: False)
