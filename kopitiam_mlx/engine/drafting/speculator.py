"""Giving a step's jobs their drafts, from whichever source promises most."""

import operator
import time
from collections.abc import Hashable
from typing import Any

import mlx.core as mx

from ...models.stepping.base import LONGEST_DRAFT, Stepper
from ...models.stepping.paired import PairedStepper
from ..job import Job
from .lookup import Lookup
from .planning import LEAST_CHANCE, Planner

LOOKUP, MODEL = "lookup", "model"
LONGEST_FROM_MODEL = 7
Plan = tuple[str, list[int]]  # a source, and each job's number of drafts
_WAS_BEHIND = operator.attrgetter("was_behind")


class Speculator:
    def __init__(self, stepper: Stepper[Any]) -> None:
        self._stepper, self.planner = stepper, Planner()
        self._under_way: tuple[Hashable, str, int] | None = None
        self._clock, self._is_paired = 0.0, isinstance(stepper, PairedStepper)

    def plan(self, jobs: list[Job], spare_bytes: int) -> Plan | None:
        """None if no drafts would pay."""
        stepper, is_paired, is_promising = self._stepper, self._is_paired, False
        for job in jobs:
            if job.options.speculate:
                job.lookup = job.lookup or Lookup(job.tokens)
                is_promising |= is_paired or job.lookup.chance >= LEAST_CHANCE
        if not is_promising:
            return None
        if not stepper.rewinds_drafts and sum(stepper.mark_bytes(len(job.tokens)) for job in jobs) > spare_bytes:
            return None
        most = [(job, min(job.draft_room, stepper.steps_left(len(job.tokens)), LONGEST_DRAFT - 1)) for job in jobs]
        chances = {LOOKUP: [job.lookup.chances(count) if job.lookup else [] for job, count in most]}
        if is_paired:
            # A GPU's drafts aren't read before they are checked, so nothing on the host may depend on them.
            most = [(job, 0 if stepper.is_lazy and job.needs_history else count) for job, count in most]
            chances[MODEL] = [[job.model_rate.value] * min(count, LONGEST_FROM_MODEL) for job, count in most]
        plans = [(*self.planner.plan(_situation(jobs), source, own), source) for source, own in chances.items()]
        _, counts, source = max(plans)
        return (source, counts) if any(counts) else None

    def draft(self, jobs: list[Job], plan: Plan) -> None:
        source, counts = plan
        drafting = {job: count for job, count in zip(jobs, counts, strict=True) if count}
        if source == MODEL:
            self._from_model(drafting)
        for job, count in drafting.items():
            job.drafts_are_models = source == MODEL
            if source == LOOKUP:
                job.drafts = job.lookup.drafts(count)  # type: ignore[union-attr]
            if not self._stepper.rewinds_drafts:
                job.sequence.mark()

    def _from_model(self, counts: dict[Job, int]) -> None:
        """Each guess is drawn with the chances that the real token will be, so that they often agree."""
        stepper, guesses = self._stepper, {job: list[Any]() for job in counts}
        assert isinstance(stepper, PairedStepper)
        rows = stepper.first_guesses([(job.sequence, job.tokens) for job in counts])  # type: ignore[misc]
        while counts:
            for job, logits in zip(counts, rows, strict=True):
                guesses[job].append(job.guess(logits, len(guesses[job])))
            if counts := {job: count for job, count in counts.items() if count > len(guesses[job])}:
                rows = stepper.next_guesses([(job.sequence, guesses[job][-1]) for job in counts])  # type: ignore[misc]
        for job, own in guesses.items():
            job.drafts = mx.stack(own) if stepper.is_lazy else list(map(int, own))

    # A step's cost is the time from one look at its results to the next.

    def began(self, jobs: list[Job], plan: Plan | None) -> None:
        source, count = (plan[0], sum(plan[1])) if plan else ("", 0)
        self._under_way = (_situation(jobs), source, count) if jobs and not any(map(_WAS_BEHIND, jobs)) else None

    def ended(self) -> None:
        now = time.perf_counter()
        if self._under_way and self._clock:
            self.planner.record(*self._under_way, now - self._clock)
        self._under_way, self._clock = None, now

    def interrupt(self) -> None:
        self._clock = 0.0


def _situation(jobs: list[Job]) -> Hashable:
    return len(jobs), (sum([len(job.tokens) for job in jobs]) // 512).bit_length()
