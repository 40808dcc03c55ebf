"""Giving a step's jobs their drafts, from whichever source promises most."""

import enum
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import mlx.core as mx

from ...runner.interface import Tokens
from ...runner.layout import MAX_DRAFT
from ..job import Job, Status
from ..scheduler import Scheduler
from .drafter import MAX_LAG, Drafter, DraftRequest
from .guessing import GraphGuesser, Guesser
from .planning import LEAST_PROBABILITY, DraftPlanner
from .resting import DrafterRest

_CONFIDENT_RATE = 0.85  # about how often a drafter is right when it is sure


class Source(enum.StrEnum):
    """Where drafts come from."""

    LOOKUP = "lookup"  # what followed the same tokens earlier in the text
    MODEL = "model"


class DraftPlan(NamedTuple):
    """The drafts that the next step will check."""

    source: Source
    counts: list[int]  # for each job
    usual_count: int | None = None  # If it is set, a lone job's guesses stop near here, as their confidence suggests.


class StepOutcome(NamedTuple):
    """What a step took and gave, over all its jobs."""

    seconds: float
    drafted: int
    accepted: int


class DrafterError(Exception):
    """The drafter failed after a step had taken its drafts. That step is lost, but none of its jobs is to blame."""


class Speculator:
    """Plans and makes the drafts of each step, and keeps any drafter in step with the sequences."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.planner = DraftPlanner()
        self.rest = DrafterRest()
        self._scheduler = scheduler
        self._sequences = scheduler.sequences

    @property
    def _drafter(self) -> Drafter | None:
        return self._sequences.drafter

    def plan(self, jobs: Sequence[Job]) -> DraftPlan | None:
        """How many drafts each job should check in the next step. None if no drafts would pay."""
        lookups = [job.draft_history.lookup(job.tokens) if job.draft_history else None for job in jobs]
        can_guess = self._drafter is not None and not self.rest.is_resting
        is_promising = any(
            lookup and (can_guess or lookup.first_probability >= LEAST_PROBABILITY) for lookup in lookups
        )
        if not is_promising or not self._sequences.runner.can_undo_drafts:
            return None
        limits = list(map(_most_drafts, jobs))
        probabilities = {
            Source.LOOKUP: [
                lookup.probabilities(limit) if lookup else [] for lookup, limit in zip(lookups, limits, strict=True)
            ]
        }
        if can_guess:
            probabilities[Source.MODEL] = list(map(self._probabilities_of_guesses, jobs, limits))
        situation = _situation(jobs)
        offers = {source: self.planner.plan(situation, source, own) for source, own in probabilities.items()}
        source = max(offers, key=lambda source: offers[source].speedup)
        counts = offers[source].counts
        if not any(counts):
            return None
        knows_confidence = source is Source.MODEL and not self._sequences.runner.is_async
        if knows_confidence and len(jobs) == 1:  # A batch's total would vary too much for its costs to be learnt.
            confident = [_CONFIDENT_RATE] * len(probabilities[source][0])
            (most,) = self.planner.plan(situation, source, [confident]).counts
            return DraftPlan(source, [max(most, counts[0])], usual_count=counts[0])
        return DraftPlan(source, counts)

    def _probabilities_of_guesses(self, job: Job, limit: int) -> list[float]:
        draft = job.state.draft
        if not (self._drafter and draft and job.draft_history and _has_kept_up(job)):
            return []
        if not draft.can_guess_after(len(job.tokens) - 1):  # The cache's length may count a step that is in flight.
            return []
        return [job.draft_history.model_rate.value] * min(limit, self._drafter.max_guesses)

    def drafts(self, jobs: Sequence[Job], plan: DraftPlan) -> dict[Job, Tokens]:
        """Each job's drafts. A GPU may still be computing them."""
        counts = {job: count for job, count in zip(jobs, plan.counts, strict=True) if count}
        if plan.source is Source.LOOKUP:
            return {
                job: job.draft_history.lookup(job.tokens).drafts(count)
                for job, count in counts.items()
                if job.draft_history
            }
        assert self._drafter
        requests = []
        for job, count in counts.items():
            assert job.state.draft
            guesser = Guesser(job, plan.usual_count)
            sample = GraphGuesser(job) if self._sequences.runner.is_async else guesser.sample
            request = DraftRequest(job.state.draft, job.tokens, count, sample, guesser.wants_more, job.state.cache)
            requests.append(request)
        try:
            return dict(zip(counts, self._drafter.propose(requests), strict=True))
        except Exception as error:
            self._switch_off_drafter(error)
            return {}

    def read(self, drafts: list[Tokens]) -> list[Sequence[int]]:
        """The drafts on the host. Waiting for a drafter costs a GPU nothing once it has the step that checks them."""
        lazy = [own for own in drafts if isinstance(own, mx.array)]
        if lazy and self._drafter:
            try:
                mx.eval(lazy)
                self._drafter.wait()
            except Exception as error:
                self._switch_off_drafter(error)
                raise DrafterError from error
        return [own.tolist() if isinstance(own, mx.array) else own for own in drafts]  # type: ignore[misc]

    def record(self, jobs: Sequence[Job], plan: DraftPlan | None, outcome: StepOutcome) -> None:
        """Note how a step that did nothing but decode turned out."""
        source = plan.source if plan else ""
        self.planner.record(_situation(jobs), source, outcome.drafted, outcome.seconds)
        had_its_chance = source != Source.LOOKUP and any(job.draft_history and _has_kept_up(job) for job in jobs)
        if had_its_chance or self.rest.is_resting:
            self.rest.record(len(jobs), outcome.accepted)

    # A drafter follows every sequence, so that it is ready when it is asked.

    def is_behind(self, job: Job) -> bool:
        """Whether the drafter lags too far behind this job, or has yet to take one of its checkpoints."""
        draft = job.state.draft
        if draft is None:
            return False
        if self.rest.is_resting and not draft.takes_hidden:  # Hidden states can't wait, and cost little to take in.
            return False
        if job.status is Status.FINISHED and draft.takes_hidden and self._scheduler.disk:
            return _lag(job) > 0  # Hidden states that are still waiting wouldn't be saved.
        passed = range(draft.cache.length + 1, job.state.length + 1)
        misses_checkpoint = draft.cache.layout.needs_checkpoints and any(
            length in passed for length in job.reservation.checkpoints
        )
        return misses_checkpoint or _lag(job) > MAX_LAG

    def follow(self, job: Job, chunk: int) -> None:
        """Let the drafter prefill one chunk of what it lacks. No step may be in flight, or its errors would mix in."""
        if self._drafter and job.state.draft and self.is_behind(job):
            end = min(job.state.length, len(job.tokens) - 1)
            try:
                self._drafter.follow(job.state.draft, job.tokens, end, chunk + MAX_LAG, job.reservation.checkpoints)
            except Exception as error:
                self._switch_off_drafter(error)

    def _switch_off_drafter(self, error: Exception) -> None:
        self._scheduler.drop_drafter()
        message = f"The drafter failed, so it is switched off and replies go on without it: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _lag(job: Job) -> int:
    return job.state.length - job.state.draft.cache.length if job.state.draft else 0


def _has_kept_up(job: Job) -> bool:
    """Whether the drafter is near enough to the end of this job's tokens to be asked for guesses."""
    return _lag(job) <= MAX_LAG + MAX_DRAFT


def _most_drafts(job: Job) -> int:
    """The step's tokens must fit the cache, and must all have the same LongRoPE factors."""
    if not job.draft_history:
        return 0
    end = min(job.max_length, job.reservation.capacity) - 1
    if job.short_range and not job.needs_long_rope:
        end = min(end, job.short_range)
    return max(min(end - len(job.tokens), MAX_DRAFT - 1), 0)


def _situation(jobs: Sequence[Job]) -> Hashable:
    """Steps in the same situation cost about the same."""
    total_length = sum(len(job.tokens) for job in jobs)
    return len(jobs), (total_length // 512).bit_length()
