"""A traced model as programs of the CPU's kernels."""

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....errors import InputError
from ....graph.fusing import fused
from ....graph.nodes import Graph, Node, ancestors
from ....graph.rewriting import as_float32_maps, body_outputs, rewritten
from ....runner.interface import MAX_TWO_WAY_TOKENS
from ...base import check_ids
from ..linear import PanelMatrix
from ..rows import chunks
from ..runtime.programs import lock
from .body import Body, Run
from .section import Mode, Section


class BodyResult(NamedTuple):
    """What the body gives for one run of tokens."""

    rows: np.ndarray  # what the head takes, for each token whose output is wanted
    recurrent_inputs: list[np.ndarray]  # parts of `[tokens, width]`, if the run asked for them


class LoweredModel:
    """A model's graph as a *body*, which every token needs, and a *head*, which turns the body's result into logits.

    The body hands over one flat row for each token, so the head can run on any choice of the tokens.
    """

    def __init__(self, graph: Graph, cache_dtype: str, hidden_layers: Sequence[int] = ()) -> None:
        nodes = ancestors([graph.logits])
        tables = [node.setting for node in nodes if node.operation == "lookup"]
        self.vocabulary = min((table.rows for table in tables), default=sys.maxsize)  # Later layers alone have none.
        outputs = [graph.logits, *(graph.layer_outputs[layer] for layer in hidden_layers)]
        outputs = fused(rewritten(outputs, as_float32_maps))
        handed_over = body_outputs(outputs)
        self.body = Body(_as_one_row(handed_over), _any_matrix(nodes).layout.isa, cache_dtype)
        self._logits, *self._chosen_layers = _from_one_row(outputs, handed_over)
        self.head = Section(self._logits)

    @functools.cached_property
    def hidden(self) -> Section:
        """From the body's row to the final hidden states."""
        return Section(Graph(self._logits).final_hidden)

    @functools.cached_property
    def layers(self) -> Section:
        """From the body's row to the chosen layers' hidden states, side by side."""
        return Section(_as_one_row(self._chosen_layers))

    @functools.cached_property
    def output(self) -> Section:
        """From final hidden states to logits."""
        (logits,) = _from_one_row([self._logits], [Graph(self._logits).final_hidden])
        return Section(logits)

    def compile_all(self, with_hidden: bool = False) -> None:
        """Compile every program that a step could need, so that no step waits for the compiler."""
        sections = [self.body, self.head]
        if with_hidden:
            sections += [self.hidden, self.output]
        if self._chosen_layers:
            sections.append(self.layers)
        with lock:
            for section in sections:
                for tile in range(1, section.largest_tile + 1):
                    section.program(Mode(tile, in_bulk=False))
                section.program(Mode(section.largest_tile, in_bulk=True))
            self.body.program(Mode(self.body.largest_tile, in_bulk=True, only_caches=True))

    def run_body(self, runs: Sequence[Run], rows_wanted: Sequence[int], in_bulk: bool) -> list[BodyResult]:
        """Advance sequences by runs of any lengths. Each result has the rows of its run's last `rows_wanted` tokens."""
        for run in runs:
            check_ids(run.ids, self.vocabulary)
        results = [BodyResult(np.empty((count, self.body.width), np.float32), []) for count in rows_wanted]
        for parts in _chunked(runs):
            has_wanted_rows = any(len(runs[number].ids) - span.stop < rows_wanted[number] for number, span in parts)
            only_caches = in_bulk and not has_wanted_rows
            with lock:
                rows = self.body.advance([runs[number].part(span) for number, span in parts], in_bulk, only_caches)
                first_row = 0
                for number, span in parts:
                    own_rows = slice(first_row, first_row + span.stop - span.start)
                    first_row = own_rows.stop
                    tokens_after = len(runs[number].ids) - span.stop
                    _keep_wanted(rows[own_rows], tokens_after, results[number].rows)
                    if runs[number].keeps_recurrent_inputs:
                        results[number].recurrent_inputs.append(self.body.recurrent_inputs[own_rows].copy())
        return results


def _any_matrix(nodes: Sequence[Node]) -> PanelMatrix:
    node = next(node for node in nodes if node.operation in ("lookup", "product", "block", "experts"))
    if isinstance(node.setting, PanelMatrix):
        return node.setting
    matrices, _ = node.setting
    return matrices[0]


def _keep_wanted(rows: np.ndarray, tokens_after: int, wanted: np.ndarray) -> None:
    """Copy those of a chunk's rows that are among its run's last `len(wanted)`. `tokens_after` follow the chunk."""
    stop = len(wanted) - tokens_after
    count = min(stop, len(rows))
    if count > 0:
        wanted[stop - count : stop] = rows[-count:]


class _RunSpan(NamedTuple):
    run: int  # its index in the batch
    span: slice  # of its tokens


def _chunked(runs: Sequence[Run]) -> Iterator[list[_RunSpan]]:
    """The runs' tokens, in chunks that the body's scratch memory can hold. A two-way run is never cut."""
    whole_runs: list[_RunSpan] = []
    for number, run in enumerate(runs):
        if not run.two_way:
            continue
        length = len(run.ids)
        if length > MAX_TWO_WAY_TOKENS:
            raise InputError(f"the CPU's two-way attention takes at most {MAX_TWO_WAY_TOKENS} tokens, not {length}")
        if sum(part.span.stop for part in whole_runs) + length > MAX_TWO_WAY_TOKENS:
            yield whole_runs
            whole_runs = []
        whole_runs.append(_RunSpan(number, slice(0, length)))
    if whole_runs:
        yield whole_runs

    lengths = [0 if run.two_way else len(run.ids) for run in runs]
    starts = [0, *itertools.accumulate(lengths)]
    for chunk in chunks(starts[-1]):
        parts = []
        for number, length in enumerate(lengths):
            start = max(chunk.start - starts[number], 0)
            stop = min(chunk.stop - starts[number], length)
            if start < stop:
                parts.append(_RunSpan(number, slice(start, stop)))
        yield parts


def _as_one_row(nodes: Sequence[Node]) -> Node:
    """A node that has these nodes' values side by side."""
    shapes = [(math.prod(node.shape),) for node in nodes]
    flat = tuple(Node("reshape", (node,), shape, shape) for node, shape in zip(nodes, shapes, strict=True))
    return Node("concatenate", flat, (sum(size for (size,) in shapes),), 0)


def _from_one_row(outputs: Sequence[Node], given: Sequence[Node]) -> list[Node]:
    """The outputs, in a graph whose `input` is the `given` nodes side by side."""
    row = Node("input", (), _as_one_row(given).shape)
    new: dict[Node, Node] = {}
    start = 0
    for node in given:
        size = math.prod(node.shape)
        part = Node("slice", (row,), (size,), (slice(start, start + size),))
        new[node] = Node("reshape", (part,), node.shape, node.shape)
        start += size
    for node in ancestors(outputs, given):
        if node not in new:
            new[node] = replace(node, inputs=tuple(new[source] for source in node.inputs))
    return [new[output] for output in outputs]
