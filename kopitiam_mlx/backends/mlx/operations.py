"""Running a stage with MLX's own operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ...formats.form import Coded
from ...support import host
from ..base import RoutedOperation, activate
from . import slabs
from .compiling import fused_on_gpu
from .packed import MLX_GROUP_SIZE, PackedMatrix
from .stage import MIN_SORTED_CHOICES, CallShape, Stage, StagePlan

# What is still to be applied to a product. It is a plain tuple, because it is an argument of a compiled function.
_ScaleAndBias = tuple[mx.array | None, mx.array | None]
_NO_SCALES_OR_BIASES = ((None, None), (None, None))
_LEAST_PEAK = 1e-30  # A row of zeros is divided by this, and not by zero.


def plan(stage: Stage, call: CallShape, precision: mx.Dtype, lookup_kernel: slabs.RowLookup | None = None) -> StagePlan:
    """Plan a stage whose products are in `precision`. With a `lookup_kernel`, that expands the weights in slabs.

    Where MLX reads the weights and no dtype has to change, these are exactly the operations that mlx-lm runs.
    """
    scales_and_biases: list[_ScaleAndBias]
    if lookup_kernel is None and stage.is_readable(precision):
        is_sorted = call.tokens >= MIN_SORTED_CHOICES
        products = [_direct_product(matrix, precision, stage.expert_count, is_sorted) for matrix in stage.matrices]
        scales_and_biases = [(matrix.scale, matrix.bias) for matrix in stage.matrices]
    else:
        products = [_slab_product(matrix, stage.expert_count, lookup_kernel) for matrix in stage.matrices]
        scales_and_biases = [(None, matrix.bias) for matrix in stage.matrices]  # A slab is scaled as it is expanded.
    finish = _finisher(stage.activation, stage.result_dtype, host.current.gpu_is_default())

    is_scaled = any(scale is not None for scale, _ in scales_and_biases)
    is_biased = any(matrix.biased for matrix in stage.matrices)
    has_expert_biases = is_biased and bool(stage.expert_count)

    # The common cases have functions of their own, which spend no Python time on what they don't need.
    if stage.x_dtype == precision and not is_scaled and not has_expert_biases:
        if stage.activation and not is_biased:
            gate, up = products
            return lambda *inputs: finish(gate(*inputs), up(*inputs))
        if not stage.activation and stage.result_dtype == precision:
            return _with_bias(products[0], stage.matrices[0].bias, precision)

    needs_guard = stage.needs_guard(precision)

    def run(x: mx.array, *experts: mx.array) -> mx.array:
        if needs_guard:
            x, peaks = _scaled_into_float16(x)
        else:
            x = x.astype(precision)
            peaks = None
        pending = scales_and_biases
        if has_expert_biases:
            pending = [
                (scale, None if bias is None else bias.reshape(stage.expert_count, -1)[experts[0]])
                for scale, bias in scales_and_biases
            ]
        return finish(*(product(x, *experts) for product in products), peaks=peaks, scales_and_biases=pending)

    return run


def _slab_product(matrix: PackedMatrix, expert_count: int | None, lookup_kernel: slabs.RowLookup | None) -> StagePlan:
    if expert_count and lookup_kernel:
        return functools.partial(slabs.sorted_product, matrix, expert_count, lookup_kernel)
    if expert_count:
        return functools.partial(slabs.routed_product, matrix, expert_count)
    return functools.partial(slabs.product, matrix, lookup_kernel=lookup_kernel)


def _direct_product(matrix: PackedMatrix, precision: mx.Dtype, expert_count: int | None, is_sorted: bool) -> StagePlan:
    """One of MLX's products, on the weights as they are. It applies neither the matrix's scale nor its bias."""
    if not isinstance(matrix.form, Coded):
        return _dense_product(matrix, expert_count, is_sorted)
    bits = matrix.form.bits
    mode = "mxfp4" if matrix.is_mxfp4 else "affine"

    def product_with(operands: list[Any]) -> StagePlan:
        if expert_count:
            return _gathering(
                mx.gather_qmm, operands, group_size=MLX_GROUP_SIZE, bits=bits, mode=mode, sorted_indices=is_sorted
            )
        codes, scales, biases = operands
        transpose = True
        return lambda x: mx.quantized_matmul(x, codes, scales, biases, transpose, MLX_GROUP_SIZE, bits, mode)

    if matrix.unkept_bytes(precision):
        # Each call expands the scales again. A plan that held them would take memory that no budget has counted.
        return lambda *inputs: product_with(_quantized_operands(matrix, precision, expert_count))(*inputs)
    operands = _quantized_operands(matrix, precision, expert_count)
    mx.eval(operands)
    return product_with(operands)


def _dense_product(matrix: PackedMatrix, expert_count: int | None, is_sorted: bool) -> StagePlan:
    weights = matrix.codes[:, : matrix.columns]
    if expert_count:
        weights = weights.reshape(expert_count, -1, matrix.columns)
    transposed = weights.swapaxes(-1, -2)
    mx.eval(transposed)
    if expert_count:
        return _gathering(mx.gather_mm, [transposed], sorted_indices=is_sorted)
    return lambda x: x @ transposed


def _quantized_operands(matrix: PackedMatrix, precision: mx.Dtype, expert_count: int | None) -> list[mx.array | None]:
    """The codes, scales and biases that MLX's quantized products take. MXFP4 has no biases."""
    operands: list[mx.array | None]
    operands = [matrix.codes, matrix.side, None] if matrix.is_mxfp4 else [matrix.codes, *matrix.affine(precision)]
    if not expert_count:
        return operands
    return [None if array is None else array.reshape(expert_count, -1, array.shape[1]) for array in operands]


