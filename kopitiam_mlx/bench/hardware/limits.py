"""Probes of what this machine can do at best. They are timed in the same rounds as the contenders."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...backends.cpu import instruction_sets, peaks
from ...support import host
from . import machine

CPU_BANDWIDTH, CPU_INT8, CPU_FLOAT = "cpu_bandwidth", "cpu_int8", "cpu_float32"
GPU_BANDWIDTH, GPU_FLOAT = "gpu_bandwidth", "gpu_float16"
SQUARE = 2048  # the side of the matrices that probes multiply


class Probe(NamedTuple):
    run: Callable[[], object]
    amount: int  # bytes or operations


def _best(probes: list[Probe]) -> Probe:
    def rate(probe: Probe) -> float:
        start = time.perf_counter()
        probe.run()
        return probe.amount / (time.perf_counter() - start)

    return max(probes * 5, key=rate)


def _cpu_bandwidth() -> Probe:
    programs, size = peaks.reading_programs(machine.rotation_bytes())
    return _best([Probe(program.run, size) for program in programs])


def _cpu_arithmetic(int8: bool) -> Probe:
    program, operations = peaks.multiplying_program(instruction_sets.available()[0], int8)
    if int8 or not host.current.is_mac:
        return Probe(program.run, operations)
    square = np.ones((SQUARE // 2,) * 2, np.float32)  # On a Mac, BLAS has a matrix unit that our probe can't reach.
    return _best([Probe(lambda: square @ square, 2 * len(square) ** 3), Probe(program.run, operations)])


def _queued(operation: Callable[[], mx.array], amount: int, calls: int = 8) -> Probe:
    return Probe(lambda: mx.eval([operation() for _ in range(calls)]), amount * calls)


def _gpu_bandwidth() -> Probe:
    data, x = mx.ones((machine.rotation_bytes() // 16384, 4096)), mx.ones((1, 4096))
    return _best([_queued(data.sum, data.nbytes), _queued(lambda: x @ data.T, data.nbytes)])


def _gpu_arithmetic() -> Probe:
    square = mx.ones((SQUARE, SQUARE), mx.float16)
    return _queued(lambda: square @ square.T, 2 * SQUARE**3)


_PROBES: dict[str, Callable[[], Probe]] = {
    CPU_BANDWIDTH: _cpu_bandwidth,
    CPU_INT8: functools.partial(_cpu_arithmetic, int8=True),
    CPU_FLOAT: functools.partial(_cpu_arithmetic, int8=False),
    GPU_BANDWIDTH: _gpu_bandwidth,
    GPU_FLOAT: _gpu_arithmetic,
}


@functools.cache
def probe(name: str) -> Probe:
    return _PROBES[name]()
