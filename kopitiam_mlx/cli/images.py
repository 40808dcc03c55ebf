"""The image files that a user gives to `generate` or `chat`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from ..errors import InputError

if TYPE_CHECKING:
    from ..engine.engine import Engine

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".heic", ".heif", ".avif", ".bmp", ".tif", ".tiff")
# A terminal writes a dropped file's whole path, in quotes or with backslashes. The space before "PM" in the name of a
# Mac's screenshot isn't an ASCII one, and gets no backslash.
_DROPPED = re.compile(r"""(?<![^ \n])(?:'/(?:[^']|'\\'')+'|"/[^"]+"|(?:/|~/|file:///)(?:\\.|[^ \n])+) *""")
_QUOTED = re.compile(r"""(['"])(.*)\1""")


class ImageFile(NamedTuple):
    """An image that has been read, and hasn't been checked."""

    path: Path
    data: bytes

    @classmethod
    def read(cls, path: Path) -> "ImageFile":
        from ..engine.images.sources import image_bytes

        return cls(path, image_bytes(path))

    def check(self, engine: "Engine") -> None:
        """Refuse it by name if its header is wrong, or if the model can't see."""
        try:
            engine.preparer.images.check_header(self.data)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error


class TypedMessage(NamedTuple):
    """What was typed, apart from the files that were dropped into it."""

    text: str
    paths: list[Path]


def typed_path(text: str) -> Path:
    """The path that was typed, or that a terminal wrote for a dropped file."""
    text = text.strip()
    if quoted := _QUOTED.fullmatch(text):
        return Path(quoted[2].replace("'\\''", "'"))
    if text.startswith("file://"):
        return Path(unquote(text.removeprefix("file://")))
    return Path(re.sub(r"\\(.)", r"\1", text))


def with_dropped_files(text: str) -> TypedMessage:
    """Take out each whole path of an image file that exists."""
    paths = []

    def unless_image(match: re.Match[str]) -> str:
        path = typed_path(match[0])
        exists = os.path.isfile(path.expanduser())  # noqa: PTH113 (`Path.is_file` raises for a very long name.)
        if path.suffix.lower() not in _SUFFIXES or not exists:
            return match[0]
        paths.append(path)
        return ""

    return TypedMessage(_DROPPED.sub(unless_image, text).strip(), paths)
