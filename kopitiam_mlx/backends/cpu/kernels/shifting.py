"""Giving each token the row of the token before it."""

import math

from ....jit.compiler import Rest
from ....jit.vectors import F32, Address, Code, Value
from .maps import LANES
from .tables import FIRST_TOKEN, LENGTH, operand_row, sequence_entry


def shift_rows(code: Code, width: int, task: Value, thread: Value, *, sequences: Address, rows: Rest) -> None:
    """Move one sequence's new rows of `width` floats on by a token. The first becomes zeros."""
    sequence = sequence_entry(sequences, task)
    first_token = sequence.word(FIRST_TOKEN)
    lanes = math.gcd(width, LANES)
    with code.range(width, step=lanes) as channel:
        earlier = code.zeros(lanes)
        with code.range(first_token + sequence.word(LENGTH), start=first_token) as token:
            operand_row(rows, 0, token, thread).store_at(channel, earlier.value)
            earlier.value = operand_row(rows, 1, token, thread).load_at(channel, F32, lanes)
