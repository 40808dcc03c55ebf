"""What a backend provides."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import mlx.core as mx
import mlx.nn as nn

from ..errors import InputError
from ..formats.matrix import QuantizedMatrix, check_input_shape

# From `[..., columns]`, not empty, to `[..., rows]` in the same dtype.
Operation = Callable[[mx.array], mx.array]
# From x `[tokens, hidden]` and experts `[tokens, k]` to each chosen expert's float32 result, `[tokens, k, hidden]`.
RoutedOperation = Callable[[mx.array, mx.array], mx.array]
Weight = QuantizedMatrix | mx.array
FLOAT_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def apply(operation: Operation, x: mx.array, columns: int, rows: int) -> mx.array:
    """Check a user's x, and run the operation unless x is empty."""
    if not isinstance(x, mx.array):
        x = as_mlx(x, "x")
    if x.dtype not in FLOAT_DTYPES.values():
        raise InputError(f"x is {dtype_name(x.dtype)}, but must be float32, float16 or bfloat16")
    check_input_shape(x.shape, columns)
    return operation(x) if x.size else mx.zeros((*x.shape[:-1], rows), x.dtype)


def as_mlx(value: object, name: str) -> mx.array:
    try:
        return mx.array(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an MLX or NumPy array of numbers, not {type(value).__name__}") from error


class Linear(nn.Module):
    """One matrix in a backend's layout. Calling it gives `(x @ W.T) * scale + bias` in x's dtype."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        super().__init__()
        self.source = matrix

    def __call__(self, x: mx.array) -> mx.array:
        rows, columns = self.source.shape
        return apply(self.product, x, columns, rows)

    def __deepcopy__(self, memo: object) -> "Linear":
        return self  # Its weights never change.

    def product(self, x: mx.array) -> mx.array:
        raise NotImplementedError

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        """The rows `W[ids] * scale`."""
        raise NotImplementedError

    def _extra_repr(self) -> str:
        return f"{self.source.type_name} {list(self.source.shape)}"


L = TypeVar("L", bound=Linear)


class Backend(abc.ABC, Generic[L]):
    name: str

    @abc.abstractmethod
    def linear(self, matrix: QuantizedMatrix) -> L: ...

    @abc.abstractmethod
    def block(self, gate: L, up: L, down: L, activation: str) -> Operation:
        """`down(activation(gate(x)) * up(x))`."""

    @abc.abstractmethod
    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        """`count` blocks, whose gates, ups and downs are each stacked along their rows."""

    @abc.abstractmethod
    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        """The block on a gate, up and down that a caller holds, some or all of them plain arrays."""

    def loaded(self, matrix: QuantizedMatrix) -> L:
        """Like `linear`, but the matrix keeps the result."""
        if self.name not in matrix.loaded:
            matrix.loaded[self.name] = self.linear(replace(matrix))  # A copy, so that there is no cycle to collect.
        return matrix.loaded[self.name]
