"""Lowering a graph in which some regions are kernels."""

import functools
import operator
from collections.abc import Callable, Sequence

import mlx.core as mx

from ....graph.nodes import Node
from ....runner.layout import CacheNodes
from ...mlx.lowering import STEP, MlxProgram, TapeValue, squeezed
from ...mlx.stage import CallShape, StagePlanner
from ...mlx.step import Step
from ...plans import plan_cache
from .kernel import FusedKernel, Launch
from .regions import Contracted, size_of


class FusedProgram(MlxProgram):
    """An `MlxProgram` for a graph with stage nodes, which launches these kernels in place of their regions."""

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        caches: CacheNodes | None,
        kernels: Sequence[FusedKernel],
        plan_stage: StagePlanner,
    ) -> None:
        self._kernel_of = {output: kernel for kernel in kernels for output in kernel.region.outputs}
        self._plan_stage = plan_stage
        super().__init__(inputs, outputs, caches)

    def _in_order(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
        return Contracted(inputs, outputs, {kernel.region for kernel in self._kernel_of.values()}).nodes

    def _lower(self, node: Node) -> None:
        if node not in self._kernel_of:
            super()._lower(node)
        elif node not in self._values:  # A region's first output brings the others with it.
            self._launch(self._kernel_of[node])

    def _launch(self, kernel: FusedKernel) -> None:
        region = kernel.region
        plan = functools.cache(kernel.plan)
        if region.recurrent:
            assert self._caches
            indices = list(map(self._caches.recurrent.index, region.recurrent))
            arguments = [self._shaped(node, squeezed(node.shape)) for node in region.inputs]
            results = self._call(_recurrent_call(kernel, plan, indices), STEP, *arguments)
        else:  # A kernel reads its inputs whatever their shapes are.
            arguments = list(map(self._kernel_input, region.inputs))
            results = self._call(lambda x, *others: plan(len(x))(x, *others), *arguments)
        for index, output in enumerate(region.outputs):
            self._values[output] = TapeValue(self._call(operator.itemgetter(index), results), squeezed(output.shape))

    def _kernel_input(self, node: Node) -> int:
        if node.operation == "position" and node not in self._values:
            self._values[node] = TapeValue(self._call(_positions, STEP), ())
        return self._value(node).number

    def _stage(self, node: Node, x: Node, chosen: Node | None = None) -> TapeValue:
        plan_stage = self._plan_stage
        stage = node.setting
        if chosen is None:
            plan = plan_cache(lambda tokens: plan_stage(stage, CallShape.of(tokens)))
            return TapeValue(self._call(lambda x: plan(len(x))(x), self._shaped(x, x.shape[-1:])), node.shape[-1:])
        x_rows = size_of(x) // stage.columns
        choices = chosen.shape[-1]
        routed = plan_cache(lambda tokens: plan_stage(stage, CallShape((tokens, x_rows), (tokens, choices))))
        arguments = [self._shaped(x, (x_rows, stage.columns)), self._shaped(chosen, (choices,))]
        return TapeValue(self._call(lambda x, experts: routed(len(x))(x, experts), *arguments), node.shape[-2:])


def _positions(step: Step) -> mx.array:
    return mx.array([step.positions], mx.int32) if isinstance(step.positions, int) else step.positions


def _recurrent_call(kernel: FusedKernel, plan: Callable[[int], Launch], indices: Sequence[int]) -> Launch:
    """A function of a step and the region's inputs, which launches the kernel on each sequence's tokens and states."""
    region = kernel.region
    *history_indices, state_index = indices
    convolved = [region.inputs.index(convolution.inputs[0]) for convolution in region.recurrent[:-1]]

    def call(step: Step, *inputs: mx.array) -> list[mx.array]:
        outputs = []
        for cache, length, *own in zip(step.caches, step.lengths, *map(step.split, inputs), strict=True):
            output, *results, state = plan(length)(*own, *map(cache.state, indices))
            for index, x in zip(history_indices, convolved, strict=True):
                cache.replace_state(index, results.pop(), [own[x]])
            cache.replace_state(state_index, state, results)
            outputs.append(output)
        return outputs if len(outputs) == 1 else [mx.concatenate(outputs)]

    return call
