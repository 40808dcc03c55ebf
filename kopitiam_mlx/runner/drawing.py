"""What a backend needs in order to draw tokens on its device. `engine/sampling/base.py` has the whole definition."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

NEGLIGIBLE = 80.0  # A weight of exp(-80) is never drawn, and smaller ones would be slow subnormal numbers.
MOST_TOP_P = 1 - 1e-6  # Rounding could keep a sum from ever passing a greater share of its total.
# The hash has a round for each key: xor the key, and then for each of these, xor a right shift and multiply.
HASH_STEPS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
HASH_LAST_SHIFT = 15
# A hash `h` becomes the uniform sample `u = ((h >> 1) | 1) / 2**31`, and the exponential sample is `-log1p(-u)`. An
# unlikely token wins only with a small sample, and small ones keep all of float32's precision this way.
UNIFORM_SCALE = 2.0**-31
MOST_UNIFORM = 1 - 2.0**-24  # Rounding would otherwise reach 1.


class DrawRule(NamedTuple):
    """The filters and the noise of one draw. The default takes the greatest logit."""

    temperature: float = 0.0
    top_k: int = 0  # Zero keeps all.
    top_p: float = 1.0
    depth: float = 0.0  # how far under the greatest logit a candidate may lie
    first_key: int = 0
    second_key: int = 0


class RowToDraw(NamedTuple):
    """One row of `logits`, which is float32 `[rows, vocabulary]` and is given whole so that rows can share it."""

    logits: mx.array
    row: int
    rule: DrawRule


class DrawnRow(NamedTuple):
    """A row's token and the logarithm of its logits' total weight, as lazy scalars."""

    token: mx.array
    log_total: mx.array


# It draws from all the rows together. It gives None if it can't, and MLX's operations must do the work.
RowDrawer = Callable[[Sequence[RowToDraw]], list[DrawnRow] | None]
