"""The part of a model that reads ids, positions and caches, for any mix of sequences in one run."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....graph.nodes import RECURRENT, Memory, Node, Rope, UnlowerableError, ancestors
from ..instruction_sets import InstructionSet
from ..kernels import heads, recurrent, split_attention
from ..kernels.attention import Heads, attend
from ..linear import MAX_TOKENS, PADDED, ROOM, TOKENS
from ..runtime.memory import scratch
from ..runtime.programs import Count, KernelCall, Wave
from .section import Mode, Section
from .state import Store
from .turns import Turns
from .views import View

NO_WINDOW = 2**30
_SHARES_OF_SEQUENCES = Count("sequences", heads.KEEP_SHARES)


class Run(NamedTuple):
    """The next tokens of one sequence."""

    ids: np.ndarray
    past: int
    caches: np.ndarray  # for each store and then each memory, its address and capacity
    seen_from: int  # A batch of mlx-lm's has padding before this.
    is_long: bool  # for LongRoPE
    real_until: int  # It may have padding from here on, too.
    carried: np.ndarray | None


class Body(Section):
    def __init__(self, output: Node, isa: InstructionSet, cache_dtype: str) -> None:
        nodes = ancestors([output])
        stores = sorted((node for node in nodes if node.operation == "store"), key=lambda node: node.setting)
        self._numbers = {node: number for number, node in enumerate(stores)}
        windows: dict[Node, list[int]] = {node: [] for node in stores}
        for node in (node for node in nodes if node.operation == "attention"):
            for source in node.inputs[1:]:
                windows[source].append(min(node.setting.window or NO_WINDOW, NO_WINDOW))
        self.stores = []
        for node in stores:
            (layer, part), (_, count, _, size), widest = node.setting, node.shape, max(windows[node])
            stored = heads.Stored(isa, count, size, cache_dtype)
            self.stores.append(Store(layer, part, stored, None if widest == NO_WINDOW else widest))
        if any(store.stored.size % 8 for store in self.stores):
            raise UnlowerableError("attention with a head size that 8 doesn't divide")
        shapes = [(store.stored.heads, ROOM, store.stored.row_bytes) for store in self.stores]
        ends = list(itertools.accumulate(int(np.prod(shape)) for shape in shapes))
        memory = np.split(scratch("new keys and values", (max([0, *ends]),), np.uint8), ends)
        self._new = [part.reshape(shape) for part, shape in zip(memory, shapes, strict=False)]
        self.memories: list[Memory] = sorted(node.setting[0] for node in nodes if node.operation in RECURRENT)
        self._ids = np.zeros(ROOM, np.int64)
        self._sequences = np.zeros((MAX_TOKENS, heads.SEQUENCE_WORDS), np.int64)
        self._caches = np.ones((len(stores) + len(self.memories), MAX_TOKENS, heads.CACHE_WORDS), np.int64)
        self._factors: dict[Rope, np.ndarray] = {}
        self._lanes, self._turns = isa.lanes, Turns()
        self._attentions: dict[tuple[Heads, int], None] = {}  # each kind, with its window
        self._partials, self._split_counts = (
            scratch("partial attention", (1 << 22,), np.uint8),
            np.zeros(ROOM, np.int64),
        )
        super().__init__(output)
        self._work.append(self._keep)

    def advance(self, runs: Sequence[Run], in_bulk: bool) -> np.ndarray:
        """For up to MAX_TOKENS tokens in all. The result is scratch: hold the lock until it has been read."""
        lengths, tokens = [len(run.ids) for run in runs], 0
        for number, (run, length) in enumerate(zip(runs, lengths, strict=True)):
            self._ids[tokens : tokens + length] = run.ids
            self._sequences[number] = tokens, length, run.past, run.seen_from, run.real_until
            self._caches[:, number] = run.caches
            for rope, factors in self._factors.items():
                self._turns.fill(factors[tokens : tokens + length], rope, run.past - run.seen_from, run.is_long)
            if run.carried is not None:
                self._input.array()[tokens : tokens + length, : run.carried.shape[1]] = run.carried
            tokens += length
        counts = self._bulk_tasks(lengths) if in_bulk else self._split_tasks(runs, tokens)
        return self.run(tokens, in_bulk, counts | {_SHARES_OF_SEQUENCES.name: len(runs)})

    def _bulk_tasks(self, lengths: list[int]) -> dict[Hashable, int]:
        return {kind: kind[0].keys.heads * sum(map(kind[0].tiles, lengths)) for kind in self._attentions}

    def _split_tasks(self, runs: Sequence[Run], tokens: int) -> dict[Hashable, int]:
        counts: dict[Hashable, int] = {}
        for own, window in self._attentions:
            splits = [split_attention.split_count(run.past + len(run.ids), len(run.ids), window) for run in runs]
            counts[own, window], counts[own, window, "most"] = own.keys.heads * sum(splits), max(splits)
            if (size := tokens * max(splits) * split_attention.partial_bytes(own)) > self._partials.size:
                self._partials = scratch("partial attention", (4 * size,), np.uint8)
                self._programs.clear()
        return counts

    def _keep(self, mode: Mode) -> list[Wave]:
        """The last wave copies the new keys and values into each sequence's caches."""
        shared = {"room": ROOM, "sequences": self._sequences}
        calls = [
            KernelCall(heads.keep, store.stored, shared | {"new": new, "caches": caches})
            for store, new, caches in zip(self.stores, self._new, self._caches, strict=False)
        ]
        return [Wave(_SHARES_OF_SEQUENCES, calls)] * bool(calls)

    # The operations that only a body has. Ids and positions reach their kernels through tables.

    def token(self, node: Node) -> None: ...

    def position(self, node: Node) -> None: ...

    def carried(self, node: Node, token: None) -> View:
        return self.input(node)

    def lookup(self, node: Node, token: None) -> View:
        out = self._result(node)
        self._work.append(lambda mode: [Wave(PADDED, [node.setting.lookup(self._ids, out.array())])])
        return out

    def rope(self, node: Node, x: View, position: None) -> View:
        rope, out = node.setting, View.new(node.shape)
        if rope not in self._factors:
            self._factors[rope] = np.zeros((ROOM, 2, rope.head_size), np.float32)
        partners = np.arange(rope.head_size)
        partners[rope.pairs] = rope.pairs[::-1]
        spec = x.places.size // rope.head_size, tuple(partners.tolist())
        self.each_token(heads.rotate, spec, [out, self.contiguous(x)], factors=self._factors[rope])
        return out

    def store(self, node: Node, x: View) -> None:
        number = self._numbers[node]
        self.each_token(heads.store, self.stores[number].stored, [self.contiguous(x)], new=self._new[number], room=ROOM)

    def attention(self, node: Node, queries: View, *_: None) -> View:
        keys, values = (self._numbers[source] for source in node.inputs[1:])
        setting = node.setting
        kind = setting.is_chunked, setting.cap, setting.sinks is not None
        own = Heads(node.shape[1], self.stores[keys].stored, self.stores[values].stored, *kind)
        self._attentions[own, (window := min(setting.window or NO_WINDOW, NO_WINDOW))] = None
        queries, out = self.by_token(queries), self.use(View.new(node.shape), per_token=True)

        def make(mode: Mode) -> list[Wave]:
            arguments = {
                "queries": queries.array(),
                "query_stride": queries.buffer.steps[0],
                "sequences": self._sequences,
                "new_keys": self._new[keys],
                "new_values": self._new[values],
                "room": ROOM,
                "key_caches": self._caches[keys],
                "value_caches": self._caches[values],
                "window": window,
                "scale": setting.scale,
                "sinks": setting.sinks if own.has_sinks else 0,
            }
            if mode.in_bulk:
                arguments |= {"out": out.array(), "out_stride": out.buffer.steps[0]}
                return [Wave(Count((own, window)), [KernelCall(attend, own, arguments)])]
            arguments |= {"partials": self._partials, "most_splits": Count((own, window, "most"))}
            arguments |= {"counts": self._split_counts, "tokens": TOKENS, "rows": out.words()}
            return [
                Wave(Count((own, window)), [KernelCall(split_attention.attend_split, own, arguments)]),
                Wave(PADDED, [KernelCall(split_attention.merge_splits, own, arguments)]),
            ]

        self.across_tokens(make)
        return out

    def convolution(self, node: Node, x: View) -> View:
        spec = recurrent.Filter(*node.setting[1].shape)
        taps = np.ascontiguousarray(node.setting[1], np.float32)
        return self._recurrent(node, recurrent.convolve, spec, spec.shares, [x], taps=taps)

    def recurrence(self, node: Node, *inputs: View) -> View:
        heads, value_size, key_size = node.setting[0].shape
        spec = recurrent.Recurrence(heads, value_size, key_size, node.inputs[1].shape[2], len(inputs) == 5, self._lanes)
        return self._recurrent(node, recurrent.recur, spec, heads, inputs)

    def _recurrent(self, node: Node, kernel: Any, spec: Any, shares: int, inputs: Sequence[View], **more: Any) -> View:
        views = [self.use(View.new(node.shape), per_token=True), *map(self.by_token, inputs)]
        memories = self._caches[len(self.stores) + self.memories.index(node.setting[0])]

        def make(mode: Mode) -> list[Wave]:
            rows = [word for view in views for word in view.words()]
            arguments = more | {"sequences": self._sequences, "memories": memories, "rows": rows}
            return [Wave(_SHARES_OF_SEQUENCES._replace(factor=shares), [KernelCall(kernel, spec, arguments)])]

        self.across_tokens(make)
        return views[0]
