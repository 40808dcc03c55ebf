"""Crossing between MLX arrays and the memory that CPU kernels work on."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np

from ....errors import UnsupportedError
from ....formats.matrix import QuantizedMatrix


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


def row_bytes(rows: np.ndarray, dtype: mx.Dtype) -> np.ndarray:
    """The way back from `to_numpy`: each row's bytes in an MLX array of this dtype."""
    if dtype != mx.bfloat16:
        return rows.view(np.uint8)
    return np.frombuffer(mx.array(np.ascontiguousarray(rows), dtype), np.uint8).reshape(len(rows), -1)  # type: ignore[call-overload]


def as_matrix(weight: mx.array) -> QuantizedMatrix:
    if weight.dtype == mx.bfloat16:
        return QuantizedMatrix.from_bytes("weight", "BF16", to_numpy(weight.view(mx.uint16)))
    if weight.dtype == mx.float16:
        return QuantizedMatrix.from_bytes("weight", "F16", to_numpy(weight))
    return QuantizedMatrix.from_bytes("weight", "F32", to_numpy(weight.astype(mx.float32)))


def without_gradient(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """MLX can't see through the kernels, and would take their gradient to be zero."""
    guarded: Any = mx.custom_function(function)
    guarded.vjp(_refuse_gradient)
    guarded.jvp(_refuse_gradient)

    def call(*arguments: Any) -> mx.array:
        # The guard leaves an operation pending, which costs half as much as a small block. Most calls need none.
        traced = any(isinstance(argument, mx.array) and _may_be_traced(argument) for argument in arguments)
        return (guarded if traced or not _tracing_shows() else function)(*arguments)

    return call


_probe_runs = threading.local()


@functools.partial(mx.compile, shapeless=True)
def _probe(array: mx.array) -> mx.array:
    _probe_runs.ran = True
    return array


def _may_be_traced(array: mx.array) -> bool:
    """A compiled function runs its Python again when it is given an array that a transformation is tracing."""
    _probe_runs.ran = False
    _probe(array)
    return _probe_runs.ran


@functools.cache
def _tracing_shows() -> bool:
    """Whether this version of MLX still behaves as `_may_be_traced` assumes."""
    seen, sample = [], mx.array([1.0])

    def observe(array: mx.array) -> mx.array:
        seen.append(_may_be_traced(array))
        return array.sum()

    observe(sample)
    for _ in range(2):
        mx.grad(observe)(sample)
        mx.jvp(observe, [sample], [sample])
    return all(seen[1:])


def _refuse_gradient(*_: Any) -> NoReturn:
    raise UnsupportedError('the cpu backend has no gradients; use backend="mlx"')
