"""A traced model as programs of the CPU's kernels."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....graph.fusing import body_and_head, from_node, fused
from ....graph.nodes import Node, ancestors
from ...base import check_ids
from ..rows import chunks
from ..runtime.programs import lock
from .body import Body, Run
from .section import Mode, Section
from .state import SequenceState


class Advance(NamedTuple):
    """What one sequence does in a step."""

    state: Any  # a `SequenceState`, or something else that has caches to lend
    ids: Sequence[int]
    wanted: int = 1  # the number of its last tokens whose logits are wanted
    is_long: bool = False  # for LongRoPE
    carried: Any = None  # for a draft layer, a row for each id


class LoweredModel:
    def __init__(self, logits: Node, cache_dtype: str) -> None:
        tables = [node.setting for node in ancestors([logits]) if node.operation == "lookup"]
        self.vocabulary = min(table.rows for table in tables)
        body, head = body_and_head(fused(logits))
        self.body, self.head = Body(body, tables[0].layout.isa, cache_dtype), Section(head)
        self._width = body.shape[0]  # of the row that the body hands to the head
        self._head_graph = head

    @functools.cached_property
    def _normed(self) -> Node:
        return [node for node in ancestors([self._head_graph]) if node.operation == "product"][-1].inputs[0]

    @functools.cached_property
    def final_norm(self) -> Section:
        """The head, up to what the output matrix takes."""
        return Section(self._normed)

    @functools.cached_property
    def output(self) -> Section:
        """The rest of the head."""
        return Section(from_node(self._head_graph, self._normed))

    def prepare(self, with_hidden: bool = False) -> None:
        """Compile now all that any step could need."""
        with lock:
            for section in (self.body, self.head, *((self.final_norm, self.output) if with_hidden else ())):
                for tile in range(1, section.largest_tile + 1):
                    section.program(Mode(tile, False))
                section.program(Mode(section.largest_tile, True))

    def new_state(self, longest_draft: int | None = None) -> SequenceState:
        return SequenceState(self.body.stores, self.body.memories, longest_draft)

    def step(self, advances: Sequence[Advance], in_bulk: bool = False) -> list[np.ndarray]:
        """Advance sequences of any lengths together. Returns each one's logits, `[wanted, vocabulary]`."""
        advances = [Advance(*advance) for advance in advances]
        logits = self.head.apply(self.rows(advances, in_bulk), in_bulk)
        ends = list(itertools.accumulate(min(advance.wanted, len(advance.ids)) for advance in advances))
        return [logits[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def rows(self, advances: Sequence[Advance], in_bulk: bool) -> np.ndarray:
        """The same without the head: what it takes for each wanted token, end to end."""
        ids = [np.asarray(advance.ids, np.int64) for advance in advances]
        for advance, own in zip(advances, ids, strict=True):
            check_ids(own, self.vocabulary)
            advance.state.reserve(len(own))
        rows, filled = np.empty((sum(min(a.wanted, len(a.ids)) for a in advances), self._width), np.float32), 0
        for pieces in _pieces(list(map(len, ids))):
            states = [advances[number].state for number, _ in pieces]
            runs = [
                Run(
                    ids[number][part],
                    state.length,
                    state.table,
                    state.seen_from,
                    advances[number].is_long,
                    state.real_until,
                    None if advances[number].carried is None else advances[number].carried[part],
                )
                for (number, part), state in zip(pieces, states, strict=True)
            ]
            with lock:
                results = self.body.advance(runs, in_bulk)
                for (number, part), state, run in zip(pieces, states, runs, strict=True):
                    state.advance(len(run.ids))
                    wanted = results[max(len(ids[number]) - advances[number].wanted - part.start, 0) : len(run.ids)]
                    rows[filled : filled + len(wanted)] = wanted
                    results, filled = results[len(run.ids) :], filled + len(wanted)
        return rows


def _pieces(lengths: list[int]) -> Iterator[list[tuple[int, slice]]]:
    """The sequences' tokens, end to end, in chunks. Each piece of one is its sequence's number and its tokens."""
    starts = [0, *itertools.accumulate(lengths)]
    for chunk in chunks(starts[-1]):
        spans = (
            (max(chunk.start - start, 0), min(chunk.stop - start, n)) for start, n in zip(starts, lengths, strict=False)
        )
        yield [(number, slice(low, high)) for number, (low, high) in enumerate(spans) if low < high]
