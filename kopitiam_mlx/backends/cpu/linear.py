"""A matrix on the CPU, and the waves that multiply by it."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...formats.activations import ACTIVATIONS
from ...formats.form import Coded
from ...formats.matrix import QuantizedMatrix
from ...support.arithmetic import ceil_div, round_up
from ...support.threads import MAX_THREADS, thread_count
from .instruction_sets import InstructionSet
from .kernels import bulk_products, inputs, products
from .panels import STRIP, Layout, pack, whole_strips
from .runtime.memory import aligned_zeros, scratch
from .runtime.programs import Argument, Count, KernelCall, Wave

MAX_TOKENS = 264  # in one run of a program, which bounds scratch memory. It is over 256, and common tiles divide it.
TOKEN_CAPACITY = bulk_products.PASS_TOKENS  # rows of scratch for that many tokens, padded to whole tiles of any size
BULK_FROM = 32  # A call with this many tokens gets the bulk kernels, unless its caller chooses.
PASS_COST = 1.0  # Decoding the weights for one more tile takes about as long as multiplying them by one token.
_MIN_TASKS_PER_THREAD = 6  # With fewer, threads would wait for each other at the end of a wave.

TOKENS = Count("tokens")
PADDED_TOKENS = Count("padded")  # rounded up to whole tiles
TILES = Count("tiles")
# Every product reads its cache level and its distance in bytes from here. `prefetching.py` tunes them.
prefetch_settings = np.array([2, 6144], np.int64)


class PanelMatrix:
    """A matrix packed for the CPU, or a stack of experts' matrices. `rows` and `tasks` are those of one expert."""

    def __init__(self, matrix: QuantizedMatrix, isa: InstructionSet, experts: int = 1) -> None:
        form = matrix.format.form
        self.source = matrix
        self.experts = experts
        self.rows = matrix.shape[0] // experts
        self.columns = matrix.shape[1]
        self.layout = Layout(form, isa)
        self.encoding = inputs.Encoding.of(self.layout)
        self.bulk_encoding = bulk_products.bulk_encoding(self.layout)
        self.records = pack(matrix, self.layout, experts)
        self.tasks = whole_strips(self.rows)
        self.strips = whole_strips(self.columns)
        self.max_tile = isa.tile if isinstance(form, Coded) else isa.float_tile
        self.scale = matrix.scale * (form.factor if isinstance(form, Coded) else 1)
        if matrix.bias is None:  # Scratch that nothing writes is zeros, and takes no memory.
            self.bias = scratch("never written", (experts, self.tasks * STRIP))
        else:
            self.bias = aligned_zeros((experts, self.tasks * STRIP), np.float32)
            self.bias[:, : self.rows] = matrix.bias.reshape(experts, -1)

    @property
    def _weights(self) -> dict[str, Argument]:
        return {"weights": self.records, "records": self.records.shape[2], "scale": self.scale}

    def encoding_for(self, in_bulk: bool) -> inputs.Encoding:
        """The encoding in which `product` takes its input."""
        return self.bulk_encoding if in_bulk and self.bulk_encoding else self.encoding

    def input_strips(self, encoding: inputs.Encoding) -> int:
        """The encoded strips in one token's input."""
        return self.strips * STRIP // encoding.columns

    def product(self, x: np.ndarray, tile: int, out: np.ndarray, in_bulk: bool = False) -> KernelCall:
        """The call that multiplies an encoded x by this matrix.

        out: `[tokens, padded rows]`, or `[threads, tokens, a task's rows]` if the same task's next call consumes it.
        """
        spec = products.ProductSpec(self.layout, tile)
        arguments: dict[str, Argument] = {**self._weights, "bias": self.bias, "x": x, "tiles": TILES, "out": out}
        arguments["token_stride"] = out.strides[-2]
        is_by_thread = out.ndim == 3
        if is_by_thread:
            arguments |= {"task_rows": out.shape[-1], "task_stride": 0, "thread_stride": out.strides[0]}
        else:
            arguments |= {"task_rows": STRIP, "task_stride": 4 * STRIP, "thread_stride": 0}
        if in_bulk and self.bulk_encoding:
            return KernelCall(bulk_products.bulk_product, spec, arguments)

        arguments |= {"spare": 0, "spare_stride": 0, "prefetch": prefetch_settings}
        if expanded := self.layout.expanded:
            panel_bytes = self.records.shape[2] * expanded.record.itemsize
            spare = scratch("decoded panel", (MAX_THREADS, panel_bytes), np.uint8)
            arguments |= {"spare": spare, "spare_stride": spare.strides[0]}
        return KernelCall(products.product, spec, arguments)

    def lookup(self, ids: np.ndarray, out: np.ndarray) -> KernelCall:
        """The call that dequantizes the rows `ids` into `out`, which is `[tokens, padded columns]`."""
        return KernelCall(products.lookup, self.layout, self._weights | {"ids": ids, "out": out})

    def input_scratch(self, name: str, tokens: int) -> np.ndarray:
        """Scratch memory for an encoded input. It is large enough for either encoding."""
        return scratch(name, (tokens, self.strips * self.encoding.strip_bytes), np.uint8)


