"""The decode loop, which is the same on every backend. A step is scheduled, run, and committed."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx

from ..errors import KopitiamError
from ..vision.interface import Projector
from .batching import Batch, Batcher, Work
from .drafting.speculator import DrafterError, Source, Speculator, StepOutcome
from .images.encoder import ImageEncoder
from .job import Status
from .metrics import Metrics
from .sampling.in_graph import PendingDraw, draw_together
from .scheduler import Scheduler, checkpoint_if_due


class DecodeLoop:
    """Runs jobs, one step at a time. On the CPU a step is committed as soon as it has run.

    A GPU's step stays in flight. If the next one needs only its tokens, that is built and started on them before they
    have been computed, and the GPU never waits for Python.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        speculates: bool,
        metrics: Metrics | None = None,
        clock: Callable[[], float] = time.perf_counter,
        projector: Projector | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.metrics = metrics or Metrics()
        self.speculator = Speculator(scheduler) if speculates else None
        self._runner = scheduler.sequences.runner
        self._batcher = Batcher(scheduler, self.speculator)
        self._image_encoder = ImageEncoder(projector, scheduler.budget, clock) if projector else None
        self._in_flight: list[Batch] = []  # the oldest first
        self._clock = clock
        self._step_start = 0.0

    def step(self) -> bool:
        """Do one step's work, and return whether there is more to do."""
        try:
            batch = self._schedule()
            if batch:
                self._run(batch)
                if len(self._in_flight) > 1:
                    self._commit_oldest()
                self._sample(batch)
                if not self._runner.is_async:
                    self._commit_oldest()
        except Exception as error:
            if not self._in_flight:
                raise
            self._abandon_steps(error)
        return bool(self.scheduler.running or self.scheduler.waiting)

    def fail_all(self, error: BaseException) -> None:
        """Fail every job, whether it is running or waiting."""
        self._in_flight.clear()
        self.scheduler.fail_all(error)

    def close(self, error: BaseException) -> None:
        """Stop for good. Jobs that haven't ended fail with this error."""
        try:
            while self._in_flight:  # A cache may be saved only once its steps are known to have succeeded.
                self._commit_oldest()
        except Exception as step_error:
            self._abandon_steps(step_error)
        finally:
            self.scheduler.close(error)

    def _schedule(self) -> Batch | None:
        if self._in_flight:
            if batch := self._batcher.batch_after(self._in_flight[0]):
                return batch
            self._commit_oldest()
        self.scheduler.update()
        self._finish_jobs_with_no_work()
        if self._image_encoder:
            self.metrics.prompt_seconds += self._image_encoder.advance(self.scheduler.running)
        self._step_start = self._clock()
        return self._batcher.next_batch()

    def _finish_jobs_with_no_work(self) -> None:
        """An embedding, or a request for no tokens, is over once its prompt has been prefilled."""
        for job in self.scheduler.running:
            if len(job.tokens) >= job.max_length and job.status is Status.RUNNING and not job.prefill_left:
                job.finish("length")

    def _run(self, batch: Batch) -> None:
        self._in_flight.append(batch)
        works = batch.works
        for work, output in zip(works, self._runner.forward([work.segment for work in works]), strict=True):
            work.output = output
        self.metrics.steps += 1
        self.metrics.sequences_in_steps += len(works)
        if self.speculator and batch.draft_plan:
            on_host = self.speculator.read([work.drafts for work in batch.decodes])
            for work, drafts in zip(batch.decodes, on_host, strict=True):
                work.drafts = drafts

    def _sample(self, batch: Batch) -> None:
        """The CPU draws each token only when the one before it has been accepted. A GPU draws them all now."""
        works = [work for work in batch.decodes if work.job.status is Status.RUNNING]
        if not self._runner.is_async:
            for work in works:
                job = work.job
                assert job.decoder and work.output.logits is not None
                work.draws = job.decoder.draws(work.output.logits, job.tokens, cast(Sequence[int], work.drafts))
            return
        pending = list(map(_pending_draws, works))
        draws = iter(draw_together(list(itertools.chain.from_iterable(pending))))
        for work, own in zip(works, pending, strict=True):
            work.draws = list(itertools.islice(draws, len(own)))
        mx.async_eval([work.draws for work in works])

    def _commit_oldest(self) -> None:
        batch = self._in_flight[0]
        is_last_in_flight = len(self._in_flight) == 1
        if self._runner.is_async:
            mx.eval([work.draws for work in batch.decodes])
            if is_last_in_flight:
                self._runner.wait()

        for work in batch.works:
            if draft := work.job.state.draft:
                draft.take_in(work.start, work.output)
        for work in batch.prefills:
            self._commit_prefill(work)
        for work in batch.decodes:
            if work.job.status is Status.RUNNING:
                self._commit_decode(work, batch)
        if self.speculator and is_last_in_flight:
            for work in batch.works:
                if not work.job.reply.error:
                    self.speculator.follow(work.job, self._batcher.latest_chunk)
        self._in_flight.pop(0)
        self._record_time(batch)

    def _commit_prefill(self, work: Work) -> None:
        """This may wait for the GPU again, so any error but the job's own is the whole step's."""
        job = work.job
        self.metrics.prompt_tokens += len(work.segment.tokens)
        checkpoint_if_due(job)
        job.note_progress(work.start + len(work.segment.tokens))
        if job.observer and not job.has_generated:
            try:
                job.observer.observe(work.start, work.output)
            except KopitiamError as error:
                job.fail(error)

    def _commit_decode(self, work: Work, batch: Batch) -> None:
        job = work.job
        assert job.decoder
        if not job.has_generated:  # This step has run the prompt's last token.
            job.note_progress(job.prompt_length)
            self.metrics.prompt_tokens += 1
            self.metrics.cached_tokens += job.reply.usage.cached_tokens
        try:
            self._accept_tokens(work, are_guesses=bool(batch.draft_plan and batch.draft_plan.source is Source.MODEL))
        except Exception as error:  # Its logits aren't finite, or its grammar has failed.
            job.fail(error)
            return
        if len(work.drafts):
            job.state.truncate(min(len(job.tokens) - 1, job.state.length))
        elif job.draft_history:
            job.draft_history.note_step_without_drafts()
        self.metrics.longest_sequence = max(self.metrics.longest_sequence, len(job.tokens))
        if job.decoder.has_stopped:
            job.finish("stop")
        elif len(job.tokens) >= job.max_length:
            job.finish("length")

    def _accept_tokens(self, work: Work, are_guesses: bool) -> None:
        """A draft is accepted if it is the token that was drawn in its place, so speculation changes no reply."""
        job = work.job
        decoder = job.decoder
        assert decoder
        drafts = cast(Sequence[int], work.drafts)
        if drafts:
            job.reply.usage.drafted += len(drafts)
            self.metrics.drafted_tokens += len(drafts)
            self.metrics.draft_checks += 1
        for position, draw in enumerate(work.draws):
            token = decoder.accept(draw)
            job.add_token(token)
            self.metrics.generated_tokens += 1
            if position == len(drafts):
                return
            is_accepted = token == drafts[position]
            if are_guesses and job.draft_history:
                job.draft_history.model_rate.add(is_accepted)
            if not is_accepted:
                return
            work.accepted += 1
            job.reply.usage.accepted += 1
            self.metrics.accepted_by_position[position] += 1
            if decoder.has_stopped or decoder.invalidates_drafts:
                return

    def _record_time(self, batch: Batch) -> None:
        """A step's time runs from its scheduling, or from the commit of a step that it overlapped, to its commit."""
        now = self._clock()
        seconds = now - self._step_start
        self._step_start = now
        self._batcher.pacer.record(seconds, batch.has_long_prefill, had_decoding=bool(batch.decodes))
        self.metrics.generation_seconds += seconds * len(batch.decodes)
        if batch.prefills:
            self.metrics.prompt_seconds += seconds
        elif self.speculator:
            drafted = sum(len(work.drafts) for work in batch.decodes)
            outcome = StepOutcome(seconds, drafted, accepted=sum(work.accepted for work in batch.decodes))
            self.speculator.record([work.job for work in batch.decodes], batch.draft_plan, outcome)

    def _abandon_steps(self, error: Exception) -> None:
        """A GPU reports an error only once, and what it wrote is garbage. So nothing in flight is looked at again."""
        touched = [work.job for batch in self._in_flight for work in batch.works]
        self._in_flight.clear()
        if self._runner.is_async:
            try:
                mx.synchronize()  # A step that followed the failed one may fail too, and not in a later step's wait.
            except Exception as later_error:
                error.add_note(f"The step after it failed too: {later_error}")
        self.scheduler.recover(touched, None if isinstance(error, DrafterError) else error)


def _pending_draws(work: Work) -> list[PendingDraw]:
    job = work.job
    assert job.decoder and work.output.logits is not None
    try:
        return job.decoder.pending_draws(work.output.logits, job.tokens, cast(Sequence[int], work.drafts))
    except Exception as error:  # Nothing waits for the GPU here, so this is the job's own grammar.
        job.fail(error)
        return []
