"""The part of a model that reads ids, positions and caches, for any mix of sequences in one run."""

import itertools
import math
import sys
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ....graph.nodes import QUANTIZED, Node, RecurrentState, Rope, TwoWay, UnlowerableError, ancestors
from ....jit.compiler import Kernel
from ....runner.layout import cache_nodes
from ...base import FLOAT_DTYPES
from ..instruction_sets import InstructionSet
from ..kernels import heads, recurrent, shifting, split_attention, tables
from ..kernels.attention import AttentionSpec, attend
from ..linear import MAX_TOKENS, PADDED_TOKENS, TOKEN_CAPACITY, TOKENS
from ..runtime.memory import scratch
from ..runtime.programs import Argument, Count, KernelCall, Program, Wave, lock
from .rope import RopeFactors
from .section import Mode, Section
from .views import Buffer, View

NO_WINDOW = 2**30
_SEQUENCES = Count("sequences")
_INITIAL_PARTIALS_BYTES = 1 << 22
_PARTIALS_GROWTH = 4  # Growing rebuilds the programs, so it must be rare.


class Run(NamedTuple):
    """The next tokens of one sequence."""

    ids: np.ndarray
    positions: Sequence[int]
    past: int  # the tokens that its cache holds already
    table: np.ndarray  # for each KV buffer and then each recurrent state, its address and its rows
    long_rope: bool = False
    hidden_input: np.ndarray | None = None
    keeps_recurrent_inputs: bool = False  # It can't be set for a run on the bulk kernels.
    seen_from: int = 0  # A batch of mlx-lm's has padding before this place in the cache.
    real_until: int = sys.maxsize  # It may have padding from here on, too.
    two_way: TwoWay = TwoWay.NONE
    cells: np.ndarray | None = None
    borrowed_rows: Sequence[np.ndarray] = ()  # for each borrowed KV buffer, its last token: `[heads, bytes]`

    def part(self, span: slice) -> "Run":
        """The run of only some of these tokens."""
        if span.stop - span.start == len(self.ids):
            return self
        return self._replace(
            ids=self.ids[span],
            positions=self.positions[span],
            past=self.past + span.start,
            hidden_input=None if self.hidden_input is None else self.hidden_input[span],
            cells=None if self.cells is None else self.cells[span],
        )


class _AttentionKind(NamedTuple):
    """Layers of one kind have the same number of tasks. A kind is also the name of that count."""

    spec: AttentionSpec
    window: int


