"""The waves that run routed experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...formats.activations import ACTIVATIONS
from ...jit.compiler import compiled
from .kernels import products, routing
from .linear import PADDED, ROOM, TOKENS, PanelMatrix, best_tile, gate_and_up
from .panels import STEP
from .runtime.memory import scratch
from .runtime.programs import Count, KernelCall, Wave


class Router:
    """The tables and the task counts for one number of experts and of choices. Layers share them."""

    def __init__(self, experts: int, choices: int, tile: int) -> None:
        """No group gets a larger tile than `tile`, so no kernel is compiled that these tokens wouldn't need anyway."""
        self.experts, self.choices, self.tile = experts, choices, tile
        self.most_slots = self._slots(ROOM)
        sizes = {
            "totals": 2,
            "cursors": experts,
            "groups": experts * routing.GROUP_WORDS,
            "slots": self.most_slots * routing.SLOT_WORDS,
            "slot_of": ROOM * choices,
        }
        self.tables = {name: np.zeros(size, np.int64) for name, size in sizes.items()}
        self.tables["tile_for"] = np.array([best_tile(count, tile) for count in range(ROOM * choices + 1)], np.int64)

    def _groups(self, tokens: int) -> int:
        return min(tokens * self.choices, self.experts)

    def _slots(self, tokens: int) -> int:
        return tokens * self.choices + self._groups(tokens) * (self.tile - 1)

    def counts(self, tokens: int) -> dict[Any, int]:
        """The most that there can be. Tasks past the real numbers return at once."""
        return {(self, "groups"): self._groups(tokens), (self, "slots"): self._slots(tokens)}

    def waves(
        self, x: np.ndarray, chosen: np.ndarray, stacks: Sequence[PanelMatrix], activation: str, out: list[Any]
    ) -> list[Wave]:
        """x and chosen have a row for each token. `out` is a kernel's row for the results, padded to steps."""
        *gates, up, down = stacks
        encoded = {m.encoding: m.encoded(f"input {index}", self.most_slots) for index, m in enumerate(stacks[:-1])}
        (gated, upped), hidden = gate_and_up(self.most_slots), down.encoded("hidden", self.most_slots)
        results = scratch("experts' results", (self.most_slots, down.tasks * STEP))

        def call(kernel: Any, spec: Any, **arguments: Any) -> KernelCall:
            return KernelCall(kernel, spec, self.tables | {"tokens": TOKENS} | arguments)

        def product(matrix: PanelMatrix, source: np.ndarray, target: np.ndarray) -> KernelCall:
            variants = (compiled(products.product, (matrix.layout, size)) for size in range(1, self.tile + 1))
            return call(
                routing.product,
                None,
                **matrix.product(source, self.tile, target).arguments,
                entries=np.array([0, *(variant.address for variant in variants)], np.int64),
                group_tasks=matrix.tasks,
                expert_bytes=matrix.records.strides[0],
                x_slot_bytes=source.strides[0],
                out_slot_bytes=target.strides[0] * (target is results),
            )

        sizes = {"choices": self.choices, "experts": self.experts}
        encoding = [
            call(routing.encode, encoding, x=x, token_step=x.strides[0], steps=up.steps, out=target)
            for encoding, target in encoded.items()
        ]
        halves = {"gate": gated, "up": upped, "thread_stride": gated.strides[0]}
        gating = ACTIVATIONS[activation] if gates else None
        widening = [
            *(product(gate, encoded[gate.encoding], gated) for gate in gates),
            product(up, encoded[up.encoding], upped),
            call(routing.encode_gated, (down.encoding, gating), out=hidden, steps=down.steps, **halves),
        ]
        return [
            Wave(1, [call(routing.sort, None, chosen=chosen, token_step=chosen.strides[0], **sizes)]),
            Wave(Count((self, "slots")), encoding),
            Wave(Count((self, "groups"), up.tasks), widening),
            Wave(Count((self, "groups"), down.tasks), [product(down, hidden, results)]),
            Wave(PADDED, [call(routing.collect, self.choices, results=results, width=down.tasks * STEP, rows=out)]),
        ]
