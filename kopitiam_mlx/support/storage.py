"""Writing files so that a reader sees the old content or the new, never a part."""

import contextlib
import functools
import hashlib
import json
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from ..errors import ReportError
from . import host


def write_atomically(path: Path, content: str | bytes, is_private: bool = False) -> None:
    """Write a file under another name, and then rename it into place. Only its owner can read a private one."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        opener = functools.partial(os.open, mode=0o600 if is_private else 0o666)
        with open(temporary, "xb", opener=opener) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_destination(path: Path, replace: bool, advice: str = ", or pass --force to replace it") -> None:
    """Refuse, before any work is done, a path that couldn't be written or that would be overwritten."""
    try:
        if path.exists() and not path.is_file():
            raise ReportError(f"{path} exists, and isn't a file")
        if os.path.lexists(path) and not replace:
            raise ReportError(f"{path} exists; choose another place{advice}")
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise ReportError(f"{path} can't be written: {error.strerror}") from error


def save_text(path: Path, text: str, is_private: bool = False) -> None:
    """Write a user's file, and make any folders above it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text, is_private)
    except OSError as error:
        raise ReportError(f"{path} can't be written: {error.strerror}") from error


def user_caches() -> Path:
    """The folder in which this user's programs keep their caches."""
    usual = Path.home() / "Library" / "Caches" if host.current.is_mac else Path.home() / ".cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or usual)


def user_cache_folder() -> Path:
    """Our folder among the user's caches."""
    return user_caches() / "kopitiam-mlx"


def notes_folder() -> Path:
    """Where timed choices and logs are kept."""
    return Path(os.environ.get("KOPITIAM_CACHE") or user_cache_folder())


class Remembered:
    """Choices that were timed on this machine. Any that can't be read or written are timed again."""

    def __init__(self, name: str, identity: str) -> None:
        self.path = notes_folder() / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"

    def read(self) -> dict[str, Any]:
        """All the choices, by their keys."""
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return {}

    def add(self, key: str, value: Any) -> None:
        """Save one more choice."""
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(self.read() | {key: value}, indent=1))
