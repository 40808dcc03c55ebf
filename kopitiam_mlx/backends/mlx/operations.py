"""The `mlx` backend: MLX's own operations, which are right on every device. They are Metal's candidates too."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ...formats.activations import ACTIVATIONS
from ...formats.form import Coded
from ...formats.matrix import QuantizedMatrix
from ...support import host
from ..base import PLANS_KEPT, Backend, Linear, Operation, Planner, RoutedOperation, Shape, Weight
from . import slabs
from .packed import PackedMatrix, affine_bytes, is_affine

SORTED_FROM = 64  # choices of an expert in one call, as in mlx-lm


@dataclass(frozen=True)
class Job:
    """One matrix, or a gate and an up with their activation. They may each be a stack of experts."""

    matrices: tuple[PackedMatrix, ...]
    activation: str | None
    given: mx.Dtype  # x's
    dtype: mx.Dtype  # the result's
    half: mx.Dtype | None = None  # the 16-bit dtype that is precise enough for the products, if any is
    expert_count: int | None = None

    @property
    def rows(self) -> int:
        return self.matrices[0].rows // (self.expert_count or 1)

    def is_readable(self, precision: mx.Dtype) -> bool:
        return all(is_readable(matrix, precision) for matrix in self.matrices)

    def needs_guard(self, precision: mx.Dtype) -> bool:
        """Whether x may be past the range of the dtype that it is multiplied in."""
        return precision == mx.float16 != self.given


def is_readable(matrix: PackedMatrix, precision: mx.Dtype) -> bool:
    """Whether MLX has a product in this dtype that reads the weights as they are."""
    return is_affine(matrix.form) or matrix.is_mxfp4 or matrix.codes.dtype == precision


def plan(
    job: Job, precision: mx.Dtype, tokens: Shape = (), rows: slabs.RowLookup | None = None
) -> Callable[..., mx.array]:
    """The job as a function of x and any experts, which have the shape `tokens`. Products are in `precision`.

    Where MLX reads the weights and no dtype has to change, these are exactly the operations that mlx-lm runs.
    """
    direct = rows is None and job.is_readable(precision)
    products = [
        _direct_product(matrix, precision, job.expert_count, math.prod(tokens) >= SORTED_FROM)
        if direct
        else functools.partial(slabs.routed_product, matrix, job.expert_count)
        if job.expert_count
        else functools.partial(slabs.product, matrix, rows=rows)
        for matrix in job.matrices
    ]
    extras = [(matrix.scale if direct else None, matrix.bias) for matrix in job.matrices]
    finish, first, last = _finisher(job.activation, job.dtype, host.current.gpu_is_default()), products[0], products[-1]
    if job.given == precision and all(scale is None for scale, _ in extras):
        biased = any(matrix.biased for matrix in job.matrices)
        if job.activation and not biased:
            return lambda *inputs: finish(first(*inputs), last(*inputs))
        if not job.activation and job.dtype == precision:
            return _with_bias(first, job.matrices[0].bias, precision)
    guarded = job.needs_guard(precision)

    def run(x: mx.array, *experts: mx.array) -> mx.array:
        x, peak = _within_half(x) if guarded else (x.astype(precision), None)
        return finish(*(product(x, *experts) for product in products), peak=peak, extras=extras)

    return run


def _direct_product(
    matrix: PackedMatrix, precision: mx.Dtype, expert_count: int | None, is_sorted: bool
) -> Callable[..., mx.array]:
    def operands() -> list[Any]:
        found = [matrix.codes, *((matrix.side, None) if matrix.is_mxfp4 else matrix.affine(precision))]
        return [a if a is None or not expert_count else a.reshape(expert_count, -1, a.shape[1]) for a in found]

    if not isinstance(matrix.form, Coded):
        weights = matrix.codes[:, : matrix.columns]
        weights = (weights.reshape(expert_count, -1, matrix.columns) if expert_count else weights).swapaxes(-1, -2)
        mx.eval(weights)
        return _gathering(mx.gather_mm, [weights], sorted_indices=is_sorted) if expert_count else lambda x: x @ weights

    def quantized(arrays: list[Any]) -> Callable[..., mx.array]:
        (codes, scales, biases), bits, mode = arrays, matrix.form.bits, "mxfp4" if matrix.is_mxfp4 else "affine"
        if expert_count:
            return _gathering(mx.gather_qmm, arrays, group_size=32, bits=bits, mode=mode, sorted_indices=is_sorted)
        return lambda x: mx.quantized_matmul(x, codes, scales, biases, True, 32, bits, mode)

    if matrix.unkept_bytes(precision):  # A plan that held the scales would keep them, uncounted.
        return lambda *inputs: quantized(operands())(*inputs)
    mx.eval(arrays := operands())
    return quantized(arrays)


def _with_bias(product: Callable[..., mx.array], bias: mx.array | None, dtype: mx.Dtype) -> Callable[..., mx.array]:
    if bias is None:
        return product
    mx.eval(addend := bias.astype(dtype))
    return lambda x: product(x) + addend


def _gathering(multiply: Any, stacks: list[Any], **options: Any) -> RoutedOperation:
    return lambda x, experts: multiply(mx.expand_dims(x, -2), *stacks, rhs_indices=experts, **options).squeeze(-2)


def _within_half(x: mx.array) -> tuple[mx.array, mx.array]:
    """x in float16 with each row's peak brought to 1, and those peaks."""
    peak = mx.stop_gradient(mx.abs(x).max(axis=-1, keepdims=True))
    return _fused(_divided, host.current.gpu_is_default())(x, peak), peak


