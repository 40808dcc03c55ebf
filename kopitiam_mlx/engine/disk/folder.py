"""A private folder of checksummed files, which several processes may share.

A file is a header's length, the header in JSON, some arrays of bytes, and a checksum of all that. It is written under
another name and renamed, so a reader sees all of it or none. Nothing is synced, because the checksum also catches what
a power cut leaves.
"""

import contextlib
import fcntl
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash

from ...errors import InputError

SUBFOLDER = "kopitiam-prefixes"  # The user's folder may hold other things, and may be readable by others.
SUFFIX = ".kv"
_PARTIAL_SUFFIX = ".partial"
_LENGTH_BYTES = 4
_CHECKSUM_BYTES = 16
_LONGEST_HEADER = 1 << 20

_Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]
_TokenKey = Annotated[int, msgspec.Meta(ge=-(2**63), lt=2**48)]  # An image's are negative.


class _FileHeader(msgspec.Struct):
    tokens: list[_TokenKey]
    shapes: list[list[_Natural]]


class CacheFile(NamedTuple):
    """What one file holds."""

    name: str
    tokens: Sequence[int]
    arrays: Sequence[np.ndarray]  # uint8

    @property
    def nbytes(self) -> int:
        """The size of the file."""
        return len(_header_bytes(self)) + sum(array.nbytes for array in self.arrays) + _CHECKSUM_BYTES


class CacheFolder:
    """Its files take at most `limit` bytes, and the least recently used are deleted first."""

    def __init__(self, parent: str | os.PathLike[str], limit: int) -> None:
        self.limit = limit
        self.path = Path(parent).expanduser().absolute() / SUBFOLDER
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if {self.path.lstat().st_uid, self.path.stat().st_uid} != {os.getuid()}:
                raise InputError(f"{self.path} belongs to another user, so it can't hold the prefix cache")
            self.path.chmod(0o700)
            self.make_room(0)
        except OSError as error:
            raise InputError(f"{self.path} can't hold the prefix cache: {error.strerror}") from error

    def names(self) -> list[str]:
        """The names of all its files. There are none if the folder has gone."""
        return [path.stem for path in self.path.glob(f"*{SUFFIX}")]

    def tokens_in(self, name: str) -> list[int]:
        """A file's tokens, from its header alone. There are none if it is missing or damaged."""
        with self._dropped_if_damaged(name), self._path_of(name).open("rb") as stream:
            return _read_header(stream).tokens
        return []

    def read(self, name: str) -> CacheFile | None:
        """A whole file. None if it is missing or damaged."""
        with self._dropped_if_damaged(name), self._path_of(name).open("rb") as stream:
            header = _read_header(stream)
            offset = stream.tell()
            stream.seek(0)
            data = np.fromfile(stream, np.uint8)
            checksum = xxhash.xxh3_128(name.encode())
            checksum.update(data[:-_CHECKSUM_BYTES].data)
            if checksum.digest() != data[-_CHECKSUM_BYTES:].tobytes():
                raise ValueError("the checksum is wrong")
            arrays = []
            for shape in header.shapes:
                arrays.append(data[offset : offset + math.prod(shape)].reshape(shape))
                offset += math.prod(shape)
            return CacheFile(name, header.tokens, arrays)
        return None

    def write(self, file: CacheFile) -> None:
        """Write a file whole or not at all. The caller has made room for it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # A user may clear the cache at any time.
        descriptor, partial = tempfile.mkstemp(_PARTIAL_SUFFIX, dir=self.path)  # Only its owner can read it.
        try:
            with os.fdopen(descriptor, "wb") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX)  # This tells others that its writer is alive.
                checksum = xxhash.xxh3_128(file.name.encode())  # A file is then good only under its own name.
                header = np.frombuffer(_header_bytes(file), np.uint8)
                for array in (header, *file.arrays):
                    data = np.ascontiguousarray(array).reshape(-1).data
                    checksum.update(data)
                    stream.write(data)
                stream.write(checksum.digest())
                stream.flush()
                Path(partial).replace(self._path_of(file.name))
        finally:
            Path(partial).unlink(missing_ok=True)

    def mark_used(self, names: Sequence[str]) -> int:
        """Make these the most recently used files, with the first the most recent of all. Returns their size."""
        now = time.time_ns()
        size = 0
        for rank, name in enumerate(names):
            with contextlib.suppress(OSError):  # Another process may have evicted it.
                used_at = now - 1000 * rank
                os.utime(self._path_of(name), ns=(used_at, used_at))
                size += self._path_of(name).stat().st_size
        return size

    def make_room(self, nbytes: int) -> None:
        """Delete files until this many more bytes would fit, and delete any that a killed process left unfinished."""
        statuses = {}
        for path in self.path.glob("*"):
            with contextlib.suppress(FileNotFoundError, BlockingIOError):
                if path.suffix == SUFFIX:
                    statuses[path] = path.stat()
                elif path.suffix == _PARTIAL_SUFFIX:
                    with path.open("rb") as stream:
                        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        if path.stat().st_size:  # An empty one's writer may be just about to lock it.
                            path.unlink()
        excess = sum(status.st_size for status in statuses.values()) + nbytes - self.limit
        for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns):
            if excess <= 0:
                return
            path.unlink(missing_ok=True)
            excess -= statuses[path].st_size

    def _path_of(self, name: str) -> Path:
        return self.path / f"{name}{SUFFIX}"

    @contextlib.contextmanager
    def _dropped_if_damaged(self, name: str) -> Iterator[None]:
        """A file that can't be read costs only its prefill, so nothing is raised."""
        try:
            yield
        except FileNotFoundError:
            pass
        except (OSError, ValueError, msgspec.DecodeError):
            with contextlib.suppress(OSError):
                self._path_of(name).unlink()


def _header_bytes(file: CacheFile) -> bytes:
    text = msgspec.json.encode(_FileHeader(list(file.tokens), [list(array.shape) for array in file.arrays]))
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _read_header(stream: BinaryIO) -> _FileHeader:
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    header = msgspec.json.decode(stream.read(min(length, _LONGEST_HEADER)), type=_FileHeader)
    if os.fstat(stream.fileno()).st_size != stream.tell() + sum(map(math.prod, header.shapes)) + _CHECKSUM_BYTES:
        raise ValueError("the file has the wrong size")
    return header
