"""Lowering a graph onto the CPU's kernels, as a program for each tile size. The number of tokens is only a count."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....graph.interpreter import OPERATIONS
from ....graph.nodes import RECURRENT, VIEWS, Map, Node, UnlowerableError, ancestors
from ....support.arithmetic import round_up
from ..experts import Router
from ..kernels import maps
from ..linear import PADDED, PanelMatrix, best_tile, block_waves, product_waves, tile_counts
from ..panels import STEP
from ..rows import chunks
from ..runtime.programs import Counts, KernelCall, Program, Wave, lock
from .views import Buffer, View, allocate

ACROSS_TOKENS = ("product", "block", "experts", "attention", *RECURRENT)  # These have waves of their own.


class Mode(NamedTuple):
    """There is a program for each."""

    tile: int
    in_bulk: bool  # whether it has the kernels for a prompt's many tokens, which round differently


MakeWaves = Callable[[Mode], list[Wave]]  # called once the memory is allocated


class Section:
    """One graph. A method lowers each operation of its name, and returns the view of its result.

    The program goes in rounds: first all that can be done to each token's row alone, then all that spans tokens.
    """

    def __init__(self, output: Node) -> None:
        self.matrices: list[PanelMatrix] = []
        self._views: dict[Node, View] = {}
        self._buffers: dict[Buffer, None] = {}
        self._work: list[MakeWaves] = []
        self._round = 0
        self._programs: dict[Mode, tuple[Program, list[Router]]] = {}
        self._routers: dict[tuple[int, int, int], Router] = {}
        for nodes in _rounds(output):
            self._lower_round(nodes)
        self._output = self.by_token(self._views[output])
        allocate(list(self._buffers))
        self.largest_tile = min((matrix.max_tile for matrix in self.matrices), default=1)

    def apply(self, rows: np.ndarray, in_bulk: bool = False) -> np.ndarray:
        """For a graph with an `input`: a result for each of any number of rows."""
        results = np.empty((len(rows), self._output.places.size), np.float32)
        for part in chunks(len(rows)):
            with lock:
                given = self._input.array()
                given[: len(rows[part]), : rows.shape[1]] = rows[part]
                results[part] = self.run(len(rows[part]), in_bulk)
        return results

    def program(self, mode: Mode) -> tuple[Program, list[Router]]:
        if mode not in self._programs:
            waves = _merged([wave for make in self._work for wave in make(mode)])
            self._programs[mode] = Program(waves), [r for r in self._routers.values() if r.tile == mode.tile]
        return self._programs[mode]

    def run(self, tokens: int, in_bulk: bool, counts: Counts | None = None) -> np.ndarray:
        """The result is scratch: hold the lock until it has been read."""
        tile = self.largest_tile if in_bulk else best_tile(tokens, self.largest_tile)
        program, routers = self.program(Mode(tile, in_bulk))
        every = tile_counts(tokens, tile) | dict(counts or {})
        for router in routers:
            every |= router.counts(tokens)
        program.run(every)
        return self._output.array()[:tokens, : self._output.places.size]

    def _lower_round(self, nodes: Sequence[Node]) -> None:
        self._products: dict[Node, list[tuple[PanelMatrix, View]]] = defaultdict(list)  # by their input
        self._spanning: list[MakeWaves] = []
        for node in nodes:
            inputs = [self._views[source] for source in node.inputs]
            lower = self._view if node.operation in VIEWS else getattr(self, node.operation)
            self._views[node] = lower(node, *inputs)
        for source, outputs in self._products.items():  # Products of one input encode it once.
            self._spanning.append(functools.partial(_products, self._matrix_input(self._views[source]), outputs))
        self._work += self._spanning
        self._round += 1

    # What the operations' methods are built from.

    def use(self, view: View, per_token: bool = False) -> View:
        view.buffer.rounds.add(self._round)
        view.buffer.per_token |= per_token
        self._buffers[view.buffer] = None
        return view

    def each_token(self, kernel: Any, spec: Hashable, views: Sequence[View], **arguments: Any) -> None:
        for view in views:
            self.use(view)

        def make(mode: Mode) -> list[Wave]:
            rows = [word for view in views for word in view.words()]
            return [Wave(PADDED, [KernelCall(kernel, spec, arguments | {"rows": rows})])]

        self._work.append(make)

    def across_tokens(self, make: MakeWaves) -> None:
        self._spanning.append(make)

    def copy(self, source: View, target: View) -> View:
        self.each_token(maps.run_map, _loops(Map(0), target, [source]), [target, source])
        return target

    def contiguous(self, view: View) -> View:
        return view if view.is_contiguous else self.copy(view, View.new(view.places.shape))

    def by_token(self, view: View) -> View:
        """Contiguous, and in a row of each token's own."""
        is_constant = view.buffer.rows is not None
        return self.use(self.copy(view, View.new(view.places.shape)) if is_constant else self.contiguous(view), True)

    def _matrix_input(self, view: View) -> View:
        if (size := view.places.size) % STEP == 0:
            return self.by_token(view)
        padded = View.new((round_up(size, STEP),))
        self.copy(view, View(padded.buffer, padded.places[:size].reshape(view.places.shape)))
        zeros = View.of_constant(np.zeros(-size % STEP))
        self.copy(zeros, View(padded.buffer, padded.places[size:]))
        return self.by_token(padded)

    def _result(self, node: Node) -> View:
        """Of a kernel that spans tokens."""
        return self.use(View.new(node.shape, padded_last=True), per_token=True)

    def _view(self, node: Node, source: View) -> View:
        places = OPERATIONS[node.operation](node.setting, source.places)
        if places.size and not np.may_share_memory(places, source.places):  # No strides can say this reshape.
            return self._view(node, self.contiguous(source))
        return View(source.buffer, places)

    # The operations.

    def input(self, node: Node) -> View:
        self._input = self.use(View.new(node.shape), per_token=True)
        return self._input

    def constant(self, node: Node) -> View:
        return View.of_constant(node.setting)

    def map(self, node: Node, *inputs: View) -> View:
        out = View.new(node.shape)
        self.each_token(maps.run_map, _loops(node.setting, out, inputs), [out, *inputs])
        return out

    def concatenate(self, node: Node, *parts: View) -> View:
        out = View.new(node.shape)
        cuts = np.cumsum([part.places.shape[node.setting] for part in parts[:-1]])
        for part, places in zip(parts, np.split(out.places, cuts, node.setting), strict=True):
            self.copy(part, View(out.buffer, places))
        return out

    def argsort(self, node: Node, x: View) -> View:
        shape = x.places.size // node.shape[-1], node.shape[-1]
        self.each_token(maps.argsort, shape, [out := View.new(node.shape), self.contiguous(x)])
        return out

    def take(self, node: Node, x: View, indices: View) -> View:
        views = [View.new(node.shape), self.contiguous(x), self.contiguous(indices)]
        self.each_token(maps.take, (indices.places.size // node.shape[-1], x.places.shape[-1], node.shape[-1]), views)
        return views[0]

    def product(self, node: Node, x: View) -> View:
        self._take_matrices([node.setting], x)
        self._products[node.inputs[0]].append((node.setting, out := self._result(node)))
        return out

    def block(self, node: Node, x: View) -> View:
        (matrices, activation), source, out = node.setting, self._matrix_input(x), self._result(node)
        self._take_matrices(matrices, x)
        self.across_tokens(
            lambda mode: block_waves(source.array(), mode.tile, matrices, activation, out.array(), mode.in_bulk)
        )
        return out

    def experts(self, node: Node, x: View, chosen: View) -> View:
        (stacks, activation), source, chosen = node.setting, self._matrix_input(x), self.by_token(chosen)
        self._take_matrices(stacks, x)
        out = self._result(node)

        def make(mode: Mode) -> list[Wave]:
            key = stacks[0].experts, chosen.places.size, mode.tile
            router = self._routers.get(key) or self._routers.setdefault(key, Router(*key))
            return router.waves(source.array(), chosen.array(), stacks, activation, out.words())

        self.across_tokens(make)
        return out

    def _take_matrices(self, matrices: Sequence[PanelMatrix], x: View) -> None:
        if x.places.size != matrices[0].columns:
            raise UnlowerableError(f"{matrices[0].source.name} on several rows of one token")
        self.matrices += matrices


def _rounds(output: Node) -> list[list[Node]]:
    """Each node as early as it can be, so that products of the same input meet."""
    earliest: dict[Node, int] = {}
    rounds = defaultdict(list)
    for node in ancestors([output]):
        earliest[node] = max((earliest[n] + (n.operation in ACROSS_TOKENS) for n in node.inputs), default=0)
        rounds[earliest[node]].append(node)
    return [rounds[number] for number in sorted(rounds)]


def _products(x: View, outputs: list[tuple[PanelMatrix, View]], mode: Mode) -> list[Wave]:
    matrices, outs = [matrix for matrix, _ in outputs], [out.array() for _, out in outputs]
    return product_waves(x.array(), mode.tile, matrices, outs, mode.in_bulk)


def _merged(waves: list[Wave]) -> list[Wave]:
    """Neighbouring waves with a task for each token need no barrier between them."""
    merged: list[Wave] = []
    for wave in waves:
        joins = wave.tasks == PADDED and bool(merged) and merged[-1].tasks == PADDED
        merged.append(Wave(PADDED, [*merged.pop().calls, *wave.calls]) if joins else wave)
    return merged


def _loops(setting: Map, out: View, inputs: Sequence[View]) -> maps.Loops:
    """Without dimensions of one, and ending with one that vectors can run along."""
    shape = inputs[0].places.shape
    result = View(out.buffer, np.broadcast_to(out.places, shape))
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    strides = [tuple(view.strides[axis] for axis in kept) for view in (result, *inputs)]
    sizes = tuple(shape[axis] for axis in kept)
    if not kept or any(own[-1] not in (0, 1) for own in strides):
        sizes, strides = (*sizes, 1), [(*own, 1) for own in strides]
    reduces = setting.reduction and setting.axis in kept
    setting = setting._replace(axis=kept.index(setting.axis)) if reduces else Map(setting.expression)
    return maps.Loops(setting, sizes, tuple(strides))
