"""The graph in NumPy, for one sequence. This is what each operation means, and what lowering is tested against."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from .nodes import RECURRENT, Attention, Expression, Map, Node, RecurrentState, Rope, TwoWay, ancestors

# The elementwise functions, by the names of MLX's primitives.
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Subtract": np.subtract,
    "Multiply": np.multiply,
    "Divide": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Negative": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "LogAddExp": np.logaddexp,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}


class TwoWaySpan(NamedTuple):
    """Some neighbouring tokens that all see each other, in some layers."""

    tokens: range
    layers: TwoWay


def _evaluated(expression: Expression, inputs: Sequence[np.ndarray]) -> np.ndarray:
    if isinstance(expression, int):
        return inputs[expression]
    return FUNCTIONS[expression[0]](*(_evaluated(argument, inputs) for argument in expression[1:]))


def _map(setting: Map, *inputs: np.ndarray) -> np.ndarray:
    values = _evaluated(setting.expression, inputs)
    return getattr(values, setting.reduction)(setting.axis, keepdims=True) if setting.reduction else values


def _rms_norm(epsilon: float, x: np.ndarray, weight: np.ndarray | float = 1.0) -> np.ndarray:
    return weight * x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon)


def _block(setting: Any, x: np.ndarray) -> np.ndarray:
    matrices, activation = setting
    return reference.swiglu_mlp(x, *(matrix.source for matrix in matrices), activation=activation)


def _experts(setting: Any, x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    stacks, activation = setting
    blocks = list(zip(*(stack.source.split(stack.experts) for stack in stacks), strict=True))
    return np.array([reference.feed_forward(x, blocks[int(expert)], activation) for expert in chosen.flat])


def _lookup(table: Any, token: np.ndarray) -> np.ndarray:
    row = int(token.item())
    return reference.dequantize(table.source.rows(row, row + 1)) * table.source.scale


def rotated(rope: Rope, x: np.ndarray, position: int, is_long: bool) -> np.ndarray:
    """One token's heads after RoPE."""
    (angles,) = rope.angles(np.array([position]), np.array([is_long]))
    first, second = rope.pairs
    turned = x.copy()
    turned[..., first] = (x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)) * rope.magnitude
    turned[..., second] = (x[..., first] * np.sin(angles) + x[..., second] * np.cos(angles)) * rope.magnitude
    return turned * rope.temperature.at(position) if rope.temperature else turned


def _hadamard(block: int, x: np.ndarray) -> np.ndarray:
    """Multiply each `block` numbers of the last axis by the orthonormal Hadamard matrix of that size."""
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return x.reshape(-1, block) @ matrix


def _attend_each(
    setting: Attention, two_way: Sequence[TwoWaySpan], queries: np.ndarray, keys: np.ndarray, values: np.ndarray
) -> list[np.ndarray]:
    """Each array is `[tokens, 1, heads, 1, size]`."""
    ends = {token: span.tokens.stop for span in two_way if span.layers & setting.layer_kind for token in span.tokens}
    results = []
    for token, own_queries in enumerate(queries):
        seen = slice(_first_seen(setting, token), ends.get(token, token + 1))
        seen_keys = np.concatenate(keys[seen], axis=2)
        seen_values = np.concatenate(values[seen], axis=2)
        results.append(attend(setting, own_queries, seen_keys, seen_values))
    return results


