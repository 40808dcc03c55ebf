"""Running a program on any number of rows, from MLX or NumPy."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...support.arithmetic import ceil_div
from .kernels.inputs import convert_rows
from .linear import MAX_TOKENS, PanelMatrix, tiling
from .panels import STEP
from .runtime.bridge import row_bytes, to_numpy, without_gradient
from .runtime.memory import scratch
from .runtime.programs import KernelCall, Program, Wave, lock

MakeWaves = Callable[[np.ndarray, int, np.ndarray], list[Wave]]  # from x, the tile size and the output
_WHOLE_TILES = 12  # The common tile sizes divide it.


class _Prepared(NamedTuple):
    program: Program
    x: np.ndarray
    padding: np.ndarray
    result: np.ndarray


class RowFunction:
    """A function from `[tokens, columns]` to `[tokens, rows]`, with a program for each number of tokens."""

    def __init__(self, matrices: Sequence[PanelMatrix], make_waves: MakeWaves) -> None:
        self.matrices, self.make_waves = matrices, make_waves
        self._programs: dict[tuple[int, np.dtype], _Prepared] = {}

    def __deepcopy__(self, memo: object) -> "RowFunction":
        return self  # Its programs hold addresses, and its weights never change.

    def __call__(self, x: mx.array) -> mx.array:
        return _call(x, self)

    def run(self, x: np.ndarray) -> np.ndarray:
        """x is float32 or float16, and so is the result. It may be scratch: hold the lock until it has been read."""
        if len(x) > MAX_TOKENS:
            return np.concatenate([self.run(x[part]).copy() for part in chunks(len(x))])
        key = len(x), x.dtype
        if key not in self._programs:
            self._programs[key] = self._prepare(*key)
        prepared = self._programs[key]
        prepared.x[:] = x
        if prepared.padding.size:
            prepared.padding[:] = 0
        prepared.program.run()
        return prepared.result

    def _prepare(self, tokens: int, dtype: np.dtype) -> _Prepared:
        first, last = self.matrices[0], self.matrices[-1]
        tile, padded = tiling(tokens, self.matrices)
        x, out = scratch("x", (padded, first.steps * STEP)), scratch("out", (padded, last.tasks * STEP))
        waves = self.make_waves(x, tile, out)

        def converting(source: np.ndarray, target: np.ndarray) -> Wave:
            spec = first.layout.isa, source.dtype.name, target.dtype.name
            return Wave(
                tokens, [KernelCall(convert_rows, spec, {"x": source, "out": target, "width": source.shape[1]})]
            )

        if dtype == np.float16:  # NumPy and MLX convert it one number at a time.
            half_x, half_out = scratch("half x", x.shape, dtype), scratch("half out", out.shape, dtype)
            waves, x, out = [converting(half_x, x), *waves, converting(out, half_out)], half_x, half_out
        return _Prepared(Program(waves), x[:tokens, : first.columns], x[:, first.columns :], out[:tokens, : last.rows])


@without_gradient
def _call(x: mx.array, function: RowFunction) -> mx.array:
    *leading, columns = x.shape
    tokens = x.size // columns
    if tokens <= MAX_TOKENS:
        rows = to_numpy(x).reshape(tokens, columns)
        with lock:
            return mx.array(function.run(rows).reshape(*leading, -1), x.dtype)
    # Each part goes straight into the result's own memory, so nothing else grows with the length.
    flat, result = x.reshape(tokens, columns), mx.zeros((*leading, function.matrices[-1].rows), x.dtype)
    memory = np.frombuffer(result, np.uint8).reshape(tokens, -1)  # type: ignore[call-overload]
    for part in chunks(tokens):
        rows = to_numpy(flat[part])
        with lock:
            memory[part] = row_bytes(function.run(rows), x.dtype)
    return result


def chunks(tokens: int, most: int = MAX_TOKENS) -> Iterator[slice]:
    """Nearly equal runs, in whole tiles, so that no short remainder reads all the weights again."""
    count = ceil_div(tokens, most)
    size = min(ceil_div(tokens, count * _WHOLE_TILES) * _WHOLE_TILES, most)
    return (slice(start, min(start + size, tokens)) for start in range(0, tokens, size))
