"""Programs: lists of kernel calls with their arguments bound, run on a pool of threads in one native call."""

import atexit
import threading
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ....jit.compiler import Float, Kernel, KernelEntry, Rest, compiled, float_word, parameters
from ....support.freeing import when_freeing
from ....support.threads import thread_count
from ..instruction_sets import available
from . import scheduler
from .memory import aligned_zeros, return_spare_pages

# Held while a program is built, filled, run and read: they all share the scratch memory and the cores.
lock = threading.RLock()


@when_freeing
def _return_spare_pages() -> None:
    with lock:
        return_spare_pages()


class Count(NamedTuple):
    """A placeholder for a number that each run of a program supplies, such as its tokens, times a factor."""

    name: Hashable
    factor: int = 1

    def times(self, factor: int) -> "Count":
        """The same count with another factor."""
        return Count(self.name, factor)


Counts = Mapping[Hashable, int]  # the value of each count's name, for one run
Word = np.ndarray | int | Count  # An array is passed as its address.
Argument = Word | float | Sequence[Word]  # A sequence is for a kernel's `Rest`.


class KernelCall(NamedTuple):
    """A kernel with its compile-time spec and its run-time arguments."""

    kernel: Kernel
    spec: Hashable
    arguments: Mapping[str, Argument]  # Any that the kernel doesn't take are ignored.


class Wave(NamedTuple):
    """Kernel calls whose tasks the threads share, followed by a barrier.

    For each task, one thread makes all the calls in order.
    """

    tasks: int | Count
    calls: Sequence[KernelCall]


class Program:
    """Waves, compiled and laid out as the table that `scheduler.lead` runs."""

    def __init__(self, waves: Sequence[Wave]) -> None:
        self.waves = waves  # Keeps alive the arrays that the rows point to.
        calls = [(wave, call) for wave in waves for call in wave.calls]
        self._words = np.zeros(len(calls) * scheduler.ROW_WORDS, np.int64)
        count_indices = defaultdict(list)
        for row, (wave, call) in enumerate(calls):
            words = [compiled(call.kernel, call.spec).address, len(wave.calls), wave.tasks, *argument_words(call)]
            for index, word in enumerate(words, start=row * scheduler.ROW_WORDS):
                if isinstance(word, Count):
                    count_indices[word].append(index)
                else:
                    self._words[index] = word
        self._count_indices = {count: np.array(indices) for count, indices in count_indices.items()}
        self._counts: Counts | None = None  # those that the table holds

        start = self._words.ctypes.data
        self._lead_arguments = np.array([_pool.mailbox.ctypes.data, start, start + self._words.nbytes], np.int64)
        self._address = self._lead_arguments.ctypes.data
        self._lead = compiled(scheduler.lead, available()[0]).ctypes

    def run(self, counts: Counts = MappingProxyType({})) -> None:
        """Run all the waves with these values for their counts. The caller must hold `lock`."""
        if counts != self._counts:
            for count, indices in self._count_indices.items():
                self._words[indices] = counts[count.name] * count.factor
            self._counts = counts
        try:
            _pool.mailbox[scheduler.IS_RUNNING] = 1
            _pool.wake(thread_count())
            self._lead(self._address, 0, 0)
        finally:
            _pool.mailbox[scheduler.IS_RUNNING] = 0


def argument_words(call: KernelCall) -> list[int | Count]:
    """A call's arguments as the words of its row, in the order of the kernel's parameters."""
    values: list[Any] = []
    for name, kind in parameters(call.kernel).items():
        value: Any = call.arguments[name]  # The kernel's annotation says which kind it is.
        if kind is Rest:
            values += value
        elif kind is Float:
            values.append(float_word(value))
        else:
            values.append(value)
    assert len(values) <= scheduler.ROW_WORDS - scheduler.ARGUMENTS
    return [value.ctypes.data if isinstance(value, np.ndarray) else value for value in values]


class _CpuWorker(NamedTuple):
    thread: threading.Thread
    alarm: threading.Lock  # The thread sleeps on it, so releasing it wakes the thread.


class _WorkerThreads:
    """The threads that help the caller. They spin in native code while there is work, and otherwise sleep on a lock."""

    def __init__(self) -> None:
        self.mailbox = aligned_zeros((scheduler.MAILBOX_WORDS,), np.int64)
        self._arguments = np.array([self.mailbox.ctypes.data], np.int64)
        self._workers: list[_CpuWorker] = []
        self._threads = 0
        self._closed = False
        atexit.register(self._close)

    def wake(self, threads: int) -> None:
        """Wake enough workers to make this many threads, counting the caller."""
        if threads != self._threads:
            self._resize(1 if self._closed else threads)
        for _, alarm in self._workers[: self._threads - 1]:
            if alarm.locked():
                alarm.release()

    def _resize(self, threads: int) -> None:
        self.mailbox[scheduler.THREADS] = self._threads = threads
        for index in range(len(self._workers) + 1, threads):
            follow = compiled(scheduler.follow, available()[0]).ctypes
            alarm = threading.Lock()
            worker = threading.Thread(target=self._work, args=(follow, alarm, index), name="kopitiam-cpu", daemon=True)
            worker.start()
            self._workers.append(_CpuWorker(worker, alarm))

    def _work(self, follow: KernelEntry, alarm: threading.Lock, index: int) -> None:
        address = self._arguments.ctypes.data
        while True:
            alarm.acquire()
            if self._closed:
                return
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


_pool = _WorkerThreads()
