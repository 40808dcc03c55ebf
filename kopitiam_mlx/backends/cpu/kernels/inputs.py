"""Preparing a product's input: the gate's activation, and rounding to int8 where the weights are coded."""

from dataclasses import dataclass
from typing import NamedTuple

from ....formats.activations import Activation
from ....formats.form import Dense
from ....jit.vectors import F32, I8, I16, I32, Address, Code, Value, concatenated, exp, rounded
from ..instruction_sets import InstructionSet
from ..panels import STRIP, Layout

_LEAST_PEAK = 0x04000000  # 2**-119 as bits: the smallest peak whose reciprocal, times 127, is finite


@dataclass(frozen=True)
class Encoding:
    """How one strip of one token is stored. A product's input is `[tiles, strips, tokens in a tile]` of these.

    For dense weights, as 32 floats. Otherwise as 32 int8 values, their float32 scale, and a word for each group: the
    group's negated sum in float32 if the weights have a minimum, or else the int32 that cancels the weights' offset.
    """

    group: int = 0  # columns in a group, or zero for dense weights
    offset: int = 0  # what the instruction set adds to each weight
    has_min: bool = False
    columns: int = STRIP  # that share a scale. The bulk kernel has more than a strip's.
    sum_bytes: int = 4  # With 2, a group's word is replaced by its plain sum, in int16.

    @classmethod
    def of(cls, layout: Layout) -> "Encoding":
        """The encoding that `products.product` takes for weights in this layout."""
        form = layout.form
        if isinstance(form, Dense):
            return cls()
        return cls(group=form.group, offset=layout.isa.offset(form), has_min=form.has_min)

    @property
    def is_bulk(self) -> bool:
        """Whether it is for the bulk kernel, in whose input all the tokens are one tile."""
        return self.columns != STRIP

    @property
    def scale_at(self) -> int:
        """The byte offset of the scale."""
        return self.columns

    @property
    def sums_at(self) -> int:
        """The byte offset of the first group's word."""
        return self.columns + 4

    @property
    def strip_bytes(self) -> int:
        """The size of one encoded strip."""
        if not self.group:
            return 4 * self.columns
        return self.sums_at + self.sum_bytes * (self.columns // self.group)

    def store(self, target: Address, values: Value) -> None:
        """Encode one strip's float32 values."""
        if not self.group:
            target.store(values)
            return
        # Compared as integers, NaN is the greatest, so it reaches the scale and spoils only this token.
        peak = (values.view(I32) & 0x7FFFFFFF).max().at_least(_LEAST_PEAK).view(F32)
        scale = peak * (1 / 127)
        quantized = rounded(values, 127.0 / peak)
        target.store(quantized.to(I8))
        (target + self.scale_at).store(scale)
        for index, group in enumerate(quantized.split(self.columns // self.group)):
            total = group.sum()
            (target + (self.sums_at + self.sum_bytes * index)).store(self._group_word(total, scale))

    def _group_word(self, total: Value, scale: Value) -> Value:
        if self.sum_bytes == 2:
            return total.to(I16)
        if self.has_min:
            return total.to(F32) * -scale
        return total * -self.offset


class ConversionSpec(NamedTuple):
    """What `convert_rows` is compiled for."""

    isa: InstructionSet
    source_dtype: str
    target_dtype: str


class GatingSpec(NamedTuple):
    """What `encode_gated` is compiled for."""

    encoding: Encoding
    activation: Activation | None  # None means that there is no gate, and the result is the squared ReLU of up.


def convert_rows(
    code: Code,
    spec: ConversionSpec,
    token: Value,
    thread: Value,
    *,
    x: Address,
    out: Address,
    width: Value,
) -> None:
    """Convert one token's row from one float dtype to another. x, out: `[tokens, width]`."""
    isa, source, target = spec
    with code.range((token + 1) * width, start=token * width, step=STRIP) as index:
        values = isa.load_floats(x + index * (Dense(source).bits // 8), source, STRIP)
        isa.store_floats(out + index * (Dense(target).bits // 8), target, values)


def encode_row(encoding: Encoding, source: Address, out: Address, token: Value, strips: Value, tile: Value) -> None:
    """Encode one token's floats into its place in `out`, which is `[tiles, strips, tile]`."""
    first = token // tile * tile * strips + token % tile
    with source.code.range(strips) as strip:
        target = out + (first + strip * tile) * encoding.strip_bytes
        encoding.store(target, (source + strip * 4 * encoding.columns).load(F32, encoding.columns))


def encode_rows(
    code: Code,
    encoding: Encoding,
    token: Value,
    thread: Value,
    *,
    x: Address,
    token_stride: Value,
    out: Address,
    strips: Value,
    tile: Value,
) -> None:
    """Encode one token's row of x, which is float32 `[tokens, padded columns]`, as a product's input."""
    encode_row(encoding, x + token * token_stride, out, token, strips, tile)


def encode_gated(
    code: Code,
    spec: GatingSpec,
    task: Value,
    thread: Value,
    *,
    gate: Address,
    up: Address,
    thread_stride: Value,
    out: Address,
    strips: Value,
    tokens: Value,
    tile: Value,
    task_strips: Value,
) -> None:
    """Encode `activation(gate) * up` as down's input, for all tokens and this task's `task_strips` strips.

    gate, up: float32 `[threads, tokens, the columns of those strips]`, which this thread has just computed.
    """
    encoding, activation = spec
    with code.range(tokens, step=tile) as first, code.range(task_strips) as own_strip, code.range(tile) as token:
        strip = task * task_strips + own_strip
        start = thread * thread_stride + ((first + token) * task_strips + own_strip) * 4 * encoding.columns
        parts = []
        for column in range(0, encoding.columns, STRIP):
            offset = start + 4 * column
            parts.append(_activated((gate + offset).load(F32, STRIP), (up + offset).load(F32, STRIP), activation))
        hidden = concatenated(parts)
        encoding.store(out + (first * strips + strip * tile + token) * encoding.strip_bytes, hidden)


def _activated(gate: Value, up: Value, activation: Activation | None) -> Value:
    """`activation(gate) * up`, or with no activation the squared ReLU of up. NaN stays NaN."""
    if activation is None:
        return (up >= 0.0).where(up, 0.0) * up
    linear, cubic, limit = activation
    if limit:  # Clamping turns NaN into the limit. Adding zero times the input brings it back.
        gate = gate.fma(0.0, gate.at_most(limit))
        up = up.fma(0.0, up.at_least(-limit).at_most(limit)) + 1.0
    slope = (gate * gate).fma(-cubic, -linear) if cubic else -linear
    return gate / (exp(gate * slope) + 1.0) * up
