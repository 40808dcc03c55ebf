"""Drawing a drafter's guesses for one job in one step, and stopping early where it is unsure."""

from typing import Any

from ...runner.interface import Array
from ..job import Job
from ..sampling.base import DrawSource
from ..sampling.in_graph import GraphSampler, PendingDraw
from .drafter import LazyGuesser


class Guesser:
    """Guesses for as long as the run so far is as likely as the last run that the planner found worth extending.

    `usual_count` is the planner's count for guesses of average confidence. Without it, every guess is wanted.
    """

    def __init__(self, job: Job, usual_count: int | None) -> None:
        assert job.decoder and job.draft_history
        self._job = job
        self._sampler = job.decoder.sampler
        self._average = job.draft_history.model_confidence
        self._confidence = 1.0  # of all the guesses so far together
        # An average run of `usual_count - 1` guesses goes on and one of `usual_count` stops, so the line is between.
        self._least_confidence = 0.0 if usual_count is None else self._average.value ** (usual_count - 0.5)

    def sample(self, logits: Array, guesses_before: int) -> Any:
        """The next guess. It is drawn with the noise that the real token will be, so that the two often agree."""
        guess = self._sampler.guess(logits, self._job.tokens, self._job.reply.usage.tokens + guesses_before)
        if guess.confidence is not None:
            self._confidence *= guess.confidence
            self._average.add(guess.confidence)
        return guess.token

    def wants_more(self) -> bool:
        """Whether another guess would pay."""
        return self._confidence >= self._least_confidence


class GraphGuesser(LazyGuesser):
    """Guesses for one job on a GPU, with the same noise. It can't know how sure it is without waiting."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def pending(self, logits: Array, row: int, guesses_before: int) -> PendingDraw:
        job = self._job
        assert job.decoder and isinstance(job.decoder.sampler, GraphSampler)
        position = job.reply.usage.tokens + guesses_before
        return job.decoder.sampler.pending(DrawSource(logits, row, job.tokens, position))
