"""Reading an image's bytes as upright RGB pixels, within limits that its header is held to first."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from .interface import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, ImageError

# Each kind of file is known by how it starts. No other of Pillow's decoders ever sees a user's bytes.
_READERS: dict[bytes, type[ImageFile.ImageFile]] = {
    rb"\x89PNG\r\n\x1a\n": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
}
_CONVERTIBLE = {
    rb"....ftypavi[fs]": "AVIF",
    rb"....ftyp(he[iv][cxms]|m[is]f1)": "HEIC",
    rb"II\*\0|MM\0\*": "TIFF",
    rb"BM....\0\0\0\0": "BMP",
    rb"%PDF": "PDF",
}
_JPEG_SCAN = b"\xff\xda"
_MAX_JPEG_SCANS = 1000  # Each is a pass over the whole image, and may take only a few bytes. Real files have a dozen.
# For each of EXIF's orientations, what makes the picture upright. From 5 on, its sides trade places.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5


class PixelSize(NamedTuple):
    """A picture's size, in Pillow's order."""

    width: int
    height: int


def upright_size(data: bytes) -> PixelSize:
    """Check an image against the limits and give its size, from its header alone."""
    picture = _opened(data)
    is_sideways = _orientation(picture) >= _FIRST_SIDEWAYS
    return PixelSize(picture.height, picture.width) if is_sideways else PixelSize(*picture.size)


def decoded(data: bytes) -> Image.Image:
    """An image's first frame as upright RGB. What is transparent becomes white."""
    picture = _opened(data)
    orientation = _orientation(picture)
    with _refusing_damage(picture.format):
        picture.load()
        picture = _as_rgb(picture)
    return picture.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else picture


def _opened(data: bytes) -> Image.Image:
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(f"the image has {len(data):,} bytes, over the limit of {MAX_IMAGE_BYTES:,}; make it smaller")
    reader = next((reader for start, reader in _READERS.items() if re.match(start, data, re.DOTALL)), None)
    if reader is None:
        raise ImageError(_why_unreadable(data))
    with _refusing_damage(reader.format):
        picture = reader(io.BytesIO(data))
    width, height = picture.size
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_IMAGE_SIDE:
        raise ImageError(
            f"the image is {width:,} by {height:,} pixels, but the limit is {MAX_IMAGE_PIXELS:,} in all "
            f"and {MAX_IMAGE_SIDE:,} on a side; make it smaller"
        )
    if picture.format == "JPEG" and data.count(_JPEG_SCAN) > _MAX_JPEG_SCANS:
        raise ImageError(f"the JPEG image has over {_MAX_JPEG_SCANS:,} scans; save it again")
    return picture


def _why_unreadable(data: bytes) -> str:
    for start, kind in _CONVERTIBLE.items():
        if re.match(start, data, re.DOTALL):
            name = f"image.{kind.lower()}"
            return (
                f"the image is {kind}, and only PNG, JPEG, WebP and GIF can be read; convert it with "
                f"`sips -s format jpeg {name} --out image.jpg` on a Mac, or with `magick {name} image.jpg`"
            )
    found = f"starts with {data[:12]!r}" if data else "is empty"
    return f"the image is not PNG, JPEG, WebP or GIF: it {found}"


@contextlib.contextmanager
def _refusing_damage(kind: str | None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise errors of many types.
        raise ImageError(f"the {kind} image is damaged or cut off ({error}); send the whole file") from error


def _orientation(picture: Image.Image) -> int:
    """EXIF's orientation, or 1 if there is no valid one."""
    try:
        # PNG's own method would decode all the pixels, to look for EXIF after them.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a picture whose metadata is damaged.
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit greys to 255, and not scale them.
        levels = np.asarray(picture)
        greys = (levels >> 8).astype(np.uint8)
        if "transparency" in picture.info:
            greys[levels == picture.info["transparency"]] = 255
        picture = Image.fromarray(greys)
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    overlay = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    background = Image.new("RGB", picture.size, "white")
    background.paste(overlay, mask=overlay)
    return background
