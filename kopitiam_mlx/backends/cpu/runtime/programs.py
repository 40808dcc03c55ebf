"""Programs: lists of kernel calls with their arguments bound, run on a pool of threads in one native call."""

import atexit
import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ....jit.compiler import Float, Kernel, Rest, compiled, parameters
from ....support.threads import thread_count
from ..instruction_sets import available
from . import scheduler
from .memory import aligned_zeros

# Held while a program is built, filled, run and read: they all share the scratch memory and the cores.
lock = threading.RLock()


class Count(NamedTuple):
    """A number that each run of a program gives anew, such as its tokens, times a factor."""

    name: Hashable
    factor: int = 1


Counts = Mapping[Hashable, int]


class KernelCall(NamedTuple):
    kernel: Kernel
    spec: Hashable
    arguments: dict[str, Any]  # arrays for addresses, numbers, counts, and a list of those for the rest


class Wave(NamedTuple):
    """For each task, one thread makes these calls in order. A wave starts when the one before it has ended."""

    tasks: int | Count
    calls: Sequence[KernelCall]


class Program:
    def __init__(self, waves: Sequence[Wave]) -> None:
        self.waves = waves  # Keeps alive the arrays that the rows point to.
        self._words = np.zeros(sum(len(wave.calls) for wave in waves) * scheduler.ROW_WORDS, np.int64)
        places = defaultdict(list)
        calls = ((wave, call) for wave in waves for call in wave.calls)
        for row, (wave, call) in enumerate(calls):
            words = [compiled(call.kernel, call.spec).address, len(wave.calls), wave.tasks, *argument_words(call)]
            for place, word in enumerate(words, row * scheduler.ROW_WORDS):
                if isinstance(word, Count):
                    places[word].append(place)
                else:
                    self._words[place] = word
        self._counted = {count: np.array(where) for count, where in places.items()}
        self._counts: Counts | None = None
        start = self._words.ctypes.data
        self._bounds = np.array([_pool.mailbox.ctypes.data, start, start + self._words.nbytes], np.int64)
        self._address = self._bounds.ctypes.data
        self._lead = compiled(scheduler.lead, available()[0]).ctypes

    def run(self, counts: Counts = MappingProxyType({})) -> None:
        if counts != self._counts:
            for count, where in self._counted.items():
                self._words[where] = counts[count.name] * count.factor
            self._counts = counts
        try:
            _pool.mailbox[scheduler.UNDER_WAY] = 1
            _pool.wake(thread_count())
            self._lead(self._address, 0, 0)
        finally:
            _pool.mailbox[scheduler.UNDER_WAY] = 0


def argument_words(call: KernelCall) -> list[int | Count]:
    values: list[Any] = []
    for name, kind in parameters(call.kernel).items():
        value = call.arguments[name]
        values += value if kind is Rest else [int(np.float32(value).view(np.uint32)) if kind is Float else value]
    assert len(values) <= scheduler.ROW_WORDS - scheduler.ARGUMENTS
    return [value.ctypes.data if isinstance(value, np.ndarray) else value for value in values]


class _Pool:
    """Workers spin in native code while there is work about, and otherwise sleep on a lock."""

    def __init__(self) -> None:
        self.mailbox = aligned_zeros((scheduler.MAILBOX_WORDS,), np.int64)
        self._arguments = np.array([self.mailbox.ctypes.data], np.int64)
        self._workers: list[tuple[threading.Thread, threading.Lock]] = []
        self._threads = 0
        self._closed = False
        atexit.register(self._close)

    def wake(self, threads: int) -> None:
        if threads != self._threads:
            self._resize(1 if self._closed else threads)
        for _, alarm in self._workers[: self._threads - 1]:
            if alarm.locked():
                alarm.release()

    def _resize(self, threads: int) -> None:
        self.mailbox[scheduler.THREADS] = self._threads = threads
        for index in range(len(self._workers) + 1, threads):
            follow, alarm = compiled(scheduler.follow, available()[0]).ctypes, threading.Lock()
            worker = threading.Thread(target=self._work, args=(follow, alarm, index), name="kopitiam-cpu", daemon=True)
            worker.start()
            self._workers.append((worker, alarm))

    def _work(self, follow: Any, alarm: threading.Lock, index: int) -> None:
        address = self._arguments.ctypes.data
        while alarm.acquire() and not self._closed:
            follow(address, 0, index)

    def _close(self) -> None:
        """No worker may still be in compiled code when the interpreter frees it."""
        with lock:
            self._closed = True
            self._resize(1)
            for worker, alarm in self._workers:
                if alarm.locked():
                    alarm.release()
                worker.join()


_pool = _Pool()
