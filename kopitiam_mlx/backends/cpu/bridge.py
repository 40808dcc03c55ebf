"""Crossing between MLX arrays and the memory that CPU kernels work on."""

from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from ...errors import UnsupportedError
from ...formats.matrix import QuantizedMatrix


def to_numpy(array: mx.array) -> np.ndarray:
    """A view where NumPy has the dtype, and float32 otherwise."""
    try:
        mx.eval(array)
    except ValueError as error:
        if "transformations" not in str(error):
            raise
        raise UnsupportedError('the cpu backend can\'t run inside mx.compile or mx.vmap; use backend="mlx"') from error
    if array.dtype != mx.bfloat16:
        return np.asarray(array)
    if not array.size or not memoryview(array).c_contiguous:  # type: ignore[arg-type]
        return np.asarray(array.astype(mx.float32))
    # Widening in MLX would cost a trip to its worker thread, which is longer than a small block takes.
    bits = np.frombuffer(array, np.uint16).reshape(array.shape)  # type: ignore[call-overload]
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def as_matrix(weight: mx.array) -> QuantizedMatrix:
    if weight.dtype == mx.bfloat16:
        return QuantizedMatrix.from_bytes("weight", "BF16", to_numpy(weight.view(mx.uint16)))
    if weight.dtype == mx.float16:
        return QuantizedMatrix.from_bytes("weight", "F16", to_numpy(weight))
    return QuantizedMatrix.from_bytes("weight", "F32", to_numpy(weight.astype(mx.float32)))


def without_gradient(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """MLX can't see through the kernels, and would take their gradient to be zero."""
    wrapped: Any = mx.custom_function(function)
    wrapped.vjp(_refuse_gradient)
    wrapped.jvp(_refuse_gradient)
    return wrapped


def _refuse_gradient(*_: Any) -> NoReturn:
    raise UnsupportedError('the cpu backend has no gradients; use backend="mlx"')
