"""The images that a program or a command's user names. The server calls nothing here, so no request opens a file."""

import io
import os
from pathlib import Path
from typing import Any

from ...vision.interface import MAX_IMAGE_BYTES, ImageError

_MODES_OF_PNG = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


def image_bytes(source: Any) -> bytes:
    """The bytes of an image file, from those bytes, a `Path` or one of Pillow's images.

    A `str` is never opened, so that a program can pass on the JSON messages of someone whom it doesn't trust.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return _read(Path(source))
    if hasattr(source, "getexif"):
        stream = io.BytesIO()
        picture = source if source.mode in _MODES_OF_PNG else source.convert("RGBA")
        picture.save(stream, "PNG", compress_level=1, exif=source.getexif())
        return stream.getvalue()
    raise ImageError(f"an image must be bytes, a pathlib.Path or one of Pillow's images, not {type(source).__name__}")


def _read(path: Path) -> bytes:
    """One byte past the limit is enough for the image to be refused."""
    try:
        with path.expanduser().open("rb") as stream:
            return stream.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise ImageError(f"{path} can't be read: {getattr(error, 'strerror', error)}") from error
