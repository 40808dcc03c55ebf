"""The CPU's layout of a matrix: panels of interleaved rows, so that a vector's lane is an output row.

A panel is a run of records. A record holds some *steps* of 32 columns for each of the panel's rows: first the scales
and minimums, then each step's codes, split into planes of 1, 2, 4 or 8 bits.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ...formats.bits import each_byte, in_words
from ...formats.form import Coded, Dense, Form, Parts
from ...formats.matrix import QuantizedMatrix
from .instruction_sets import InstructionSet
from .programs import aligned_zeros

STEP = 32  # columns in a step, and rows in a task


def whole_steps(count: int) -> int:
    return -(-count // STEP)


@dataclass(frozen=True)
class Layout:
    form: Form
    isa: InstructionSet

    @property
    def steps(self) -> int:
        """Steps in a record."""
        return whole_steps(self.form.block) if isinstance(self.form, Coded) else 1

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The lowest bit and the width of each plane. For one step, a plane of width `w` takes `w` words a row."""
        widths = [width for width in (8, 4, 2, 1) if self.form.bits & width]
        return [(sum(widths[:index]), width) for index, width in enumerate(widths)]

    @functools.cached_property
    def record(self) -> np.dtype:
        form, rows = self.form, self.isa.panel_rows
        if isinstance(form, Dense):
            return np.dtype([("codes", f"u{form.bits // 8}", (STEP, rows))])
        side = [(name, dtype, (self.steps * STEP // span, rows)) for name, (dtype, span) in form.side_fields.items()]
        return np.dtype([*side, ("codes", np.uint32, (self.steps, form.bits, rows))])

    def offset(self, field: str) -> int:
        assert self.record.fields
        return self.record.fields[field][1]


def pack(matrix: QuantizedMatrix, layout: Layout) -> np.ndarray:
    """Records `[panels, records in a panel]`, padded with zeros to whole steps in both directions."""
    rows, columns = (whole_steps(size) * STEP for size in matrix.shape)
    panel_rows = layout.isa.panel_rows
    records = aligned_zeros((rows // panel_rows, columns // STEP // layout.steps), layout.record)

    def interleave(target: np.ndarray, values: np.ndarray) -> None:
        """target: `[panels, ..., panel_rows]`; values: a row for each row of weights."""
        missing = [(0, len(target) * panel_rows - len(values)), (0, target[0, ..., 0].size - values.shape[1])]
        if missing != [(0, 0), (0, 0)]:
            values = np.pad(values, missing)
        target[:] = np.moveaxis(values.view(target.dtype).reshape(-1, panel_rows, *target.shape[1:-1]), 1, -1)

    def store(first_row: int, parts: Parts) -> None:
        slab = records[first_row // panel_rows : -(-(first_row + len(parts.codes)) // panel_rows)]
        if isinstance(layout.form, Dense):
            interleave(slab["codes"], parts.codes)
            return
        for name in layout.form.side_fields:
            interleave(slab[name], getattr(parts, name))
        for low, width in layout.planes:
            plane = _plane(parts.codes, low, width, whole=width == layout.form.bits)
            interleave(slab["codes"][:, :, :, low : low + width], plane)

    matrix.unpack_slabs(store, row_multiple=STEP)
    return records


def _plane(codes: np.ndarray, low: int, width: int, whole: bool) -> np.ndarray:
    """Some bits of each code, with neighbouring quads folded into one word: the first in each byte's lowest bits."""
    words = in_words(codes)
    if not whole:
        words = words >> low
        words &= each_byte(2**width - 1, words)
    while width < 8:
        pairs = words.view(np.uint64)
        folded = pairs >> 32 - width
        folded |= pairs
        words, width = folded.astype(np.uint32), 2 * width
    return words.view(np.uint32).reshape(len(codes), -1)
