"""The peers on one block: MLX's own operations, NumPy and llama.cpp."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import reference
from ...backends.base import activate
from ...errors import UnsupportedError
from ...formats.form import Coded
from ...formats.matrix import BlockWeights, QuantizedMatrix
from ...reference import accuracy
from ...support.text import counted
from ..hardware import limits, machine
from . import ggml
from .base import Contender, TimedCall

# For peers that round activations to int8 in blocks of 256, or that add up in 16 bits. A wrong result is near 1.
COARSE_PEER_LIMIT = 0.1
_CONVERTING_BYTES = 20  # for each weight of one matrix: a few temporaries, and float32 values to check against
_STOCK_BITS = (2, 3, 4, 5, 6, 8)
_MLX_GATES: dict[str, Callable[[mx.array, mx.array], mx.array]] = {
    "silu": lambda gate, up: nn.silu(gate) * up,
    "gelu": lambda gate, up: nn.gelu_approx(gate) * up,
    "swiglu_oai": functools.partial(activate, activation="swiglu_oai"),
}


class _InMlx(Contender):
    """The block written as mlx-lm writes it, and compiled. A copy is each matrix's arrays."""

    def __init__(self, weights: BlockWeights, dtype: mx.Dtype) -> None:
        super().__init__(weights, dtype)
        self._use_default_device()
        self.passing_bytes = _CONVERTING_BYTES * weights.hidden * weights.ffn
        self.error_limit = (
            accuracy.HALF_LIMIT if dtype == mx.float32 and not accuracy.uses_tf32() else COARSE_PEER_LIMIT
        )
        gated = _MLX_GATES[weights.activation]
        biases = [None if matrix.bias is None else mx.array(matrix.bias, dtype) for matrix in weights.matrices]

        def block(arrays: list[list[mx.array]], x: mx.array) -> mx.array:
            def project(index: int, x: mx.array) -> mx.array:
                y, bias = self.product(index, arrays[index], x), biases[index]
                return y if bias is None else y + bias

            return project(2, gated(project(0, x), project(1, x)))

        self._block = mx.compile(block)

    @abc.abstractmethod
    def convert(self, index: int, values: mx.array) -> list[mx.array]: ...

    @abc.abstractmethod
    def product(self, index: int, arrays: list[mx.array], x: mx.array) -> mx.array: ...

    def load(self) -> list[list[mx.array]]:
        arrays = []
        for index, matrix in enumerate(self.weights.matrices):
            arrays.append(self.convert(index, mx.array(reference.dequantize(matrix) * matrix.scale, self.dtype)))
            mx.eval(arrays)
        return arrays

    def copy(self, loaded: list[list[mx.array]]) -> list[list[mx.array]]:
        return [[mx.array(np.asarray(array.view(mx.uint8))).view(array.dtype) for array in arrays] for arrays in loaded]

    def calls(self, copies: Sequence[Any], x: mx.array) -> list[TimedCall]:
        mx.eval(copies)
        return [functools.partial(self._block, arrays, x) for arrays in copies]


class DenseMlx(_InMlx):
    def __init__(self, weights: BlockWeights, dtype: mx.Dtype) -> None:
        super().__init__(weights, dtype)
        self.description = "MLX on dequantized weights, compiled"
        self.weight_bytes = 3 * weights.hidden * weights.ffn * dtype.size

    def convert(self, index: int, values: mx.array) -> list[mx.array]:
        return [values]

    def product(self, index: int, arrays: list[mx.array], x: mx.array) -> mx.array:
        return x @ arrays[0].T


