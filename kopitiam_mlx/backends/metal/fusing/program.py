"""The program that fuses a step if it is short."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import mlx.core as mx

from ....graph.nodes import Node
from ....runner.layout import CacheNodes
from ...mlx.lowering import MlxProgram
from ...mlx.stage import MIN_SORTED_CHOICES
from ...mlx.step import Step
from ...plans import plan_cache
from .contest import FUSED, FusionContest
from .kernel import MOST_TOKENS, FusedKernel, KernelCode
from .lowering import FusedProgram
from .patterns import find_regions
from .sources import write_kernel
from .stages import with_stage_nodes

if TYPE_CHECKING:
    from .. import MetalBackend

_PROGRAMS_KEPT = 8  # Steps of different lengths mostly choose the same kernels, and then share a program.


class FusingProgram:
    """A `StepProgram` in which a short step gets the fused kernels that are right and no slower at its length."""

    def __init__(
        self, backend: "MetalBackend", inputs: Sequence[Node], outputs: Sequence[Node], caches: CacheNodes | None = None
    ) -> None:
        self._plain = MlxProgram(inputs, outputs, caches)
        make_fuser = functools.cache(functools.partial(_Fuser, backend, inputs, outputs, caches))
        self._short_program = plan_cache(lambda tokens, lengths: make_fuser().program(tokens, lengths))

    def __call__(self, step: Step | None, *inputs: mx.array) -> list[mx.array]:
        tokens = step.tokens if step else len(inputs[0])
        if tokens > MOST_TOKENS:
            return self._plain(step, *inputs)
        lengths = frozenset(step.lengths if step else ())
        program = self._short_program(tokens, lengths) or self._plain
        return program(step, *inputs)

    def warm_up(self) -> None:
        self._short_program(1, frozenset([1]))


class _Fuser:
    """A graph's fused kernels, and the programs that use some of them."""

    def __init__(
        self, backend: "MetalBackend", inputs: Sequence[Node], outputs: Sequence[Node], caches: CacheNodes | None
    ) -> None:
        self._backend = backend
        new = with_stage_nodes(inputs, outputs)
        outputs = [new[node] for node in outputs]
        if caches:
            kv_nodes = [new[node] for node in caches.kv_nodes]
            caches = caches._replace(kv_nodes=kv_nodes, recurrent=[new[node] for node in caches.recurrent])
        self._choices = max((node.inputs[1].shape[-1] for node in new if node.operation == "experts"), default=0)

        self._alike: dict[KernelCode, list[FusedKernel]] = defaultdict(list)
        for kernel in filter(None, map(write_kernel, find_regions(inputs, outputs))):
            self._alike[kernel.code].append(kernel)
        alike = self._alike

        def lowered(codes: tuple[KernelCode, ...]) -> MlxProgram:
            kernels = [kernel for code in codes for kernel in alike[code]]
            return FusedProgram(inputs, outputs, caches, kernels, backend.plan_stage)

        self._lowered: Callable[..., MlxProgram] = functools.lru_cache(_PROGRAMS_KEPT)(lowered)

    def program(self, tokens: int, lengths: frozenset[int]) -> MlxProgram | None:
        """The program for a step of this many tokens, whose segments have these lengths, if it fuses anything."""
        if tokens * self._choices >= MIN_SORTED_CHOICES:  # Only the plain program sorts the choices by expert.
            return None
        codes = tuple(code for code in self._alike if self._is_chosen(code, tokens, lengths))
        return self._lowered(codes) if codes else None

    def _is_chosen(self, code: KernelCode, tokens: int, lengths: frozenset[int]) -> bool:
        alike = self._alike[code]
        launched_on = lengths if alike[0].region.recurrent else [tokens]  # A recurrence takes one sequence at a time.
        if max(launched_on) > code.most_tokens:
            return False
        return all(self._backend.choose(FusionContest(alike, count, self._backend)) == FUSED for count in launched_on)
