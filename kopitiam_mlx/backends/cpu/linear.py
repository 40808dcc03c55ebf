"""A matrix on the CPU, and the waves that multiply by it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...formats.activations import ACTIVATIONS
from ...formats.form import Coded
from ...formats.matrix import QuantizedMatrix
from ...support.arithmetic import ceil_div, round_up
from ...support.threads import MAX_THREADS
from .instruction_sets import InstructionSet
from .kernels import inputs, products
from .panels import STEP, Layout, pack, whole_steps
from .runtime.memory import aligned_zeros, scratch
from .runtime.programs import Count, KernelCall, Wave

MAX_TOKENS = 240  # At a time. Bounds scratch memory, and every tile size up to 6, and 8, 10 and 12, divides it.
ROOM = 256  # rows for that many, padded to whole tiles of any size
PASS_COST = 1.0  # Decoding the weights for one more tile takes about as long as multiplying them by one token.
TOKENS, PADDED, TILES = map(Count, ("tokens", "padded", "tiles"))


class PanelMatrix:
    """A matrix, or a stack of them along its rows. `rows` and `tasks` are those of one."""

    def __init__(self, matrix: QuantizedMatrix, isa: InstructionSet, experts: int = 1) -> None:
        form = matrix.format.form
        self.source, self.experts = matrix, experts
        self.rows, self.columns = matrix.shape[0] // experts, matrix.shape[1]
        self.layout = Layout(form, isa)
        self.encoding = inputs.Encoding.of(self.layout)
        self.records = pack(matrix, self.layout, experts)
        self.tasks, self.steps = whole_steps(self.rows), whole_steps(self.columns)
        self.max_tile = isa.tile if isinstance(form, Coded) else isa.float_tile
        self.scale = matrix.scale * (form.factor if isinstance(form, Coded) else 1)
        if matrix.bias is None:
            self.bias = scratch("never written", (experts, self.tasks * STEP))
        else:
            self.bias = aligned_zeros((experts, self.tasks * STEP), np.float32)
            self.bias[:, : self.rows] = matrix.bias.reshape(experts, -1)

    @property
    def _weights(self) -> dict[str, Any]:
        return {"weights": self.records, "records": self.records.shape[2], "scale": self.scale}

    def product(self, x: np.ndarray, tile: int, out: np.ndarray) -> KernelCall:
        """x: encoded. out: `[tokens, padded rows]`, or `[threads, tokens, 32]` for a call that follows in the wave."""
        by_thread = out.ndim == 3
        strides = {
            "task_stride": 0 if by_thread else 4 * STEP,
            "thread_stride": out.strides[0] if by_thread else 0,
            "token_stride": out.strides[-2],
        }
        operands = {"bias": self.bias, "x": x, "tiles": TILES, "out": out}
        spare: dict[str, Any] = {"spare": 0, "spare_stride": 0}
        if expanded := self.layout.expanded:
            room = scratch("decoded panel", (MAX_THREADS, self.records.shape[2] * expanded.record.itemsize), np.uint8)
            spare = {"spare": room, "spare_stride": room.strides[0]}
        return KernelCall(products.product, (self.layout, tile), self._weights | operands | strides | spare)

    def lookup(self, ids: np.ndarray, out: np.ndarray) -> KernelCall:
        return KernelCall(products.lookup, self.layout, self._weights | {"ids": ids, "out": out})

    def encoded(self, name: str, tokens: int) -> np.ndarray:
        """Room for an input."""
        return scratch(name, (tokens, self.steps * self.encoding.step_bytes), np.uint8)


@functools.cache
def best_tile(tokens: int, largest: int) -> int:
    return min(range(largest, 0, -1), key=lambda size: ceil_div(tokens, size) * (size + PASS_COST))


def tile_counts(tokens: int, tile: int) -> dict[Hashable, int]:
    return {TOKENS.name: tokens, PADDED.name: round_up(tokens, tile), TILES.name: ceil_div(tokens, tile)}


def gate_and_up(tokens: int) -> np.ndarray:
    """`[2, threads, tokens, 32]`: each thread's 32 rows of both, for as long as it takes to activate them."""
    return scratch("gate and up", (MAX_THREADS, 2, round_up(tokens, 32), STEP)).swapaxes(0, 1)


def _encoded(x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix]) -> tuple[Wave, list[np.ndarray]]:
    """The wave that encodes x once for each encoding that the matrices need, and each matrix's input."""
    buffers: dict[inputs.Encoding, np.ndarray] = {}
    for matrix in matrices:
        if matrix.encoding not in buffers:
            buffers[matrix.encoding] = matrix.encoded(f"input {len(buffers)}", len(x))
    shared = {"x": x, "token_step": x.strides[0], "steps": matrices[0].steps, "tile": tile}
    calls = [KernelCall(inputs.encode_rows, encoding, shared | {"out": out}) for encoding, out in buffers.items()]
    return Wave(PADDED, calls), [buffers[matrix.encoding] for matrix in matrices]


def product_waves(x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], outs: Sequence[np.ndarray]) -> list[Wave]:
    """x: float32 `[room for tokens, padded columns]`, times each matrix."""
    encode, encoded = _encoded(x, tile, matrices)
    operands = zip(matrices, encoded, outs, strict=True)
    return [encode, *(Wave(matrix.tasks, [matrix.product(source, tile, out)]) for matrix, source, out in operands)]


def block_waves(
    x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], activation: str, out: np.ndarray
) -> list[Wave]:
    """The whole block. Each 32 rows of gate and up become a step of down's input while they are still in cache."""
    gate, up, down = matrices
    encode, (gate_input, up_input) = _encoded(x, tile, (gate, up))
    (gated, upped), hidden = gate_and_up(len(x)), down.encoded("hidden", len(x))
    sizes = {"thread_stride": gated.strides[0], "steps": down.steps, "tokens": PADDED, "tile": tile}
    fused = [
        gate.product(gate_input, tile, gated),
        up.product(up_input, tile, upped),
        KernelCall(
            inputs.encode_gated,
            (down.encoding, ACTIVATIONS[activation]),
            {"gate": gated, "up": upped, "out": hidden} | sizes,
        ),
    ]
    return [encode, Wave(gate.tasks, fused), Wave(down.tasks, [down.product(hidden, tile, out)])]
