"""Lowering a graph onto the CPU's kernels, as a program for each tile size. The number of tokens is only a count."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ....graph.interpreter import OPERATIONS
from ....graph.nodes import RECURRENT, VIEWS, Map, Node, UnlowerableError, ancestors
from ....graph.rewriting import cache_sources
from ....jit.compiler import Kernel
from ....support.arithmetic import round_up
from ..experts import ExpertDispatch
from ..kernels import heads, maps
from ..linear import PADDED_TOKENS, PanelMatrix, best_tile, block_waves, product_waves, tile_counts
from ..panels import STRIP
from ..rows import chunks
from ..runtime.programs import Argument, Counts, KernelCall, Program, Wave, lock
from .views import Buffer, View, allocate

ACROSS_TOKENS = ("product", "block", "experts", "attention", "previous", *RECURRENT)  # These have their own waves.


class Mode(NamedTuple):
    """Which kernels a program uses. A section has a program for each mode."""

    tile: int
    in_bulk: bool  # whether it has the kernels for a prompt's many tokens, which round differently
    only_caches: bool = False  # whether it leaves out all that no cache needs, and so has no result


class ModeProgram(NamedTuple):
    """A section's program for one mode."""

    program: Program
    dispatches: list[ExpertDispatch]  # The program needs their counts.


class _PendingProduct(NamedTuple):
    matrix: PanelMatrix
    out: View
    reaches_cache: bool


MakeWaves = Callable[[Mode], list[Wave]]  # called once the memory is allocated


