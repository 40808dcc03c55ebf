"""Preparing a product's input: the gate's activation, and rounding to int8 where the weights are coded."""

from dataclasses import dataclass

from ....formats.activations import Activation
from ....formats.form import Dense
from ....jit.vectors import F32, I8, I16, I32, Address, Code, Value, concatenated, exp, rounded
from ..instruction_sets import InstructionSet
from ..panels import STEP, Layout

_LEAST_PEAK = 0x04000000  # 2**-119 as bits: the smallest peak whose reciprocal, times 127, is finite


@dataclass(frozen=True)
class Encoding:
    """How one step of one token is stored. A product's input is `[tiles, steps, tokens in a tile]` of these.

    For dense weights, as 32 floats. Otherwise as 32 int8 values, their float32 scale, and a word for each group: the
    group's negated sum in float32 if the weights have a minimum, or else the int32 that cancels the weights' offset.
    """

    group: int = 0  # zero for dense weights
    offset: int = 0
    has_min: bool = False
    columns: int = STEP  # in a step; more for the bulk kernel
    sum_bytes: int = 4  # With 2, a group has its plain sum, in int16.

    @classmethod
    def of(cls, layout: Layout) -> "Encoding":
        form = layout.form
        return cls() if isinstance(form, Dense) else cls(form.group, layout.isa.offset(form), form.has_min)

    @property
    def scale_at(self) -> int:
        return self.columns

    @property
    def sums_at(self) -> int:
        return self.columns + 4

    @property
    def step_bytes(self) -> int:
        return self.sums_at + self.sum_bytes * (self.columns // self.group) if self.group else 4 * self.columns

    def store(self, target: Address, values: Value) -> None:
        if not self.group:
            target.store(values)
            return
        # Compared as integers, NaN is the greatest, so it reaches the scale and spoils only this token.
        peak = (values.view(I32) & 0x7FFFFFFF).max().at_least(_LEAST_PEAK).view(F32)
        scale = peak * (1 / 127)
        whole = rounded(values, 127.0 / peak)
        target.store(whole.to(I8))
        (target + self.scale_at).store(scale)
        for index, group in enumerate(whole.split(self.columns // self.group)):
            total = group.sum()
            (target + (self.sums_at + self.sum_bytes * index)).store(self._summary(total, scale))

    def _summary(self, total: Value, scale: Value) -> Value:
        if self.sum_bytes == 2:
            return total.to(I16)
        return total.to(F32) * -scale if self.has_min else total * -self.offset


def convert_rows(
    code: Code,
    spec: tuple[InstructionSet, str, str],
    token: Value,
    thread: Value,
    *,
    x: Address,
    out: Address,
    width: Value,
) -> None:
    """One task for each token, from one float dtype to another."""
    isa, source, target = spec
    with code.range((token + 1) * width, token * width, STEP) as index:
        values = isa.load_floats(x + index * (Dense(source).bits // 8), source, STEP)
        isa.store_floats(out + index * (Dense(target).bits // 8), target, values)


def encode_row(encoding: Encoding, source: Address, out: Address, token: Value, steps: Value, tile: Value) -> None:
    """source: the floats of `steps` steps."""
    first, width = token // tile * tile * steps + token % tile, encoding.columns
    with source.code.range(steps) as step:
        encoding.store(out + (first + step * tile) * encoding.step_bytes, (source + step * 4 * width).load(F32, width))


def encode_rows(
    code: Code,
    encoding: Encoding,
    token: Value,
    thread: Value,
    *,
    x: Address,
    token_step: Value,
    out: Address,
    steps: Value,
    tile: Value,
) -> None:
    encode_row(encoding, x + token * token_step, out, token, steps, tile)


def encode_gated(
    code: Code,
    spec: tuple[Encoding, Activation | None],
    task: Value,
    thread: Value,
    *,
    gate: Address,
    up: Address,
    thread_stride: Value,
    out: Address,
    steps: Value,
    tokens: Value,
    tile: Value,
    task_steps: Value,
) -> None:
    """A task makes some steps of the output. gate, up: this thread's float32 `[tokens, columns of those steps]`."""
    encoding, activation = spec
    with code.range(tokens, step=tile) as first, code.range(task_steps) as own, code.range(tile) as token:
        step = task * task_steps + own
        at = thread * thread_stride + ((first + token) * task_steps + own) * 4 * encoding.columns
        places = (at + offset for offset in range(0, 4 * encoding.columns, 4 * STEP))
        hidden = concatenated(
            [_activated((gate + p).load(F32, STEP), (up + p).load(F32, STEP), activation) for p in places]
        )
        encoding.store(out + (first * steps + step * tile + token) * encoding.step_bytes, hidden)


def _activated(gate: Value, up: Value, activation: Activation | None) -> Value:
    """With no activation, the squared ReLU of up alone. NaN stays NaN."""
    if activation is None:
        return (up >= 0.0).where(up, 0.0) * up
    linear, cubic, limit = activation
    if limit:
        gate, up = gate.fma(0.0, gate.at_most(limit)), up.fma(0.0, up.at_least(-limit).at_most(limit)) + 1.0
    slope = (gate * gate).fma(-cubic, -linear) if cubic else -linear
    return gate / (exp(gate * slope) + 1.0) * up
