"""The thread that runs an engine's decode loop."""

import contextlib
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import mlx.core as mx

from ..errors import UnsupportedError
from ..support.capacity import spared_only_if
from .job import Job
from .loop import DecodeLoop

MEMORY_CHECK_SECONDS = 1.0
HELD_UP_SECONDS = 0.02  # how often it looks again, while other engines hold the memory that it needs
# Idle work starts after this long without a job, so that it meets neither a first request nor one that follows at once.
QUIET_SECONDS = 0.5

# MLX starts a thread for each CPU stream and never ends it, so a worker that has stopped leaves its stream to the next.
_idle_streams: queue.SimpleQueue[mx.Stream] = queue.SimpleQueue()


class ClosedError(UnsupportedError):
    """The engine was closed before a reply had ended."""

    def __init__(self) -> None:
        super().__init__("the engine is shutting down")


class Worker:
    """Runs a loop for as long as it has jobs, then does any idle work, and then sleeps. Any thread may add jobs."""

    def __init__(self, loop: DecodeLoop) -> None:
        self.loop = loop
        self._has_news = threading.Condition()
        self._is_idle = True
        self._is_closed = False
        self.is_asleep = False  # whether it has neither jobs nor idle work that it can do
        self._thread = threading.Thread(target=self._run, name="kopitiam-engine", daemon=True)
        self._thread.start()

    def add(self, jobs: Sequence[Job]) -> None:
        """Queue jobs, and wake the thread."""
        with self._has_news:
            if self._is_closed:
                raise ClosedError
            self.loop.scheduler.add(jobs)
            self._is_idle = False
            self.is_asleep = False
            self._has_news.notify_all()

    def replace_loop(self, new_loop: Callable[[], DecodeLoop]) -> None:
        """Wait until the worker is idle, and give it another loop. The old one's prefix cache is dropped."""
        with self._has_news:
            self._has_news.wait_for(lambda: self._is_idle or self._is_closed)
            self.loop.scheduler.prefix_cache.evict_down_to(0)
            old_loop = self.loop
            self.loop = new_loop()
            old_loop.close(ClosedError())

    def wait_until_asleep(self) -> None:
        """Wait until the jobs and the idle work are done, or the worker is closed."""
        with self._has_news:
            self._has_news.wait_for(lambda: self.is_asleep or self._is_closed)

    def close(self, wait: bool) -> None:
        """Stop after the step that is running. Jobs that are left fail."""
        with self._has_news:
            self._is_closed = True
            self._has_news.notify_all()
        if wait:
            self._thread.join()

    def _run(self) -> None:
        with reused_cpu_stream():
            try:
                while self._wait_for_jobs():
                    self._work_until_idle()
            finally:
                self.close(wait=False)
                self.loop.close(ClosedError())

    def _wait_for_jobs(self) -> bool:
        with self._has_news:
            self._is_idle = not self.loop.scheduler.waiting
            self._has_news.notify_all()
        self._do_idle_work()
        with self._has_news:
            self.is_asleep = self._is_idle
            self._has_news.notify_all()
            while self._is_idle and not self._is_closed:
                has_cached_prefixes = bool(self.loop.scheduler.prefix_cache.entries)
                if not self._has_news.wait(MEMORY_CHECK_SECONDS if has_cached_prefixes else None):
                    self.loop.scheduler.relieve_memory_pressure()
            return not self._is_closed

    def _do_idle_work(self) -> None:
        """Stop as soon as a job arrives. The lock is free during a slice, so that adding one never blocks."""
        scheduler = self.loop.scheduler
        quiet_at = time.monotonic() + QUIET_SECONDS
        try:
            with spared_only_if(scheduler.can_spare, scheduler.can_lend):
                for _ in scheduler.sequences.idle_work():
                    with self._has_news:
                        if self._has_news.wait_for(self._is_wanted, max(quiet_at - time.monotonic(), 0)):
                            return
        except Exception as error:  # No reply depends on this work.
            warnings.warn(f"The engine's idle work failed, which may cost speed: {error}", RuntimeWarning, stacklevel=1)

    def _is_wanted(self) -> bool:
        """Another engine's work would spoil the timings that idle work makes."""
        return not self._is_idle or self._is_closed or self.loop.scheduler.has_busy_neighbour

    def _step(self) -> bool:
        if self.loop.scheduler.is_held_up():
            time.sleep(HELD_UP_SECONDS)
            return True
        return self.loop.step()

    def _work_until_idle(self) -> None:
        scheduler = self.loop.scheduler
        next_memory_check = time.monotonic() + MEMORY_CHECK_SECONDS
        try:
            with spared_only_if(scheduler.can_spare):
                while not self._is_closed and self._step():
                    if time.monotonic() >= next_memory_check:
                        scheduler.relieve_memory_pressure()
                        next_memory_check = time.monotonic() + MEMORY_CHECK_SECONDS
            scheduler.relieve_memory_pressure()
        except Exception as error:  # No step was to blame. Later jobs may still work.
            self.loop.fail_all(error)


@contextlib.contextmanager
def reused_cpu_stream() -> Iterator[None]:
    """Wraps the whole life of a thread that uses MLX."""
    try:
        stream = _idle_streams.get_nowait()
    except queue.Empty:
        stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(stream)
    try:
        yield
        mx.synchronize(stream)
        _idle_streams.put(stream)
    finally:
        # Otherwise MLX frees this thread's state after `join` returns, and aborts if Python is exiting by then.
        mx.clear_streams()
