"""A file that is only ever read, and that notices being replaced."""

import contextlib
import fcntl
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import ModelFileError
from ..support.arithmetic import round_up

_MOST_BYTES_AT_ONCE = 1 << 30  # macOS refuses a read of 2 GiB.


class DataFile:
    """A file on disk. Outside `held_open` it keeps no descriptor, so any number of loaded blocks can refer to it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = Path(path).expanduser().absolute()
        with self._explaining_errors():
            status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise self.error(f"this is {kind}; give the path of a GGUF file")
        self.size = status.st_size
        self._modified = status.st_mtime_ns
        self._held: BinaryIO | None = None

    def error(self, problem: str) -> ModelFileError:
        """An error to raise, which names this file."""
        return ModelFileError(f"{self.name}: {problem}")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file for reading. It is refused if it has changed since it was first seen."""
        with self._explaining_errors(), self.path.open("rb", buffering=0) as stream:
            self._refuse_if_changed(stream)
            yield stream

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """Within this, the reads of all threads share one descriptor. It is for weights, which are read only once.

        On a Mac they bypass the page cache, where a second copy of the weights would push other programs' memory out.
        """
        with contextlib.ExitStack() as stack:
            with self._explaining_errors():  # The caller's own errors aren't this file's.
                stream = stack.enter_context(self.path.open("rb", buffering=0))
            if hasattr(fcntl, "F_NOCACHE"):
                with contextlib.suppress(OSError):  # Not every file system can.
                    fcntl.fcntl(stream, fcntl.F_NOCACHE, 1)
            stack.callback(setattr, self, "_held", None)
            self._held = stream
            yield

    def read(self, offset: int, size: int) -> np.ndarray:
        """Exactly `size` bytes from `offset`, as uint8."""
        if self._held is None:
            with self.open() as stream:
                return self._read_from(stream, offset, size)
        with self._explaining_errors():
            self._refuse_if_changed(self._held)
            return self._read_from(self._held, offset, size)

    def _read_from(self, stream: BinaryIO, offset: int, size: int) -> np.ndarray:
        """It reads whole pages into aligned memory, because only then can a disk write there directly."""
        lead = offset % mmap.PAGESIZE
        pages = _aligned_pages(lead + size)
        filled = 0
        while filled < lead + size:
            count = os.preadv(stream.fileno(), [pages[filled:][:_MOST_BYTES_AT_ONCE].data], offset - lead + filled)
            if not count:
                raise self.error("the file was cut short while it was being read")
            filled += count
        return pages[lead : lead + size]

    def _refuse_if_changed(self, stream: BinaryIO) -> None:
        status = os.fstat(stream.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self.error("the file changed after it was opened; load it again")

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(f"can't be read: {error.strerror}") from error


def _aligned_pages(size: int) -> np.ndarray:
    """Whole pages of memory, enough for `size` bytes."""
    whole = round_up(size, mmap.PAGESIZE)
    memory = np.empty(whole + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return memory[start : start + whole]
