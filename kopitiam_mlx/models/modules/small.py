"""Modules of a few lines."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...backends.base import Linear
from ...graph import markers
from .rotation import RotatedLinear


class Embedding(nn.Module):
    """Replaces `nn.Embedding` with a lookup in one of a backend's matrices."""

    def __init__(self, rows: Linear | RotatedLinear, dtype: mx.Dtype) -> None:
        super().__init__()
        self.rows = rows
        self.dtype = dtype

    def __call__(self, ids: mx.array) -> mx.array:
        return self.rows.lookup(ids, self.dtype)

    def as_linear(self, x: mx.array) -> mx.array:
        """Use the embedding as the output head, as mlx-lm's tied models do."""
        return self.rows(x)


class Float32Norm(nn.RMSNorm):
    """An RMS norm whose weights are float32, and whose result keeps its input's dtype."""

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x).astype(x.dtype)


class GroupedNorm(nn.Module):
    """An RMS norm of each of several equal parts of a row, with a weight for the whole row."""

    def __init__(self, weight: mx.array, groups: int, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.groups = groups
        self.epsilon = epsilon

    def __call__(self, x: mx.array) -> mx.array:
        normed = mx.fast.rms_norm(mx.unflatten(x, -1, (self.groups, -1)), None, self.epsilon)
        return (normed.flatten(-2) * self.weight).astype(x.dtype)


class NormedBranch(nn.Module):
    """A `branch` and then a `norm`, both of which loading sets."""

    def __call__(self, x: mx.array) -> mx.array:
        return self.norm(self.branch(x))


class BackendModule(nn.Module):
    """Wraps one of a backend's operations as a module: its routed experts, or its product for each head."""

    def __init__(self, operation: Callable[..., mx.array]) -> None:
        super().__init__()
        self.operation = operation

    def __call__(self, *inputs: mx.array) -> mx.array:
        return self.operation(*inputs)


class SoftCapped(nn.Module):
    """A product whose results are squashed to lie between `-cap` and `cap`."""

    def __init__(self, product: Linear, cap: float) -> None:
        super().__init__()
        self.product = product
        self.cap = cap

    def __call__(self, x: mx.array) -> mx.array:
        return mx.tanh(self.product(x) / self.cap) * self.cap


class Convolution(nn.Module):
    """A depthwise convolution along the tokens, with a weight of `[channels, taps, 1]`."""

    def __init__(self, weight: mx.array, bias: mx.array | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def __call__(self, x: mx.array) -> mx.array:
        """x: `[batch, taps - 1 + tokens, channels]`, which starts with the earlier rows that the first token needs."""
        if markers.is_tracing():
            weight_by_tap = np.array(self.weight.astype(mx.float32))[..., 0].T
            y = markers.convolution(x, weight_by_tap)
        else:
            y = mx.conv1d(x, self.weight, groups=len(self.weight))
        if self.bias is not None:
            y = y + self.bias
        return y.astype(x.dtype)


class InterleavedHeads(nn.Module):
    """A product whose input has its heads in groups, but whose columns take one head from each group in turn."""

    def __init__(self, product: Linear, groups: int, head_size: int) -> None:
        super().__init__()
        self.product = product
        self.groups = groups
        self.head_size = head_size

    def __call__(self, x: mx.array) -> mx.array:
        grouped = mx.unflatten(x, -1, (self.groups, -1, self.head_size))
        return self.product(grouped.swapaxes(-2, -3).flatten(-3))
