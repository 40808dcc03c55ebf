"""Runs Metal kernels on a Linux CPU: the exact source that MLX generates, on the grid that MLX is given."""

import functools
import itertools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from .compiler import KernelFault, Target, executable, kernel_arguments, run

__all__ = ["Counter", "KernelFault", "Launch", "Simulator", "Target", "Traffic", "exported"]

real_metal_kernel = mx.fast.metal_kernel
_FILLS = (0xFF, 0xFE)  # What outputs hold before each of the two runs.


class Traffic(NamedTuple):
    """What a dispatch's source reads from one device buffer and writes to it."""

    loaded_bytes: int
    stored_bytes: int


@dataclass
class Launch:
    name: str
    inputs: list
    grid: tuple
    threadgroup: tuple
    traffic: dict  # by the buffer's name, when counting
    threadgroup_bytes: int = 0  # when counting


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
        self.skew = 0  # The last input starts this many bytes past a multiple of 16, as a view may on Metal.

    def metal_kernel(self, *arguments, **options):
        return functools.partial(self._launch, real_metal_kernel(*arguments, **options))

    def _launch(self, kernel, inputs, **options):
        inputs = [mx.array(value) if isinstance(value, int) else value for value in inputs]
        records = exported(lambda *arrays: kernel(inputs=list(arrays), **options), *inputs)
        name, source, *rest = next(record for record in records if record["name"] == "CustomKernel")["arguments"]
        sizes = list(itertools.takewhile(lambda argument: isinstance(argument, int), rest))  # after a hash
        self.launches.append(launch := Launch(name, inputs, tuple(sizes[-6:-3]), tuple(sizes[-3:]), {}))
        outputs = list(zip(options["output_shapes"], options["output_dtypes"], strict=True))
        sizes = [math.prod(shape) * dtype.size for shape, dtype in outputs]
        results = self._execute(launch, source, _input_buffers(source, inputs, len(outputs)), sizes)
        return [
            mx.array(data).view(dtype).reshape(shape) for data, (shape, dtype) in zip(results, outputs, strict=True)
        ]

    def _execute(self, launch, source, inputs, output_sizes):
        program = executable(source, self.target, self.strict)
        runs = [self._run(program, launch, inputs, output_sizes, backwards)[0] for backwards in (0, 1)]
        for forwards, backwards in zip(*runs, strict=True):
            if np.any((forwards == _FILLS[0]) & (backwards == _FILLS[1])):
                raise KernelFault("an output is left unwritten")
            if np.any(forwards != backwards):
                raise KernelFault("the result depends on the order of the threads")
        return runs[0]

    def _run(self, program, launch, inputs, output_sizes, backwards=0, groups=2**31 - 1):
        """The outputs' bytes, and what the program printed."""
        buffers = [*inputs, *(np.full(size, _FILLS[backwards], np.uint8) for size in output_sizes)]
        with tempfile.TemporaryDirectory() as folder:
            files = [
                Path(folder) / f"{index}+{self.skew * (index == len(inputs) - 1)}" for index in range(len(buffers))
            ]
            for buffer, file in zip(buffers, files, strict=True):
                buffer.tofile(file)
            sizes = *launch.grid, *launch.threadgroup, len(inputs)
            printed = run(*self.target.emulator, program, backwards, groups, *sizes, *files)
            return [np.fromfile(file, np.uint8) for file in files[len(inputs) :]], printed


class Counter(Simulator):
    """Fills in each launch's traffic. If `sampling`, one threadgroup stands for all, and the results are not whole."""

    def __init__(self, strict=True, sampling=True):
        super().__init__(strict=strict)
        self.sampling = sampling

    def _execute(self, launch, source, inputs, output_sizes):
        groups = math.prod(math.ceil(size / group) for size, group in zip(launch.grid, launch.threadgroup, strict=True))
        program, sampled = executable(source, self.target, self.strict, counting=True), 1 if self.sampling else groups
        results, printed = self._run(program, launch, inputs, output_sizes, groups=sampled)
        buffers = (argument for argument in kernel_arguments(source) if argument["attribute"] == "buffer")
        *buffer_lines, last_line = printed.splitlines()
        launch.threadgroup_bytes = int(last_line)
        for argument, line in zip(buffers, buffer_lines, strict=True):
            if "device" in argument["type"]:
                launch.traffic[argument["name"]] = Traffic(*(int(n) * groups // sampled for n in line.split()))
        return results


def _input_buffers(source, inputs, output_count):
    """In the order that MLX binds them: each array, followed by its shape if the kernel names that."""
    names = [argument["name"] for argument in kernel_arguments(source) if argument["attribute"] == "buffer"]
    buffers, arrays, array = [], iter(inputs), None
    for name in names[:-output_count]:
        if name.endswith("_shape"):
            buffers.append(np.array(array.shape, np.int32))
        else:
            array = next(arrays)
            buffers.append(np.frombuffer(mx.contiguous(array.flatten()), np.uint8))
    return buffers