def _divided(x: mx.array, peak: mx.array) -> mx.array:
    return (x / mx.maximum(peak.astype(mx.float32), 1e-30)).astype(mx.float16)


def compiled_for_ever(function: Callable[..., mx.array], shapeless: bool = False) -> Callable[..., mx.array]:
    """The caller must keep the result, and pass weights to it as arguments.

    MLX forgets a freed function only in the thread that last called it. In any other its graph would stay, under an
    address that a new function may be given.
    """
    return mx.compile(function, shapeless=shapeless)


@functools.cache
def _fused(function: Callable[..., mx.array], on_gpu: bool) -> Callable[..., mx.array]:
    """One dispatch on a GPU. On a CPU, `mx.compile` would need a C++ compiler and gain little."""
    return compiled_for_ever(function, shapeless=True) if on_gpu else function


@functools.cache
def _finisher(activation: str | None, dtype: mx.Dtype, on_gpu: bool) -> Callable[..., mx.array]:
    def finish(*products: mx.array, peak: mx.array | None = None, extras: Any = ((None, None),) * 2) -> mx.array:
        """All in float32, so that `gate * up` can't overflow."""
        results = []
        for product, (scale, bias) in zip(products, extras, strict=False):
            y = product.astype(mx.float32)
            y = y if peak is None else y * mx.maximum(peak.astype(mx.float32), 1e-30)
            y = y if scale is None else y * scale
            results.append(y if bias is None else y + bias)
        return (activate(results[0], results[1], activation) if activation else results[0]).astype(dtype)

    return _fused(finish, on_gpu)


def activate(gate: mx.array, up: mx.array, activation: str) -> mx.array:
    linear, cubic = ACTIVATIONS[activation]
    return gate * mx.sigmoid(gate * (linear + cubic * gate * gate) if cubic else gate) * up


