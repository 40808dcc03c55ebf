"""Turning running jobs' images into rows, a slice at a time between the loop's steps."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ...runner.encoder import Sliced
from ...vision.interface import CheckedImage, Projector
from ..budget import Budget
from ..job import Job, Status
from .pixels import decode_in_turn

_DECODING_WAIT_SECONDS = 0.002  # The loop waits this long at a time for pixels, if it has nothing else to do.


class _Rows(NamedTuple):
    values: np.ndarray
    is_kept: bool  # once no job needs them


class _Task(NamedTuple):
    digest: bytes
    is_kept: bool
    slices: Sliced[np.ndarray]


class ImageEncoder:
    """Gives each job the rows of its next image. An image within a job's cached prefix is never asked for.

    The latest rows are kept, for a prompt that has the same image after another text, or a job that was preempted.
    """

    def __init__(self, projector: Projector, budget: Budget, clock: Callable[[], float]) -> None:
        self._projector = projector
        self._budget = budget
        self._clock = clock
        self._rows: dict[bytes, _Rows] = {}  # by digest, the least recently used first
        self._task: _Task | None = None
        self._next_turn = 0.0
        self._others_have_work = False
        self._decoding_thread = ThreadPoolExecutor(1, "kopitiam-images")

    def advance(self, running: Sequence[Job]) -> float:
        """Do a slice of work if one is due, and return the seconds that it took. Other jobs then get as long."""
        if not self._budget.image_bytes:  # No job has had an image.
            return 0.0
        wanted = {job: image for job in running if job.status is Status.RUNNING and (image := job.next_image)}
        digests = {image.digest for image in wanted.values()}
        if self._task and self._task.digest not in digests:
            self._task = None
        seconds = 0.0
        if unserved := [job for job, image in wanted.items() if image.digest not in self._rows]:
            self._others_have_work = len(unserved) < len(running)
            if not self._others_have_work or self._clock() >= self._next_turn:
                seconds = self._run_slice(unserved, digests)
        for job in running:
            job.image_rows = self._used(wanted[job].digest) if job in wanted else None
        for job in wanted:
            job.note_progress(job.state.length)
        self._drop_unwanted(digests)
        return seconds

    def _run_slice(self, unserved: list[Job], wanted: Collection[bytes]) -> float:
        start = self._clock()
        if self._task is None:
            if self._drop_unwanted(wanted) > self._budget.image_rows_limit:
                return 0.0  # Other jobs are about to take in their rows.
            job = unserved[0]
            assert job.next_image
            self._task = _Task(job.next_image.digest, job.sharing.is_stored, self._encoding(job, job.next_image))
        task = self._task
        try:
            next(task.slices)
        except StopIteration as end:
            self._task = None
            self._rows[task.digest] = _Rows(end.value, task.is_kept)
        except Exception as error:
            self._task = None
            for job in unserved:
                if job.next_image and job.next_image.digest == task.digest:
                    job.fail(error)
        seconds = self._clock() - start
        self._next_turn = start + 2 * seconds
        return seconds

    def _encoding(self, job: Job, image: CheckedImage) -> Sliced[np.ndarray]:
        assert job.images
        tiles = job.images.decoded.pop(image.digest, None)
        if tiles is None:
            decoding = self._decoding_thread.submit(decode_in_turn, self._projector, image)
            while not decoding.done():
                yield
                with contextlib.suppress(TimeoutError):
                    decoding.result(0 if self._others_have_work else _DECODING_WAIT_SECONDS)
            tiles = decoding.result()
        return (yield from self._projector.encode(tiles))

    def _used(self, digest: bytes) -> np.ndarray | None:
        rows = self._rows.pop(digest, None)
        if rows is None:
            return None
        self._rows[digest] = rows
        return rows.values

    def _drop_unwanted(self, wanted: Collection[bytes]) -> int:
        """Come as near to the limit as the wanted rows allow, and return the bytes that are left."""
        nbytes = sum(rows.values.nbytes for rows in self._rows.values())
        for digest, rows in list(self._rows.items()):
            if digest not in wanted and (nbytes > self._budget.image_rows_limit or not rows.is_kept):
                del self._rows[digest]
                nbytes -= rows.values.nbytes
        return nbytes
