"""The `Encoder` of the `mlx` and `metal` backends."""

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx

from ...graph.fusing import fused
from ...graph.row_graphs import RowGraph
from ...runner.encoder import RowProgram, Sliced
from ...runner.interface import Array
from ...support import host
from ...support.arithmetic import ceil_div
from .lowering import MlxProgram

_LARGEST_FUSED_HEAD = 128
_MULTIPLICATIONS_PER_ROW = 1 << 24  # Attention's slices have about the work of a large tower's layer on `slice_rows`.


class MlxEncoder:
    """Runs a vision tower on MLX. It waits for each slice, so that a step of decoding is never queued behind many."""

    def __init__(self, holds_scores: Callable[[int, int], bool]) -> None:
        self.slice_rows = 1024 if host.current.gpu_is_default() else 128
        self._holds_scores = holds_scores

    def lower(self, graph: RowGraph) -> RowProgram:
        nodes = fused([*graph.inputs, *graph.outputs])
        program = MlxProgram(nodes[: len(graph.inputs)], nodes[len(graph.inputs) :])

        def run(inputs: Sequence[Array]) -> Sliced[list[Array]]:
            return list((yield from _in_slices(functools.partial(program, None), inputs, self.slice_rows)))

        return run

    def attend(self, queries: Array, keys: Array, values: Array, scale: float) -> Sliced[Array]:
        length, heads, size = queries.shape
        # Zeros widen a head to a size for which MLX has a kernel that never writes out the scores.
        sizes = range(size, _LARGEST_FUSED_HEAD + 1)
        padding = next((wider for wider in sizes if not self._holds_scores(wider, wider)), size) - size

        def by_head(rows: Array) -> mx.array:
            array = mx.asarray(rows).swapaxes(0, 1)[None]
            return mx.pad(array, [(0, 0), (0, 0), (0, 0), (0, padding)]) if padding else array

        all_keys = by_head(keys)
        all_values = by_head(values)

        def attend_some(rows: mx.array) -> list[mx.array]:
            attended = mx.fast.scaled_dot_product_attention(by_head(rows), all_keys, all_values, scale=scale)
            return [attended[0, :, :, :size].swapaxes(0, 1).flatten(1)]

        slice_rows = ceil_div(self.slice_rows * _MULTIPLICATIONS_PER_ROW, 2 * length * heads * size)
        (result,) = yield from _in_slices(attend_some, [queries], slice_rows)
        return result


def _in_slices(
    function: Callable[..., list[mx.array]], inputs: Sequence[Array], most_rows: int
) -> Sliced[list[mx.array]]:
    """Apply a function to nearly equal slices of the inputs' rows, and join its results."""
    length = len(inputs[0])
    rows = ceil_div(length, ceil_div(length, most_rows))
    results = []
    for start in range(0, length, rows):
        results.append(function(*(mx.asarray(array[start : start + rows]) for array in inputs)))
        mx.eval(results[-1])
        yield
    return [mx.concatenate(list(parts)) for parts in zip(*results, strict=True)]
