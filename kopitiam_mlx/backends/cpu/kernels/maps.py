"""Kernels for one token's row: elementwise expressions, reductions, and choosing by rank.

A task is one token. Each kernel finds its result and its inputs through `rows`: see `tables.operand_row`.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....graph.nodes import Expression, Map, Shape
from ....jit.compiler import Rest
from ....jit.vectors import F32, I32, I64, Address, Code, Value, concatenated, exp, rounded
from .tables import operand_row, operand_rows

LANES = 32


def _exp(x: Value) -> Value:
    return x.equals(x).where(exp(x), x)  # NaN must reach the logits, where it is noticed.


def _sigmoid(x: Value) -> Value:
    return 1.0 / (_exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    """The hyperbolic tangent."""
    squared = x * x
    is_small = squared < 0.01  # There the sigmoid's form would lose its digits, so the Taylor series is used.
    series = x * squared.fma(squared.fma(2 / 15, -1 / 3), 1.0)
    return is_small.where(series, _sigmoid(x * 2.0) * 2.0 - 1.0)


def _erf(x: Value) -> Value:
    """The error function, within 2e-7 before rounding, by formula 7.1.26 of Abramowitz and Stegun."""
    ratio = 1.0 / abs(x).fma(0.3275911, 1.0)
    series = ratio * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * ratio
    magnitude = 1.0 - series * exp(-x * x)
    return (x < 0.0).where(-magnitude, magnitude)


def _log_add_exp(a: Value, b: Value) -> Value:
    """`max(a, b) + log(1 + t)`, where `t = exp(-|a - b|)`.

    The logarithm is `2 * atanh(t / (2 + t))`, whose series converges quickly for t up to 1.
    """
    small = _exp(-abs(a - b))
    ratio = small / (small + 2.0)
    series = ratio * 0.0 + 2 / 15
    for power in range(13, 0, -2):
        series = series.fma(ratio * ratio, 2 / power)
    return series.fma(ratio, a.at_least(b))


def _maximum(a: Value, b: Value) -> Value:
    """NaN in either operand gives NaN, here and in `_minimum`."""
    return ((a <= b) | ~b.equals(b)).where(b, a)


def _minimum(a: Value, b: Value) -> Value:
    return ((a >= b) | ~b.equals(b)).where(b, a)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": operator.truediv,
    "Negative": operator.neg,
    "Maximum": _maximum,
    "Minimum": _minimum,
    "Abs": abs,
    "Square": lambda x: x * x,
    "Sqrt": Value.sqrt,
    "Rsqrt": lambda x: 1.0 / x.sqrt(),
    "Exp": _exp,
    "Sigmoid": _sigmoid,
    "Tanh": tanh,
    "Erf": _erf,
    "LogAddExp": _log_add_exp,
}
# Each reduction's identity, and how it combines two values.
_REDUCTIONS = {"sum": (0.0, Value.__add__), "max": (-3e38, Value.at_least)}


@dataclass(frozen=True)
class Loops:
    """What `run_map` is compiled for.

    There are strides, in floats, for the result and then for each input. Each one's last stride is 0 or 1.
    """

    map: Map
    shape: Shape
    strides: tuple[Shape, ...]


def run_map(code: Code, loops: Loops, token: Value, thread: Value, *, rows: Rest) -> None:
    """Evaluate an elementwise expression, and any reduction of it.

    Vectors run along the last axis, and each other axis is a loop. A *cursor* is the current address of the result and
    of each input.
    """
    expression, reduction, reduced_axis = loops.map
    last_axis = len(loops.shape) - 1
    width = loops.shape[last_axis]
    start = operand_rows(rows, len(loops.strides), token, thread)

    def moved(cursor: list[Address], axis: int, count: Value | int) -> list[Address]:
        return [address + count * (4 * strides[axis]) for address, strides in zip(cursor, loops.strides, strict=True)]

    def evaluate(cursor: list[Address], lanes: int) -> Value:
        inputs = [
            address.load(F32, lanes) if strides[last_axis] else address.load(F32).broadcast(lanes)
            for address, strides in zip(cursor[1:], loops.strides[1:], strict=True)
        ]
        return _emit_expression(expression, inputs)

    def along_last_axis(visit: Callable[[list[Address], int], None]) -> None:
        tail_start = width // LANES * LANES
        with code.range(tail_start, step=LANES) as first:
            visit(moved(start, last_axis, first), LANES)
        if width > tail_start:
            visit(moved(start, last_axis, tail_start), width - tail_start)

    outer_axes = [axis for axis in range(last_axis) if not reduction or axis != reduced_axis]
    with contextlib.ExitStack() as outer_loops:
        for axis in outer_axes:
            index = outer_loops.enter_context(code.range(loops.shape[axis]))
            start = moved(start, axis, index)
        if not reduction:
            along_last_axis(lambda cursor, lanes: cursor[0].store(evaluate(cursor, lanes)))
            return

        identity, combine = _REDUCTIONS[reduction]
        total = code.variable(code.constant(identity, F32, LANES))

        def accumulate(cursor: list[Address], lanes: int) -> None:
            padding = [code.constant(identity, F32, LANES - lanes)] if lanes < LANES else []
            total.value = combine(total.value, concatenated([evaluate(cursor, lanes), *padding]))

        def reduce_outer_axis(cursor: list[Address], lanes: int) -> None:
            total.value = code.constant(identity, F32, LANES)
            with code.range(loops.shape[reduced_axis]) as index:
                accumulate(moved(cursor, reduced_axis, index), lanes)
            cursor[0].store(total.value.pick(range(lanes)))

        if reduced_axis == last_axis:
            along_last_axis(accumulate)
            start[0].store(total.value.reduce(combine))
        else:
            along_last_axis(reduce_outer_axis)


def _emit_expression(expression: Expression, inputs: Sequence[Value]) -> Value:
    if isinstance(expression, int):
        return inputs[expression]
    name, *arguments = expression
    return FUNCTIONS[name](*(_emit_expression(argument, inputs) for argument in arguments))


class ArgsortSpec(NamedTuple):
    """The shape of one token's values, which are sorted along each line."""

    lines: int
    width: int


