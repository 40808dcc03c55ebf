"""What a transformer layer does to each token between its products: residuals, RMS norms and RoPE."""

import functools

from ....jit.compiler import Float
from ....jit.vectors import F32, Address, Code, Value
from ..panels import STEP
from .attention import Heads


def _inverse_rms(squares: Value, count: Value | int, epsilon: Value) -> Value:
    return 1.0 / (squares.sum() / squares.code.integer(count).to(F32) + epsilon).generic("sqrt")


def _inverse_row_rms(code: Code, row: Address, width: Value, epsilon: Value) -> Value:
    squares = code.zeros(STEP)
    with code.range(4 * width, step=4 * STEP) as at:
        values = (row + at).load(F32, STEP)
        squares.value = values.fma(values, squares.value)
    return _inverse_rms(squares.value, width, epsilon)


def normalize(
    code: Code,
    spec: None,
    token: Value,
    thread: Value,
    *,
    x: Address,
    weight: Address,
    out: Address,
    width: Value,
    epsilon: Float,
) -> None:
    """x, out: float32 `[tokens, width]`. They may be the same memory."""
    row = token * width * 4
    factor = _inverse_row_rms(code, x + row, width, epsilon)
    with code.range(4 * width, step=4 * STEP) as at:
        (out + (row + at)).store((x + (row + at)).load(F32, STEP) * factor * (weight + at).load(F32, STEP))


def add(code: Code, spec: None, token: Value, thread: Value, *, x: Address, out: Address, width: Value) -> None:
    with code.range((token + 1) * width * 4, token * width * 4, 4 * STEP) as at:
        (out + at).store((out + at).load(F32, STEP) + (x + at).load(F32, STEP))


def place_heads(
    code: Code,
    spec: tuple[Heads, tuple[int, ...], bool],
    token: Value,
    thread: Value,
    *,
    qkv: Address,
    stride: Value,
    rotations: Address,
    query_norm: Address,
    key_norm: Address,
    epsilon: Float,
    length: Value,
    new_keys: Address,
    new_values: Address,
) -> None:
    """Norm and rotate one token's queries in place, and store its keys and values as the cache holds them.

    rotations: float32 `[tokens, 2, size]`, the factors of each element and of its partner.
    """
    heads, partners, normed = spec
    size = heads.size
    own, partner = (rotations + token * 8 * size).load(F32, 2 * size).split(2)

    def head_at(index: Value) -> Address:
        return qkv + (token * stride + index * 4 * size)

    def rotated(index: Value, norm: Address) -> Value:
        values = head_at(index).load(F32, size)
        if normed:
            squares = functools.reduce(Value.__add__, (values * values).split(size // 8))
            values = values * _inverse_rms(squares, size, epsilon) * norm.load(F32, size)
        return values.fma(own, values.pick(partners) * partner)

    with code.range(heads.queries) as head:
        head_at(head).store(rotated(head, query_norm))
    with code.range(heads.keys) as head:
        at = ((token // length * heads.keys + head) * length + token % length) * heads.row_bytes
        heads.isa.store_floats(new_keys + at, heads.dtype, rotated(heads.queries + head, key_norm))
        heads.isa.store_floats(new_values + at, heads.dtype, head_at(heads.queries + heads.keys + head).load(F32, size))
