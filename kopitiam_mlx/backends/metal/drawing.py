"""Launching the two kernels that draw a token from each of a step's rows of logits."""

import struct
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ...runner import drawing
from ...runner.drawing import DrawnRow, RowToDraw
from ...support.arithmetic import ceil_div, round_up
from ..mlx.packed import MIN_BUFFER_ELEMENTS
from . import variants
from .kernels import SIMD_WIDTH
from .launching import MOST_BUFFERS, kernel_from

VOCABULARIES = range(MIN_BUFFER_ELEMENTS, 1 << 24)  # They are in device memory, and float32 holds their ids exactly.
MOST_ARRAYS = MOST_BUFFERS - 4  # of logits in a launch, beside the table, the summaries and the two results
_BLOCK = 128  # logits
_SIMDGROUPS = 8
_THREADS = _SIMDGROUPS * SIMD_WIDTH
_ENTRY = struct.Struct("=4I fIffII")  # a row of the table: where its logits are, and its `DrawRule`
_ENTRY_WORDS = _ENTRY.size // mx.uint32.size


class DrawingKernels:
    """Draws from any number of rows, in two dispatches for every `MOST_ARRAYS` arrays that hold them."""

    def __init__(self) -> None:
        arrays = [f"logits{number}" for number in range(MOST_ARRAYS)]
        opening = f"const device float* all_logits[] = {{{', '.join(arrays)}}};\n"
        self._summarise = kernel_from("summaries", ["table", *arrays], ["summaries"], _constants(), opening)
        header = _constants() + _hash_function() + variants.source("logits")
        self._draw = kernel_from("drawing", ["summaries", "table", *arrays], ["tokens", "log_totals"], header, opening)

    def __call__(self, rows: Sequence[RowToDraw]) -> list[DrawnRow]:
        drawn = []
        arrays: list[mx.array] = []
        entries: list[bytes] = []
        vocabulary = rows[0].logits.shape[1]
        blocks = round_up(ceil_div(vocabulary, _BLOCK), _SIMDGROUPS)
        for logits, row, rule in rows:
            if not arrays or logits is not arrays[-1]:
                if len(arrays) == MOST_ARRAYS:
                    drawn += self._launch(arrays, entries, blocks)
                    arrays = []
                    entries = []
                arrays.append(logits)
            entries.append(_ENTRY.pack(vocabulary, blocks, len(arrays) - 1, row, *rule))
        return drawn + self._launch(arrays, entries, blocks)

    def _launch(self, arrays: list[mx.array], entries: list[bytes], blocks: int) -> list[DrawnRow]:
        """Spare inputs repeat the first, so that one variant serves any number of arrays."""
        count = len(entries)
        table = mx.array(np.frombuffer(b"".join(entries), np.uint32))
        inputs = [table, *arrays, *[arrays[0]] * (MOST_ARRAYS - len(arrays))]
        (summaries,) = self._summarise(
            inputs=inputs,
            output_shapes=[(count, blocks, 2)],
            output_dtypes=[mx.float32],
            grid=(blocks * SIMD_WIDTH, count, 1),
            threadgroup=(_THREADS, 1, 1),
        )
        tokens, log_totals = self._draw(
            inputs=[summaries, *inputs],
            output_shapes=[(count,), (count,)],
            output_dtypes=[mx.uint32, mx.float32],
            grid=(_THREADS, count, 1),
            threadgroup=(_THREADS, 1, 1),
        )
        # Indexing by a number would be a dispatch for each row, where these are views.
        by_row = zip(mx.split(tokens, count), mx.split(log_totals, count), strict=True)
        return [DrawnRow(token.squeeze(), log_total.squeeze()) for token, log_total in by_row]


def _constants() -> str:
    counts = {"BLOCK": _BLOCK, "SIMDGROUPS": _SIMDGROUPS, "TABLE_COLUMNS": _ENTRY_WORDS}
    numbers = {
        "LARGEST": 3e38,  # It stands for infinity, which fast arithmetic may not honour.
        "NEGLIGIBLE": drawing.NEGLIGIBLE,
        "MOST_TOP_P": drawing.MOST_TOP_P,
        "UNIFORM_SCALE": drawing.UNIFORM_SCALE,
        "MOST_UNIFORM": drawing.MOST_UNIFORM,
    }
    lines = [f"uint KM_{name} = {value};" for name, value in counts.items()]
    lines += [f"float KM_{name} = {value!r}f;" for name, value in numbers.items()]
    return "".join(f"static constant constexpr const {line}\n" for line in lines)


def _hash_function() -> str:
    steps = "".join(f"x = (x ^ x >> {shift}) * {factor}u;\n" for shift, factor in drawing.HASH_STEPS)
    return f"METAL_FUNC uint km_hash(uint x) {{\n{steps}return x ^ x >> {drawing.HASH_LAST_SHIFT};\n}}\n"
