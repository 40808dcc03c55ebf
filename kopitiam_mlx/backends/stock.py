"""The `mlx` backend: MLX's own operations, which are right on every device. The Metal backend falls back to them.

Products take x `[tokens, columns]` and return float32 `[tokens, rows]`, so that `gate * up` can't overflow.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from ..activations import ACTIVATIONS
from ..formats.form import Coded
from ..formats.matrix import QuantizedMatrix
from .base import Backend, Linear, Operation, RoutedOperation, Weight
from .packed import PackedMatrix

RowLookup = Callable[[PackedMatrix, mx.array, mx.Dtype], mx.array]
SLAB_WEIGHTS = 1 << 22  # Dequantizing by operations makes several float32 temporaries of this size.


def _fused(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """One dispatch on a GPU. On a CPU, `mx.compile` would need a C++ compiler and gain little."""
    compiled = mx.compile(function, shapeless=True)
    return lambda *arguments: (compiled if mx.default_device() == mx.gpu else function)(*arguments)


@_fused
def activate(gate: mx.array, up: mx.array, activation: str) -> mx.array:
    linear, cubic = ACTIVATIONS[activation]
    return gate * mx.sigmoid(gate * (linear + cubic * gate * gate) if cubic else gate) * up


def lookup(matrix: PackedMatrix, ids: mx.array, dtype: mx.Dtype) -> mx.array:
    """The rows `W[ids] * scale`, as `[len(ids), columns]`."""
    form, values = matrix.form, matrix.codes[ids]
    if isinstance(form, Coded):
        ones = mx.ones((len(ids), matrix.columns // 32))
        values = mx.dequantize(values, ones, mx.zeros_like(ones), group_size=32, bits=form.bits)
        if form.codebook:
            values = mx.array(form.codebook, mx.float32)[values.astype(mx.uint8)]
        scales, offsets = matrix.group_factors(matrix.side[ids])
        values = (values.reshape(*scales.shape, form.group) * scales[..., None] + offsets[..., None]).flatten(1)
    values = values[:, : matrix.columns]
    return (values if matrix.scale == 1 else values.astype(mx.float32) * matrix.scale).astype(dtype)


def slab_product(
    matrix: PackedMatrix, x: mx.array, rows: RowLookup = lookup, slab_weights: int = SLAB_WEIGHTS
) -> mx.array:
    """`x @ W.T * scale` in x's dtype. Each slab waits for the product before it, so only one exists at a time."""
    step = max(slab_weights // matrix.columns, 1)
    results: list[mx.array] = []
    for start in range(0, matrix.rows, step):
        ids = after(mx.arange(start, min(start + step, matrix.rows), dtype=mx.uint32), results[-1] if results else x)
        results.append(x @ rows(matrix, ids, x.dtype).T)
    return mx.concatenate(results, axis=-1)


def after(array: mx.array, earlier: mx.array) -> mx.array:
    return mx.depends(array, mx.stop_gradient(earlier))


def holds_exactly(matrix: PackedMatrix) -> bool:
    """Whether MLX has a product that reads these weights as they are."""
    return matrix.is_affine or matrix.is_mxfp4 or not isinstance(matrix.form, Coded)


def _quantized_operands(matrix: PackedMatrix, dtype: mx.Dtype) -> tuple[list[Any], dict[str, Any]]:
    if matrix.is_mxfp4:
        return [matrix.codes, matrix.side], {"mode": "mxfp4", "group_size": 32, "bits": 4}
    return [matrix.codes, *matrix.affine(dtype)], {"group_size": 32, "bits": matrix.form.bits}


def _scaled(matrix: PackedMatrix, y: mx.array) -> mx.array:
    return y if matrix.scale == 1 else y.astype(mx.float32) * matrix.scale


def unbiased_product(matrix: PackedMatrix, x: mx.array) -> mx.array:
    """`x @ W.T * scale`, computed in x's dtype."""
    if matrix.is_affine or matrix.is_mxfp4:
        operands, options = _quantized_operands(matrix, x.dtype)
        return _scaled(matrix, mx.quantized_matmul(x, *operands, **options))
    if matrix.codes.dtype == x.dtype:
        return _scaled(matrix, x @ matrix.codes[:, : matrix.columns].T)
    return slab_product(matrix, x)


def product(
    matrix: PackedMatrix,
    x: mx.array,
    precision: mx.Dtype = mx.float32,
    multiply: Callable[[PackedMatrix, mx.array], mx.array] = unbiased_product,
) -> mx.array:
    if precision == mx.float16:  # Bring each row's peak to 1, so that nothing leaves float16's range.
        peak = mx.maximum(mx.abs(x).max(axis=-1, keepdims=True).astype(mx.float32), 1e-30)
        y = multiply(matrix, (x / mx.stop_gradient(peak)).astype(precision)) * mx.stop_gradient(peak)
    else:
        y = multiply(matrix, x.astype(precision)).astype(mx.float32)
    return y + matrix.bias if matrix.biased else y


def routed_product(matrix: PackedMatrix, x: mx.array, experts: mx.array, count: int) -> mx.array:
    """Row `i` of x times expert `experts[i]` of `count` that are stacked along the rows."""
    rows, x = matrix.rows // count, x.astype(mx.float32)[:, None]
    if matrix.is_affine or matrix.is_mxfp4:
        operands, options = _quantized_operands(matrix, mx.float32)
        stacks = [operand.reshape(count, rows, -1) for operand in operands]
        options["rhs_indices"] = experts
        return _scaled(matrix, mx.gather_qmm(x, *stacks, **options))[:, 0]
    step = max(SLAB_WEIGHTS // (rows * matrix.columns), 1)
    results: list[mx.array] = []
    for start in range(0, len(x), step):
        chosen = after(experts[start : start + step], results[-1] if results else x)
        weights = lookup(matrix, (chosen[:, None] * rows + mx.arange(rows)).flatten(), mx.float32)
        results.append(x[start : start + step] @ weights.reshape(len(chosen), rows, -1).swapaxes(1, 2))
    return mx.concatenate(results)[:, 0]


def over_rows(function: Callable[[mx.array], mx.array], x: mx.array) -> mx.array:
    """Apply a function of `[tokens, columns]` to any leading dimensions, keeping x's dtype."""
    return function(x.reshape(-1, x.shape[-1])).astype(x.dtype).reshape(*x.shape[:-1], -1)


def gated_block(x: mx.array, projections: Sequence[Operation], activation: str) -> mx.array:
    gate, up, down = projections
    return down(activate(gate(x), up(x), activation))


class StockLinear(Linear):
    def __init__(self, matrix: QuantizedMatrix) -> None:
        super().__init__(matrix)
        self.packed = PackedMatrix(matrix)

    def product(self, x: mx.array) -> mx.array:
        return over_rows(self.float32_product, x)

    def float32_product(self, x: mx.array) -> mx.array:
        self.packed.keep_affine(mx.float32)
        return product(self.packed, x)

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        return lookup(self.packed, ids.flatten(), dtype).reshape(*ids.shape, self.packed.columns)


class StockBackend(Backend[StockLinear]):
    name = "mlx"

    def linear(self, matrix: QuantizedMatrix) -> StockLinear:
        return StockLinear(matrix)

    def block(self, gate: StockLinear, up: StockLinear, down: StockLinear, activation: str) -> Operation:
        projections = [linear.float32_product for linear in (gate, up, down)]
        return functools.partial(over_rows, lambda x: gated_block(x, projections, activation))

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        block = self.routed_block([PackedMatrix(stack) for stack in stacks], count, activation)

        def run(x: mx.array, experts: mx.array) -> mx.array:
            pairs = mx.repeat(x, experts.shape[1], axis=0)
            return block(pairs, experts.flatten().astype(mx.uint32)).reshape(*experts.shape, -1)

        return run

    def routed_block(
        self, matrices: Sequence[PackedMatrix], count: int, activation: str
    ) -> Callable[[mx.array, mx.array], mx.array]:
        """A function of x `[pairs, hidden]` and each row's expert."""

        def run(x: mx.array, experts: mx.array) -> mx.array:
            projections = [functools.partial(routed_product, m, experts=experts, count=count) for m in matrices]
            return gated_block(x, projections, activation)

        return run

    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        if not any(isinstance(weight, mx.array) for weight in weights):
            gate, up, down = map(self.loaded, weights)  # type: ignore[arg-type]
            return self.block(gate, up, down, activation)(x)

        def projection(weight: Weight) -> Operation:
            if isinstance(weight, mx.array):
                return lambda x: x.astype(mx.float32) @ weight.T
            return self.loaded(weight).float32_product

        return over_rows(lambda x: gated_block(x, [projection(weight) for weight in weights], activation), x)
