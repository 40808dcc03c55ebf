"""What goes into one step: a token and any drafts for each job that is decoding, and a chunk of prefill."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx

from ..models.running.footprint import MIN_PREFILL_CHUNK, StepSize
from ..runner.interface import Segment, SegmentOutput, Tokens
from .drafting.drafter import Intake
from .drafting.speculator import DraftPlan, Speculator
from .job import Job, Status
from .pacing import LONG_PREFILL, Pacer
from .sampling.base import Draw
from .scheduler import Scheduler

SCORED_CHUNK = 64  # Each of these tokens has a whole row of logits.


@dataclass(slots=True)
class Work:
    """One job's part in a step."""

    job: Job
    segment: Segment
    start: int  # its cache's length before the step
    drafts: Tokens = ()
    output: SegmentOutput = field(default_factory=SegmentOutput)
    draws: Iterable[Draw] = ()
    accepted: int = 0  # of the drafts


@dataclass(slots=True)
class Batch:
    """The work of one step."""

    decodes: list[Work]
    prefills: list[Work]
    draft_plan: DraftPlan | None

    @property
    def works(self) -> list[Work]:
        return self.decodes + self.prefills

    @property
    def has_long_prefill(self) -> bool:
        return any(_is_long(work.job) for work in self.prefills)


