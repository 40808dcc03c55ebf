"""Runs Metal kernels on a Linux CPU: the exact source that MLX generates, on the grid that MLX is given."""

import functools
import itertools
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .compiler import KernelFault, Target, executable, kernel_arguments, run

__all__ = ["KernelFault", "Launch", "Simulator", "Target", "exported"]

_metal_kernel = mx.fast.metal_kernel
_FILLS = (0xFF, 0xFE)  # What outputs hold before each of the two runs.


class Launch(NamedTuple):
    name: str
    inputs: list
    grid: tuple
    threadgroup: tuple


def exported(function, *arrays):
    """The primitives in a function's graph. MLX lets a Metal kernel be called without Metal while it exports."""
    records = []
    mx.export_function(records.append, function, *arrays)
    return [record for record in records if record["type"] == "primitive"]


class Simulator:
    """`metal_kernel` stands in for `mx.fast.metal_kernel`, except that its kernels run at once."""

    def __init__(self, target=None, strict=True):
        self.target = target or Target()
        self.strict = strict
        self.launches = []

    def metal_kernel(self, *arguments, **options):
        return functools.partial(self._launch, _metal_kernel(*arguments, **options))

    def _launch(self, kernel, inputs, **options):
        records = exported(lambda *arrays: kernel(inputs=list(arrays), **options), *inputs)
        name, source, *rest = next(record for record in records if record["name"] == "CustomKernel")["arguments"]
        sizes = list(itertools.takewhile(lambda argument: isinstance(argument, int), rest))  # after a hash
        grid, threadgroup = tuple(sizes[-6:-3]), tuple(sizes[-3:])
        self.launches.append(Launch(name, inputs, grid, threadgroup))
        program = executable(source, self.target, self.strict)
        outputs = list(zip(options["output_shapes"], options["output_dtypes"], strict=True))
        buffers = _input_buffers(source, inputs, len(outputs))
        sizes = [math.prod(shape) * dtype.size for shape, dtype in outputs]
        runs = [self._run(program, backwards, grid, threadgroup, buffers, sizes) for backwards in (0, 1)]
        for forwards, backwards in zip(*runs, strict=True):
            if np.any((forwards == _FILLS[0]) & (backwards == _FILLS[1])):
                raise KernelFault("an output is left unwritten")
            if np.any(forwards != backwards):
                raise KernelFault("the result depends on the order of the threads")
        return [
            mx.array(data).view(dtype).reshape(shape) for data, (shape, dtype) in zip(runs[0], outputs, strict=True)
        ]

    def _run(self, program, backwards, grid, threadgroup, inputs, output_sizes):
        buffers = [*inputs, *(np.full(size, _FILLS[backwards], np.uint8) for size in output_sizes)]
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder) / str(index) for index in range(len(buffers))]
            for buffer, file in zip(buffers, files, strict=True):
                buffer.tofile(file)
            run(*self.target.emulator, program, backwards, *grid, *threadgroup, len(inputs), *files)
            return [np.fromfile(file, np.uint8) for file in files[len(inputs) :]]


def _input_buffers(source, inputs, output_count):
    """In the order that MLX binds them: each array, followed by its shape if the kernel names that."""
    names = [argument["name"] for argument in kernel_arguments(source) if argument["attribute"] == "buffer"]
    buffers, arrays, array = [], iter(inputs), None
    for name in names[:-output_count]:
        if name.endswith("_shape"):
            buffers.append(np.array(array.shape, np.int32))
        else:
            array = next(arrays)
            buffers.append(np.array(mx.contiguous(array.flatten()).view(mx.uint8)))
    return buffers