class StockLinear(Linear):
    def __init__(self, matrix: QuantizedMatrix, backend: "StockBackend") -> None:
        packed = PackedMatrix(matrix)
        super().__init__(matrix, functools.partial(backend.plan_product, packed))
        self.packed = packed

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        return self.rows_at(ids.flatten(), dtype).reshape(*ids.shape, self.packed.columns)

    def rows_at(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        return slabs.lookup(self.packed, ids, dtype)


class StockBackend(Backend[StockLinear]):
    """Every product is in float32. The Metal backend changes that, and how a job is planned."""

    name = "mlx"

    def plan(self, job: Job, x_rows: Shape, tokens: Shape) -> Callable[..., mx.array]:
        """`x_rows` and `tokens` are the shapes of x and of the result, less their last dimensions."""
        for matrix in job.matrices:
            matrix.keep_affine(mx.float32)
        return plan(job, mx.float32, tokens)

    def hidden_dtype(self, dtype: mx.Dtype) -> mx.Dtype:
        """Of `gate * up`, which may pass float16's range when the output doesn't."""
        return mx.float32

    def half(self, matrices: Sequence[PackedMatrix], dtype: mx.Dtype, in_block: bool) -> mx.Dtype | None:
        return None

    def held_bytes(self, matrix: QuantizedMatrix) -> int:
        return matrix.loaded_bytes + affine_bytes(matrix.format.form, matrix.shape, mx.float32)

    def linear(self, matrix: QuantizedMatrix) -> StockLinear:
        return StockLinear(matrix, self)

    def plan_product(self, matrix: PackedMatrix, shape: Shape, dtype: mx.Dtype) -> Operation:
        return self.plan(Job((matrix,), None, dtype, dtype, self.half([matrix], dtype, False)), shape[:-1], shape[:-1])

    def block(self, gate: StockLinear, up: StockLinear, down: StockLinear, activation: str) -> Planner:
        def planner(shape: Shape, dtype: mx.Dtype) -> Operation:
            gated, narrow = self._plan_block(matrices, activation, dtype, shape[:-1], shape[:-1])
            return lambda x: narrow(gated(x))

        matrices = gate.packed, up.packed, down.packed
        return planner

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        matrices = tuple(map(PackedMatrix, stacks))

        @functools.lru_cache(PLANS_KEPT)
        def planner(choices: Shape, dtype: mx.Dtype) -> RoutedOperation:
            sorts = math.prod(choices) >= SORTED_FROM
            shapes = [(math.prod(choices),)] * 2 if sorts else [(*choices[:-1], 1), choices]
            gated, narrow = self._plan_block(matrices, activation, dtype, shapes[0], shapes[1], count)

            def run(x: mx.array, experts: mx.array) -> mx.array:
                return narrow(gated(x, experts), experts)

            return functools.partial(_by_expert, run) if sorts else lambda x, ids: run(mx.expand_dims(x, -2), ids)

        return lambda x, experts: planner(experts.shape, x.dtype)(x, mx.stop_gradient(experts).astype(mx.uint32))

    def _plan_block(
        self,
        matrices: tuple[PackedMatrix, ...],
        activation: str,
        dtype: mx.Dtype,
        x_rows: Shape,
        tokens: Shape,
        expert_count: int | None = None,
    ) -> tuple[Callable[..., mx.array], Callable[..., mx.array]]:
        """The block is two jobs: `activation(gate(x)) * up(x)`, and down."""
        hidden, widening, down = self.hidden_dtype(dtype), matrices[:2], matrices[2:]
        gated = Job(widening, activation, dtype, hidden, self.half(widening, dtype, True), expert_count)
        narrowing = Job(down, None, hidden, dtype, self.half(down, dtype, True), expert_count)
        return self.plan(gated, x_rows, tokens), self.plan(narrowing, tokens, tokens)

    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        if not any(isinstance(weight, mx.array) for weight in weights):
            linears = list(map(self.loaded, weights))  # type: ignore[arg-type]
            return self.block(linears[0], linears[1], linears[2], activation)(x.shape, x.dtype)(x)

        def projection(weight: Weight) -> Operation:
            return (lambda x: x @ weight.T) if isinstance(weight, mx.array) else self.loaded(weight)

        gate, up, down = map(projection, weights)
        wide = x.astype(mx.float32)
        return down(activate(gate(wide), up(wide), activation)).astype(x.dtype)


def _by_expert(block: RoutedOperation, x: mx.array, experts: mx.array) -> mx.array:
    """Run the choices in the order of their experts, so that each expert's weights are read once for many tokens."""
    order = mx.argsort(experts.flatten())
    results = block(x.reshape(-1, x.shape[-1])[order // experts.shape[-1]], experts.flatten()[order])
    return results[mx.argsort(order)].reshape(*experts.shape, -1)
