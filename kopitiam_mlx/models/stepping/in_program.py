"""Sequences on the CPU's program. Each has its own memory, and a step takes any mix of them."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ...backends.cpu.linear import MAX_TOKENS
from ...backends.cpu.lowering import Advance, LoweredModel
from ...backends.cpu.lowering.state import SequenceState
from .base import LONGEST_DRAFT, Output, Stepper


class ProgramSequence:
    carried: Any = None

    def __init__(self, state: SequenceState, ids: list[int], is_long: bool = False) -> None:
        self.state, self.ids, self.is_long, self.prompt_length = state, ids, is_long, 0
        self.mark, self.nearest = state.mark, state.nearest

    @property
    def length(self) -> int:
        return self.state.length

    @property
    def marks(self) -> Collection[int]:
        return self.state.marks

    def keep_marks(self, lengths: Collection[int]) -> None:
        self.state.marks = {at: mark for at, mark in self.state.marks.items() if at in lengths}

    def go_back_to(self, length: int) -> None:
        self.state.go_back_to(length)
        del self.ids[length:]

    def saved(self, length: int, room: int) -> "ProgramSequence":
        return ProgramSequence(self.state.saved(length, room), self.ids[:length], self.is_long)

    def make_room(self, room: int, prompt_length: int) -> None:
        self.state.make_room(room)
        self.prompt_length = prompt_length

    def rest(self) -> None: ...


class ProgramStepper(Stepper[ProgramSequence]):
    chunk = MAX_TOKENS

    def __init__(self, model: Any, lowered: LoweredModel) -> None:
        super().__init__(model)
        self._lowered, self._empty = lowered, lowered.new_state(LONGEST_DRAFT)
        self.rewinds_drafts = not lowered.body.memories

    def prepare(self, with_hidden: bool = False) -> None:
        self._lowered.prepare(with_hidden)

    def new_sequence(self) -> ProgramSequence:
        return ProgramSequence(self._lowered.new_state(LONGEST_DRAFT), [])

    def sequence_bytes(self, room: int) -> int:
        return self._empty.bytes_for(room)

    def mark_bytes(self, length: int) -> int:
        return self._empty.bytes_for(length, overwritten=True)

    def read(self, pieces: Sequence[tuple[ProgramSequence, Sequence[int]]], output: Output | None = None) -> list[Any]:
        rows = self._lowered.rows(
            [self._next(sequence, ids, len(ids) * bool(output)) for sequence, ids in pieces], True
        )
        if not output:
            return []
        rows = (self._lowered.head if output == "logits" else self._lowered.final_norm).apply(rows, True)
        return _parted(rows, [len(ids) for _, ids in pieces])

    def advance(
        self, pieces: Sequence[tuple[ProgramSequence, Any, int]], spare_bytes: int = 0, hidden: Any = None
    ) -> list[Any]:
        if hidden is None:
            return self._lowered.step([self._next(*piece) for piece in pieces])
        rows = self._lowered.rows([self._next(sequence, ids, len(ids)) for sequence, ids, _ in pieces], False)
        hidden += _parted(self._lowered.final_norm.apply(rows), [len(ids) for _, ids, _ in pieces])
        wanted = [own[-count:] for own, (*_, count) in zip(hidden, pieces, strict=True)]
        return _parted(self._lowered.output.apply(np.concatenate(wanted)), list(map(len, wanted)))

    def output(self, alone: bool = False) -> Callable[[Any], Any]:
        return self._lowered.output.apply

    def _next(self, sequence: ProgramSequence, ids: Sequence[int], wanted: int) -> Advance:
        sequence.ids.extend(ids)
        is_long = bool(self.short_range and max(len(sequence.ids), sequence.prompt_length) > self.short_range)
        if is_long != sequence.is_long:  # Every key depends on LongRoPE's factors.
            sequence.state.go_back_to(0)
            ids, sequence.is_long = sequence.ids, is_long
        return Advance(sequence.state, ids, wanted, is_long, sequence.carried)


def _parted(rows: np.ndarray, counts: list[int]) -> list[np.ndarray]:
    return np.split(rows, list(itertools.accumulate(counts[:-1])))