def argsort(code: Code, spec: ArgsortSpec, token: Value, thread: Value, *, rows: Rest) -> None:
    """Store, as floats, the indices that would sort each line. The sort is stable."""
    with code.range(spec.lines) as line:
        out = operand_row(rows, 0, token, thread) + line * 4 * spec.width
        x = operand_row(rows, 1, token, thread) + line * 4 * spec.width
        _argsort_line(x, spec.width, out)


def _argsort_line(x: Address, width: int, out: Address) -> None:
    """A value's rank is the number of values that sort before it. Counting is quadratic, but lines are short."""
    code = x.code
    with code.range(width) as index:
        own = _sort_key(x.load_at(index, I32))
        counts = []
        for first in range(0, width, LANES):
            lanes = min(LANES, width - first)
            others = _sort_key(x.load_at(first, I32, lanes))
            is_earlier = code.constant(range(first, first + lanes), I32, lanes) < index.to(I32)
            sorts_before = ((others < own) | (others.equals(own) & is_earlier)).to(I32, signed=False)
            padded_with_zeros = sorts_before.pick([min(lane, lanes) for lane in range(LANES)], sorts_before * 0)
            counts.append(padded_with_zeros)
        rank = functools.reduce(operator.add, counts).sum()
        out.store_at(rank.to(I64), index.to(F32))


def _sort_key(bits: Value) -> Value:
    """An integer that sorts as the float with these bits does. Even NaNs then have an order, and so distinct ranks."""
    return bits ^ (bits.shift_signed(31) & 0x7FFFFFFF)


def load_index(source: Address, count: Value | int) -> Value:
    """Load a float that is an index into `count` things. It is clamped, so that no value can lead outside them."""
    return rounded(source.load(F32), 1.0).to(I64).at_least(0).at_most(count - 1)


class TakeSpec(NamedTuple):
    """The shapes of one token's operands: x is `[lines, width]`, and the indices and the result `[lines, taken]`."""

    lines: int
    width: int
    taken: int


def take(code: Code, spec: TakeSpec, token: Value, thread: Value, *, rows: Rest) -> None:
    """`take_along_axis` on the last axis."""
    out, x, indices = operand_rows(rows, 3, token, thread)
    with code.range(4 * spec.lines * spec.taken, step=4) as offset:
        line = offset // (4 * spec.taken)
        (out + offset).store(x.load_at(line * spec.width + load_index(indices + offset, spec.width), F32))
