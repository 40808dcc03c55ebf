"""Scheduling for an engine whose budget other engines share."""

import contextlib
from collections.abc import Iterable, Iterator

from ..errors import UnsupportedError
from ..runner.layout import MAX_DRAFT
from .budget import Budget
from .disk.cache import DiskCache
from .job import Job, Status
from .prefix_cache import evict_together
from .scheduler import Scheduler, capacity_for, has_outgrown_cache
from .sequence import SequenceFactory
from .shared_memory import MemoryShare

_STEP_TOKENS = MAX_DRAFT + 1  # the most that a step adds to a job


class NoRoomError(UnsupportedError):
    """Two models each needed the memory that the other held, and this one's job gave way."""

    def __init__(self) -> None:
        super().__init__("other models hold the memory that this request needs; try again soon")


class SharingScheduler(Scheduler):
    """Its budget is that of a model which is alone, and it leaves out whatever the others hold at the time."""

    def __init__(
        self, sequences: SequenceFactory, budget: Budget, parallel: int, disk: DiskCache | None, share: MemoryShare
    ) -> None:
        super().__init__(sequences, budget, parallel, disk)
        self._share = share
        self._memory = share.memory
        self._step_bytes = 0  # what the step in progress was given
        self._image_bytes = 0  # what there has been room for, of that which the budget sets aside for images
        with self._accounted():
            share.prefix_cache = self.prefix_cache

    @contextlib.contextmanager
    def _accounted(self) -> Iterator[None]:
        """Keep the other engines from changing anything meanwhile, and then tell them what this one holds."""
        with self._memory.lock:
            try:
                yield
            finally:
                self._publish()

    def _publish(self) -> None:
        """Memory that a waiting image has only asked for isn't held, so it can't hold up the others' jobs in turn."""
        budget = self.budget
        if self.free_bytes() >= 0:
            self._image_bytes = budget.image_bytes
        for_jobs = budget.cache_bytes - super().free_bytes() + self._step_bytes
        self._share.held_bytes = budget.resident_bytes - (budget.image_bytes - self._image_bytes) + for_jobs
        self._share.is_busy = bool(self.running)

    def free_bytes(self) -> int:
        return super().free_bytes() - self._memory.held_bytes(apart_from=self._share)

    @property
    def cached_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._memory.prefix_caches)

    @property
    def has_busy_neighbour(self) -> bool:
        return any(share.is_busy for share in self._memory.shares if share is not self._share)

    def evict_down_to(self, nbytes: int) -> None:
        with self._memory.lock:
            evict_together(self._memory.prefix_caches, nbytes)

    def is_held_up(self) -> bool:
        """A job that is growing waits with its cache, since preempting it would have it prefill everything again."""
        share = self._share
        must_give_up = share.must_give_up
        share.must_give_up = False
        job = self._job_that_needs_memory()
        if job is None:
            share.wanted_bytes = 0
            return False
        capacity = min(capacity_for(job) + 2 * _STEP_TOKENS, job.max_length)
        share.wanted_bytes = self.budget.pool_bytes + self.budget.resident_bytes + self.sequences.bytes_for(capacity)
        if not share.lacking_bytes:
            return False
        if not must_give_up:
            return True
        if job.status is Status.WAITING:
            self.waiting.remove(job)
        job.fail(NoRoomError())
        share.wanted_bytes = 0
        return False

    def _job_that_needs_memory(self) -> Job | None:
        """Only the oldest job counts, because the younger ones give way to it."""
        if self.running:
            job = self.running[0]
            if job.status is not Status.RUNNING or not has_outgrown_cache(job, len(job.tokens) + _STEP_TOKENS):
                return None
        elif self.waiting:
            job = self.waiting[0]
        else:
            return None
        return None if job.reply.is_cancelled else job

    def update(self) -> None:
        with self._accounted():
            super().update()
            self._share.wanted_bytes = 0
            self._step_bytes = 0
            if self._memory.prefix_limit is not None and self.cached_bytes > self.prefix_cache.nbytes:
                self.evict_down_to(self._memory.prefix_limit)

    def make_room(self, nbytes: int, may_evict: bool = True) -> bool:
        with self._accounted():
            has_room = super().make_room(nbytes, may_evict)
            if has_room:
                self._step_bytes = nbytes
            return has_room

    def relieve_memory_pressure(self) -> None:
        with self._accounted():
            super().relieve_memory_pressure()

    def recover(self, jobs: Iterable[Job], error: Exception | None) -> None:
        with self._accounted():
            super().recover(jobs, error)

    def drop_drafter(self) -> None:
        with self._accounted():
            super().drop_drafter()

    def fail_all(self, error: BaseException) -> None:
        with self._accounted():
            super().fail_all(error)
            self._step_bytes = 0

    def close(self, error: BaseException) -> None:
        """Its prefix cache leaves the others' reach first, so that none of them waits while it is saved to disk."""
        with self._memory.lock:
            self._share.prefix_cache = None
        super().close(error)
