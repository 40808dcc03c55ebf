"""The `Runner` of the first process: its own layers, then everyone else's, and then the output layer."""

import collections
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import numpy as np

from ..errors import KopitiamError
from ..runner.cache import SequenceCache
from ..runner.interface import OutputLayer, Runner, Segment, SegmentOutput
from ..runner.layout import CacheLayout
from .messages import (
    HEARTBEAT_PATIENCE,
    HEARTBEAT_SECONDS,
    STEP_PATIENCE,
    Action,
    CacheCommand,
    RingMessage,
    SharedSegment,
)
from .ring import LostProcessError, Ring
from .share import Share, as_input, no_memory_to_spare


class PipelineRunner:
    """A step goes once round the ring. Hidden states come back, and not logits, because they are far smaller."""

    is_async = False
    can_undo_drafts = True

    def __init__(self, ring: Ring, share: Share, output_runner: Runner, cache_layout: CacheLayout) -> None:
        self.cache_layout = cache_layout
        self.prefill_chunk = self.lone_prefill_chunk = share.runner.prefill_chunk
        self._ring = ring
        self._share = share
        self._output_runner = output_runner
        self._cache_numbers = itertools.count(1)
        self._commands: collections.deque[CacheCommand] = collections.deque()  # that the others haven't been sent
        self._ring_lock = threading.Lock()
        self._last_message_at = time.monotonic()
        self._is_closed = False
        self._heart = threading.Thread(target=self._beat, name="kopitiam-heartbeat", daemon=True)
        self._heart.start()

    def new_cache(self) -> "PipelineCache":
        cache = PipelineCache(self)
        self.enrol(cache)
        self.command(CacheCommand(Action.NEW, cache.number))
        return cache

    def enrol(self, cache: "PipelineCache") -> None:
        """Give a cache its number. Every process drops its part once the engine has let go of this one."""
        cache.number = next(self._cache_numbers)
        weakref.finalize(cache, self.command, CacheCommand(Action.DROP, cache.number)).atexit = False

    def command(self, command: CacheCommand) -> None:
        """Change a cache here at once, and elsewhere with the next message."""
        self._share.obey(command)
        self._commands.append(command)

    def forward(self, batch: Sequence[Segment]) -> list[SegmentOutput]:
        segments = list(map(_shared, batch))
        with self._ring_lock:  # A heartbeat now would put the others to sleep just before the step reached them.
            answer = self._round_trip(segments, self._share.run(segments, rows=[]), STEP_PATIENCE)
        if failure := answer.failure:
            kind = MemoryError if failure.is_out_of_memory else KopitiamError  # The prefix cache gives way to that.
            raise kind(f"a step failed in another process: {failure.description}")
        for segment in batch:
            segment.cache.begin_segment(len(segment.tokens), segment.has_drafts)
            segment.cache.advance(len(segment.tokens))
        final_states = [
            np.frombuffer(rows, np.float32).reshape(segment.rows_wanted, -1) if rows else None
            for segment, rows in zip(segments, answer.rows, strict=True)
        ]
        return self._outputs(batch, final_states)

    def _outputs(self, batch: Sequence[Segment], final_states: Sequence[np.ndarray | None]) -> list[SegmentOutput]:
        wanted = [
            self._output_segment(states[-segment.logits_wanted :], segment.is_prompt)
            for segment, states in zip(batch, final_states, strict=True)
            if states is not None and segment.logits_wanted
        ]
        logits = iter(self._logits(wanted))
        return [
            SegmentOutput(next(logits) if segment.logits_wanted else None, states if segment.wants_hidden else None)
            for segment, states in zip(batch, final_states, strict=True)
        ]

    def _output_segment(self, states: np.ndarray, is_prompt: bool) -> Segment:
        count = len(states)
        cache = self._output_runner.new_cache()  # It holds nothing.
        cache.reserve(count)
        rows = as_input(states.tobytes(), count, self._output_runner)
        return Segment(cache, [0] * count, range(count), logits_wanted=count, is_prompt=is_prompt, hidden_input=rows)

    def _logits(self, batch: Sequence[Segment]) -> list[np.ndarray]:
        if not batch:
            return []
        with no_memory_to_spare():
            outputs = self._output_runner.forward(batch)
            self._output_runner.wait()
        return [np.asarray(output.logits) for output in outputs]

    def wait(self) -> None:
        """`forward` has done all its work by the time that it returns."""

    def warm_up(self, with_hidden: bool = False) -> None:
        """Each process has done so as it loaded."""

    def idle_work(self) -> Iterator[None]:
        return self._share.idle_work()

    def output_layer(self) -> OutputLayer:
        return lambda states: self._logits([self._output_segment(states, is_prompt=False)])[0]

    def close(self) -> None:
        """Tell the other processes to end."""
        self._is_closed = True
        self._heart.join()
        with self._ring_lock, contextlib.suppress(LostProcessError):
            self._ring.send(RingMessage([], is_last=True).encode(), HEARTBEAT_PATIENCE)
            self._ring.receive(HEARTBEAT_PATIENCE)

    def _round_trip(self, segments: list[SharedSegment], rows: list[bytes], patience: float) -> RingMessage:
        commands = [self._commands.popleft() for _ in range(len(self._commands))]
        self._ring.send(RingMessage(commands, segments, rows).encode(), patience)
        answer = RingMessage.decode(self._ring.receive(patience))
        self._last_message_at = time.monotonic()
        return answer

    def _beat(self) -> None:
        with contextlib.suppress(LostProcessError):  # The ring has reported it.
            while not self._is_closed:
                time.sleep(max(self._last_message_at + HEARTBEAT_SECONDS - time.monotonic(), 0))
                with self._ring_lock:
                    if time.monotonic() >= self._last_message_at + HEARTBEAT_SECONDS:
                        self._round_trip([], [], HEARTBEAT_PATIENCE)


