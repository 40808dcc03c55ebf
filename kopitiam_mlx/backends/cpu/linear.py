"""A matrix on the CPU, and the waves that multiply by it."""

from collections.abc import Sequence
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
from .runtime.programs import KernelCall, Wave

MAX_TOKENS = 240  # At a time. Bounds scratch memory, and every tile size up to 6, and 8, 10 and 12, divides it.
PASS_COST = 1.0  # Decoding the weights for one more tile takes about as long as multiplying them by one token.


class PanelMatrix:
    def __init__(self, matrix: QuantizedMatrix, isa: InstructionSet) -> None:
        form = matrix.format.form
        self.rows, self.columns = matrix.shape
        self.layout = Layout(form, isa)
        self.encoding = inputs.Encoding.of(self.layout)
        self.records = pack(matrix, self.layout)
        self.tasks, self.steps = whole_steps(self.rows), whole_steps(self.columns)
        self.max_tile = isa.tile if isinstance(form, Coded) else isa.float_tile
        self.scale = matrix.scale * (form.factor if isinstance(form, Coded) else 1)
        if matrix.bias is None:
            self.bias = scratch("never written", (self.tasks * STEP,))
        else:
            self.bias = aligned_zeros((self.tasks * STEP,), np.float32)
            self.bias[: self.rows] = matrix.bias

    @property
    def _weights(self) -> dict[str, Any]:
        return {"weights": self.records, "records": self.records.shape[1], "scale": self.scale}

    def product(self, x: np.ndarray, tile: int, out: np.ndarray) -> KernelCall:
        """x: encoded. out: `[tokens, padded rows]`, or `[threads, tokens, 32]` for a call that follows in the wave."""
        by_thread = out.ndim == 3
        strides = {
            "task_stride": 0 if by_thread else 4 * STEP,
            "thread_stride": out.strides[0] if by_thread else 0,
            "token_stride": out.strides[-2],
        }
        operands = {"bias": self.bias, "x": x, "tiles": len(x) // tile, "out": out}
        return KernelCall(products.product, (self.layout, tile), self._weights | operands | strides)

    def lookup(self, ids: np.ndarray, out: np.ndarray) -> Wave:
        return Wave(len(ids), [KernelCall(products.lookup, self.layout, self._weights | {"ids": ids, "out": out})])


def tiling(tokens: int, matrices: Sequence[PanelMatrix]) -> tuple[int, int]:
    """The cheapest tile size, and the number of tokens once padded to whole tiles."""
    sizes = range(min(matrix.max_tile for matrix in matrices), 0, -1)
    tile = min(sizes, key=lambda size: ceil_div(tokens, size) * (size + PASS_COST))
    return tile, round_up(tokens, tile)


def _encoded(x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix]) -> tuple[Wave, list[np.ndarray]]:
    """The wave that encodes x once for each encoding that the matrices need, and each matrix's input."""
    steps = matrices[0].steps
    buffers: dict[inputs.Encoding, np.ndarray] = {}
    for encoding in (matrix.encoding for matrix in matrices):
        if encoding not in buffers:
            buffers[encoding] = scratch(f"input {len(buffers)}", (len(x), steps * encoding.step_bytes), np.uint8)
    calls = [
        KernelCall(inputs.encode_rows, encoding, {"x": x, "out": out, "steps": steps, "tile": tile})
        for encoding, out in buffers.items()
    ]
    return Wave(len(x), calls), [buffers[matrix.encoding] for matrix in matrices]


def product_waves(x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], outs: Sequence[np.ndarray]) -> list[Wave]:
    """x: float32 `[padded tokens, padded columns]`, times each matrix."""
    encode, encoded = _encoded(x, tile, matrices)
    operands = zip(matrices, encoded, outs, strict=True)
    return [encode, *(Wave(matrix.tasks, [matrix.product(source, tile, out)]) for matrix, source, out in operands)]


def block_waves(
    x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], activation: str, out: np.ndarray
) -> list[Wave]:
    """The whole block. Each 32 rows of gate and up become a step of down's input while they are still in cache."""
    gate, up, down = matrices
    encode, (gate_input, up_input) = _encoded(x, tile, (gate, up))
    halves = scratch("gate and up", (MAX_THREADS, 2, round_up(len(x), 32), STEP))[:, :, : len(x)]
    gated, upped = halves[:, 0], halves[:, 1]
    hidden = scratch("hidden", (len(x), down.steps * down.encoding.step_bytes), np.uint8)
    sizes = {"thread_stride": halves.strides[0], "steps": down.steps, "tokens": len(x), "tile": tile}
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