class Stock(_InMlx):
    def __init__(self, weights: BlockWeights, dtype: mx.Dtype) -> None:
        super().__init__(weights, dtype)
        if not all(isinstance(matrix.format.form, Coded) for matrix in weights.matrices):
            raise UnsupportedError("the weights aren't all quantized; see dense")
        self._bits = [min(_STOCK_BITS, key=lambda bits: abs(bits - m.format.form.words)) for m in weights.matrices]
        self._group = 64 if weights.hidden % 64 == weights.ffn % 64 == 0 else 32
        self.description = (
            f"stock MLX on different weights: requantized to {'/'.join(map(str, self._bits))} bits "
            f"in groups of {self._group}, compiled"
        )
        self.weight_bytes = round(weights.hidden * weights.ffn * (sum(self._bits) / 8 + 6 * dtype.size / self._group))

    def convert(self, index: int, values: mx.array) -> list[mx.array]:
        return list(mx.quantize(values, self._group, self._bits[index]))

    def product(self, index: int, arrays: list[mx.array], x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, *arrays, group_size=self._group, bits=self._bits[index])  # type: ignore[misc,arg-type]

    def checked_against(self, loaded: list[list[mx.array]]) -> Sequence[QuantizedMatrix]:
        own = []
        for matrix, (codes, scales, offsets), bits in zip(self.weights.matrices, loaded, self._bits, strict=True):
            values = mx.dequantize(codes, scales.astype(mx.float32), offsets.astype(mx.float32), self._group, bits)
            own.append(replace(QuantizedMatrix.from_bytes(matrix.name, "F32", np.asarray(values)), bias=matrix.bias))
        return own


class Numpy(Contender):
    def __init__(self, weights: BlockWeights, dtype: mx.Dtype) -> None:
        super().__init__(weights, dtype)
        self.description = f"NumPy on dequantized float32 weights, with {machine.numpy_blas()}"
        self.weight_bytes, self.error_limit = 12 * weights.hidden * weights.ffn, accuracy.HALF_LIMIT
        self.passing_bytes = _CONVERTING_BYTES * weights.hidden * weights.ffn

    def load(self) -> list[np.ndarray]:
        return [reference.dequantize(matrix) * np.float32(matrix.scale) for matrix in self.weights.matrices]

    def copy(self, loaded: list[np.ndarray]) -> list[np.ndarray]:
        return [matrix.copy() for matrix in loaded]

    def calls(self, copies: Sequence[Any], x: mx.array) -> list[TimedCall]:
        values = np.array(x.astype(mx.float32))

        def block(matrices: list[np.ndarray]) -> np.ndarray:
            def project(index: int, x: np.ndarray) -> np.ndarray:
                y, bias = x @ matrices[index].T, self.weights.matrices[index].bias
                return y if bias is None else y + bias

            with np.errstate(over="ignore"):
                return project(2, reference.gated(project(0, values), project(1, values), self.weights.activation))

        return [functools.partial(block, matrices) for matrices in copies]


class LlamaCpp(Contender):
    def __init__(
        self, weights: BlockWeights, dtype: mx.Dtype, *, gpu: bool = False, repack: bool = False, blas: bool = False
    ) -> None:
        super().__init__(weights, dtype)
        self._device, self._repack = ggml.device(ggml.GPU if gpu else ggml.CPU, ggml.threads()), repack
        self._blas = ggml.device(ggml.BLAS, ggml.threads()) if blas else None
        if repack and all(self._device.buffer_type(matrix) == self._device.plain for matrix in weights.matrices):
            raise UnsupportedError("it has no repacked layout for these types on this CPU")
        where = "the GPU" if gpu else f"{counted(ggml.threads(), 'CPU thread')}{' and BLAS' * blas}"
        self.description = f"llama.cpp on {where}, in its {'repacked' if repack else 'plain'} layout"
        self.layout = None if gpu or repack else "ggml"
        self.passing_bytes = 4 * weights.hidden * weights.ffn * blas
        self.weight_bytes = self.native_bytes = weights.nbytes
        self.error_limit = COARSE_PEER_LIMIT
        if gpu:
            self._use_gpu()
        elif "BF16" in weights.type_names and not blas:
            self.arithmetic_limit = None  # It may use bfloat16 instructions, whose peak isn't measured.
        elif weights.any_quantized and not blas:
            self.arithmetic_limit = limits.CPU_INT8

    def load(self) -> ggml.Block:
        return ggml.Block(self.weights, self._device, self._repack)

    def calls(self, copies: Sequence[Any], x: mx.array) -> list[TimedCall]:
        if self._blas and len(x) < ggml.BLAS_FROM:
            raise UnsupportedError(f"it uses BLAS from {ggml.BLAS_FROM} tokens")
        return ggml.calls(list(copies), self._device, np.array(x.astype(mx.float32)), self._blas)