def _gathering(multiply: Callable[..., mx.array], stacks: list[Any], **options: object) -> RoutedOperation:
    """Adapt one of MLX's gathering products, which takes each row of x as a matrix of one row."""
    return lambda x, experts: multiply(mx.expand_dims(x, -2), *stacks, rhs_indices=experts, **options).squeeze(-2)


def _with_bias(product: StagePlan, bias: mx.array | None, dtype: mx.Dtype) -> StagePlan:
    if bias is None:
        return product
    addend = bias.astype(dtype)
    mx.eval(addend)
    return lambda x: product(x) + addend


def _scaled_into_float16(x: mx.array) -> tuple[mx.array, mx.array]:
    """Divide each row of x by its largest magnitude, so that it fits float16. Returns that and those peaks."""
    peaks = mx.stop_gradient(mx.abs(x).max(axis=-1, keepdims=True))
    divide = fused_on_gpu(_divided_by_peaks, host.current.gpu_is_default())
    return divide(x, peaks), peaks


def _divided_by_peaks(x: mx.array, peaks: mx.array) -> mx.array:
    return (x / mx.maximum(peaks.astype(mx.float32), _LEAST_PEAK)).astype(mx.float16)


@functools.cache
def _finisher(activation: str | None, dtype: mx.Dtype, on_gpu: bool) -> Callable[..., mx.array]:
    """All that follows a stage's products, as one dispatch. It is in float32, so that `gate * up` can't overflow."""

    def finish(
        *products: mx.array,
        peaks: mx.array | None = None,
        scales_and_biases: Sequence[_ScaleAndBias] = _NO_SCALES_OR_BIASES,
    ) -> mx.array:
        results = []
        for product, (scale, bias) in zip(products, scales_and_biases, strict=False):
            result = product.astype(mx.float32)
            if peaks is not None:
                result = result * mx.maximum(peaks.astype(mx.float32), _LEAST_PEAK)
            if scale is not None:
                result = result * scale
            if bias is not None:
                result = result + bias
            results.append(result)
        if activation:
            gate, up = results
            return activate(gate, up, activation).astype(dtype)
        return results[0].astype(dtype)

    return fused_on_gpu(finish, on_gpu)
