"""The contest between a fused kernel and its region's plain operations."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import mlx.core as mx

from ....runner.interface import Segment
from ....runner.layout import CacheLayout, CacheNodes
from ....support.arithmetic import ceil_div
from ...mlx import MlxBackend
from ...mlx.cache import MlxCache
from ...mlx.lowering import squeezed
from ...mlx.runner import recurrent_layer
from ...mlx.step import Step
from .. import checks
from ..contest import MOST_CALLS, PLAIN, Contest, TimedRun, chain
from ..stage_contest import CHAIN_BYTES
from . import checking
from .kernel import FusedKernel
from .lowering import FusedProgram
from .regions import Region, size_of

FUSED = "fused"
_NO_LAYOUT = CacheLayout(kv_shapes=(), kv_number_bytes=0, recurrent_numbers=0, recurrent_input_numbers=0)


class FusionContest(Contest):
    """One kernel's code on some number of tokens. `alike` has that code as each of a model's layers uses it."""

    names = (FUSED, PLAIN)

    def __init__(self, alike: Sequence[FusedKernel], tokens: int, backend: MlxBackend) -> None:
        self._alike = alike
        self._tokens = tokens
        self._backend = backend
        self.key = f"fused x{tokens} {_describe(alike[0].region)} {alike[0].code.digest}"

    def variant(self, name: str) -> str:
        return self.key

    def measure(self, name: str) -> checks.Measured:
        return checking.measure(self._alike[0], self._tokens)

    def likely(self) -> Iterable[Contest]:
        most_tokens = self._alike[0].code.most_tokens
        return [FusionContest(self._alike, tokens, self._backend) for tokens in range(1, most_tokens + 1)]

    def timed_runs(self, names: Sequence[str]) -> dict[str, TimedRun]:
        """The chain goes through the model's own layers, so that it needs no copies to find weights out of cache."""
        region = self._alike[0].region
        calls = min(ceil_div(CHAIN_BYTES, max(_weight_bytes(region), 1)), MOST_CALLS)
        kernels = list(itertools.islice(itertools.cycle(self._alike), calls))
        x = _shaped_inputs(region, self._tokens, seed=0)[0]
        return {
            name: functools.partial(chain, [self._call(kernel, name, seed) for seed, kernel in enumerate(kernels)], x)
            for name in names
        }

    def _call(self, kernel: FusedKernel, name: str, seed: int) -> Callable[[mx.array], mx.array]:
        """A function of the region's first input, whose result waits for all that the region writes."""
        backend = self._backend
        region = kernel.region
        caches = CacheNodes([], region.recurrent, _NO_LAYOUT)
        kernels = [kernel] if name == FUSED else []
        program = FusedProgram(region.inputs, region.outputs, caches, kernels, backend.plan_stage)
        cache = MlxCache(_NO_LAYOUT, [], [recurrent_layer(node, backend.recurrence) for node in region.recurrent])
        positions = range(checking.FIRST_POSITION, checking.FIRST_POSITION + self._tokens)
        step = Step([Segment(cache, [0] * self._tokens, positions, logits_wanted=0)])
        _, *others = _shaped_inputs(region, self._tokens, seed)

        def call(x: mx.array) -> mx.array:
            first, *rest = program(step, x, *others)
            return mx.depends(first, [*rest, *cache.arrays()]) if rest or region.recurrent else first

        return call


def _shaped_inputs(region: Region, tokens: int, seed: int) -> list[mx.array]:
    arrays = zip(checking.random_inputs(region, tokens, seed), region.inputs, strict=True)
    return [array.reshape(tokens, *squeezed(node.shape)) for array, node in arrays]


def _weight_bytes(region: Region) -> int:
    """The bytes of the matrices that one token reads."""
    stages = [node for node in region.nodes if node.operation == "stage"]
    return sum(node.setting.nbytes * size_of(node) // node.setting.matrices[0].rows for node in stages)


def _describe(region: Region) -> str:
    """Name a region for a reader of `doctor`, as in "rms_norm, Q4_K float16>float16"."""
    named = ("rms_norm", "rope", "softmax", "argsort", "convolution", "recurrence", "map")
    words = [
        checks.describe(node.setting) if node.operation == "stage" else node.operation
        for node in region.nodes
        if node.operation in ("stage", *named)
    ]
    return ", ".join(dict.fromkeys(words))
