"""What the harness needs of anything that it times on one block."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ...formats.matrix import BlockWeights, QuantizedMatrix
from ...support import host
from ..hardware import limits

TimedCall = Callable[[], Any]


class Contender(abc.ABC):
    """One way to compute one block in one dtype. The constructor raises `UnsupportedError` if it can't here."""

    ours = False
    description: str
    weight_bytes: int
    error_limit: float
    bandwidth_limit = limits.CPU_BANDWIDTH
    arithmetic_limit: str | None = limits.CPU_FLOAT
    lazy = False  # whether calls can be queued and evaluated together
    native_bytes = 0  # what a copy holds outside NumPy's and MLX's accounts
    added_bytes = 0  # what a copy may come to hold beside its weights
    passing_bytes = 0  # what loading or one call may need for a moment
    layout: str | None = None  # Contenders with the same one take turns on the same copies.

    def __init__(self, weights: BlockWeights, dtype: mx.Dtype) -> None:
        self.weights, self.dtype = weights, dtype

    @abc.abstractmethod
    def load(self) -> Any:
        """A copy of the weights in memory of its own."""

    def copy(self, loaded: Any) -> Any:
        return self.load()

    def borrow(self, loaded: Any) -> Any:
        """A copy that shares the memory of one from a contender with the same layout."""
        return loaded

    def calls(self, copies: Sequence[Any], x: mx.array) -> list[TimedCall]:
        """For each copy, a function that gives the block's result, perhaps unevaluated."""
        return [functools.partial(block, x) for block in copies]

    def checked_against(self, loaded: Any) -> Sequence[QuantizedMatrix]:
        return self.weights.matrices

    def _use_gpu(self) -> None:
        self.bandwidth_limit, self.arithmetic_limit = limits.GPU_BANDWIDTH, limits.GPU_FLOAT

    def _use_default_device(self) -> None:
        self.lazy = True
        if host.current.gpu_is_default():
            self._use_gpu()
