"""The block in float64 NumPy. It shares no arithmetic and no decoder with what it checks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..formats.activations import checked_activation
from ..formats.matrix import QuantizedMatrix, check_block_shapes, check_input_shape

_SLAB_WEIGHTS = 1 << 21  # Bounds the float64 copy of the weights.
_NEWER_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}  # Each block is a float16 scale and 16 bytes of codes.


def silu(gate: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate))


def gelu(gate: np.ndarray) -> np.ndarray:
    return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))


def gated(gate: np.ndarray, up: np.ndarray, activation: str) -> np.ndarray:
    if activation == "swiglu_oai":
        gate = np.minimum(gate, 7)
        return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -7, 7) + 1)
    return {"silu": silu, "gelu": gelu}[activation](gate) * up


def feed_forward(
    x: np.ndarray, weights: Sequence[Any], activation: str, product: Callable[..., np.ndarray] | None = None
) -> np.ndarray:
    """Gate, up and down, or with no gate a squared ReLU."""
    product = product or linear
    *gate, up = (product(x, weight) for weight in weights[:-1])
    return product(gated(gate[0], up, activation) if gate else np.maximum(up, 0) ** 2, weights[-1])


def swiglu_mlp(x: Any, gate_weight: Any, up_weight: Any, down_weight: Any, *, activation: str = "silu") -> np.ndarray:
    """`down(silu(gate(x)) * up(x))` in float64.

    x: `[..., hidden]`; gate and up: `[ffn, hidden]`; down: `[hidden, ffn]`, as arrays or `QuantizedMatrix`.
    """
    checked_activation(activation)
    x = as_float64(x)
    gate, up, down = (
        weight if isinstance(weight, QuantizedMatrix) else as_float64(weight)
        for weight in (gate_weight, up_weight, down_weight)
    )
    check_block_shapes(gate.shape, up.shape, down.shape)
    check_input_shape(x.shape, gate.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        return feed_forward(x, (gate, up, down), activation)


def linear(x: np.ndarray, weight: np.ndarray | QuantizedMatrix) -> np.ndarray:
    if isinstance(weight, np.ndarray):
        return x @ weight.T
    rows, columns = weight.shape
    step = max(_SLAB_WEIGHTS // columns, 1)
    slabs = [x @ dequantize(weight.rows(row, row + step)).astype(np.float64).T for row in range(0, rows, step)]
    return np.concatenate(slabs, axis=-1) * weight.scale + (0 if weight.bias is None else weight.bias)


def dequantize(matrix: QuantizedMatrix) -> np.ndarray:
    """The stored values in float32, according to the `gguf` package where it has the type."""
    import gguf

    with np.errstate(over="ignore", invalid="ignore"):
        if levels := _NEWER_LEVELS.get(matrix.type_name):
            blocks, bits = matrix.raw().reshape(-1, 18), len(levels) // 2
            codes = blocks[:, 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & len(levels) - 1
            scales = blocks[:, :2].copy().view(np.float16)[..., None]
            return (np.array(levels, np.float32)[codes] * scales).reshape(matrix.shape)
        return gguf.dequantize(matrix.raw(), gguf.GGMLQuantizationType(matrix.format.type_id))


def as_float64(array: Any) -> np.ndarray:
    if type(array).__module__ == "mlx.core":
        import mlx.core as mx

        array = array.astype(mx.float32) if array.dtype == mx.bfloat16 else array  # NumPy has no bfloat16.
    try:
        return np.asarray(array, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected an array of numbers, not {type(array).__name__}") from error