def _shared(segment: Segment) -> SharedSegment:
    assert isinstance(segment.cache, PipelineCache)
    return SharedSegment(
        segment.cache.number,
        tokens=list(map(int, segment.tokens)),
        positions=list(map(int, segment.positions)),
        rows_wanted=len(segment.tokens) if segment.wants_hidden else segment.logits_wanted,
        long_rope=segment.long_rope,
        is_prompt=segment.is_prompt,
        has_drafts=segment.has_drafts,
    )


class PipelineCache(SequenceCache):
    """It holds no arrays. It follows a cache's rules for the engine, and passes each change on to the real parts."""

    def __init__(self, runner: PipelineRunner) -> None:
        super().__init__(runner.cache_layout)
        self.number = 0  # It is zero while there are no real parts.
        self._runner = runner

    def reserve(self, capacity: int) -> None:
        if capacity > self.capacity:
            self._pass_on(Action.RESERVE, capacity)
        super().reserve(capacity)

    def checkpoint(self) -> None:
        self._pass_on(Action.CHECKPOINT)
        super().checkpoint()

    def keep_checkpoints(self, lengths: Collection[int]) -> None:
        kept = [length for length in self.checkpoints if length in lengths]
        if len(kept) < len(self.checkpoints):
            self._pass_on(Action.KEEP_CHECKPOINTS, kept)
        super().keep_checkpoints(kept)

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self._pass_on(Action.TRUNCATE, length)

    def fork(self, length: int, capacity: int) -> Self:
        twin = super().fork(length, capacity)
        self._runner.enrol(twin)
        self._runner.command(CacheCommand(Action.FORK, self.number, [length, capacity], twin.number))
        return twin

    def settle(self) -> None:
        self._pass_on(Action.SETTLE)

    def _pass_on(self, action: Action, *arguments: int | list[int]) -> None:
        if self.number:
            self._runner.command(CacheCommand(action, self.number, list(arguments)))

    def _unshare(self) -> None:
        self.number = 0

    def _has_no_arrays(self, *arguments: Any, **options: Any) -> None:
        """Stands for each method with which a backend moves its arrays."""

    _reallocate = _clear = _replay = _has_no_arrays
    _saved_windows = _restore_windows = _saved_states = _restore_states = _has_no_arrays
