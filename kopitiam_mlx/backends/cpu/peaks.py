"""Programs that do nothing but read memory or multiply, for measuring what this CPU can do at best."""

import numpy as np

from ...formats.form import Coded
from ...jit.vectors import F32, I32, Address, Code, Value
from ...support.threads import thread_count
from .instruction_sets import InstructionSet
from .runtime.memory import CACHE_LINE, aligned_zeros, weight_memory
from .runtime.programs import KernelCall, Program, Wave

_TASK_BYTES = 1 << 18
_AHEAD = 6144
_REPEATS = 20_000


def read_memory(code: Code, spec: tuple[int, int], task: Value, thread: Value, *, data: Address, out: Address) -> None:
    streams, level = spec
    total, length = code.zeros(CACHE_LINE // 4, I32), _TASK_BYTES // streams
    with code.range(length, step=CACHE_LINE) as offset:
        for stream in range(streams):
            line = data + (task * _TASK_BYTES + offset + stream * length)
            (line + _AHEAD).prefetch(level)
            total.value |= line.load(I32, CACHE_LINE // 4)
    (out + task * CACHE_LINE).store(total.value)


def _tile(isa: InstructionSet, int8: bool) -> int:
    return isa.tile if int8 else isa.float_tile


def multiply(code: Code, spec: tuple[InstructionSet, bool], task: Value, thread: Value, *, data: Address) -> None:
    """Eight multiplications into each sum of a tile, over and over, on operands in the nearest cache."""
    isa, int8 = spec
    rows, tile = isa.panel_rows, _tile(isa, int8)
    sums = [code.zeros(rows, I32 if int8 else F32) for _ in range(tile)]
    with code.range(_REPEATS) as repeat:
        operands = data + (repeat & 1) * 2048
        weights = [(operands + index * 4 * rows).load(I32 if int8 else F32, rows) for index in range(8)]
        inputs = [operands + (1024 + 32 * token) for token in range(tile)]
        values = [total.value for total in sums]
        if int8:
            values = isa.dots(values, weights, inputs, Coded(4))
        else:
            for index, weight in enumerate(weights):
                values = [weight.fma((x + 4 * index).load(F32), total) for x, total in zip(inputs, values, strict=True)]
        for total, value in zip(sums, values, strict=True):
            total.value = value
    for token, total in enumerate(sums):
        (data + (4096 + (task * tile + token) * 4 * rows)).store(total.value)


def reading_programs(size: int) -> tuple[list[Program], int]:
    """Several ways to read the same bytes, and their number. Which way is fastest depends on the CPU."""
    tasks = size // _TASK_BYTES
    data, out = weight_memory((tasks * _TASK_BYTES,), np.uint8), aligned_zeros((tasks * CACHE_LINE,), np.uint8)
    data[:] = 1  # Untouched pages would all be the same page.
    calls = [KernelCall(read_memory, (n, level), {"data": data, "out": out}) for n in (1, 2, 4) for level in (1, 2)]
    return [Program([Wave(tasks, [call])]) for call in calls], data.nbytes


def multiplying_program(isa: InstructionSet, int8: bool) -> tuple[Program, int]:
    """The program and its count of operations, with a multiply-add counted as two."""
    tasks = 16 * thread_count()
    data = aligned_zeros((4096 + tasks * _tile(isa, int8) * 4 * isa.panel_rows,), np.uint8)
    operations = 2 * tasks * _REPEATS * 8 * _tile(isa, int8) * isa.panel_rows * (4 if int8 else 1)
    return Program([Wave(tasks, [KernelCall(multiply, (isa, int8), {"data": data})])]), operations