def attend(setting: Attention, queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """queries: `[1, heads, 1, size]`. keys, values: `[1, key heads, tokens that are seen, size]`."""
    heads_per_key = queries.shape[1] // keys.shape[1]
    keys = keys.repeat(heads_per_key, axis=1)
    values = values[..., : setting.value_size].repeat(heads_per_key, axis=1)
    scores = setting.scale * queries @ keys.swapaxes(2, 3)
    if setting.cap:
        scores = setting.cap * np.tanh(scores / setting.cap)
    log_total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    if setting.sinks is not None:
        log_total = np.logaddexp(log_total, setting.sinks[:, None, None])
    return np.exp(scores - log_total) @ values


def _first_seen(setting: Attention, position: int) -> int:
    if not setting.window:
        return 0
    if setting.is_chunked:
        return position - position % setting.window
    return max(position + 1 - setting.window, 0)


def _convolution(setting: tuple[RecurrentState, np.ndarray], earlier: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The state, `earlier`, has the rows before this one. The taps are `[rows, channels]`."""
    _, taps = setting
    rows = np.concatenate([earlier, x[0]])
    earlier[:] = rows[1:]
    return (rows * taps).sum(axis=0)


def _recurrence(
    setting: object,
    state: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    decay: np.ndarray,
    rate: np.ndarray | None = None,
) -> np.ndarray:
    """The delta rule if there is a rate, and otherwise a state-space scan.

    state: `[heads, value size, key size]`. The other arrays start with a batch and a length of one.
    """
    heads_per_key = len(state) // keys.shape[2]
    queries = queries[0, 0].repeat(heads_per_key, axis=0)[:, None]
    keys = keys[0, 0].repeat(heads_per_key, axis=0)[:, None]
    state *= decay[0, 0, :, None, None]
    added = values[0, 0]
    if rate is not None:
        recalled = (state * keys).sum(axis=-1)
        added = (added - recalled) * rate[0, 0, :, None]
    state += added[..., None] * keys
    return (state * queries).sum(axis=-1)


# The operations on one token, but for RoPE and attention.
# Each takes the node's setting, any recurrent state to update in place, and then its inputs.
# The weights in a setting are a backend's own, and each has its `QuantizedMatrix` as `source`.
OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "constant": lambda values: values,
    "reshape": lambda shape, x: x.reshape(shape),
    "transpose": lambda axes, x: x.transpose(axes),
    "slice": lambda slices, x: x[slices],
    "broadcast": lambda shape, x: np.broadcast_to(x, shape),
    "map": _map,
    "cast": lambda _, x: x,
    "after": lambda _, x, *stored: x,  # It keeps "kv_append" nodes in a graph where no attention reads them.
    "rms_norm": _rms_norm,
    "softmax": lambda _, x: np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)),
    "concatenate": lambda axis, *parts: np.concatenate(parts, axis),
    "argsort": lambda _, x: np.argsort(x, kind="stable"),
    "take": lambda _, x, indices: np.take_along_axis(x, indices.astype(int), -1),
    "lookup": _lookup,
    "product": lambda matrix, x: reference.linear(x, matrix.source),
    "block": _block,
    "experts": _experts,
    "hadamard": _hadamard,
    "convolution": _convolution,
    "recurrence": _recurrence,
}


def constant_value(node: Node) -> np.ndarray:
    """The value of a node that depends on no input."""
    return OPERATIONS[node.operation](node.setting, *map(constant_value, node.inputs)).reshape(node.shape)


def interpret(
    output: Node,
    ids: Sequence[int],
    is_long: bool = False,
    *,
    two_way: Sequence[TwoWaySpan] = (),
    positions: Sequence[int] | None = None,
    cells: np.ndarray | None = None,
    hidden_input: np.ndarray | None = None,
) -> np.ndarray:
    """Compute the output for each token of one sequence, in float64. `is_long` selects LongRoPE's long factors.

    The other arguments have the meanings that they have in a `Segment`.
    """
    tokens = range(len(ids))
    positions = tokens if positions is None else positions
    values: dict[Node, Any] = {}  # Each has a value for each token.
    for node in ancestors([output]):
        inputs = [values[source] for source in node.inputs]
        results: Any
        match node.operation:
            case "token":
                results = ids
            case "position":
                results = positions
            case "hidden_input":
                results = hidden_input
            case "kv_append":  # The keys or values are kept unrounded.
                results = inputs[0]
            case "kv_borrow":
                raise ValueError("keys and values that another model holds can't be interpreted")
            case "previous":  # A segment's first token gets zeros, and here the whole sequence is one segment.
                results = [np.zeros(node.shape), *inputs[0][:-1]]
            case "rope":
                on_axis = node.setting.positions(positions, cells)
                results = [rotated(node.setting, inputs[0][token], on_axis[token], is_long) for token in tokens]
            case "attention":
                results = _attend_each(node.setting, two_way, *inputs)
            case operation:
                state = [np.zeros(node.setting[0].shape)] if operation in RECURRENT else []
                compute = functools.partial(OPERATIONS[operation], node.setting, *state)
                results = [compute(*(own[token] for own in inputs)) for token in tokens]
        values[node] = np.asarray(results, np.float64).reshape(len(ids), *node.shape)
    return values[output].reshape(len(ids), -1)