@functools.cache
def best_tile(tokens: int, largest: int) -> int:
    """The size of tile that takes this many tokens fastest, counting their padding and the passes over the weights."""
    return min(range(largest, 0, -1), key=lambda size: ceil_div(tokens, size) * (size + PASS_COST))


def tile_counts(tokens: int, tile: int) -> dict[Hashable, int]:
    """The values of the counts of tokens and tiles, for one run of a program."""
    return {TOKENS.name: tokens, PADDED_TOKENS.name: round_up(tokens, tile), TILES.name: ceil_div(tokens, tile)}


def gate_and_up(tokens: int, rows: int = STRIP) -> np.ndarray:
    """Scratch `[2, threads, tokens, rows]` for the rows of gate and up that each thread is about to activate."""
    return scratch("gate and up", (MAX_THREADS, 2, round_up(tokens, 32), rows)).swapaxes(0, 1)


def _input_tiling(matrix: PanelMatrix, encoding: inputs.Encoding, tile: int) -> dict[str, Argument]:
    """The arguments that give an encoded input's shape."""
    return {"strips": matrix.input_strips(encoding), "tile": PADDED_TOKENS if encoding.is_bulk else tile}


class _EncodedInputs(NamedTuple):
    wave: Wave  # which fills the buffers
    buffers: list[np.ndarray]  # each matrix's input


def _encode(x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], in_bulk: bool) -> _EncodedInputs:
    """Encode x once for each encoding that the matrices need."""
    buffers: dict[inputs.Encoding, np.ndarray] = {}
    calls = []
    for matrix in matrices:
        encoding = matrix.encoding_for(in_bulk)
        if encoding not in buffers:
            buffers[encoding] = matrix.input_scratch(f"input {len(buffers)}", len(x))
            arguments = _input_tiling(matrix, encoding, tile)
            arguments |= {"x": x, "token_stride": x.strides[0], "out": buffers[encoding]}
            calls.append(KernelCall(inputs.encode_rows, encoding, arguments))
    return _EncodedInputs(Wave(PADDED_TOKENS, calls), [buffers[matrix.encoding_for(in_bulk)] for matrix in matrices])


def product_waves(
    x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], outs: Sequence[np.ndarray], in_bulk: bool = False
) -> list[Wave]:
    """The waves that multiply x, which is float32 `[token capacity, padded columns]`, by each matrix."""
    encoded = _encode(x, tile, matrices, in_bulk)
    waves = [encoded.wave]
    for matrix, source, out in zip(matrices, encoded.buffers, outs, strict=True):
        waves.append(Wave(matrix.tasks, [matrix.product(source, tile, out, in_bulk)]))
    return waves


def block_waves(
    x: np.ndarray, tile: int, matrices: Sequence[PanelMatrix], activation: str, out: np.ndarray, in_bulk: bool = False
) -> list[Wave]:
    """The waves of `down(activation(gate(x)) * up(x))`. x is as for `product_waves`.

    One task computes some rows of gate and of up, and turns them into down's input while they are in the CPU's cache.
    """
    gate, up, down = matrices
    encoded = _encode(x, tile, (gate, up), in_bulk)
    gate_input, up_input = encoded.buffers
    encoding = down.encoding_for(in_bulk)
    hidden = down.input_scratch("hidden", len(x))
    strips = down.input_strips(encoding)
    task_strips = 1 if encoding.is_bulk else _task_strips(strips)
    gate_rows, up_rows = gate_and_up(len(x), task_strips * encoding.columns)
    gating_arguments = _input_tiling(down, encoding, tile) | {
        "gate": gate_rows,
        "up": up_rows,
        "thread_stride": gate_rows.strides[0],
        "task_strips": task_strips,
        "tokens": PADDED_TOKENS,
        "out": hidden,
    }
    fused = [
        gate.product(gate_input, tile, gate_rows, in_bulk),
        up.product(up_input, tile, up_rows, in_bulk),
        KernelCall(inputs.encode_gated, inputs.GatingSpec(encoding, ACTIVATIONS[activation]), gating_arguments),
    ]
    down_product = down.product(hidden, tile, out, in_bulk)
    return [encoded.wave, Wave(strips // task_strips, fused), Wave(down.tasks, [down_product])]


def _task_strips(strips: int) -> int:
    """The strips of down's input that one task makes.

    More are faster, because each switch between gate and up restarts a stream of reads, but threads need enough tasks.
    """
    for size in (4, 2):
        if strips % size == 0 and strips // size >= _MIN_TASKS_PER_THREAD * thread_count():
            return size
    return 1
