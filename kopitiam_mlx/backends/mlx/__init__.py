"""The `mlx` backend: MLX's own operations, which are right on every device. The Metal backend builds on it."""

import functools
import math
import weakref
from collections.abc import Sequence

import mlx.core as mx

from ...formats.matrix import QuantizedMatrix
from ...graph import markers
from ...graph.nodes import Graph, Node, Shape
from ...runner.interface import Runner
from ...runner.layout import CacheNodes
from ...support import host
from ..base import Backend, Linear, Operation, Planner, RoutedOperation, Weight, called_in_turn
from ..plans import PLANS_KEPT, plan_cache
from . import operations, quantized, recurrence, slabs
from .attention_layer import HeadLayout
from .encoder import MlxEncoder
from .lowering import MlxProgram, StepProgram
from .packed import PackedMatrix, affine_bytes, is_expanded_in_slabs
from .runner import MlxRunner
from .shared_step import SharedAttention
from .stage import MIN_SORTED_CHOICES, CallShape, PlanBuilder, Stage, Staged, StagePlan, StagePlanner

_FUSED_HEAD_SIZES = (64, 80, 128)  # For these, MLX's attention on a GPU never writes out a prompt's scores.


class MlxLinear(Linear):
    """A `Linear` whose weights are a `PackedMatrix`."""

    def __init__(self, matrix: QuantizedMatrix, backend: "MlxBackend") -> None:
        packed = backend.pack(matrix)
        planner = backend.product_planner(packed, differentiable=True)
        marker = backend.product_marker(packed)
        super().__init__(matrix, planner, marker)
        self.packed = packed

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        shape = (*ids.shape, self.packed.columns)
        if markers.is_tracing():
            return markers.mark("lookup", [ids], shape, self, dtype)
        return self.rows_at(ids.flatten(), dtype).reshape(shape)

    def rows_at(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        """Look up flat ids, and return `[len(ids), columns]`. An id outside the matrix gets the last row."""
        clamped = mx.minimum(ids.astype(mx.uint32), self.packed.rows - 1)
        return slabs.lookup(self.packed, clamped, dtype)


class HostTable(MlxLinear):
    """A lookup table that only the CPU reads, so that it takes none of the GPU's working set.

    The lookup is still a part of MLX's graph, so it needn't wait for a token that the GPU is sampling.
    """

    def rows_at(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        with mx.stream(mx.cpu):
            return super().rows_at(ids, dtype)


class MlxBackend(Backend[MlxLinear]):
    """Runs every product with MLX's operations, in float32.

    The Metal backend overrides how a stage is planned, and which dtypes it may use.

    Whatever a user calls is differentiable with respect to x. A lowered graph needs no gradient, so the markers in a
    trace carry plans that spend no time on one.
    """

    name = "mlx"
    linear_type = MlxLinear
    is_lazy = True
    can_lower = True

    def __init__(self) -> None:
        self._matrices: weakref.WeakSet[PackedMatrix] = weakref.WeakSet()

    def __deepcopy__(self, memo: object) -> "MlxBackend":
        return self  # A copied block shares its weights, so it also shares the backend that counts their memory.

    # What the Metal backend overrides.

    def plan_stage(self, stage: Stage, call: CallShape) -> StagePlan:
        """Plan one stage for calls of one shape."""
        for matrix in stage.matrices:
            matrix.keep_affine(mx.float32)
        return operations.plan(stage, call, mx.float32)

    def differentiable_plan(self, build: PlanBuilder) -> StagePlan:
        """Build a plan that has the right gradient with respect to x. MLX's own operations have one already."""
        return build(self.plan_stage)

    def hidden_dtype(self, dtype: mx.Dtype) -> mx.Dtype:
        """The dtype of `gate * up` for an x of this dtype. It may pass float16's range when the output doesn't."""
        return mx.float32

    def half_dtype(self, matrices: Sequence[PackedMatrix], dtype: mx.Dtype, in_block: bool) -> mx.Dtype | None:
        """The 16-bit dtype that products with these matrices may use, if any, for a caller's x of this dtype."""
        return None

    def recurrence(self, inputs: recurrence.RecurrenceInputs, state: mx.array) -> recurrence.RecurrenceResult:
        """Take a recurrent layer's state through one sequence's tokens."""
        return recurrence.by_operations(inputs, state)

    def shared_attention(self, heads: HeadLayout, sequences: int) -> SharedAttention | None:
        """The kernel that attends for this many short sequences together, or None to take them one by one."""
        return None

    def program(self, inputs: Sequence[Node], outputs: Sequence[Node], caches: CacheNodes | None) -> StepProgram:
        """Lower the part of a graph between some inputs and some outputs."""
        return MlxProgram(inputs, outputs, caches)

    # Memory.

    def held_bytes(self, matrix: QuantizedMatrix) -> int:
        return matrix.loaded_bytes + affine_bytes(matrix.format.form, matrix.shape, mx.float32)

    def scratch_bytes(self, matrices: Sequence[QuantizedMatrix], is_long: bool) -> int:
        return slabs.live_bytes([matrix.shape for matrix in matrices if is_expanded_in_slabs(matrix.format.form)])

    def quantized_head_bytes(self, size: int) -> Sequence[int]:
        return quantized.head_bytes(size)

    def holds_scores(self, key_size: int, value_size: int) -> bool:
        is_fused = host.current.gpu_is_default() and key_size == value_size and key_size in _FUSED_HEAD_SIZES
        return not is_fused

    # Loading weights, and planning operations on them.

    def pack(self, matrix: QuantizedMatrix) -> PackedMatrix:
        """Load a matrix, and count its memory for as long as it lives."""
        packed = PackedMatrix(matrix)
        self._matrices.add(packed)
        return packed

    def linear(self, matrix: QuantizedMatrix) -> MlxLinear:
        return MlxLinear(matrix, self)

    def lookup_table(self, matrix: QuantizedMatrix) -> MlxLinear:
        return HostTable(matrix, self)

    def lower(self, graph: Graph, cache_dtype: mx.Dtype, hidden_layers: Sequence[int] = ()) -> Runner:
        return MlxRunner(
            graph, cache_dtype, hidden_layers, self.recurrence, self.idle_work, self.shared_attention, self.program
        )

    def encoder(self) -> MlxEncoder:
        return MlxEncoder(self.holds_scores)

    def product_planner(self, matrix: PackedMatrix, differentiable: bool) -> Planner:
        """A planner for `x @ W.T * scale + bias`."""

        def planner(shape: Shape, dtype: mx.Dtype) -> Operation:
            stage = self._product_stage(matrix, dtype)
            call = CallShape.of(*shape[:-1])
            return self._plan(lambda plan_stage: plan_stage(stage, call), differentiable)

        return planner

    def product_marker(self, matrix: PackedMatrix) -> markers.Marker:
        """The marker that stands for this matrix's product in a trace."""
        planner = self.product_planner(matrix, differentiable=False)
        return markers.Marker("product", Staged(planner, lambda dtype: (self._product_stage(matrix, dtype),)))

    def block(self, gate: MlxLinear, up: MlxLinear, down: MlxLinear, activation: str) -> Planner:
        return self._block_planner((gate.packed, up.packed, down.packed), activation, differentiable=True)

    def block_marker(self, gate: MlxLinear, up: MlxLinear, down: MlxLinear, activation: str) -> markers.Marker:
        matrices = (gate.packed, up.packed, down.packed)
        planner = self._block_planner(matrices, activation, differentiable=False)
        return markers.Marker("block", Staged(planner, functools.partial(self._block_stages, matrices, activation)))

    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        matrices = tuple(map(self.pack, stacks))
        called = self._experts_operation(matrices, count, activation, differentiable=True)
        lowered = Staged(
            self._experts_operation(matrices, count, activation, differentiable=False),
            functools.partial(self._block_stages, matrices, activation, expert_count=count),
        )

        def operation(x: mx.array, experts: mx.array) -> mx.array:
            if markers.is_tracing():
                return markers.mark("experts", [x, experts], (*experts.shape, x.shape[-1]), lowered, x.dtype)
            return called(x, experts)

        return operation

    def per_head(self, stack: QuantizedMatrix, heads: int) -> Operation:
        """All the heads' products are one dispatch, in which each head is an expert."""
        matrix = self.pack(stack)
        called = self._per_head_operation(matrix, heads, differentiable=True)
        lowered = self._per_head_operation(matrix, heads, differentiable=False)

        def operation(x: mx.array) -> mx.array:
            if markers.is_tracing():
                return markers.mark("per_head", [x], (*x.shape[:-1], matrix.rows // heads), lowered, x.dtype)
            return called(x)

        return operation

    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        quantized = [weight for weight in weights if isinstance(weight, QuantizedMatrix)]
        if len(quantized) == len(weights):
            gate, up, down = map(self.loaded, quantized)
            plan = self.block(gate, up, down, activation)(x.shape, x.dtype)
            return plan(x)

        def projection(weight: Weight) -> Operation:
            if isinstance(weight, mx.array):
                return lambda x: x @ weight.T
            return self.loaded(weight)

        gate_proj, up_proj, down_proj = map(projection, weights)
        return called_in_turn(gate_proj, up_proj, down_proj, activation, x)

    def _plan(self, build: PlanBuilder, differentiable: bool) -> StagePlan:
        return self.differentiable_plan(build) if differentiable else build(self.plan_stage)

    def _block_planner(self, matrices: tuple[PackedMatrix, ...], activation: str, differentiable: bool) -> Planner:
        def planner(shape: Shape, dtype: mx.Dtype) -> Operation:
            build = self._block_builder(matrices, activation, dtype, CallShape.of(*shape[:-1]))
            return self._plan(build, differentiable)

        return planner

    def _experts_operation(
        self, matrices: tuple[PackedMatrix, ...], count: int, activation: str, differentiable: bool
    ) -> RoutedOperation:
        @plan_cache
        def planner(choices_shape: Shape, dtype: mx.Dtype) -> RoutedOperation:
            choices = math.prod(choices_shape)
            is_sorted = choices >= MIN_SORTED_CHOICES
            # Sorted choices each have a row of x. Otherwise all of a token's choices share its row.
            call = CallShape.of(choices) if is_sorted else CallShape((*choices_shape[:-1], 1), choices_shape)
            block = self._plan(self._block_builder(matrices, activation, dtype, call, count), differentiable)
            if is_sorted:
                return functools.partial(_sorted_by_expert, block)
            return lambda x, experts: block(mx.expand_dims(x, -2), experts)

        def operation(x: mx.array, experts: mx.array) -> mx.array:
            return planner(experts.shape, x.dtype)(x, mx.stop_gradient(experts).astype(mx.uint32))

        return operation

    def _per_head_operation(self, matrix: PackedMatrix, heads: int, differentiable: bool) -> Operation:
        @plan_cache
        def planner(tokens: int, dtype: mx.Dtype) -> Operation:
            stage = self._product_stage(matrix, dtype, expert_count=heads)
            call = CallShape.of(heads * tokens)
            product = self._plan(lambda plan_stage: plan_stage(stage, call), differentiable)
            ids = _head_of_each_row(heads, tokens)
            return lambda x: product(x, ids)

        def operation(x: mx.array) -> mx.array:
            rows_by_head = mx.moveaxis(x, -2, 0).reshape(-1, x.shape[-1])
            results = planner(len(rows_by_head) // heads, x.dtype)(rows_by_head)
            return mx.moveaxis(results.reshape(heads, *x.shape[:-2], -1), 0, -2)

        return operation

    def _product_stage(self, matrix: PackedMatrix, dtype: mx.Dtype, expert_count: int | None = None) -> Stage:
        return Stage(
            matrices=(matrix,),
            activation=None,
            x_dtype=dtype,
            result_dtype=dtype,
            half_dtype=self.half_dtype([matrix], dtype, in_block=False),
            expert_count=expert_count,
        )

    def _block_stages(
        self, matrices: tuple[PackedMatrix, ...], activation: str, dtype: mx.Dtype, expert_count: int | None = None
    ) -> tuple[Stage, Stage]:
        """The block is a stage that widens, `activation(gate(x)) * up(x)`, and one that narrows, which is down.

        A block of two matrices has no gate, and widens with `relu(up(x)) ** 2`.
        """
        has_gate = len(matrices) == 3
        hidden_dtype = self.hidden_dtype(dtype)
        widening = Stage(
            matrices=matrices[:-1],
            activation=activation if has_gate else None,
            x_dtype=dtype,
            result_dtype=hidden_dtype,
            half_dtype=self.half_dtype(matrices[:-1], dtype, in_block=True),
            expert_count=expert_count,
        )
        narrowing = Stage(
            matrices=matrices[-1:],
            activation=None,
            x_dtype=hidden_dtype,
            result_dtype=dtype,
            half_dtype=self.half_dtype(matrices[-1:], dtype, in_block=True),
            expert_count=expert_count,
        )
        return widening, narrowing

    def _block_builder(
        self,
        matrices: tuple[PackedMatrix, ...],
        activation: str,
        dtype: mx.Dtype,
        call: CallShape,
        expert_count: int | None = None,
    ) -> PlanBuilder:
        widening, narrowing = self._block_stages(matrices, activation, dtype, expert_count)

        def build(plan_stage: StagePlanner) -> StagePlan:
            widen = plan_stage(widening, call)
            narrow = plan_stage(narrowing, CallShape.of(*call.result_rows))
            if not widening.activation:
                widen = _with_squared_relu(widen)
            if expert_count:
                return lambda x, experts: narrow(widen(x, experts), experts)
            return lambda x: narrow(widen(x))

        return build


def _with_squared_relu(product: StagePlan) -> StagePlan:
    return lambda *inputs: mx.square(mx.maximum(product(*inputs), 0))


@functools.lru_cache(PLANS_KEPT)
def _head_of_each_row(heads: int, tokens: int) -> mx.array:
    """It is cached so that all the layers' plans share one array."""
    ids = mx.repeat(mx.arange(heads, dtype=mx.uint32), tokens)
    mx.eval(ids)
    return ids


def _sorted_by_expert(block: RoutedOperation, x: mx.array, experts: mx.array) -> mx.array:
    """Run the choices in the order of their experts, so that each expert's weights are read once for many tokens."""
    choices = experts.flatten()
    order = mx.argsort(choices)
    token_of_choice = order // experts.shape[-1]
    results = block(x.reshape(-1, x.shape[-1])[token_of_choice], choices[order])
    return results[mx.argsort(order)].reshape(*experts.shape, -1)
