"""Logits that are computed only for the positions that are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import ModelFileError


def non_finite_error() -> ModelFileError:
    return ModelFileError(
        "the model's logits aren't finite: "
        "`kopitiam-mlx verify` finds damaged weights, and --dtype float32 avoids overflow"
    )


@dataclass(frozen=True)
class Logits:
    """Index it as `[batch, length, vocabulary]`."""

    rows: Any  # `[batch, length, width]`, in MLX or NumPy
    head: Callable[[Any], mx.array]
    checked: bool = False

    def refusing_non_finite(self) -> "Logits":
        return replace(self, checked=True)

    def __getitem__(self, index: tuple[slice, int | slice, slice]) -> mx.array:
        (sequences, positions, tokens), whole = index, slice(None)
        logits = self.head(self.rows if sequences == positions == whole else self.rows[sequences, positions])
        if self.checked and not np.isfinite(logits).all():
            raise non_finite_error()
        return logits if tokens == whole else logits[..., tokens]
