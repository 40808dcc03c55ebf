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

# Each thread holds one slab of the file. That is all the memory that loading needs beyond what stays. A Mac reads
# weights past its page cache, where nothing is read ahead, so a slab must be large enough to keep the disk busy.
SLAB_BYTES = 1 << 20
MAX_LOADERS = 8
MIN_BYTES_PER_LOADER = 1 << 20  # A small matrix isn't worth starting threads for.


class Sink(Hashable, Protocol):
    """A backend's layout of weights. The compiled loader is cached by it, so it needs a hash and a stable `repr`."""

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
    stored_as, sink = spec
    blocks = columns // stored_as.block_weights
    with code.range(rows) as row, code.range(blocks) as block:
        parts = stored_as.unpack(raw + (row * blocks + block) * stored_as.block_bytes)
        sink.store(parts, first_row + row, block * stored_as.block_weights, columns, (main, side))


def load_into(matrix: QuantizedMatrix, sink: Sink, main: np.ndarray, side: np.ndarray | None = None) -> None:
    """Load a matrix into one or two arrays, which the caller has sized for the sink's layout."""
    unpack = compiled(_unpack_rows, (matrix.format, sink)).ctypes
    rows, columns = matrix.shape
    side_address = 0 if side is None else side.ctypes.data
    slab_rows = max(SLAB_BYTES // matrix.row_bytes, 1)
    loaders = min(thread_count(), MAX_LOADERS, max(matrix.nbytes // MIN_BYTES_PER_LOADER, 1))

    def load_slab(start: int, stop: int) -> None:
        raw = matrix.rows(start, stop).raw()
        arguments = np.array([raw.ctypes.data, columns, main.ctypes.data, side_address], np.int64)
        unpack(arguments.ctypes.data, start, len(raw))

    def load_rows_of(loader: int) -> None:
        stop = rows * (loader + 1) // loaders
        for start in range(rows * loader // loaders, stop, slab_rows):
            load_slab(start, min(start + slab_rows, stop))

    with ThreadPoolExecutor(loaders) as pool:
        others = pool.map(load_rows_of, range(1, loaders))
        load_rows_of(0)
        list(others)  # This waits for them, and raises any of their errors.
