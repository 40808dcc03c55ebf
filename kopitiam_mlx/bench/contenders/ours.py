"""Our backends, as contenders."""

import mlx.core as mx

from ...backends import get_backend
from ...backends.base import Planned
from ...backends.metal import MetalBackend
from ...backends.metal.timing import MOST_TRIAL_BYTES
from ...backends.mlx import slabs
from ...backends.mlx.packed import affine_bytes
from ...formats.matrix import BlockWeights
from ...mlp import GatedMLP
from ...reference import accuracy
from ..hardware import limits
from .base import Contender


class Ours(Contender):
    ours = True

    def __init__(self, name: str, weights: BlockWeights, dtype: mx.Dtype) -> None:
        super().__init__(weights, dtype)
        name, _, candidate = name.partition(":")
        self.backend = get_backend(name)
        self.description = f"our {name} backend"
        self.weight_bytes, self.error_limit = weights.loaded_bytes, accuracy.error_limit(weights, dtype, name)
        if name != "cpu":
            self._use_default_device()
            self.layout, self.passing_bytes = "packed", max(slabs.MOST_LIVE_BYTES, MOST_TRIAL_BYTES)
            scales = [mx.float32, *[mx.float16] * (name == "metal" and dtype != mx.float32)]
            self.added_bytes = sum(affine_bytes(m.format.form, m.shape, d) for m in weights.matrices for d in scales)
        else:
            self.native_bytes = self.weight_bytes
            self.arithmetic_limit = limits.CPU_INT8 if weights.any_quantized else limits.CPU_FLOAT
        if candidate:
            self.backend, self.description = MetalBackend(candidate), f"only our metal backend's {candidate} candidate"

    def load(self) -> GatedMLP:
        return GatedMLP(self.weights, self.backend)

    def borrow(self, loaded: GatedMLP) -> Planned:
        planner = self.backend.block(loaded.gate_proj, loaded.up_proj, loaded.down_proj, self.weights.activation)
        (block := Planned()).follow(planner, self.weights.hidden, self.weights.hidden)
        return block
