"""Finding the end of a long array of GGUF's strings. A vocabulary takes Python 20 to 50 ms, and this kernel about 1."""

import mmap

import numpy as np

from ..jit.compiler import compiled
from ..jit.vectors import I64, Address, Code, Value

LENGTH_BYTES = 8


def end_of_strings(data: bytes | mmap.mmap, start: int, count: int) -> int:
    """The offset after `count` strings that begin at `start`. If they don't fit, it is past the end of the data."""
    end = np.zeros(1, np.int64)
    address = np.frombuffer(data, np.uint8).ctypes.data
    arguments = np.array([address, len(data), start, count, end.ctypes.data], np.int64)
    compiled(skip_strings, None).ctypes(arguments.ctypes.data, 0, 0)
    return int(end[0])


def skip_strings(
    code: Code,
    spec: None,
    task: Value,
    thread: Value,
    *,
    data: Address,
    size: Value,
    start: Value,
    count: Value,
    end: Address,
) -> None:
    """Each string is its length and then its bytes. No byte past `size` is read, whatever the lengths say."""
    position = code.variable(start)
    left = code.variable(count)
    with code.loop() as leave_if:
        leave_if(left.value.equals(0) | (position.value + LENGTH_BYTES > size))
        length = (data + position.value).load(I64)
        is_absurd = (length < 0) | (length > size)
        position.value += LENGTH_BYTES + is_absurd.where(size, length)
        left.value -= 1
    end.store(left.value.equals(0).where(position.value, size + 1))
