"""Compiled kernels on disk. A file is the digest of its machine code and then the code, so that damage is noticed."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..support.storage import user_cache_folder, write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def read(name: str) -> bytes | None:
    """The machine code that was saved under this name, unless it is missing or damaged."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            code = content[_DIGEST_BYTES:]
            if content[:_DIGEST_BYTES] == _digest(code):
                return code
    return None


def write(name: str, code: bytes) -> None:
    """Save machine code in the first folder that takes it. If none does, the next process compiles it again."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _digest(code) + code)
            return


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest()


def _paths(name: str) -> Iterator[Path]:
    """Where a kernel may be: in the user's choice of folder, or else in the package or, failing that, their cache."""
    file = f"{name}.kernel"
    if chosen := os.environ.get("KOPITIAM_KERNEL_CACHE"):
        yield Path(chosen, file)
    else:
        yield Path(__file__).with_name("__pycache__") / file
        yield user_cache_folder() / "kernels" / file
