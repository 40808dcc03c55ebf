"""Where a prompt's image rows are, and what follows from that: its cache keys, its positions and its chunks."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...chat.images import IMAGE_MARK
from ...chat.templates import Prompt
from ...graph.nodes import TwoWay
from ...runner.interface import Segment
from ...vision.interface import CheckedImage, Grid, Tiles

_SIGN_BIT = np.iinfo(np.int64).min
_IMAGE_ROW = -1  # Any negative id stands for a row in a segment.


class ImageRun(NamedTuple):
    """One of an image's grids, as neighbouring tokens of a prompt."""

    start: int
    grid: Grid
    image: CheckedImage
    first_row: int  # among the image's rows

    @property
    def stop(self) -> int:
        return self.start + self.grid.size


class LaidOut(NamedTuple):
    """A rendered prompt in which each image is its marker tokens. Each run's `start` is an offset into that text."""

    prompt: Prompt
    runs: list[ImageRun]


def laid_out(rendered: Prompt, images: Sequence[CheckedImage]) -> LaidOut:
    """Put each image's layout in place of its mark."""
    text = ""
    runs = []
    mark_ends = [0]
    shifts = [0]  # how far the text after each mark has moved
    for mark in IMAGE_MARK.finditer(rendered.text):
        image = images[int(mark[1])]
        text += rendered.text[mark_ends[-1] : mark.start()]
        first_row = 0
        for part in image.layout:
            if isinstance(part, str):
                text += part
            else:
                runs.append(ImageRun(len(text), part, image, first_row))
                first_row += part.size
        mark_ends.append(mark.end())
        shifts.append(len(text) - mark.end())
    text += rendered.text[mark_ends[-1] :]

    def moved(offsets: Sequence[int]) -> list[int]:
        return [offset + shifts[bisect.bisect_right(mark_ends, offset) - 1] for offset in offsets]

    prompt = rendered._replace(text=text, quoted=moved(rendered.quoted), boundaries=moved(rendered.boundaries))
    return LaidOut(prompt, runs)


def outside_images(keys: np.ndarray, length: int) -> int:
    """The greatest length, up to this one, that doesn't end inside a run of image rows."""
    while 0 < length < len(keys) and keys[length] < 0 and keys[length - 1] < 0:
        length -= 1
    return length


@dataclass
class PromptImages:
    """The images of one prompt. The jobs of a request share it."""

    runs: Sequence[ImageRun]
    two_way: TwoWay
    has_mrope: bool
    encoding_bytes: int  # the projector's weights, and the most that encoding any one of them takes besides
    decoded: dict[bytes, Tiles] = field(default_factory=dict)  # by digest: pixels that are still at hand

    @property
    def two_way_tokens(self) -> int:
        """The most tokens that must be in one step together."""
        return max(run.grid.size for run in self.runs) if self.two_way else 0

    def write_keys(self, prompt: np.ndarray) -> None:
        """Turn a prompt's ids into its keys in the prefix cache. A run's are negative, and spell out its digest."""
        for run in self.runs:
            words = np.frombuffer(run.image.digest, "<i8") | _SIGN_BIT
            prompt[run.start : run.stop] = np.resize(words, run.grid.size)

    def next_image(self, length: int) -> CheckedImage | None:
        """The first image that has rows from this length on."""
        if length >= self.runs[-1].stop:
            return None
        return next(run.image for run in self.runs if run.stop > length)

    def position_at(self, length: int) -> int:
        """The position of the token that follows this many. With M-RoPE, a run advances it by its longer side."""
        if not self.has_mrope:
            return length
        position = length
        for run in self.runs:
            if run.stop <= length:
                position -= run.grid.size - max(run.grid)
            elif run.start < length:
                position -= length - run.start
        return position

    def chunk_stop(self, start: int, stop: int) -> int:
        """Where a chunk of prefill must stop instead. It has one image at most, and a two-way run whole and alone."""
        image = self.next_image(start)
        for run in self._runs_within(start, stop):
            if self.two_way and run.start == start:
                return run.stop
            if self.two_way or run.image is not image:
                return run.start
        return stop

    def with_rows(self, text: Segment, start: int, rows: np.ndarray | None) -> Segment:
        """The segment for a chunk, from the one that it would be without images. `rows` are its image's."""
        count = len(text.tokens)
        runs = self._runs_within(start, start + count)
        first_position = self.position_at(start)
        if not runs:
            return replace(text, positions=range(first_position, first_position + count))
        assert rows is not None
        tokens = np.array(text.tokens)
        cells = np.zeros((count, 2), np.int64)
        row_numbers = []
        for run in runs:
            inside = np.arange(max(run.start, start), min(run.stop, start + count))
            tokens[inside - start] = _IMAGE_ROW
            cells[inside - start] = np.column_stack(np.divmod(inside - run.start, run.grid.width))
            row_numbers.append(run.first_row + inside - run.start)
        return replace(
            text,
            tokens=tokens.tolist(),
            positions=list(map(self.position_at, range(start, start + count))),
            image_rows=rows[np.concatenate(row_numbers)],
            cells=cells if self.has_mrope else None,
            two_way=self.two_way,
        )

    def _runs_within(self, start: int, stop: int) -> list[ImageRun]:
        return [run for run in self.runs if run.start < stop and run.stop > start]
