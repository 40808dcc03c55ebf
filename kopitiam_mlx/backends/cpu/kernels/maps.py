"""Kernels for one token's row: elementwise expressions, reductions, and choosing by rank.

Each takes `rows`: for the result and then for each input, an address, its step for a token and its step for a thread.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....graph.nodes import Expression, Map, Shape
from ....jit.compiler import Rest
from ....jit.vectors import F32, I32, I64, Address, Code, Value, Variable, concatenated, exp, rounded

LANES = 32


def _exp(x: Value) -> Value:
    return x.equals(x).where(exp(x), x)  # NaN must reach the logits, where it is noticed.


def _sigmoid(x: Value) -> Value:
    return 1.0 / (_exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    squared = x * x  # Near zero the other form would lose its digits.
    return (squared < 0.01).where(x * squared.fma(squared.fma(2 / 15, -1 / 3), 1.0), _sigmoid(x * 2.0) * 2.0 - 1.0)


def _log_add_exp(a: Value, b: Value) -> Value:
    """`log(1 + t)` is `2 * atanh(t / (2 + t))`, whose series is quick for t up to 1."""
    small = _exp(-(a - b).generic("fabs"))
    ratio = small / (small + 2.0)
    series = functools.reduce(lambda total, n: total.fma(ratio * ratio, 2 / n), range(13, 0, -2), ratio * 0.0 + 2 / 15)
    return series.fma(ratio, a.at_least(b))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Divide": operator.truediv,
    "Negative": operator.neg,
    "Maximum": lambda a, b: ((a <= b) | (b.equals(b) ^ 1)).where(b, a),
    "Minimum": lambda a, b: ((a >= b) | (b.equals(b) ^ 1)).where(b, a),
    "Abs": lambda x: x.generic("fabs"),
    "Square": lambda x: x * x,
    "Sqrt": lambda x: x.generic("sqrt"),
    "Rsqrt": lambda x: 1.0 / x.generic("sqrt"),
    "Exp": _exp,
    "Sigmoid": _sigmoid,
    "Tanh": tanh,
    "LogAddExp": _log_add_exp,
}
_REDUCTIONS = {"sum": (0.0, Value.__add__), "max": (-3e38, Value.at_least)}


def row(rows: Address, index: int, token: Value, thread: Value) -> Address:
    start, token_step, thread_step = (rows.word(3 * index + word) for word in range(3))
    return rows.code.address(start + token * token_step + thread * thread_step)


@dataclass(frozen=True)
class Loops:
    """A map's work. Strides count floats, and are the result's and then each input's. The last is 0 or 1."""

    map: Map
    shape: Shape
    strides: tuple[Shape, ...]


def run_map(code: Code, loops: Loops, token: Value, thread: Value, *, rows: Rest) -> None:
    (expression, reduction, axis), inner = loops.map, len(loops.shape) - 1
    width, start = loops.shape[inner], [row(rows, index, token, thread) for index in range(len(loops.strides))]

    def moved(places: list[Address], along: int, count: Value | int) -> list[Address]:
        return [place + count * (4 * strides[along]) for place, strides in zip(places, loops.strides, strict=True)]

    def values(places: list[Address], lanes: int) -> Value:
        operands = zip(places[1:], loops.strides[1:], strict=True)
        return _emitted(
            expression, [at.load(F32, lanes) if s[inner] else at.load(F32).broadcast(lanes) for at, s in operands]
        )

    def across(visit: Callable[[list[Address], int], None]) -> None:
        with code.range(width // LANES * LANES, step=LANES) as first:
            visit(moved(start, inner, first), LANES)
        if width % LANES:
            visit(moved(start, inner, width // LANES * LANES), width % LANES)

    with contextlib.ExitStack() as outer:
        for along in (along for along in range(inner) if not reduction or along != axis):
            start = moved(start, along, outer.enter_context(code.range(loops.shape[along])))
        if not reduction:
            across(lambda places, lanes: places[0].store(values(places, lanes)))
            return
        identity, combine = _REDUCTIONS[reduction]
        total = Variable(code, code.constant(identity, F32, LANES))

        def include(places: list[Address], lanes: int) -> None:
            padding = [code.constant(identity, F32, LANES - lanes)] if lanes < LANES else []
            total.value = combine(total.value, concatenated([values(places, lanes), *padding]))

        def down_the_axis(places: list[Address], lanes: int) -> None:
            total.value = code.constant(identity, F32, LANES)
            with code.range(loops.shape[axis]) as index:
                include(moved(places, axis, index), lanes)
            places[0].store(total.value.pick(range(lanes)))

        across(include if axis == inner else down_the_axis)
        if axis == inner:
            start[0].store(total.value.reduce(combine))


def _emitted(expression: Expression, inputs: Sequence[Value]) -> Value:
    if isinstance(expression, int):
        return inputs[expression]
    return FUNCTIONS[expression[0]](*(_emitted(argument, inputs) for argument in expression[1:]))


def argsort(code: Code, shape: tuple[int, int], token: Value, thread: Value, *, rows: Rest) -> None:
    """Each index goes to its value's rank. Values are compared as integers, so that even NaNs give a permutation."""
    with code.range(shape[0]) as line:
        _rank(code, shape[1], *(row(rows, index, token, thread) + line * 4 * shape[1] for index in range(2)))


def _rank(code: Code, count: int, out: Address, x: Address) -> None:
    def ordered(bits: Value) -> Value:
        return bits ^ (bits.shift_signed(31) & 0x7FFFFFFF)

    with code.range(count) as index:
        own, counts = ordered((x + 4 * index).load(I32)), []
        for first in range(0, count, LANES):
            places = range(first, min(first + LANES, count))
            others = ordered((x + 4 * first).load(I32, len(places)))
            earlier = code.constant(places, I32, len(places)) < index.to(I32)
            below = ((others < own) | others.equals(own) & earlier).to(I32, signed=False)
            counts.append(below.pick([*range(len(places)), *[len(places)] * (LANES - len(places))], below * 0))
        (out + 4 * functools.reduce(operator.add, counts).sum().to(I64)).store(index.to(F32))


def index_at(place: Address, count: Value | int) -> Value:
    """A float that names one of `count` things. No value of it can lead outside them."""
    return rounded(place.load(F32), 1.0).to(I64).at_least(0).at_most(count - 1)


def take(code: Code, counts: tuple[int, int, int], token: Value, thread: Value, *, rows: Rest) -> None:
    """`counts` are those of the lines, and of each one's values and indices."""
    (lines, values, taken), (out, x, indices) = counts, (row(rows, index, token, thread) for index in range(3))
    with code.range(4 * lines * taken, step=4) as at:
        (out + at).store((x + 4 * (at // (4 * taken) * values + index_at(indices + at, values))).load(F32))
