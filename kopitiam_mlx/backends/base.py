"""What a backend provides."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..errors import InputError
from ..formats.activations import ACTIVATIONS
from ..formats.matrix import QuantizedMatrix, check_input_shape
from ..graph import markers
from ..graph.nodes import Graph, Shape
from ..runner.drawing import DrawnRow, RowToDraw
from ..runner.encoder import Encoder
from ..runner.interface import Runner
from ..support.forks import refuse_if_forked
from .plans import plan_cache

# From `[..., columns]`, not empty, to `[..., rows]` in the same dtype.
Operation = Callable[[mx.array], mx.array]
# It makes a plan: the operation for one shape and dtype of x, with all that each call would repeat already done.
Planner = Callable[[Shape, mx.Dtype], Operation]
# From x `[..., hidden]` and experts `[..., k]` to each chosen expert's result, `[..., k, hidden]` in x's dtype.
RoutedOperation = Callable[[mx.array, mx.array], mx.array]
Weight = QuantizedMatrix | mx.array
FLOAT_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


def dtype_name(dtype: mx.Dtype) -> str:
    """The name of a dtype without its module, such as "float16"."""
    return str(dtype).rpartition(".")[2]


def always(operation: Operation) -> Planner:
    """A planner that gives the same operation for every shape and dtype."""
    return lambda shape, dtype: operation


def checked_plan(planner: Planner, columns: int, rows: int, shape: Shape, dtype: mx.Dtype) -> Operation:
    """Plan for a user's x, which may have a wrong shape or dtype, or be empty."""
    if dtype not in FLOAT_DTYPES.values():
        raise InputError(f"x is {dtype_name(dtype)}, but must be float32, float16 or bfloat16")
    check_input_shape(shape, columns)
    if 0 in shape:
        return lambda x: mx.zeros((*shape[:-1], rows), dtype)
    return planner(shape, dtype)


def activate(gate: mx.array, up: mx.array, activation: str) -> mx.array:
    """`activation(gate) * up`, with MLX's operations. `formats/activations.py` gives the formula."""
    linear, cubic, limit = ACTIVATIONS[activation]
    if limit:
        gate = mx.minimum(gate, limit)
        up = mx.clip(up, -limit, limit) + 1
    if cubic:
        sigmoid_input = gate * (linear + cubic * gate * gate)
    elif linear != 1:
        sigmoid_input = gate * linear
    else:
        sigmoid_input = gate
    return gate * mx.sigmoid(sigmoid_input) * up


def called_in_turn(gate: Operation, up: Operation, down: Operation, activation: str, x: mx.array) -> mx.array:
    """Run the block on any three functions. It works in float32, so that `gate * up` can't overflow."""
    wide = x.astype(mx.float32)
    return down(activate(gate(wide), up(wide), activation)).astype(x.dtype)


def check_ids(ids: np.ndarray, count: int) -> None:
    """Refuse any token id that is outside a vocabulary of `count` tokens."""
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        raise InputError(f"token ids run from {ids.min()} to {ids.max()}, but the vocabulary has only {count:,}")


