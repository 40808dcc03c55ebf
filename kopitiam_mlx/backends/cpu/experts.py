"""The waves that run routed experts. `kernels/routing.py` says what groups and slots are."""

from collections.abc import Hashable, Sequence

import numpy as np

from ...formats.activations import ACTIVATIONS
from ...jit.compiler import Kernel, compiled
from .kernels import routing
from .kernels.inputs import GatingSpec
from .linear import BULK_FROM, MAX_TOKENS, PADDED_TOKENS, TOKEN_CAPACITY, TOKENS, PanelMatrix, best_tile, gate_and_up
from .panels import STRIP
from .runtime.memory import scratch
from .runtime.programs import Argument, Count, KernelCall, Wave, Word


class ExpertDispatch:
    """The routing tables and task counts for one number of experts and of choices. Layers share them.

    No group gets a larger tile than `tile`, so no kernel is compiled that the batch wouldn't need anyway.
    """

    def __init__(self, experts: int, choices: int, tile: int) -> None:
        self.experts = experts
        self.choices = choices
        self.tile = tile
        self._slot_capacity = self._most_slots(TOKEN_CAPACITY)
        self._groups = Count((self, "groups"))
        self._slots = Count((self, "slots"))
        choice_capacity = TOKEN_CAPACITY * choices
        self._tables = {
            "totals": np.zeros(routing.TOTALS_WORDS, np.int64),
            "cursors": np.zeros(experts, np.int64),
            "groups": np.zeros(experts * routing.GROUP_WORDS, np.int64),
            "slots": np.zeros(self._slot_capacity * routing.SLOT_WORDS, np.int64),
            "slot_of": np.zeros(choice_capacity, np.int64),
        }
        # Each has a group's tile for any number of choices. The bulk kernel is compiled for only the largest.
        self._best_tiles = np.array([best_tile(count, tile) for count in range(choice_capacity + 1)], np.int64)
        self._largest_tiles = np.full_like(self._best_tiles, tile)

    def counts(self, tokens: int) -> dict[Hashable, int]:
        """The most groups and slots that this many tokens can need."""
        return {self._groups.name: self._most_groups(tokens), self._slots.name: self._most_slots(tokens)}

    def waves(
        self,
        x: np.ndarray,
        chosen: np.ndarray,
        stacks: Sequence[PanelMatrix],
        activation: str,
        out: list[Word],
        in_bulk: bool,
    ) -> list[Wave]:
        """The waves that sort the choices, run each group's block, and put the results back in the tokens' order.

        x: `[tokens, padded columns]`. chosen: `[tokens, choices]`. `stacks` are any gate, up and down. `out` is the
        operand's words for `[tokens, choices, padded rows]`.

        `in_bulk` gives every group the bulk kernel, if a full chunk's average group is large enough to pay for its
        decoding. A group's own size can't decide, since a token's result must not depend on the other tokens.
        """
        *gates, up, down = stacks
        has_large_groups = MAX_TOKENS * self.choices >= BULK_FROM * self.experts
        in_bulk = in_bulk and has_large_groups and any(matrix.bulk_encoding for matrix in stacks)
        encoded = {
            matrix.encoding_for(in_bulk): matrix.input_scratch(f"input {index}", self._slot_capacity)
            for index, matrix in enumerate([*gates, up])
        }
        hidden_encoding = down.encoding_for(in_bulk)
        hidden_strips = down.input_strips(hidden_encoding)  # A task of gate and up makes one of them.
        gate_rows, up_rows = gate_and_up(self._slot_capacity, hidden_encoding.columns)
        hidden = down.input_scratch("hidden", self._slot_capacity)
        results = scratch("experts' results", (self._slot_capacity, down.tasks * STRIP))

        sort = self._call(
            routing.sort,
            None,
            chosen=chosen,
            token_stride=chosen.strides[0],
            choices=self.choices,
            experts=self.experts,
            tile_for=self._largest_tiles if in_bulk else self._best_tiles,
        )
        encode = [
            self._call(
                routing.encode,
                encoding,
                x=x,
                token_stride=x.strides[0],
                strips=up.input_strips(encoding),
                out=target,
                slot_bytes=target.strides[0],
            )
            for encoding, target in encoded.items()
        ]

        def hidden_product(matrix: PanelMatrix, rows: np.ndarray) -> KernelCall:
            return self._product(matrix, encoded[matrix.encoding_for(in_bulk)], rows, hidden_strips, in_bulk)

        gate_products = [hidden_product(gate, gate_rows) for gate in gates]
        activate = self._call(
            routing.encode_gated,
            GatingSpec(hidden_encoding, ACTIVATIONS[activation] if gates else None),
            gate=gate_rows,
            up=up_rows,
            thread_stride=gate_rows.strides[0],
            out=hidden,
            slot_bytes=hidden.strides[0],
            strips=hidden_strips,
        )
        down_product = self._product(down, hidden, results, down.tasks, in_bulk)
        collect = self._call(routing.collect, self.choices, results=results, width=down.tasks * STRIP, rows=out)
        return [
            Wave(1, [sort]),
            Wave(self._slots, encode),
            Wave(self._groups.times(hidden_strips), [*gate_products, hidden_product(up, up_rows), activate]),
            Wave(self._groups.times(down.tasks), [down_product]),
            Wave(PADDED_TOKENS, [collect]),
        ]

    def _most_groups(self, tokens: int) -> int:
        return min(tokens * self.choices, self.experts)

    def _most_slots(self, tokens: int) -> int:
        return tokens * self.choices + self._most_groups(tokens) * (self.tile - 1)

    def _call(self, kernel: Kernel, spec: Hashable, **arguments: Argument) -> KernelCall:
        return KernelCall(kernel, spec, {**self._tables, "tokens": TOKENS, **arguments})

    def _product(
        self, matrix: PanelMatrix, x: np.ndarray, out: np.ndarray, group_tasks: int, in_bulk: bool
    ) -> KernelCall:
        """`out` is as for `PanelMatrix.product`. If it is by thread, each group's results start at its top."""
        entries = np.zeros(self.tile + 1, np.int64)
        for tile in range(self.tile if in_bulk else 1, self.tile + 1):
            call = matrix.product(x, tile, out, in_bulk)
            entries[tile] = compiled(call.kernel, call.spec).address
        is_by_thread = out.ndim == 3
        return self._call(
            routing.product,
            None,
            **matrix.product(x, self.tile, out).arguments,
            entries=entries,
            group_tasks=group_tasks,
            expert_bytes=matrix.records.strides[0],
            expert_bias_bytes=matrix.bias.strides[0],
            x_slot_bytes=x.strides[0],
            out_slot_bytes=0 if is_by_thread else out.strides[0],
        )
