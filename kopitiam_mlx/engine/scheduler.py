"""Which jobs run, and the memory that they hold: admission, growth, preemption and the prefix cache.

Caches change hands only here, and only while no step is in flight.
"""

import collections
import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import ContextError, InputError
from ..graph.nodes import needs_long_factors
from ..models.running.footprint import MIN_PREFILL_CHUNK, StepSize
from ..runner.layout import MAX_DRAFT
from ..support import host
from ..support.capacity import is_out_of_memory
from .budget import Budget
from .disk.cache import DiskCache
from .job import Job, Reservation, Status
from .prefix_cache import Match, Prefix, PrefixCache, shared_length
from .sequence import SequenceFactory, SequenceState

MIN_GROWTH = 256  # the fewest tokens of capacity that a job is given at a time
WORTH_WAITING = 64  # tokens that a job will get for nothing, if it waits for another's prefill
COPY_SLOWDOWN = 16  # Copying a byte to new pages takes as long as streaming this many of the weights, on a CPU.
REPLY_OPENING = 16  # tokens at a prompt's end that a template may write differently in the next turn


class Scheduler:
    """Holds the waiting and the running jobs, and grants them memory from the budget."""

    def __init__(
        self, sequences: SequenceFactory, budget: Budget, parallel: int, disk: DiskCache | None = None
    ) -> None:
        self.sequences = sequences
        self.budget = budget
        self.waiting: collections.deque[Job] = collections.deque()  # Any thread may append.
        self.running: list[Job] = []  # the oldest first
        self.prefix_cache = PrefixCache(budget.prefix_limit)
        self.disk = disk
        self._parallel = parallel

    def add(self, jobs: Iterable[Job]) -> None:
        """Queue jobs, to be admitted at a later `update`. Any thread may call this."""
        self.waiting.extend(jobs)

    def update(self) -> None:
        """Before a step: retire the jobs that have ended, give the others enough capacity, and admit more."""
        for job in self.running.copy():
            if job.status is Status.RUNNING and job.reply.is_cancelled:
                job.finish("cancelled")
            if job.status is Status.FINISHED:
                self._retire(job)
        for job in self.running.copy():
            if job.status is Status.RUNNING and has_outgrown_cache(job, len(job.tokens)):
                self._grow(job)
        self.prefix_cache.trim()
        if self.waiting:
            self._admit()

    def needs_update(self, tokens_in_flight: int) -> bool:
        """Whether `update` would have work, once each running job has that many more tokens."""
        for job in self.running:
            if job.status is Status.FINISHED or job.reply.is_cancelled:
                return True
            if has_outgrown_cache(job, len(job.tokens) + tokens_in_flight):
                return True
        waiting = self.waiting.copy()
        return bool(waiting) and (self._fits(waiting[0]) or any(job.reply.is_cancelled for job in waiting))

    # Memory.

    def free_bytes(self) -> int:
        """What running jobs leave of the caches' share. The prefix cache gives way, so it isn't counted."""
        reserved = sum(job.reservation.nbytes for job in self.running)
        return self.budget.cache_bytes - reserved - self.budget.tail_bytes(len(self.running))

    @property
    def cached_bytes(self) -> int:
        """What the budget's cached prefixes take."""
        return self.prefix_cache.nbytes

    def evict_down_to(self, nbytes: int) -> None:
        """Evict the budget's cached prefixes, until they take at most this much."""
        self.prefix_cache.evict_down_to(nbytes)

    def is_held_up(self) -> bool:
        """Whether the next step must wait for memory that other engines hold."""
        return False

    @property
    def has_busy_neighbour(self) -> bool:
        """Whether another engine in the same budget is running jobs."""
        return False

    def make_room(self, nbytes: int, may_evict: bool = True) -> bool:
        """Whether a step can have this much more memory. The prefix cache gives way to it."""
        left = self.free_bytes() - nbytes
        if left < (0 if may_evict else self.cached_bytes):
            return False
        self.evict_down_to(left)
        return True

    def can_spare(self, nbytes: int) -> bool:
        """Whether the weights may grow by this much, without evicting anything or shortening the context."""
        beside_longest_request = self.budget.cache_bytes - self.sequences.bytes_for(self.budget.context)
        return nbytes <= beside_longest_request and self.can_lend(nbytes)

    def can_lend(self, nbytes: int) -> bool:
        """Whether this much may be used until the next request arrives, without evicting anything."""
        return nbytes <= self.free_bytes() - self.cached_bytes

    def relieve_memory_pressure(self) -> None:
        """Shrink the prefix cache if the machine is short of memory, as when another program has grown."""
        self.prefix_cache.trim()
        if self.prefix_cache.entries:
            total, available = host.current.memory()
            shortfall = min(total // 16, 2 << 30) - available
            if shortfall > 0:
                self.prefix_cache.evict_down_to(self.prefix_cache.nbytes - shortfall)

    def _decoding_bytes(self, jobs: int) -> int:
        if jobs <= MIN_PREFILL_CHUNK:
            return 0
        return self.budget.extra_step_bytes(StepSize(jobs, jobs, self.budget.context))

    def _available_to(self, job: Job) -> int:
        """The bytes that this job could hold, beside the others and a step in which they all decode."""
        if job.status is Status.WAITING:
            jobs = len(self.running) + 1
            more_tails = self.budget.tail_bytes(jobs) - self.budget.tail_bytes(jobs - 1)
            return self.free_bytes() - self._decoding_bytes(jobs) - more_tails
        return self.free_bytes() + job.reservation.nbytes - self._decoding_bytes(len(self.running))

    def _fits(self, job: Job) -> bool:
        has_slot = job.status is not Status.WAITING or len(self.running) < self._parallel
        return has_slot and self.sequences.bytes_for(capacity_for(job)) <= self._available_to(job)

    def _reserve(self, job: Job, capacity: int, checkpoints: Sequence[int]) -> Reservation:
        """Drop the earliest checkpoints until the reservation fits. The caller has checked that it fits with none."""
        available = self._available_to(job)
        kept = list(checkpoints)
        nbytes = self.sequences.bytes_for(capacity) + sum(map(self.sequences.checkpoint_bytes, kept))
        while kept and nbytes > available:
            nbytes -= self.sequences.checkpoint_bytes(kept.pop(0))
        self.evict_down_to(available - nbytes)
        return Reservation(capacity, kept, nbytes)

    def _grow(self, job: Job) -> None:
        """Where memory runs out, the youngest jobs are preempted."""
        while job.status is Status.RUNNING and not self._fits(job):
            self._preempt(self.running[-1])
        if job.status is not Status.RUNNING:
            return
        try:
            if job.state.long_rope != job.needs_long_rope:  # Every key depends on LongRoPE's factors.
                job.state.truncate(0)
                job.state.long_rope = job.needs_long_rope
            capacity = max(capacity_for(job), job.reservation.capacity)
            reservation = self._reserve(job, capacity, job.reservation.checkpoints)
            _resize(job.state, reservation)
            _start(job, job.state, reservation)
        except Exception as error:
            self.recover([job], error)

    # Starting.

    def _admit(self) -> None:
        for job in self.waiting.copy():
            if job.reply.is_cancelled:
                self.waiting.remove(job)
                job.finish("cancelled")
        for job in self.waiting.copy():
            if job.images or self.budget.image_bytes:
                try:
                    self._share_with_images(job)
                except InputError as error:
                    self.waiting.remove(job)
                    job.fail(error)
                    continue
            if not self._fits(job):
                return
            try:
                self._try_to_start(job)
            except Exception as error:
                job.release()
                if is_out_of_memory(error) and (self.prefix_cache.entries or self.running):
                    self.prefix_cache.evict_down_to(0)
                    return  # It tries again at the next step, when others may have ended too.
                self.waiting.remove(job)
                job.fail(error)

    def _share_with_images(self, job: Job) -> None:
        """Set aside what a waiting job's images need. Jobs end within the context that is left, or are refused."""
        if job.images:
            self.budget.set_aside_for_images(job.images.encoding_bytes, job.images.two_way_tokens, job.prompt_length)
        reply_length = 1 if job.decoder else 0
        if len(job.tokens) + reply_length > self.budget.context:
            raise ContextError(len(job.tokens), self.budget.context, needs_reply=bool(reply_length))
        self.evict_down_to(self.free_bytes())
        for each in (job, *self.running):
            each.limit_to(self.budget.context)

    def _try_to_start(self, job: Job) -> None:
        shareable = job.prompt[:0] if job.observer else job.prompt[:-1]  # An observer needs every token to be run.
        running = [_as_prefix(other, other.prompt) for other in self.running]
        match = self.prefix_cache.match(shareable, job.sharing.scope, job.needs_long_rope, running)
        if self._should_wait_for_prefill(job, shareable, match.length) or self._should_wait_for_cache(match):
            return
        source = match.source
        is_cached = source is not None and source not in running
        takes_source = source is not None and is_cached and not self._is_worth_keeping(source, match.length, job)
        capacity = capacity_for(job)
        if source and takes_source:
            if source.is_being_saved and self.running:
                return  # The others go on decoding meanwhile.
            self.prefix_cache.remove(source)
            capacity = max(capacity, source.state.cache.capacity)
        elif source and is_cached:
            self.prefix_cache.mark_used(source)
        reservation = self._reserve(job, capacity, self._checkpoints_for(job, match))

        if source is None:
            state = self.sequences.new(job.needs_long_rope)
        elif takes_source:
            state = source.state
            state.truncate(match.length)
        else:
            state = source.state.fork(match.length, capacity)
        if job.observer and job.observer.wants_hidden:
            state.draft = None  # An embedding never decodes.
        _resize(state, reservation)
        if self.disk and job.sharing.salt is not None:
            self.disk.restore(state, shareable, job.sharing.salt)
        _start(job, state, reservation)
        self.waiting.remove(job)
        self.running.append(job)

    def _should_wait_for_prefill(self, job: Job, shareable: np.ndarray, cached: int) -> bool:
        """Whether a running job is about to prefill much of the same prompt, as another choice of one request is."""
        for other in self.running:
            is_alike = other.sharing.scope == job.sharing.scope and other.state.long_rope == job.needs_long_rope
            if is_alike and other.prefill_left:
                still_to_come = shared_length(other.prompt, shareable) - max(other.state.length, cached)
                if still_to_come >= WORTH_WAITING:
                    return True
        return False

    def _should_wait_for_cache(self, match: Match) -> bool:
        """Whether the source is a running job that will hand its cache over sooner than a copy could be made."""
        for other in self.running:
            if match.source and match.source.state is other.state:
                will_be_stored = other.sharing.is_stored and other.state.nbytes <= self.prefix_cache.limit
                steps_left = other.max_length - 1 - other.state.length
                copy_cost = COPY_SLOWDOWN * self.sequences.bytes_for(match.length)
                return will_be_stored and steps_left * self.budget.weight_bytes < copy_cost
        return False

    def _is_worth_keeping(self, entry: Prefix, shared: int, job: Job) -> bool:
        """An entry is copied if there is memory for both, and taking it over would lose more than its reply."""
        would_lose_prompt = shared < entry.prompt_length - REPLY_OPENING
        both_fit = entry.nbytes + self.sequences.bytes_for(capacity_for(job)) <= self._available_to(job)
        return would_lose_prompt and both_fit

    def _checkpoints_for(self, job: Job, match: Match) -> list[int]:
        """The lengths at which a later prompt is likely to part from this one."""
        if job.observer or not self.sequences.needs_checkpoints:
            return []
        wanted = {*job.sharing.boundaries, job.prompt_length - 1}
        if match.longest_shared >= match.length + WORTH_WAITING:
            wanted.add(match.longest_shared)
        inherited = match.source.state.checkpoints if match.source else set()
        # Within the part that is cached, it is too late to take a checkpoint, so the nearest earlier one serves.
        candidates = {
            length if length >= match.length else max((held for held in inherited if held <= length), default=0)
            for length in wanted
        }
        checkpoints: list[int] = []
        for length in sorted(candidates):
            inside_prompt = 0 < length < job.prompt_length
            far_from_last = not checkpoints or length - checkpoints[-1] > REPLY_OPENING
            if inside_prompt and far_from_last:
                checkpoints.append(length)
        return checkpoints

    # Ending.

    def _retire(self, job: Job) -> None:
        self.running.remove(job)
        if job.sharing.is_stored and not job.reply.error and job.state.length:
            try:
                self._store(job)
            except Exception as error:  # Its reply was complete before this work began.
                warnings.warn(f"A finished request's cache was lost: {error!r}", RuntimeWarning, stacklevel=2)
        job.release()

    def _store(self, job: Job) -> None:
        """Give the job's state to the prefix cache, and start saving it to disk."""
        state = job.state
        state.settle()
        entry = _as_prefix(job, job.keys())
        if self.disk and job.sharing.salt is not None:
            # In memory a state can go on from its end as it is, but on disk that takes a checkpoint.
            if self.make_room(state.nbytes + self.sequences.checkpoint_bytes(state.length)):
                state.checkpoint()
            entry.saving = self.disk.save(state, entry.tokens, job.sharing.salt)
        self.prefix_cache.insert(entry)

    def _preempt(self, job: Job) -> None:
        self.running.remove(job)
        job.release()
        if job.status is Status.WAITING:
            self.waiting.appendleft(job)

    def recover(self, jobs: Iterable[Job], error: Exception | None) -> None:
        """Discard the caches that a failure touched, and start their jobs again. With no error, none is a suspect.

        Suspects start again apart from each other, so that only one that fails a second time fails for good.
        """
        if error and is_out_of_memory(error) and self.prefix_cache.entries:
            self.prefix_cache.evict_down_to(0)
            error = None
        touched = set(jobs)
        for job in reversed(self.running.copy()):
            if job in touched:
                if error and job.runs_alone:
                    job.fail(error)
                job.runs_alone |= error is not None
                self._preempt(job)

    def drop_drafter(self) -> None:
        """Stop using the drafter, and free all of its caches."""
        self.sequences.drafter = None
        for job in self.running:
            job.state.draft = None
        for entry in self.prefix_cache.entries:
            entry.state.draft = None

    def close(self, error: BaseException) -> None:
        """Fail the jobs that haven't ended, and free everything. What they have prefilled is still saved to disk."""
        if self.disk:
            for job in self.running.copy():
                self._retire(job)
                job.fail(error)
        self.fail_all(error)
        self.prefix_cache.evict_down_to(0)
        if self.disk:
            self.disk.close()

    def fail_all(self, error: BaseException) -> None:
        """Fail every job, and free its cache."""
        for job in self.running.copy():
            job.fail(error)
            self._preempt(job)
        while self.waiting:
            self.waiting.popleft().fail(error)


def checkpoint_if_due(job: Job) -> None:
    """Take a checkpoint if the job's cache has reached a length at which one was planned."""
    cache = job.state.cache
    if cache.length in job.reservation.checkpoints and cache.length not in cache.checkpoints:
        cache.checkpoint()


def _resize(state: SequenceState, reservation: Reservation) -> None:
    state.keep_checkpoints(reservation.checkpoints)
    state.reserve(reservation.capacity)


def _start(job: Job, state: SequenceState, reservation: Reservation) -> None:
    job.start(state, reservation)
    checkpoint_if_due(job)


def capacity_for(job: Job) -> int:
    """The whole prompt is reserved at once, so that prefill copies nothing. Capacity then grows geometrically."""
    length = len(job.tokens)
    return min(length + max(MIN_GROWTH, length // 8), job.max_length)


def has_outgrown_cache(job: Job, length: int) -> bool:
    """Whether its cache, at this length, would have no space for a draft or would have the wrong LongRoPE factors."""
    capacity = job.reservation.capacity
    if capacity < job.max_length and length + 2 * MAX_DRAFT >= capacity:
        return True
    return job.state.long_rope != needs_long_factors(job.short_range, length)


def _as_prefix(job: Job, tokens: np.ndarray) -> Prefix:
    return Prefix(tokens[: job.state.length], job.state, job.sharing.scope, job.prompt_length)