def as_mlx(value: object, name: str) -> mx.array:
    """Convert a user's argument to an MLX array. `name` is what an error calls it."""
    try:
        return mx.array(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be an MLX or NumPy array of numbers, not {type(value).__name__}") from error


class Planned(nn.Module):
    """A module from `[..., columns]` to `[..., rows]` that keeps a plan for each recent shape and dtype."""

    def follow(self, planner: Planner, columns: int, rows: int, marker: markers.Marker | None = None) -> None:
        """Take plans from this planner. With a `marker`, a trace records that in place of a plan's operations."""
        self.plan = plan_cache(functools.partial(checked_plan, planner, columns, rows))
        # A copy of the module shares a closure, where it would copy a `partial` along with the weights in it.
        self.traced = (lambda x: _marked(marker, rows, x)) if marker else None

    def __call__(self, x: mx.array) -> mx.array:
        refuse_if_forked()
        if type(x) is not mx.array:
            x = as_mlx(x, "x")
        if self.traced and markers.is_tracing():
            return self.traced(x)
        return self.plan(x.shape, x.dtype)(x)


def _marked(marker: markers.Marker, rows: int, x: mx.array) -> mx.array:
    return markers.mark(marker.operation, [x], (*x.shape[:-1], rows), marker.setting, x.dtype)


class Linear(Planned):
    """One matrix in a backend's layout. Calling it gives `(x @ W.T) * scale + bias` in x's dtype."""

    def __init__(self, matrix: QuantizedMatrix, planner: Planner, marker: markers.Marker | None = None) -> None:
        super().__init__()
        rows, columns = matrix.shape
        self.follow(planner, columns, rows, marker)
        self.source = matrix

    def __deepcopy__(self, memo: object) -> "Linear":
        return self  # Its weights never change.

    def lookup(self, ids: mx.array, dtype: mx.Dtype) -> mx.array:
        """Look up the rows `W[ids] * scale`, as `[*ids.shape, columns]`."""
        raise NotImplementedError

    def _extra_repr(self) -> str:
        return f"{self.source.type_name} {list(self.source.shape)}"


L = TypeVar("L", bound=Linear)


class Backend(abc.ABC, Generic[L]):
    """A way to hold matrices and to multiply by them. `L` is its kind of `Linear`."""

    name: str
    linear_type: type[L]
    is_lazy = False  # whether its operations only extend MLX's graph
    can_lower = False  # whether it has a `lower`
    waits_for_timing = True  # whether a first call may time its kernels, or must leave that to `idle_work`

    @abc.abstractmethod
    def linear(self, matrix: QuantizedMatrix) -> L:
        """Load a matrix into this backend's layout."""

    def lookup_table(self, matrix: QuantizedMatrix) -> L:
        """Load a matrix that is never multiplied, because only its rows are looked up."""
        return self.linear(matrix)

    def block_marker(self, gate: L, up: L, down: L, activation: str) -> markers.Marker | None:
        """The marker that stands for this block in a trace, or None if its plans leave their own."""
        return None

    @abc.abstractmethod
    def block(self, gate: L, up: L, down: L, activation: str) -> Planner:
        """A planner for `down(activation(gate(x)) * up(x))`."""

    @abc.abstractmethod
    def experts(self, stacks: Sequence[QuantizedMatrix], count: int, activation: str) -> RoutedOperation:
        """Load `count` blocks, whose gates, ups and downs are each stacked along their rows.

        With the activation `SQUARED_RELU` there is no stack of gates.
        """

    def per_head(self, stack: QuantizedMatrix, heads: int) -> Operation:
        """Load a matrix for each head, as an operation from `[..., heads, columns]` to `[..., heads, rows]`."""
        products = list(map(self.linear, stack.split(heads)))
        return lambda x: mx.stack([product(x[..., head, :]) for head, product in enumerate(products)], axis=-2)

    @abc.abstractmethod
    def run_once(self, x: mx.array, weights: Sequence[Weight], activation: str) -> mx.array:
        """Run the block on a gate, up and down that the caller holds. Any of them may be a plain array."""

    def lower(self, graph: Graph, cache_dtype: mx.Dtype, hidden_layers: Sequence[int] = ()) -> Runner:
        """Make a runner for a model that was traced on this backend.

        The runner can give out the hidden states after `hidden_layers`, or the final ones if that is empty.
        """
        raise NotImplementedError

    def encoder(self) -> Encoder:
        """Make what runs a vision tower whose matrices this backend has loaded."""
        raise NotImplementedError

    def idle_work(self) -> Iterator[None]:
        """The `Runner.idle_work` of every model on this backend."""
        return iter(())

    def quantized_head_bytes(self, size: int) -> Sequence[int]:
        """The bytes that a head of this size takes in each of the buffers that hold it in an 8-bit KV cache."""
        raise NotImplementedError

    def draw_rows(self, rows: Sequence[RowToDraw]) -> list[DrawnRow] | None:
        """Draw a token from each row of logits, all together. None means that it has no kernel for them."""
        return None

    def held_bytes(self, matrix: QuantizedMatrix) -> int:
        """The memory that this backend must hold in order to run this matrix."""
        return matrix.loaded_bytes

    def optional_bytes(self) -> int:
        """The memory that its matrices have taken so far beyond their `held_bytes`, for speed alone."""
        return 0

    def scratch_bytes(self, matrices: Sequence[QuantizedMatrix], is_long: bool) -> int:
        """The temporary memory of products with these matrices, besides activations.

        A long call is one of more than 32 tokens.
        """
        return 0

    def tail_rows(self, sequences: int) -> int:
        """The rows of each KV buffer that it holds besides their caches, while this many sequences decode together."""
        return 0

    def holds_scores(self, key_size: int, value_size: int) -> bool:
        """Whether attention with heads of these sizes holds every query's score for every key at once."""
        return False

    def loaded(self, matrix: QuantizedMatrix) -> L:
        """Like `linear`, but the matrix keeps the result, so that it is loaded only once."""
        if self.name not in matrix.loaded:
            # The `Linear` refers to a copy, since a cycle would hold the weights until the garbage collector ran.
            matrix.loaded[self.name] = self.linear(replace(matrix))
        return matrix.loaded[self.name]
