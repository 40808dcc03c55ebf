"""Running a matrix that has a rotation folded in. `files/rotation.py` gives the arithmetic."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...backends.base import Linear


class SignedHadamard:
    """The rotation of rows of one width. It works in float32, as the files were calibrated."""

    def __init__(self, block: int, signs: np.ndarray | None) -> None:
        self._block = block
        self._signs = None if signs is None else mx.array(signs.reshape(-1, block))

    def forward(self, x: mx.array) -> mx.array:
        """Rotate x: `[..., width]`. `Graph.final_hidden` knows these steps by the reshapes around them."""
        return mx.hadamard_transform(self._flipped(self._blocks(x))).astype(x.dtype).flatten(-2)

    def back(self, x: mx.array) -> mx.array:
        """Undo `forward`."""
        return self._flipped(mx.hadamard_transform(self._blocks(x))).astype(x.dtype).flatten(-2)

    def _blocks(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, -1, (-1, self._block)).astype(mx.float32)

    def _flipped(self, blocks: mx.array) -> mx.array:
        return blocks if self._signs is None else blocks * self._signs


class RotatedLinear(nn.Module):
    """Acts as the matrix did before its rotation was folded in."""

    def __init__(self, stored: Linear, rotation: SignedHadamard) -> None:
        super().__init__()
        self.stored = stored
        self.rotation = rotation

    def __call__(self, x: mx.array) -> mx.array:
        return self.stored(self.rotation.forward(x))

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        """The rows with these numbers."""
        return self.rotation.back(self.stored.lookup(ids, dtype))