class Batcher:
    """Chooses the work of each step, from the jobs that the scheduler has running."""

    def __init__(self, scheduler: Scheduler, speculator: Speculator | None) -> None:
        self.pacer = Pacer()
        self.latest_chunk = MIN_PREFILL_CHUNK
        self._scheduler = scheduler
        self._speculator = speculator
        self._runner = scheduler.sequences.runner
        self._turn = 0
        self._prefill_turn = 0

    def next_batch(self) -> Batch | None:
        """The step to run when none is in flight."""
        jobs = self._jobs_for_this_turn()
        decoding = [job for job in jobs if not job.prefill_left]
        prefilling = self._due_for_prefill(jobs, decoding) if len(decoding) < len(jobs) else []
        if not decoding and not prefilling:
            return None

        plan = self._draft_plan(decoding)
        drafts = self._speculator.drafts(decoding, plan) if self._speculator and plan else {}
        decodes = [_decode(job, job.tokens[-1:], drafts.get(job, ())) for job in decoding]
        prefills = self._prefills(prefilling, decodes) if prefilling else []
        return Batch(decodes, prefills, plan if drafts else None)

    def batch_after(self, in_flight: Batch) -> Batch | None:
        """The step to start on the tokens that are still being sampled. None if it has to wait for their values."""
        if in_flight.prefills or in_flight.draft_plan or self._scheduler.needs_update(tokens_in_flight=1):
            return None
        running = self._scheduler.running
        decoding = [work.job for work in in_flight.decodes]
        if any(job.runs_alone or job.awaits_image for job in running) or self._due_for_prefill(running, decoding):
            return None
        if self._speculator and (self._speculator.plan(decoding) or any(map(self._speculator.is_behind, decoding))):
            return None
        decodes = [
            _decode(work.job, next(iter(work.draws)).token[None])
            for work in in_flight.decodes
            if len(work.job.tokens) + 1 < work.job.max_length
        ]
        return Batch(decodes, [], None) if decodes else None

    def _jobs_for_this_turn(self) -> list[Job]:
        """All of them, unless some have to run alone. Then those and the rest take turns."""
        running = [job for job in self._scheduler.running if job.status is Status.RUNNING]
        groups = [[job] for job in running if job.runs_alone]
        if not groups:
            return running
        if len(groups) < len(running):
            groups.append([job for job in running if not job.runs_alone])
        self._turn += 1
        return groups[self._turn % len(groups)]

    def _due_for_prefill(self, jobs: Sequence[Job], decoding: Sequence[Job]) -> list[Job]:
        allows_long = self.pacer.allows_long_prefill or not decoding
        ready = [job for job in jobs if job.prefill_left and not job.awaits_image]
        return [job for job in ready if allows_long or not _is_long(job)]

    def _draft_plan(self, jobs: Sequence[Job]) -> DraftPlan | None:
        plan = self._speculator.plan(jobs) if self._speculator and jobs else None
        if plan:
            needed = self._step_bytes(jobs, [count + 1 for count in plan.counts])
            if needed and not self._scheduler.make_room(needed):
                return None
        return plan

    def _step_bytes(self, jobs: Sequence[Job], decoded: Sequence[int], chunk: int = 0, chunk_logits: int = 0) -> int:
        """For a step in which some of these jobs decode that many tokens each, beside a chunk of prefill."""
        size = StepSize(sum(decoded) + chunk, sum(decoded) + chunk_logits, max(len(job.tokens) for job in jobs))
        undo_bytes = sum(self._runner.cache_layout.undo_bytes(tokens) for tokens in decoded if tokens > 1)
        return self._scheduler.budget.extra_step_bytes(size) + undo_bytes

    def _prefills(self, jobs: list[Job], decodes: Sequence[Work]) -> list[Work]:
        """The oldest and the shortest go first by turns, so that neither waits for the other to end."""
        self._prefill_turn += 1
        if self._prefill_turn % 2:
            jobs = sorted(jobs, key=lambda job: job.prefill_left)
        is_scored = _is_scored(jobs[0])
        jobs = [job for job in jobs if _is_scored(job) == is_scored]
        self.latest_chunk = self._chunk_size(jobs, decodes, is_scored)
        tokens_left = self.latest_chunk
        prefills: list[Work] = []
        for job in jobs:
            work = _prefill(job, self.latest_chunk)
            length = len(work.segment.tokens)
            if length <= tokens_left or not prefills:  # A two-way image may be longer than a chunk.
                tokens_left -= length
                self.latest_chunk = max(self.latest_chunk, length)
                prefills.append(work)
        return prefills

    def _chunk_size(self, jobs: Sequence[Job], decodes: Sequence[Work], is_scored: bool) -> int:
        """It is halved until its activations fit. The prefix cache gives way only to a chunk of the usual size."""
        chunk = self._runner.prefill_chunk if decodes else self._runner.lone_prefill_chunk
        if is_scored:
            chunk = SCORED_CHUNK
        wanted = sum(job.prefill_left for job in jobs)
        all_jobs = [*jobs, *(work.job for work in decodes)]
        decoded = [len(work.segment.tokens) for work in decodes]
        while True:
            tokens = min(chunk, wanted)
            needed = self._step_bytes(all_jobs, decoded, tokens, tokens if is_scored else 0)
            if self._scheduler.make_room(needed, may_evict=tokens <= self._runner.prefill_chunk):
                return chunk
            if chunk == MIN_PREFILL_CHUNK:
                self._scheduler.evict_down_to(0)
                return chunk
            chunk = max(chunk // 2, MIN_PREFILL_CHUNK)


def _is_long(job: Job) -> bool:
    return len(job.tokens) - job.reply.usage.cached_tokens > LONG_PREFILL


def _is_scored(job: Job) -> bool:
    return bool(job.observer and job.observer.wants_logits and not job.has_generated)


def _drafters_intake(job: Job) -> Intake:
    return job.state.draft.intake if job.state.draft else Intake.NOTHING


def _decode(job: Job, latest: Tokens, drafts: Tokens = ()) -> Work:
    if isinstance(drafts, mx.array):
        tokens: Tokens = mx.concatenate([mx.array(latest, drafts.dtype), drafts])  # type: ignore[arg-type]
    else:
        tokens = [*latest, *drafts] if drafts else latest
    state = job.state
    start = state.cache.length
    intake = _drafters_intake(job)
    position = job.images.position_at(start) if job.images else start
    segment = Segment(
        state.cache,
        tokens,
        range(position, position + len(tokens)),
        logits_wanted=len(tokens),
        wants_hidden=intake is Intake.FINAL_STATES or intake is Intake.LAST_STATE,
        wants_layers=intake is Intake.LAYERS,
        long_rope=state.long_rope,
        has_drafts=len(tokens) > 1,
    )
    return Work(job, segment, start, drafts)


def _prefill(job: Job, chunk: int) -> Work:
    """The job's next chunk, which stops at any checkpoint.

    After a preemption its reply so far is prefilled too. Those tokens and the prompt's last aren't marked as a
    prompt's, so that the CPU rounds them as it did the first time.
    """
    state = job.state
    start = state.length
    intake = _drafters_intake(job)
    prompt_end = job.prompt_length - 1 if job.decoder else job.prompt_length
    stops = [start + chunk, start + job.prefill_left, prompt_end, *job.reservation.checkpoints]
    stop = min(length for length in stops if length > start)
    if job.images:
        stop = job.images.chunk_stop(start, stop)
    segment = Segment(
        state.cache,
        job.tokens[start:stop],
        range(start, stop),
        logits_wanted=stop - start if _is_scored(job) else 0,
        wants_hidden=bool(job.observer and job.observer.wants_hidden) or intake is Intake.FINAL_STATES,
        wants_layers=intake is Intake.LAYERS,
        long_rope=state.long_rope,
        is_prompt=start < prompt_end,
    )
    if job.images:
        segment = job.images.with_rows(segment, start, job.image_rows)
    return Work(job, segment, start)
