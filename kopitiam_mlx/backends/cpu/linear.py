"""A matrix on the CPU, and the waves that multiply by it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...formats.activations import ACTIVATIONS
from ...formats.form import Coded
from ...formats.matrix import QuantizedMatrix
from ...support.arithmetic import ceil_div, round_up
from ...support.threads import MAX_THREADS, thread_count
from .instruction_sets import InstructionSet
from .kernels import bulk_products, inputs, products
from .panels import STEP, Layout, pack, whole_steps
from .runtime.memory import aligned_zeros, scratch
from .runtime.programs import Count, KernelCall, Wave

MAX_TOKENS = 264  # At a time, which bounds scratch memory. It is over 256, and the common tile sizes divide it.
ROOM = bulk_products.MOST_TOKENS  # rows for that many, padded to whole tiles of any size
BULK_FROM = 32  # tokens in a call whose caller doesn't say which kernels to use
PASS_COST = 1.0  # Decoding the weights for one more tile takes about as long as multiplying them by one token.
TOKENS, PADDED, TILES = map(Count, ("tokens", "padded", "tiles"))
streaming = np.array([2, 6144], np.int64)  # how every product prefetches; `prefetching.py` sets it


class PanelMatrix:
    """A matrix, or a stack of them along its rows. `rows` and `tasks` are those of one."""

    def __init__(self, matrix: QuantizedMatrix, isa: InstructionSet, experts: int = 1) -> None:
        form = matrix.format.form
        self.source, self.experts = matrix, experts
        self.rows, self.columns = matrix.shape[0] // experts, matrix.shape[1]
        self.layout = Layout(form, isa)
        self.encoding = inputs.Encoding.of(self.layout)
        self.bulk_encoding = bulk_products.bulk_encoding(self.layout)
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

    def encoding_for(self, in_bulk: bool) -> inputs.Encoding:
        return self.bulk_encoding if in_bulk and self.bulk_encoding else self.encoding

    def product(self, x: np.ndarray, tile: int, out: np.ndarray, in_bulk: bool = False) -> KernelCall:
        """x: encoded. out: `[tokens, padded rows]`, or `[threads, tokens, a task's rows]` for a call that follows."""
        by_thread = out.ndim == 3
        arguments = self._weights | {"bias": self.bias, "x": x, "tiles": TILES, "out": out}
        arguments |= {
            "task_rows": out.shape[-1] if by_thread else STEP,
            "task_stride": 0 if by_thread else 4 * STEP,
            "thread_stride": out.strides[0] if by_thread else 0,
            "token_stride": out.strides[-2],
        }
        if in_bulk and self.bulk_encoding:
            return KernelCall(bulk_products.bulk_product, (self.layout, tile), arguments)
        arguments |= {"spare": 0, "spare_stride": 0, "streaming": streaming}
        if expanded := self.layout.expanded:
            room = scratch("decoded panel", (MAX_THREADS, self.records.shape[2] * expanded.record.itemsize), np.uint8)
            arguments |= {"spare": room, "spare_stride": room.strides[0]}
        return KernelCall(products.product, (self.layout, tile), arguments)

    def lookup(self, ids: np.ndarray, out: np.ndarray) -> KernelCall:
        return KernelCall(products.lookup, self.layout, self._weights | {"ids": ids, "out": out})

    def encoded(self, name: str, tokens: int) -> np.ndarray:
        """Room for an input, in either encoding."""
        return scratch(name, (tokens, self.steps * self.encoding.step_bytes), np.uint8)


@functools.cache
def best_tile(tokens: int, largest: int) -> int:
    return min(range(largest, 0, -1), key=lambda size: ceil_div(tokens, size) * (size + PASS_COST))


def tile_counts(tokens: int, tile: int) -> dict[Hashable, int]:
    return {TOKENS.name: tokens, PADDED.name: round_up(tokens, tile), TILES.name: ceil_div(tokens, tile)}


def gate_and_up(tokens: int, rows: int = STEP) -> np.ndarray:
    """`[2, threads, tokens, rows]`: each thread's rows of both, for as long as it takes to activate them."""
    return scratch("gate and up", (MAX_THREADS, 2, round_up(tokens, 32), rows)).swapaxes(0, 1)


def _arrangement(matrix: PanelMatrix, encoding: inputs.Encoding, tile: int) -> dict[str, Any]:
    """To the bulk kernel's input, all the tokens are one tile."""
    return {"steps": matrix.steps * STEP // encoding.columns, "tile": tile if encoding.columns == STEP else PADDED}


def _encoded(x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], in_bulk: bool) -> tuple[Wave, list[np.ndarray]]:
    """The wave that encodes x once for each encoding that the matrices need, and each matrix's input."""
    buffers: dict[inputs.Encoding, np.ndarray] = {}
    calls = []
    for matrix in matrices:
        if (encoding := matrix.encoding_for(in_bulk)) not in buffers:
            buffers[encoding] = out = matrix.encoded(f"input {len(buffers)}", len(x))
            arguments = {"x": x, "token_step": x.strides[0], "out": out} | _arrangement(matrix, encoding, tile)
            calls.append(KernelCall(inputs.encode_rows, encoding, arguments))
    return Wave(PADDED, calls), [buffers[matrix.encoding_for(in_bulk)] for matrix in matrices]


def product_waves(
    x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], outs: Sequence[np.ndarray], in_bulk: bool = False
) -> list[Wave]:
    """x: float32 `[room for tokens, padded columns]`, times each matrix."""
    encode, encoded = _encoded(x, tile, matrices, in_bulk)
    operands = zip(matrices, encoded, outs, strict=True)
    return [encode, *(Wave(m.tasks, [m.product(source, tile, out, in_bulk)]) for m, source, out in operands)]


def block_waves(
    x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], activation: str, out: np.ndarray, in_bulk: bool = False
) -> list[Wave]:
    """The whole block. A task's rows of gate and up become a step of down's input while they are still in cache."""
    gate, up, down = matrices
    encode, (gate_input, up_input) = _encoded(x, tile, (gate, up), in_bulk)
    encoding, hidden = down.encoding_for(in_bulk), down.encoded("hidden", len(x))
    sizes = _arrangement(down, encoding, tile)
    task_steps = _task_steps(sizes["steps"]) if encoding.columns == STEP else 1
    gated, upped = gate_and_up(len(x), task_steps * encoding.columns)
    halves = {"gate": gated, "up": upped, "thread_stride": gated.strides[0], "task_steps": task_steps}
    fused = [
        gate.product(gate_input, tile, gated, in_bulk),
        up.product(up_input, tile, upped, in_bulk),
        KernelCall(
            inputs.encode_gated, (encoding, ACTIVATIONS[activation]), halves | sizes | {"out": hidden, "tokens": PADDED}
        ),
    ]
    last = Wave(down.tasks, [down.product(hidden, tile, out, in_bulk)])
    return [encode, Wave(sizes["steps"] // task_steps, fused), last]


def _task_steps(steps: int) -> int:
    """Each switch between gate and up restarts a stream of reads. Threads still need several tasks to share."""
    return max(n for n in (1, 2, 4) if n == 1 or (steps % n == 0 and steps // n >= 6 * thread_count()))
