"""A weight matrix as its source stores it, read a few rows at a time."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from ..errors import InputError
from .form import Coded
from .types import FORMATS, Format


class ByteSource(Protocol):
    def read(self, offset: int, size: int) -> np.ndarray: ...


@dataclass(frozen=True)
class InMemory:
    data: np.ndarray  # uint8, flat

    def read(self, offset: int, size: int) -> np.ndarray:
        return self.data[offset : offset + size]


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A `[rows, columns]` matrix in one of GGUF's types. Its product is `(x @ W.T) * scale + bias`."""

    name: str
    format: Format = field(repr=False)
    shape: tuple[int, int]
    source: ByteSource = field(repr=False)
    offset: int = 0
    scale: float = 1.0
    bias: np.ndarray | None = field(default=None, repr=False)  # float32 [rows]
    loaded: dict[str, Any] = field(default_factory=dict, init=False, repr=False)  # by backend, for `swiglu_mlp`

    @classmethod
    def from_bytes(cls, name: str, type_name: str, raw: np.ndarray) -> "QuantizedMatrix":
        """raw: a row of the type's blocks for each row of weights."""
        stored, data = FORMATS[type_name], np.ascontiguousarray(raw).view(np.uint8)
        shape = len(data), data.shape[1] // stored.block_bytes * stored.block_weights
        return cls(name, stored, shape, InMemory(data.reshape(-1)))

    @property
    def type_name(self) -> str:
        return self.format.name

    @property
    def row_bytes(self) -> int:
        return self.format.row_bytes(self.shape[1])

    @property
    def nbytes(self) -> int:
        """The size in the file."""
        return self.shape[0] * self.row_bytes

    @property
    def loaded_bytes(self) -> int:
        return round(self.nbytes * self.format.memory_ratio)

    def raw(self) -> np.ndarray:
        """The bytes as GGUF stores them: uint8 `[rows, row_bytes]`."""
        return self.source.read(self.offset, self.nbytes).reshape(self.shape[0], self.row_bytes)

    def rows(self, start: int, stop: int) -> "QuantizedMatrix":
        stop = min(stop, self.shape[0])
        bias = None if self.bias is None else self.bias[start:stop]
        return replace(
            self, shape=(stop - start, self.shape[1]), offset=self.offset + start * self.row_bytes, bias=bias
        )

    def split(self, count: int) -> list["QuantizedMatrix"]:
        """`count` matrices with equal shares of the rows."""
        share = self.shape[0] // count
        return [self.rows(index * share, (index + 1) * share) for index in range(count)]


class _EndToEnd:
    def __init__(self, parts: Sequence[QuantizedMatrix]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(part.nbytes for part in parts)]

    def read(self, offset: int, size: int) -> np.ndarray:
        pieces, end = [], offset + size
        for index in range(bisect.bisect(self._starts, offset) - 1, bisect.bisect_left(self._starts, end)):
            part, skipped = self._parts[index], max(offset - self._starts[index], 0)
            pieces.append(
                part.source.read(part.offset + skipped, min(end - self._starts[index], part.nbytes) - skipped)
            )
        return np.concatenate(pieces)


def joined(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """Runs of rows from one tensor, in a new order. Nothing is read."""
    first, rows = parts[0], sum(part.shape[0] for part in parts)
    bias = None if first.bias is None else np.concatenate([part.bias for part in parts])
    return replace(first, shape=(rows, first.shape[1]), source=_EndToEnd(parts), offset=0, bias=bias)


@dataclass(frozen=True)
class BlockWeights:
    """gate, up: `[ffn, hidden]`; down: `[hidden, ffn]`."""

    gate: QuantizedMatrix
    up: QuantizedMatrix
    down: QuantizedMatrix
    activation: str = "silu"

    def __post_init__(self) -> None:
        check_block_shapes(self.gate.shape, self.up.shape, self.down.shape)

    @property
    def matrices(self) -> tuple[QuantizedMatrix, QuantizedMatrix, QuantizedMatrix]:
        return self.gate, self.up, self.down

    @property
    def hidden(self) -> int:
        return self.gate.shape[1]

    @property
    def ffn(self) -> int:
        return self.gate.shape[0]

    @property
    def any_quantized(self) -> bool:
        return any(isinstance(matrix.format.form, Coded) for matrix in self.matrices)

    @property
    def type_names(self) -> list[str]:
        return [matrix.type_name for matrix in self.matrices]

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    @property
    def loaded_bytes(self) -> int:
        return sum(matrix.loaded_bytes for matrix in self.matrices)


def check_block_shapes(gate: tuple[int, ...], up: tuple[int, ...], down: tuple[int, ...]) -> None:
    if len(gate) != 2 or 0 in gate or up != gate or down != gate[::-1]:
        raise InputError(
            f"gate is {list(gate)}, up is {list(up)} and down is {list(down)}, but gate and up must be "
            "[ffn, hidden] and down [hidden, ffn], with no size of zero"
        )


def check_input_shape(shape: tuple[int, ...], width: int) -> None:
    if not shape or shape[-1] != width:
        raise InputError(f"x is {list(shape)}, but these weights need a last dimension of {width}")
