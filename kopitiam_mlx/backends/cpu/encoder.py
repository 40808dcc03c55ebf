"""The CPU's `Encoder`."""

import math
from collections.abc import Sequence

import numpy as np

from ...graph.fusing import fused
from ...graph.nodes import Node, Shape
from ...graph.rewriting import as_float32_maps, rewritten
from ...graph.row_graphs import RowGraph
from ...runner.encoder import Sliced
from ...runner.interface import Array
from ...support.arithmetic import ceil_div
from ...support.threads import thread_count
from . import instruction_sets
from .kernels.full_attention import FullAttentionSpec, attend_to_all
from .linear import MAX_TOKENS
from .lowering.section import Section
from .lowering.views import View
from .rows import chunks
from .runtime.programs import Argument, KernelCall, Program, Wave, lock

_THREAD_SLICE_WORK = 1 << 30  # multiplications, which take a core 10 to 50 ms


class CpuEncoder:
    """Runs a vision tower on the CPU's kernels."""

    slice_rows = MAX_TOKENS

    def lower(self, graph: RowGraph) -> "_RowSection":
        return _RowSection(fused(rewritten(graph.outputs, as_float32_maps)))

    def attend(self, queries: Array, keys: Array, values: Array, scale: float) -> Sliced[Array]:
        length, heads, size = queries.shape
        spec = FullAttentionSpec(instruction_sets.chosen(), size)
        out = np.empty((length, heads * size), np.float32)
        arguments: dict[str, Argument] = {"out": out, "heads": heads, "length": length, "scale": scale}
        for name, array in {"queries": queries, "keys": keys, "values": values}.items():
            arguments[name] = np.ascontiguousarray(np.swapaxes(np.asarray(array), 0, 1))

        tasks = heads * ceil_div(length, spec.lanes)
        slice_tasks = thread_count() * ceil_div(_THREAD_SLICE_WORK, 2 * spec.lanes * length * size)
        for first in range(0, tasks, slice_tasks):
            call = KernelCall(attend_to_all, spec, arguments | {"first_task": first})
            with lock:
                Program([Wave(min(slice_tasks, tasks - first), [call])]).run()
            yield
        return out


class _RowSection(Section):
    """A section with several inputs and several outputs."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._inputs: dict[int, View] = {}
        self._outputs: list[View] = []
        super().__init__(Node("outputs", tuple(outputs), outputs[0].shape))

    def input(self, node: Node) -> View:
        self._inputs[node.setting] = super().input(node)
        return self._inputs[node.setting]

    def outputs(self, node: Node, *views: View) -> View:
        """Lower the node that keeps all the outputs until the program's end."""
        self._outputs = [self.by_token(view) for view in views]
        return self._outputs[0]

    def __call__(self, inputs: Sequence[Array], /) -> Sliced[list[Array]]:
        length = len(inputs[0])
        results = [_empty_rows(length, view.indices.shape) for view in self._outputs]
        for part in chunks(length):
            count = part.stop - part.start
            with lock:
                for index, view in self._inputs.items():
                    _rows_of(view, count)[:] = inputs[index][part]
                self.run(count, in_bulk=True)
                for result, view in zip(results, self._outputs, strict=True):
                    result[part] = _rows_of(view, count)
            yield
        return list(results)


def _rows_of(view: View, count: int) -> np.ndarray:
    shape = view.indices.shape
    return view.array()[:count, : math.prod(shape)].reshape(count, *shape)


def _empty_rows(length: int, shape: Shape) -> np.ndarray:
    """`[length, *shape]`. Each head's rows lie together in memory, as attention reads them, which saves it a copy."""
    return np.moveaxis(np.empty((*shape[:-1], length, shape[-1]), np.float32), -2, 0)
