"""The one routine that turns any type's bytes into any backend's layout, in compiled code on several threads."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from ..jit.compiler import compiled
from ..jit.vectors import Address, Code, Value
from ..support.threads import thread_count
from .form import Parts
from .matrix import QuantizedMatrix
from .types import Format

# Each thread holds one slab of the file. That is all the memory that loading needs beyond what stays.
SLAB_BYTES = 1 << 18
MAX_LOADERS = 8


class Sink(Hashable, Protocol):
    """A layout. It must be hashable, with a stable `repr`, because the compiled routine is cached by it."""

    def store(self, parts: Parts, row: Value, column: Value, columns: Value, targets: Sequence[Address]) -> None:
        """Emit the code that stores one block of the file, whose first weight is at `row` and `column`."""


def _unpack_rows(
    code: Code,
    spec: tuple[Format, Sink],
    first_row: Value,
    rows: Value,
    *,
    raw: Address,
    columns: Value,
    main: Address,
    side: Address,
) -> None:
    stored, sink = spec
    blocks = columns // stored.block_weights
    with code.range(rows) as row, code.range(blocks) as block:
        parts = stored.unpack(raw + (row * blocks + block) * stored.block_bytes)
        sink.store(parts, first_row + row, block * stored.block_weights, columns, (main, side))


def load_into(matrix: QuantizedMatrix, sink: Sink, main: np.ndarray, side: np.ndarray | None = None) -> None:
    """Fill one or two arrays, which the caller has sized for the sink's layout."""
    unpack = compiled(_unpack_rows, (matrix.format, sink)).ctypes
    rows, columns = matrix.shape
    targets = main.ctypes.data, 0 if side is None else side.ctypes.data
    step = max(SLAB_BYTES // matrix.row_bytes, 1)
    loaders = min(thread_count(), MAX_LOADERS, max(rows // step // 4, 1))

    def load_slab(start: int, stop: int) -> None:
        raw = matrix.rows(start, stop).raw()
        arguments = np.array([raw.ctypes.data, columns, *targets], np.int64)
        unpack(arguments.ctypes.data, start, len(raw))

    def load_share(loader: int) -> None:
        stop = rows * (loader + 1) // loaders
        for start in range(rows * loader // loaders, stop, step):
            load_slab(start, min(start + step, stop))

    with ThreadPoolExecutor(loaders) as pool:
        others = pool.map(load_share, range(1, loaders))
        load_share(0)
        list(others)