class Body(Section):
    """A section that also has the operations which depend on a token's id, its position or its sequence's cache."""

    def __init__(self, output: Node, isa: InstructionSet, cache_dtype: str) -> None:
        number_bytes = FLOAT_DTYPES[cache_dtype].size
        store_nodes, recurrent_nodes, self.cache_layout = cache_nodes(
            [output], number_bytes, heads.quantized_head_bytes
        )
        (self.width,) = output.shape
        borrowed_nodes = [node for node in ancestors([output]) if node.operation == "kv_borrow"]
        self.borrowed_buffers: list[int] = [node.setting for node in borrowed_nodes]  # their indices in the lender
        store_nodes = store_nodes or borrowed_nodes  # A graph has one kind or the other.
        self._kv_indices = {node: index for index, node in enumerate(store_nodes)}
        self.kv_formats = [
            heads.KvFormat(
                isa,
                heads=node.shape[1],
                size=node.shape[3],
                dtype=QUANTIZED if node.dtype == QUANTIZED else cache_dtype,
            )
            for node in store_nodes
        ]
        self.states: list[RecurrentState] = [node.setting[0] for node in recurrent_nodes]
        if any(kv_format.size % 8 for kv_format in self.kv_formats):
            raise UnlowerableError("attention with a head size that 8 doesn't divide")
        self._lanes = isa.lanes

        # `advance` fills these for the kernels.
        self._ids = np.zeros(TOKEN_CAPACITY, np.int64)
        self._sequences = np.zeros((MAX_TOKENS, tables.SEQUENCE_WORDS), np.int64)
        self._caches = np.ones((len(self.kv_formats) + len(self.states), MAX_TOKENS, tables.CACHE_WORDS), np.int64)
        self._factors: dict[Rope, np.ndarray] = {}
        self._rope_factors = RopeFactors()

        self._staged = _staging_buffers(self.kv_formats)
        self._attentions: dict[_AttentionKind, None] = {}  # an ordered set
        self._partials = scratch("partial attention", (_INITIAL_PARTIALS_BYTES,), np.uint8)
        self._split_counts = np.zeros(TOKEN_CAPACITY, np.int64)

        # Decoding copies each token's inputs to the recurrent layers here, so that they can be replayed.
        self.recurrent_inputs = scratch("recurrent inputs", (TOKEN_CAPACITY, self.cache_layout.recurrent_input_numbers))
        self._recorded_numbers = 0
        self._replay_waves: list[Wave] = []

        super().__init__(output)
        if not borrowed_nodes:
            self._work.append(self._append_to_caches)
        self._replay = Program(self._replay_waves) if self.states else None

    def advance(self, runs: Sequence[Run], in_bulk: bool, only_caches: bool) -> np.ndarray:
        """Run one chunk of tokens, and add them to their sequences' caches.

        The result is `[tokens, width]`. It is scratch, so hold the lock until it has been read. With `only_caches`, it
        isn't computed.
        """
        lengths = [len(run.ids) for run in runs]
        tokens = 0
        for number, (run, length) in enumerate(zip(runs, lengths, strict=True)):
            own = slice(tokens, tokens + length)
            self._ids[own] = run.ids
            self._sequences[number] = tokens, length, run.past, run.seen_from, run.real_until, run.two_way
            self._caches[:, number] = run.table
            for rope, factors in self._factors.items():
                self._rope_factors.fill(factors[own], rope, rope.positions(run.positions, run.cells), run.long_rope)
            if run.hidden_input is not None:
                self._input.array()[own, : run.hidden_input.shape[1]] = run.hidden_input
            for index, row in enumerate(run.borrowed_rows):  # Attention looks for a token's own key among the staged.
                self._staged[index][:, tokens] = row
            tokens += length
        counts = self._bulk_tasks(lengths) if in_bulk else self._split_tasks(runs, tokens)
        counts[_SEQUENCES.name] = len(runs)
        return self.run(tokens, in_bulk, counts, only_caches)

    def replay(self, table: np.ndarray, recurrent_inputs: np.ndarray) -> None:
        """Advance one sequence's recurrent states through recorded inputs. No other layer runs."""
        assert self._replay
        with lock:
            self.recurrent_inputs[: len(recurrent_inputs)] = recurrent_inputs
            self._sequences[0] = 0, len(recurrent_inputs), 0, 0, sys.maxsize, TwoWay.NONE
            self._caches[:, 0] = table
            self._replay.run({_SEQUENCES.name: 1})

    def _bulk_tasks(self, lengths: list[int]) -> dict[Hashable, int]:
        """The number of prefill tasks for each kind of attention."""
        return {kind: kind.spec.keys.heads * sum(map(kind.spec.tiles, lengths)) for kind in self._attentions}

    def _split_tasks(self, runs: Sequence[Run], tokens: int) -> dict[Hashable, int]:
        """The counts for each kind of attention when decoding. This also grows the partials' memory to fit them."""
        counts: dict[Hashable, int] = {}
        for kind in self._attentions:
            splits = [split_attention.split_count(run.past + len(run.ids), len(run.ids), kind.window) for run in runs]
            most_splits = max(splits)
            counts[kind] = kind.spec.keys.heads * sum(splits)
            counts[kind, "most splits"] = most_splits
            partials_bytes = tokens * most_splits * split_attention.partial_bytes(kind.spec)
            if partials_bytes > self._partials.size:
                self._partials = scratch("partial attention", (_PARTIALS_GROWTH * partials_bytes,), np.uint8)
                self._programs.clear()  # They hold the old address.
        return counts

    def _append_to_caches(self, mode: Mode) -> list[Wave]:
        """The last wave, which copies the staged keys and values into each sequence's KV cache."""
        calls = []
        for index, kv_format in enumerate(self.kv_formats):
            arguments: dict[str, Argument] = {
                "staged": self._staged[index],
                "staged_capacity": TOKEN_CAPACITY,
                "sequences": self._sequences,
                "caches": self._caches[index],
            }
            calls.append(KernelCall(heads.append_to_cache, kv_format, arguments))
        return [Wave(_SEQUENCES.times(heads.APPEND_TASKS), calls)] if calls else []

    # The operations that only a body has.

    def token(self, node: Node) -> None:
        """A token's id has no view, because it reaches `lookup` through a table."""

    def position(self, node: Node) -> None:
        """A position has no view, because it reaches `rope` as its factors."""

    def hidden_input(self, node: Node, token: None) -> View:
        """Lower the hidden state that a run brings as its `hidden_input`."""
        return self.input(node)

    def lookup(self, node: Node, token: None) -> View:
        """Lower an embedding lookup."""
        out = self._result(node)
        self._work.append(lambda mode: [Wave(PADDED_TOKENS, [node.setting.lookup(self._ids, out.array())])])
        return out

    def rope(self, node: Node, x: View, position: None) -> View:
        """Lower RoPE."""
        rope = node.setting
        out = View.new(node.shape)
        if rope not in self._factors:
            self._factors[rope] = np.zeros((TOKEN_CAPACITY, 2, rope.head_size), np.float32)
        partners = np.arange(rope.head_size)
        partners[rope.pairs] = rope.pairs[::-1]
        spec = heads.RotationSpec(heads=x.indices.size // rope.head_size, partners=tuple(partners.tolist()))
        self.each_token(heads.rotate, spec, [out, self.contiguous(x)], factors=self._factors[rope])
        return out

    def kv_append(self, node: Node, x: View) -> None:
        """Lower the staging of a token's keys or values. Attention finds them by the node, so there is no view."""
        index = self._kv_indices[node]
        self.each_token(
            heads.stage,
            self.kv_formats[index],
            [self.contiguous(x)],
            staged=self._staged[index],
            staged_capacity=TOKEN_CAPACITY,
        )

    def kv_borrow(self, node: Node) -> None:
        """Another model's keys or values reach attention through a run's table, so there is no view."""

    def after(self, node: Node, x: View, *stored: None) -> View:
        """Lower a value that only waits for keys and values to be stored."""
        return x

    def previous(self, node: Node, x: View) -> View:
        """Lower the row of the token before."""
        x = self.by_token(x)
        out = self.use(View.new(node.shape), per_token=True)

        def make(mode: Mode) -> list[Wave]:
            arguments: dict[str, Argument] = {"sequences": self._sequences, "rows": [*out.words(), *x.words()]}
            return [Wave(_SEQUENCES, [KernelCall(shifting.shift_rows, x.indices.size, arguments)])]

        self.across_tokens(make)
        return out

    def attention(self, node: Node, queries: View, *_: None) -> View:
        """Lower attention: one kernel for prefill, or a split and a merge for decoding."""
        keys, values = (self._kv_indices[source] for source in node.inputs[1:])
        setting = node.setting
        if node.shape[3] % 8:
            raise UnlowerableError("attention with a value size that 8 doesn't divide")
        spec = AttentionSpec(
            query_heads=node.shape[1],
            keys=self.kv_formats[keys],
            values=self.kv_formats[values].first(node.shape[3]),
            is_chunked=setting.is_chunked,
            cap=setting.cap,
            has_sinks=setting.sinks is not None,
        )
        kind = _AttentionKind(spec, window=min(setting.window or NO_WINDOW, NO_WINDOW))
        self._attentions[kind] = None
        queries = self.by_token(queries)
        out = self.use(View.new(node.shape), per_token=True)

        def make(mode: Mode) -> list[Wave]:
            arguments = {
                "queries": queries.array(),
                "query_stride": queries.buffer.token_stride,
                "sequences": self._sequences,
                "staged_keys": self._staged[keys],
                "staged_values": self._staged[values],
                "staged_capacity": TOKEN_CAPACITY,
                "key_caches": self._caches[keys],
                "value_caches": self._caches[values],
                "window": kind.window,
                "layer_kind": int(setting.layer_kind),
                "scale": setting.scale,
                "sinks": setting.sinks if spec.has_sinks else 0,
            }
            if mode.in_bulk:
                arguments |= {"out": out.array(), "out_stride": out.buffer.token_stride}
                return [Wave(Count(kind), [KernelCall(attend, spec, arguments)])]
            arguments |= {
                "partials": self._partials,
                "most_splits": Count((kind, "most splits")),
                "split_counts": self._split_counts,
                "tokens": TOKENS,
                "rows": out.words(),
            }
            return [
                Wave(Count(kind), [KernelCall(split_attention.attend_split, spec, arguments)]),
                Wave(PADDED_TOKENS, [KernelCall(split_attention.merge_splits, spec, arguments)]),
            ]

        self.across_tokens(make)
        return out

    def convolution(self, node: Node, x: View) -> View:
        """Lower a causal convolution."""
        taps = np.ascontiguousarray(node.setting[1], np.float32)
        spec = recurrent.ConvolutionSpec(*taps.shape)
        return self._recurrent(node, recurrent.convolve, spec, spec.tasks, [x], taps=taps)

    def recurrence(self, node: Node, *inputs: View) -> View:
        """Lower a linear recurrence. Its inputs are queries, keys, values, decays and, for the delta rule, rates."""
        head_count, value_size, key_size = node.setting[0].shape
        spec = recurrent.Recurrence(
            heads=head_count,
            value_size=value_size,
            key_size=key_size,
            key_heads=node.inputs[1].shape[2],
            is_delta=len(inputs) == 5,
            lanes=self._lanes,
        )
        return self._recurrent(node, recurrent.recur, spec, head_count, inputs)

    def _recurrent(
        self, node: Node, kernel: Kernel, spec: Hashable, sequence_tasks: int, inputs: Sequence[View], **more: Argument
    ) -> View:
        """Add a recurrent kernel to the body's program, and to the program that replays recorded inputs."""
        out = self.use(View.new(node.shape), per_token=True)
        inputs = [self.by_token(view) for view in inputs]
        states = self._caches[len(self.kv_formats) + self.states.index(node.setting[0])]

        def wave(views: Sequence[View]) -> Wave:
            rows = [word for view in views for word in view.words()]
            arguments = more | {"sequences": self._sequences, "states": states, "rows": rows}
            return Wave(_SEQUENCES.times(sequence_tasks), [KernelCall(kernel, spec, arguments)])

        self.across_tokens(lambda mode: [wave([out, *inputs])])
        unused_results = _view_of(scratch("replayed results", (TOKEN_CAPACITY, math.prod(node.shape))), node.shape)
        self._replay_waves.append(wave([unused_results, *map(self._recorded, inputs)]))
        return out

    def _recorded(self, view: View) -> View:
        """Add a copy of the view into the `recurrent_inputs`, and return that copy."""
        record = _view_of(self.recurrent_inputs[:, self._recorded_numbers :], view.indices.shape)
        self._recorded_numbers += view.indices.size
        self.copy(view, record)
        copying = self._work.pop()  # Only decoding is ever undone, so prefill skips the copy.
        self._work.append(lambda mode: [] if mode.in_bulk else copying(mode))
        return record


def _staging_buffers(kv_formats: Sequence[heads.KvFormat]) -> list[np.ndarray]:
    """For each KV buffer, scratch `[heads, TOKEN_CAPACITY, bytes]` for a batch's new rows."""
    shapes = [(kv_format.heads, TOKEN_CAPACITY, kv_format.row_bytes) for kv_format in kv_formats]
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    memory = scratch("new keys and values", (max(ends, default=0),), np.uint8)
    return [part.reshape(shape) for part, shape in zip(np.split(memory, ends), shapes, strict=False)]


def _view_of(rows: np.ndarray, shape: tuple[int, ...]) -> View:
    """A value of this shape at the start of each token's row."""
    size = math.prod(shape)
    return View(Buffer(size, rows=rows, token_stride=rows.strides[0]), np.arange(size).reshape(shape))
