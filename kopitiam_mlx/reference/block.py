"""The block in float64 NumPy. It shares no arithmetic and no decoder with what it checks."""

from typing import Any

import numpy as np

from ..errors import InputError
from ..formats.activations import checked_activation
from ..formats.matrix import QuantizedMatrix, check_block_shapes, check_input_shape

_SLAB_WEIGHTS = 1 << 21  # Bounds the float64 copy of the weights.


def silu(gate: np.ndarray) -> np.ndarray:
    return gate / (1 + np.exp(-gate))


def gelu(gate: np.ndarray) -> np.ndarray:
    return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))


def swiglu_mlp(x: Any, gate_weight: Any, up_weight: Any, down_weight: Any, *, activation: str = "silu") -> np.ndarray:
    """`down(silu(gate(x)) * up(x))` in float64.

    x: `[..., hidden]`; gate and up: `[ffn, hidden]`; down: `[hidden, ffn]`, as arrays or `QuantizedMatrix`.
    """
    activate = {"silu": silu, "gelu": gelu}[checked_activation(activation)]
    x = as_float64(x)
    gate, up, down = (
        weight if isinstance(weight, QuantizedMatrix) else as_float64(weight)
        for weight in (gate_weight, up_weight, down_weight)
    )
    check_block_shapes(gate.shape, up.shape, down.shape)
    check_input_shape(x.shape, gate.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        return linear(activate(linear(x, gate)) * linear(x, up), down)


def linear(x: np.ndarray, weight: np.ndarray | QuantizedMatrix) -> np.ndarray:
    if isinstance(weight, np.ndarray):
        return x @ weight.T
    rows, columns = weight.shape
    step = max(_SLAB_WEIGHTS // columns, 1)
    slabs = [x @ dequantize(weight.rows(row, row + step)).astype(np.float64).T for row in range(0, rows, step)]
    return np.concatenate(slabs, axis=-1) * weight.scale + (0 if weight.bias is None else weight.bias)


def dequantize(matrix: QuantizedMatrix) -> np.ndarray:
    """The stored values in float32, according to the `gguf` package."""
    import gguf

    with np.errstate(over="ignore", invalid="ignore"):
        return gguf.dequantize(matrix.raw(), gguf.GGMLQuantizationType(matrix.format.type_id))


def as_float64(array: Any) -> np.ndarray:
    if type(array).__module__ == "mlx.core":
        import mlx.core as mx

        array = array.astype(mx.float32) if array.dtype == mx.bfloat16 else array  # NumPy has no bfloat16.
    try:
        return np.asarray(array, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected an array of numbers, not {type(array).__name__}") from error
