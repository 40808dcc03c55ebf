"""The gate's activations. Each is `g * sigmoid(g * (linear + cubic * g * g))`, so one kernel serves both."""

import math
from typing import NamedTuple

from ..errors import InputError


class Activation(NamedTuple):
    linear: float
    cubic: float


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2 * z)
ACTIVATIONS = {"silu": Activation(1.0, 0.0), "gelu": Activation(_GELU_SLOPE, _GELU_SLOPE * 0.044715)}


def checked_activation(name: str) -> str:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise InputError(f"activation must be {' or '.join(map(repr, ACTIVATIONS))}, not {name!r}")
    return name
