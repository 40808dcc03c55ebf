"""The CPU's `Encoder`."""

from collections.abc import Hashable, Sequence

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
from .kernels.full_attention import FullAttentionSpec, attend_to_all, copy_heads
from .linear import MAX_TOKENS, TOKENS
from .lowering.section import MakeWaves, Mode, Section
from .lowering.views import View
from .rows import chunks
from .runtime.programs import Argument, Count, KernelCall, Program, Wave, Word, lock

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
    """A section with several inputs and several outputs. Its own threads copy them in and out."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self._output_shapes = [node.shape for node in outputs]
        super().__init__(Node("outputs", tuple(outputs), outputs[0].shape))

    def input(self, node: Node) -> View:
        view = super().input(node)
        # It goes first, because the values that live only within a task wouldn't survive a wave in mid-round.
        self._work.insert(0, _copying(view, ("input", node.setting), is_outward=False))
        return view

    def outputs(self, node: Node, *views: View) -> View:
        """Lower the node that hands out all the outputs."""
        views = tuple(map(self.by_token, views))
        self._work += [_copying(view, ("output", index), is_outward=True) for index, view in enumerate(views)]
        return views[0]

    def __call__(self, inputs: Sequence[Array], /) -> Sliced[list[Array]]:
        length = len(inputs[0])
        results = [_empty_rows(length, shape) for shape in self._output_shapes]
        arrays = {("input", index): np.ascontiguousarray(array) for index, array in enumerate(inputs)}
        arrays |= {("output", index): array for index, array in enumerate(results)}
        for part in chunks(length):
            counts: dict[Hashable, int] = {}
            for name, array in arrays.items():
                words = (array[part].ctypes.data, array.strides[0], array.strides[-2])
                counts |= {(name, index): word for index, word in enumerate(words)}
            with lock:
                self.run(part.stop - part.start, in_bulk=True, counts=counts)
            yield
        return list(results)


def _copying(view: View, array_name: Hashable, is_outward: bool) -> MakeWaves:
    """The copy between a view and one of the caller's arrays, whose place each run gives as counts."""
    size = view.indices.shape[-1]

    def make(mode: Mode) -> list[Wave]:
        inside: list[Word] = [view.array(), view.buffer.token_stride, 4 * size]
        outside = [Count((array_name, word)) for word in range(len(inside))]
        operands = [*outside, *inside] if is_outward else [*inside, *outside]
        arguments: dict[str, Argument] = {"heads": view.indices.size // size, "operands": operands}
        return [Wave(TOKENS, [KernelCall(copy_heads, size, arguments)])]

    return make


def _empty_rows(length: int, shape: Shape) -> np.ndarray:
    """`[length, *shape]`. Each head's rows lie together in memory, as attention reads them, which saves it a copy."""
    return np.moveaxis(np.empty((*shape[:-1], length, shape[-1]), np.float32), -2, 0)
