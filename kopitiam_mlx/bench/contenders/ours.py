"""Our backends, as contenders on one block."""

import functools
from collections.abc import Sequence

import mlx.core as mx

from ...backends import get_backend
from ...backends.base import Planned
from ...backends.metal import MetalBackend
from ...backends.metal.stage_contest import MOST_TRIAL_BYTES
from ...backends.mlx import slabs
from ...backends.mlx.packed import affine_bytes
from ...formats.matrix import BlockWeights
from ...mlp import GatedMLP
from ...reference import accuracy
from ..hardware import limits
from .base import Contender, TimedCall


class Ours(Contender[Planned]):
    """One of our backends. With a name such as `metal:tile`, it runs only that Metal candidate."""

    ours = True

    def __init__(self, name: str, weights: BlockWeights, dtype: mx.Dtype) -> None:
        super().__init__(weights, dtype)
        backend_name, _, candidate = name.partition(":")
        self.backend = get_backend(backend_name)
        self.description = f"our {backend_name} backend"
        self.weight_bytes = weights.loaded_bytes
        self.error_limit = accuracy.error_limit(weights, dtype, backend_name)
        if backend_name == "cpu":
            self.untracked_bytes = self.weight_bytes
            self.arithmetic_limit = limits.CPU_INT8 if weights.any_quantized else limits.CPU_FLOAT
        else:
            self._use_mlx_default_device()
            self.layout = "packed"
            self.scratch_bytes = max(slabs.MOST_LIVE_BYTES, MOST_TRIAL_BYTES)
            self.extra_bytes = _affine_scale_bytes(weights, backend_name, dtype)
        if candidate:
            self.backend = MetalBackend(candidate)
            self.description = f"only our metal backend's {candidate} candidate"

    def load(self) -> GatedMLP:
        return GatedMLP(self.weights, self.backend)

    def borrow(self, loaded: Planned) -> Planned:
        assert isinstance(loaded, GatedMLP), "copies are borrowed from the contender that loaded them"
        planner = self.backend.block(loaded.gate_proj, loaded.up_proj, loaded.down_proj, self.weights.activation)
        block = Planned()
        block.follow(planner, self.weights.hidden, self.weights.hidden)
        return block

    def calls(self, copies: Sequence[Planned], x: mx.array) -> list[TimedCall]:
        return [functools.partial(block, x) for block in copies]


def _affine_scale_bytes(weights: BlockWeights, backend_name: str, dtype: mx.Dtype) -> int:
    """The scales and offsets that are added to a copy when MLX's own kernels run on it."""
    scale_dtypes = [mx.float32]
    if backend_name == "metal" and dtype != mx.float32:
        scale_dtypes.append(mx.float16)
    return sum(
        affine_bytes(matrix.format.form, matrix.shape, scale_dtype)
        for matrix in weights.matrices
        for scale_dtype in scale_dtypes
    )