class Section:
    """One graph, lowered onto the CPU's kernels.

    Each operation is lowered by the method of its name, which returns the view of its result. The program goes in
    *rounds*: first all that can be done to each token's row alone, and then all that spans tokens.
    """

    def __init__(self, output: Node) -> None:
        self.matrices: list[PanelMatrix] = []
        self._views: dict[Node, View] = {}
        self._buffers: dict[Buffer, None] = {}
        self._work: list[MakeWaves] = []
        self._cache_sources = cache_sources([output])
        self._output_work: set[MakeWaves] = set()  # the work that no cache needs
        self._round = 0
        self._programs: dict[Mode, ModeProgram] = {}
        self._dispatches: dict[tuple[int, int, int], ExpertDispatch] = {}  # by experts, choices and tile
        for nodes in _rounds(output):
            self._lower_round(nodes)
        self._output = self.by_token(self._views[output])
        allocate(list(self._buffers))
        self.largest_tile = min((matrix.max_tile for matrix in self.matrices), default=1)

    def apply(self, rows: np.ndarray, in_bulk: bool = False) -> np.ndarray:
        """Run a graph that has an `input` on any number of rows, from `[rows, width]` to float32 `[rows, results]`."""
        results = np.empty((len(rows), self._output.indices.size), np.float32)
        for part in chunks(len(rows)):
            with lock:
                chunk = rows[part]
                self._input.array()[: len(chunk), : rows.shape[1]] = chunk
                results[part] = self.run(len(chunk), in_bulk)
        return results

    def program(self, mode: Mode) -> ModeProgram:
        """The program for a mode, which is built and compiled on first use."""
        if mode not in self._programs:
            skipped = self._output_work if mode.only_caches else set()
            waves = _merged([wave for make in self._work if make not in skipped for wave in make(mode)])
            dispatches = [dispatch for dispatch in self._dispatches.values() if dispatch.tile == mode.tile]
            self._programs[mode] = ModeProgram(Program(waves), dispatches)
        return self._programs[mode]

    def run(self, tokens: int, in_bulk: bool, counts: Counts | None = None, only_caches: bool = False) -> np.ndarray:
        """Run on the inputs that are in place. The result is scratch, so hold the lock until it has been read."""
        tile = self.largest_tile if in_bulk else best_tile(tokens, self.largest_tile)
        program, dispatches = self.program(Mode(tile, in_bulk, only_caches))
        all_counts = tile_counts(tokens, tile)
        if counts:
            all_counts |= counts
        for dispatch in dispatches:
            all_counts |= dispatch.counts(tokens)
        program.run(all_counts)
        return self._output.array()[:tokens, : self._output.indices.size]

    def _lower_round(self, nodes: Sequence[Node]) -> None:
        self._products: dict[Node, list[_PendingProduct]] = defaultdict(list)  # by their input
        self._spanning: list[MakeWaves] = []
        for node in nodes:
            inputs = [self._views[source] for source in node.inputs]
            lower = self._view if node.operation in VIEWS else getattr(self, node.operation)
            earlier_work = len(self._work)
            earlier_spanning = len(self._spanning)
            self._views[node] = lower(node, *inputs)
            if node not in self._cache_sources:
                self._output_work.update(self._work[earlier_work:], self._spanning[earlier_spanning:])
        for source, outputs in self._products.items():  # Products of one input encode it once.
            x = self._matrix_input(self._views[source])
            self._spanning.append(functools.partial(_products, x, outputs))
        self._work += self._spanning
        self._round += 1

    # What the operations' methods are built from.

    def use(self, view: View, per_token: bool = False) -> View:
        """Record that this round reads or writes the view, so that its memory is allocated and kept until then."""
        view.buffer.rounds.add(self._round)
        view.buffer.per_token |= per_token
        self._buffers[view.buffer] = None
        return view

    def each_token(self, kernel: Kernel, spec: Hashable, views: Sequence[View], **arguments: Argument) -> None:
        """Add a kernel with a task for each token. `views` become its `rows`, with any result first."""
        for view in views:
            self.use(view)

        def make(mode: Mode) -> list[Wave]:
            rows = [word for view in views for word in view.words()]
            return [Wave(PADDED_TOKENS, [KernelCall(kernel, spec, arguments | {"rows": rows})])]

        self._work.append(make)

    def across_tokens(self, make: MakeWaves) -> None:
        """Add waves that span tokens. They run at the end of this round."""
        self._spanning.append(make)

    def copy(self, source: View, target: View) -> View:
        """Add a copy from one view to another of the same shape, and return the target."""
        self.each_token(maps.run_map, _loops(Map(0), target, [source]), [target, source])
        return target

    def contiguous(self, view: View) -> View:
        """The view, or a copy of it if it isn't contiguous."""
        return view if view.is_contiguous else self.copy(view, View.new(view.indices.shape))

    def by_token(self, view: View) -> View:
        """The view as a kernel that spans tokens needs it: contiguous, and in a row for each token."""
        is_constant = view.buffer.rows is not None
        own = self.copy(view, View.new(view.indices.shape)) if is_constant else self.contiguous(view)
        return self.use(own, per_token=True)

    def _matrix_input(self, view: View) -> View:
        """The view as a product's input, which is padded with zeros to whole strips."""
        size = view.indices.size
        if size % STRIP == 0:
            return self.by_token(view)
        padded = View.new((round_up(size, STRIP),))
        self.copy(view, View(padded.buffer, padded.indices[:size].reshape(view.indices.shape)))
        zeros = View.of_constant(np.zeros(-size % STRIP))
        self.copy(zeros, View(padded.buffer, padded.indices[size:]))
        return self.by_token(padded)

    def _result(self, node: Node) -> View:
        """A new view for the result of a kernel that writes whole strips for all tokens."""
        return self.use(View.new(node.shape, padded_last=True), per_token=True)

    def _view(self, node: Node, source: View) -> View:
        indices = OPERATIONS[node.operation](node.setting, source.indices)
        numpy_had_to_copy = indices.size and not np.may_share_memory(indices, source.indices)
        if numpy_had_to_copy:  # No strides can express this reshape, so the values must be copied too.
            return self._view(node, self.contiguous(source))
        return View(source.buffer, indices)

    # One method for each of the graph's operations. `graph/interpreter.py` defines what they compute.

    def input(self, node: Node) -> View:
        """Lower the graph's input, which the caller fills before each run."""
        self._input = self.use(View.new(node.shape), per_token=True)
        return self._input

    def constant(self, node: Node) -> View:
        """Lower a constant."""
        return View.of_constant(node.setting)

    def map(self, node: Node, *inputs: View) -> View:
        """Lower an elementwise expression and its reduction."""
        out = View.new(node.shape)
        self.each_token(maps.run_map, _loops(node.setting, out, inputs), [out, *inputs])
        return out

    def concatenate(self, node: Node, *parts: View) -> View:
        """Lower a concatenation, as a copy of each part."""
        out = View.new(node.shape)
        cuts = np.cumsum([part.indices.shape[node.setting] for part in parts[:-1]])
        for part, indices in zip(parts, np.split(out.indices, cuts, node.setting), strict=True):
            self.copy(part, View(out.buffer, indices))
        return out

    def argsort(self, node: Node, x: View) -> View:
        """Lower the sorting of the last axis."""
        out = View.new(node.shape)
        width = node.shape[-1]
        spec = maps.ArgsortSpec(lines=x.indices.size // width, width=width)
        self.each_token(maps.argsort, spec, [out, self.contiguous(x)])
        return out

    def take(self, node: Node, x: View, chosen: View) -> View:
        """Lower a choice of elements along the last axis."""
        out = View.new(node.shape)
        taken = node.shape[-1]
        spec = maps.TakeSpec(lines=chosen.indices.size // taken, width=x.indices.shape[-1], taken=taken)
        self.each_token(maps.take, spec, [out, self.contiguous(x), self.contiguous(chosen)])
        return out

    def hadamard(self, node: Node, x: View) -> View:
        """Lower the rotation that goes with a quantized cache."""
        out = View.new(node.shape)
        self.each_token(heads.hadamard, heads.HadamardSpec(x.indices.size, node.setting), [out, self.contiguous(x)])
        return out

    def product(self, node: Node, x: View) -> View:
        """Lower a product. Its waves are made at the end of the round, with the others that share its input."""
        self._add_matrices([node.setting], x)
        out = self._result(node)
        self._products[node.inputs[0]].append(_PendingProduct(node.setting, out, node in self._cache_sources))
        return out

    def block(self, node: Node, x: View) -> View:
        """Lower a gated MLP."""
        matrices, activation = node.setting
        source = self._matrix_input(x)
        out = self._result(node)
        self._add_matrices(matrices, x)
        self.across_tokens(
            lambda mode: block_waves(source.array(), mode.tile, matrices, activation, out.array(), mode.in_bulk)
        )
        return out

    def experts(self, node: Node, x: View, chosen: View) -> View:
        """Lower routed experts."""
        stacks, activation = node.setting
        source = self._matrix_input(x)
        chosen = self.by_token(chosen)
        self._add_matrices(stacks, x)
        out = self._result(node)

        def make(mode: Mode) -> list[Wave]:
            key = stacks[0].experts, chosen.indices.size, mode.tile
            if key not in self._dispatches:
                self._dispatches[key] = ExpertDispatch(*key)
            dispatch = self._dispatches[key]
            return dispatch.waves(source.array(), chosen.array(), stacks, activation, out.words(), mode.in_bulk)

        self.across_tokens(make)
        return out

    def _add_matrices(self, matrices: Sequence[PanelMatrix], x: View) -> None:
        if x.indices.size != matrices[0].columns:
            raise UnlowerableError(f"{matrices[0].source.name} on several rows of one token")
        self.matrices += matrices


def _rounds(output: Node) -> list[list[Node]]:
    """The nodes of each round. Each node is as early as it can be, so that products of the same input meet."""
    earliest: dict[Node, int] = {}

    def round_when_ready(node: Node) -> int:
        return earliest[node] + 1 if node.operation in ACROSS_TOKENS else earliest[node]

    rounds = defaultdict(list)
    for node in ancestors([output]):
        earliest[node] = max(map(round_when_ready, node.inputs), default=0)
        rounds[earliest[node]].append(node)
    return [rounds[number] for number in sorted(rounds)]


def _products(x: View, outputs: list[_PendingProduct], mode: Mode) -> list[Wave]:
    needed = [product for product in outputs if product.reaches_cache or not mode.only_caches]
    matrices = [product.matrix for product in needed]
    outs = [product.out.array() for product in needed]
    return product_waves(x.array(), mode.tile, matrices, outs, mode.in_bulk) if needed else []


def _merged(waves: list[Wave]) -> list[Wave]:
    """Join neighbouring waves that have a task for each token, since they need no barrier between them."""
    merged: list[Wave] = []
    for wave in waves:
        follows_token_wave = merged and merged[-1].tasks == PADDED_TOKENS
        if follows_token_wave and wave.tasks == PADDED_TOKENS:
            merged[-1] = Wave(PADDED_TOKENS, [*merged[-1].calls, *wave.calls])
        else:
            merged.append(wave)
    return merged


def _loops(setting: Map, out: View, inputs: Sequence[View]) -> maps.Loops:
    """A map's loops. Axes of size one are dropped, but one is appended if vectors can't run along the last axis."""
    shape = inputs[0].indices.shape
    result = View(out.buffer, np.broadcast_to(out.indices, shape))
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    strides = [tuple(view.strides[axis] for axis in kept) for view in (result, *inputs)]
    sizes = tuple(shape[axis] for axis in kept)
    can_vectorise = kept and all(own[-1] in (0, 1) for own in strides)
    if not can_vectorise:
        sizes = (*sizes, 1)
        strides = [(*own, 1) for own in strides]
    if setting.reduction and setting.axis in kept:
        setting = setting._replace(axis=kept.index(setting.axis))
    else:  # Reducing an axis of one element changes nothing.
        setting = Map(setting.expression)
    return maps.Loops(setting, sizes, tuple(strides))
