"""The `metal` backend: our kernels where they are right and fastest on this GPU, and MLX's own operations elsewhere."""

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx

from ...errors import UnsupportedError
from ...formats.matrix import QuantizedMatrix
from ..base import Operation
from ..packed import PackedMatrix
from ..stock import StockBackend, StockLinear, over_rows
from . import checks, choice, kernels
from .candidates import CANDIDATES, Candidate, Job


class Stage:
    """A product, or a gated pair. Once it has met a band of lengths and a dtype, calling it only extends the graph."""

    def __init__(
        self,
        matrices: Sequence[PackedMatrix],
        activation: str | None,
        only: str | None,
        expert_count: int | None = None,
    ) -> None:
        self._job = functools.partial(Job, tuple(matrices), activation, expert_count=expert_count)
        self._only = only
        self._routes: dict[tuple[int, mx.Dtype, mx.Dtype, bool], tuple[Candidate, Job]] = {}

    def __call__(self, x: mx.array, dtype: mx.Dtype, allows_half: bool, experts: mx.array | None = None) -> mx.array:
        tokens = choice.band(len(x))
        key = tokens, x.dtype, dtype, allows_half
        if key not in self._routes:
            job = self._job(dtype, allows_half)
            candidate = CANDIDATES[self._only] if self._only else choice.chooser.choose(job, tokens, x.dtype)
            if not candidate.applies(job, tokens):
                raise UnsupportedError("not for this length or dtype")
            choice.keep_scales(candidate, job, tokens)
            self._routes[key] = candidate, job
        candidate, job = self._routes[key]
        return candidate.run(job, x, experts)


class MetalLinear(StockLinear):
    def __init__(self, matrix: QuantizedMatrix, only: str | None) -> None:
        super().__init__(matrix)
        self.stage = Stage([self.packed], None, only)

    def product(self, x: mx.array) -> mx.array:
        return over_rows(lambda x: self.stage(x, x.dtype, x.dtype != mx.float32), x)

    def float32_product(self, x: mx.array) -> mx.array:
        return self.stage(x, mx.float32, False)

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        if not ids.size or not checks.lookup_passes(self.packed, dtype):
            return super().lookup(ids, dtype)
        return kernels.lookup(self.packed, ids.flatten(), dtype).reshape(*ids.shape, -1)


class MetalBackend(StockBackend):
    name = "metal"

    def __init__(self, only: str | None = None) -> None:
        """`only` names the one candidate to use, unchecked, so that the harness can check and time it."""
        self.only = only

    def linear(self, matrix: QuantizedMatrix) -> MetalLinear:
        return MetalLinear(matrix, self.only)

    def block(self, gate: StockLinear, up: StockLinear, down: StockLinear, activation: str) -> Operation:
        return functools.partial(over_rows, self._block([gate.packed, up.packed, down.packed], activation))

    def routed_block(
        self, matrices: Sequence[PackedMatrix], count: int, activation: str
    ) -> Callable[[mx.array, mx.array], mx.array]:
        return self._block(matrices, activation, count)

    def _block(
        self, matrices: Sequence[PackedMatrix], activation: str, expert_count: int | None = None
    ) -> Callable[..., mx.array]:
        gated = Stage(matrices[:2], activation, self.only, expert_count)
        down = Stage(matrices[2:], None, self.only, expert_count)

        def run(x: mx.array, experts: mx.array | None = None) -> mx.array:
            half = x.dtype != mx.float32
            hidden = gated(x, mx.float32, half, experts)  # It may pass float16's range when the output doesn't.
            return down(hidden, mx.float32 if expert_count else x.dtype, half, experts)

        return run
