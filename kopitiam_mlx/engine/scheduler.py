"""Continuous batching. Each step reads a chunk of prompts, and then gives every other running job a token."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ..models.stepping.base import LONGEST_DRAFT, Stepper
from ..models.stepping.paired import PairedStepper
from .budget import Budget
from .drafting.speculator import Plan, Speculator
from .job import Job
from .prefixes import OPENING, Entry, PrefixCache, shared_length
from .reply import Finish

GROWTH = 256  # the least tokens of room that a job is given at a time
SCORED_CHUNK = 64  # Each of these tokens has a whole row of logits.
WORTH_WAITING = 64  # tokens that a job will get for nothing, if it waits for a prompt that is being read
CLEAR_EVERY = 256  # steps; as caches grow, MLX would keep every smaller buffer that they have had
_CHARGE = operator.attrgetter("charge")


class Scheduler:
    def __init__(self, stepper: Stepper[Any], budget: Budget, parallel: int, speculates: bool = True) -> None:
        self._stepper, self._budget, self._parallel = stepper, budget, parallel
        self.waiting: collections.deque[Job] = collections.deque()  # Any thread may append.
        self.running: list[Job] = []  # the oldest first
        self.prefixes = PrefixCache(budget.prefixes)
        self.speculator = Speculator(stepper) if speculates else None
        self._follow: Any = stepper.follow if isinstance(stepper, PairedStepper) else None
        self._steps = 0

    def step(self) -> bool:
        """Whether there is more to do."""
        self._steps += 1
        is_reading = False
        for job in self.running.copy():
            if job.reply.is_cancelled:
                self._end(job, "cancelled")
            elif len(job.tokens) + 2 * LONGEST_DRAFT >= job.room < job.most_tokens:
                self._grow(job)
            is_reading |= job.is_reading
        if self.waiting:
            self._admit()
            is_reading = True
        if is_reading:
            self._read_prompts()
        self._generate()
        if self._steps % CLEAR_EVERY == 0:
            mx.clear_cache()
        return bool(self.running or self.waiting)

    def fail_all(self, error: BaseException) -> None:
        for job in (*self.running, *self.waiting.copy()):
            self._end(job, None, error)

    # Memory.

    @property
    def _uncharged(self) -> int:
        """The prefix cache gives way to running jobs, so it isn't counted."""
        return self._budget.caches - sum(map(_CHARGE, self.running))

    def _room_for(self, job: Job) -> int:
        return min(len(job.tokens) + max(GROWTH, len(job.tokens) // 8), job.most_tokens)

    def _charge(self, room: int, marks: list[int]) -> int:
        return self._stepper.sequence_bytes(room) + sum(map(self._stepper.mark_bytes, marks))

    def _give(self, job: Job, room: int) -> None:
        """It must fit once it has no marks."""
        while job.marks and self._charge(room, job.marks) > self._uncharged + job.charge:
            job.marks.pop(0)
        if not len(job.drafts):  # Drafts that are under way may have a mark of their own.
            job.sequence.keep_marks(job.marks)
        job.room, job.charge = room, self._charge(room, job.marks)
        self.prefixes.shrink_to(self._uncharged)
        job.sequence.make_room(room, job.prompt_length)

    def _grow(self, job: Job) -> None:
        """Where memory runs out, the youngest jobs go back to wait."""
        room = self._room_for(job)
        while job in self.running and self._charge(room, []) > self._uncharged + job.charge:
            self._put_back(self.running[-1])
        if job in self.running:
            with self._alone_at_fault(job):
                self._give(job, room)

    def _put_back(self, job: Job) -> None:
        """It will read its tokens again, and draw the same ones after them."""
        self.running.remove(job)
        self._release(job)
        self.waiting.appendleft(job)

    @staticmethod
    def _release(job: Job) -> None:
        if hasattr(job, "sequence"):
            with contextlib.suppress(Exception):  # After a failed call there may be nothing to save.
                job.sequence.rest()
            del job.sequence
        job.drawn, job.drafts, job.charge = (), [], 0

    # Starting and ending.

    def _admit(self) -> None:
        for job in [job for job in self.waiting.copy() if job.reply.is_cancelled]:
            self._end(job, "cancelled")
        for job in self.waiting.copy():
            if len(self.running) >= self._parallel or self._charge(self._room_for(job), []) > self._uncharged:
                return
            with self._alone_at_fault(job):
                self._start(job)

    def _start(self, job: Job) -> None:
        wanted = np.array(job.tokens[:-1] if job.options.cache_prompt and not job.output else [], np.int64)
        running = [self._entry(other) for other in self.running] if len(wanted) else []
        source, kept, longest = None, 0, 0
        for entry in (*running, *self.prefixes.entries):
            shared = shared_length(entry.tokens, wanted)
            if (usable := entry.sequence.nearest(shared)) and usable >= kept:
                source, kept = entry, usable
            longest = max(longest, shared)
        for other in (other for other in self.running if other.is_reading):
            if shared_length(np.array(other.tokens), wanted) >= max(other.sequence.length, kept) + WORTH_WAITING:
                return
        room, job.marks = self._room_for(job), self._marks(job, longest if longest >= kept + WORTH_WAITING else 0)
        if source is None:
            job.sequence = self._stepper.new_sequence()
        elif any(source is entry for entry in running):
            self.prefixes.shrink_to(self._uncharged - self._charge(room, []))
            job.sequence = source.sequence.saved(kept, room)
        else:
            room = self._reuse(job, source, kept, room)
        job.marks = [at for at in job.marks if at >= kept or at in job.sequence.marks]
        self.waiting.remove(job)
        self.running.append(job)
        self._give(job, room)
        job.start()
        job.is_reading = bool(job.unread)
        self._interrupt()
        self._mark_if_due(job)

    def _reuse(self, job: Job, entry: Entry, kept: int, room: int) -> int:
        """An entry is copied if more than its reply would be lost, and there is memory for both. Returns the room."""
        self.prefixes.remove(entry)
        spare = self._uncharged - self._charge(room, [])
        if kept < entry.prompt_length - OPENING and entry.charge <= spare:
            self.prefixes.add(entry)
            self.prefixes.shrink_to(spare)
            job.sequence = entry.sequence.saved(kept, room)
            return room
        job.sequence = entry.sequence
        job.sequence.go_back_to(kept)
        return max(room, entry.room)

    def _marks(self, job: Job, shared: int) -> list[int]:
        """Lengths to save, for layers that can't go back. Of two that are close, the earlier serves for both."""
        marks: list[int] = []
        if self._stepper.mark_bytes(1) and not job.output:
            for length in sorted({*job.boundaries, shared, job.prompt_length - 1}):
                marks += [length] * (0 < length < job.prompt_length and (not marks or length > marks[-1] + OPENING))
        return marks

    @staticmethod
    def _mark_if_due(job: Job) -> None:
        if job.sequence.length in job.marks and job.sequence.length not in job.sequence.marks:
            job.sequence.mark()

    @staticmethod
    def _entry(job: Job) -> Entry:
        tokens = np.array(job.tokens[: job.sequence.length], np.int64)  # Any more that it holds are drafts.
        return Entry(tokens, job.prompt_length, job.sequence, job.room, job.charge)

    def _end(self, job: Job, finish: Finish | None, error: BaseException | None = None) -> None:
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self.running.remove(job)
            if finish and not job.output:
                self.prefixes.add(self._entry(job))
        self._release(job)
        job.reply.close(finish, error)

    @contextlib.contextmanager
    def _alone_at_fault(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(job, None, error)

    def _together(self, jobs: list[Job], call: Callable[[list[Job]], list[Any]]) -> dict[Job, Any]:
        """Each job's result. If a call for several fails, they start again apart, so that only the guilty one fails."""
        results: dict[Job, Any] = {}
        groups = [[job] for job in jobs if job.runs_alone]
        for group in filter(None, [[job for job in jobs if not job.runs_alone], *groups] if groups else [jobs]):
            try:
                results.update(zip(group, call(group) or [None] * len(group), strict=True))
            except Exception as error:
                for job in reversed(group):
                    job.runs_alone = True
                    self._put_back(job) if len(group) > 1 else self._end(job, None, error)
        return results

    # The work.

    def _read_prompts(self) -> None:
        """The oldest and the shortest go first by turns, so that neither waits for the other to end."""
        if not (readers := [job for job in self.running if job.is_reading]):
            return
        self._interrupt()
        if self._steps % 2:
            readers.sort(key=lambda job: job.unread)
        output, parts, left = readers[0].output, {}, self._stepper.chunk
        for job in (job for job in readers if job.output == output):
            start, most = job.sequence.length, SCORED_CHUNK if output == "logits" else self._stepper.chunk
            stop = min(start + min(job.unread, most), *(at for at in job.marks if at > start), len(job.tokens))
            if stop - start <= left:
                parts[job], left = slice(start, stop), left - (stop - start)

        def read(jobs: list[Job]) -> list[Any]:
            return self._stepper.read([(job.sequence, job.tokens[parts[job]]) for job in jobs], output)

        for job, rows in self._together(list(parts), read).items():
            with self._alone_at_fault(job):
                job.is_reading = bool(job.unread)
                self._mark_if_due(job)
                if output:
                    job.observe(parts[job].start, rows)

    def _interrupt(self) -> None:
        if self.speculator:
            self.speculator.interrupt()

    def _generate(self) -> None:
        ready, speculator = [job for job in self.running if not job.is_reading], self.speculator
        if self._stepper.is_lazy:
            self._generate_lazily(ready)
            return
        jobs = [job for job in ready if job.wants_token]
        plan = speculator.plan(jobs, self._uncharged) if speculator else None
        results = self._together(jobs, functools.partial(self._advance, jobs, plan))
        if speculator:
            speculator.began(jobs, plan)
            speculator.ended()
        for job in ready:
            if job in results or not job.wants_token:
                self._settle(job, results.get(job))

    def _generate_lazily(self, ready: list[Job]) -> None:
        """Without drafts, a token is looked at only once the model's next call is under way."""
        speculator, is_lone = self.speculator, len(ready) == 1
        if any(len(job.drafts) for job in ready) or (
            speculator and is_lone and speculator.plan(ready, self._uncharged)
        ):
            self._wait_for(ready)
        jobs = [job for job in ready if job in self.running and job.wants_token]
        plan = speculator.plan(jobs, self._uncharged) if speculator and is_lone and not ready[0].drawn else None
        results = self._together(jobs, functools.partial(self._advance, jobs, plan))
        self._wait_for([job for job in ready if job in self.running and not len(job.drafts)])
        for job, logits in results.items():
            if job in self.running:
                with self._alone_at_fault(job):
                    job.draw(logits)
        if speculator:
            speculator.began(jobs, plan)

    def _advance(self, planned: list[Job], plan: Plan | None, jobs: list[Job]) -> list[Any]:
        stepper = self._stepper
        if plan and self.speculator and jobs == planned:
            self.speculator.draft(jobs, plan)
        pieces = [(job.sequence, job.next_ids(stepper.chunk), len(job.drafts) + 1) for job in jobs]
        return stepper.advance(pieces, self._uncharged - self.prefixes.bytes if len(jobs) > 1 else 0)

    def _wait_for(self, jobs: list[Job]) -> None:
        if drawn := [(job.drawn, job.drafts) for job in jobs if job.drawn]:
            with contextlib.suppress(Exception):  # It recurs below, for the job that it belongs to.
                mx.eval(drawn)  # the step's one wait
            if self.speculator:
                self.speculator.ended()
        for job in jobs:
            self._settle(job)

    def _settle(self, job: Job, logits: Any = None) -> None:
        try:
            if logits is not None:
                job.draw(logits)
            job.settle()
            if job.finish or len(job.tokens) >= job.most_tokens:
                self._end(job, job.finish or "length")
            elif self._follow:
                self._follow(job.sequence, job.tokens)
        except Exception as error:
            self._end(job, None, error)
