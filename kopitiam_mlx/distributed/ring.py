"""The processes that `mlx.launch` has started, as a ring in which each sends to the next."""

import contextlib
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import KopitiamError, UnsupportedError

_WATCHDOG_SECONDS = 1


class LostProcessError(KopitiamError):
    """Another process of the ring has ended, or can't be reached."""

    def __init__(self) -> None:
        super().__init__("a process that holds some of the model's layers has ended, or its machine can't be reached")


class _Envelope(NamedTuple):
    """Once a link has broken, MLX's `recv` returns whatever its buffer held. This is how that is noticed."""

    number: int  # of the message on its link
    size: int
    checksum: int


class Ring:
    """This process's place among the others. One thread at a time may use it.

    `on_lost` is called once, on any thread, when a neighbour has gone.
    """

    def __init__(self, on_lost: Callable[[], None]) -> None:
        try:
            self._group = mx.distributed.init(strict=True)
        except RuntimeError as error:
            raise UnsupportedError(f"the processes that mlx.launch started can't reach each other: {error}") from error
        self.rank = self._group.rank()
        self.size = self._group.size()
        self.is_lost = False
        self.messages_sent = 0
        self.bytes_sent = 0
        self._messages_received = 0
        self._on_lost = on_lost
        self._stream = mx.new_thread_unsafe_stream(mx.cpu)
        self._seconds_left: float | None = None  # of the present wait
        threading.Thread(target=self._watch, name="kopitiam-watchdog", daemon=True).start()

    def gathered(self, numbers: Sequence[int]) -> np.ndarray:
        """Every process's numbers, as `[processes, numbers]`. It waits for as long as the others take to call it."""
        table = np.zeros((self.size, 1 + len(numbers)), np.int64)
        table[self.rank] = 1, *numbers
        with self._waiting(None):
            table = np.array(mx.distributed.all_sum(mx.array(table), group=self._group, stream=self._stream))
            if (table[:, 0] != 1).any():
                raise LostProcessError
        return table[:, 1:]

    def send(self, message: bytes, patience: float) -> None:
        """Send to the next process, within this many seconds."""
        self.messages_sent += 1
        envelope = np.array(_Envelope(self.messages_sent, len(message), zlib.crc32(message)), np.int64)
        target = (self.rank + 1) % self.size
        with self._waiting(patience):
            for part in (envelope, np.frombuffer(message, np.uint8)):
                mx.eval(mx.distributed.send(mx.array(part), target, group=self._group, stream=self._stream))
                self.bytes_sent += part.nbytes

    def receive(self, patience: float) -> bytes:
        """The previous process's next message, within this many seconds. MLX keeps a core busy meanwhile."""
        self._messages_received += 1
        with self._waiting(patience):
            envelope = _Envelope(*self._received(len(_Envelope._fields), mx.int64).tolist())
            if envelope.number != self._messages_received or not 0 < envelope.size < 2**31:
                raise LostProcessError
            message = self._received(envelope.size, mx.uint8).tobytes()
            if zlib.crc32(message) != envelope.checksum:
                raise LostProcessError
        return message

    def _received(self, count: int, dtype: mx.Dtype) -> np.ndarray:
        source = (self.rank - 1) % self.size
        array = mx.distributed.recv((count,), dtype, source, group=self._group, stream=self._stream)
        mx.eval(array)  # Unlike a conversion to NumPy, this lets other threads run.
        return np.array(array)

    @contextlib.contextmanager
    def _waiting(self, patience: float | None) -> Iterator[None]:
        if self.is_lost:
            raise LostProcessError
        self._seconds_left = patience
        try:
            yield
        except (RuntimeError, LostProcessError) as error:
            self._give_up()
            raise LostProcessError from error
        finally:
            self._seconds_left = None

    def _watch(self) -> None:
        """A machine that loses power closes no socket. Counting ticks leaves out any time that this one was asleep."""
        while not self.is_lost:
            time.sleep(_WATCHDOG_SECONDS)
            self._tick()

    def _tick(self) -> None:
        seconds_left = self._seconds_left
        if seconds_left is not None:
            self._seconds_left = seconds_left - _WATCHDOG_SECONDS
            if seconds_left <= 0:
                self._give_up()

    def _give_up(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            self._on_lost()
