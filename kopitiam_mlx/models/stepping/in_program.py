"""Sequences on the CPU's program. Each has its own memory, and a step takes any mix of them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backends.cpu.linear import MAX_TOKENS
from ...backends.cpu.lowering import Advance, LoweredModel
from ...backends.cpu.lowering.state import SequenceState
from .base import Output, Stepper

LONGEST_DRAFT = 32  # tokens that a window can go back by without a mark


class ProgramSequence:
    def __init__(self, state: SequenceState, ids: list[int], is_long: bool = False) -> None:
        self.state, self.ids, self.is_long, self.prompt_length = state, ids, is_long, 0
        self.mark, self.nearest = state.mark, state.nearest

    @property
    def length(self) -> int:
        return self.state.length

    @property
    def marks(self) -> dict[int, Any]:
        return self.state.marks

    def go_back_to(self, length: int) -> None:
        self.state.go_back_to(length)
        del self.ids[length:]

    def saved(self, length: int, room: int) -> "ProgramSequence":
        return ProgramSequence(self.state.saved(length, room), self.ids[:length], self.is_long)

    def make_room(self, room: int, prompt_length: int) -> None:
        self.state.make_room(room)
        self.prompt_length = prompt_length

    def rest(self) -> None: ...


class ProgramStepper(Stepper[ProgramSequence]):  # type: ignore[type-var]
    chunk = MAX_TOKENS

    def __init__(self, lowered: LoweredModel, short_range: int | None) -> None:
        self._lowered, self._short_range = lowered, short_range
        self._empty = lowered.new_state(LONGEST_DRAFT)

    def new_sequence(self) -> ProgramSequence:
        return ProgramSequence(self._lowered.new_state(LONGEST_DRAFT), [])

    def sequence_bytes(self, room: int) -> int:
        return self._empty.bytes_for(room)

    def mark_bytes(self, length: int) -> int:
        return self._empty.bytes_for(length, overwritten=True)

    def read(self, pieces: Sequence[tuple[ProgramSequence, Sequence[int]]], output: Output | None = None) -> list[Any]:
        rows = self._lowered.rows([self._next(sequence, ids, len(ids) * bool(output)) for sequence, ids in pieces])
        if not output:
            return []
        rows = (self._lowered.head if output == "logits" else self._lowered.final_norm).apply(rows)
        return np.split(rows, list(itertools.accumulate(len(ids) for _, ids in pieces[:-1])))

    def advance(self, pieces: Sequence[tuple[ProgramSequence, Any]], spare_bytes: int = 0) -> list[Any]:
        return self._lowered.step([self._next(sequence, ids, len(ids)) for sequence, ids in pieces])

    def _next(self, sequence: ProgramSequence, ids: Sequence[int], wanted: int) -> Advance:
        sequence.ids += ids
        is_long = bool(self._short_range and max(len(sequence.ids), sequence.prompt_length) > self._short_range)
        if is_long != sequence.is_long:  # Every key depends on LongRoPE's factors.
            sequence.state.go_back_to(0)
            ids, sequence.is_long = sequence.ids, is_long
        return Advance(sequence.state, ids, wanted, is_long)
