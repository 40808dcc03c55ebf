"""Images as people really have them, and those that must be refused."""

import contextlib
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from kopitiam_mlx.vision.interface import MAX_IMAGE_BYTES, ImageError
from kopitiam_mlx.vision.pictures import decoded, upright_size

from ..helpers.vision_oracle import image_bytes

# Four flat quarters, which survive lossy formats and tell every rotation and reflection apart.
CLEAN = (
    np.array([[[204, 51, 51], [51, 153, 51]], [[51, 51, 204], [255, 255, 255]]], np.uint8).repeat(32, 0).repeat(48, 1)
)
GREYS = CLEAN[..., 0]
IS_WHITE = GREYS == 255
LOSSY = 3  # the mean error in levels, nearly all of it at the quarters' edges
KINDS = ["PNG", "JPEG", "WEBP", "GIF"]
# How a camera stores the upright picture under each of EXIF's orientations.
STORED = {
    1: CLEAN,
    2: CLEAN[:, ::-1],
    3: CLEAN[::-1, ::-1],
    4: CLEAN[::-1],
    5: CLEAN.swapaxes(0, 1),
    6: np.rot90(CLEAN),
    7: CLEAN[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(CLEAN, -1),
}


def saved(pixels, kind="PNG", mode=None, **options):
    picture = Image.fromarray(pixels)
    return image_bytes(picture.convert(mode) if mode else picture, kind, quality=95, **options)


def error_of(data, wanted=CLEAN):
    found = np.asarray(decoded(data), int)
    assert found.shape == (*wanted.shape[:2], 3)
    assert upright_size(data) == (wanted.shape[1], wanted.shape[0])
    return np.abs(found - np.atleast_3d(wanted)).mean()


def with_clear_black(pixels):
    """The white quarter becomes transparent, with black under it."""
    return (np.dstack([pixels, np.full_like(GREYS, 255)]) * ~IS_WHITE[..., None]).astype(np.uint8)


def png_header(width, height):
    """A PNG that claims this size, and has no pixels."""
    data = saved(GREYS)
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_the_clean_picture(kind):
    assert error_of(saved(CLEAN, kind)) < LOSSY


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_upright(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert error_of(saved(STORED[orientation], kind, exif=exif)) < LOSSY


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_damaged_exif_is_ignored(exif):
    assert error_of(saved(CLEAN, "PNG", exif=exif)) == 0


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_becomes_white(kind):
    assert error_of(saved(with_clear_black(CLEAN), kind, lossless=True)) == 0


def test_what_is_half_transparent_is_blended_with_white():
    assert error_of(saved(np.array([[[0, 0, 0, 51]]], np.uint8)), np.array([[204]])) == 0


@pytest.mark.parametrize(
    "data",
    [
        saved(GREYS),
        saved(with_clear_black(GREYS)),
        saved(GREYS.astype(np.uint16) * 257),
        saved(GREYS.astype(np.uint16) * 257 * ~IS_WHITE, transparency=0),
    ],
    ids=["8 bits", "with alpha", "16 bits", "16 bits with a transparent level"],
)
def test_greys_become_equal_colours(data):
    assert error_of(data, GREYS) == 0


@pytest.mark.parametrize("options", [{"mode": "CMYK"}, {"progressive": True}])
def test_other_kinds_of_jpeg_give_the_clean_picture(options):
    assert error_of(saved(CLEAN, "JPEG", **options)) < LOSSY


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "MPO"])
def test_the_first_of_several_frames_is_used(kind):
    assert error_of(saved(CLEAN, kind, save_all=True, append_images=[Image.fromarray(255 - CLEAN)])) < LOSSY


@pytest.mark.parametrize("kind", KINDS)
def test_checking_an_image_decodes_nothing(kind, monkeypatch):
    data = saved(CLEAN, kind)
    loads = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    upright_size(data)
    assert not loads


@pytest.mark.parametrize("kept", [0.05, 0.7])
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_off_is_refused(kind, kept):
    data = saved(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8), kind)
    with pytest.raises(ImageError, match=f"the {kind} image is damaged or cut off"):
        decoded(data[: int(kept * len(data))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_damaged_bytes_give_a_picture_of_the_checked_size_or_a_refusal(kind):
    rng = np.random.default_rng(0)
    data = np.frombuffer(saved(CLEAN, kind), np.uint8)
    for _ in range(60):
        damaged = data.copy()
        damaged[rng.integers(min(len(data), 200))] = rng.integers(256)
        with contextlib.suppress(ImageError):
            assert decoded(damaged.tobytes()).size == upright_size(damaged.tobytes())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"<svg xmlns=", "not PNG, JPEG, WebP or GIF: it starts with b'<svg"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC.*`sips -s format jpeg image.heic --out image.jpg`"),
        (saved(CLEAN, "TIFF"), "is TIFF"),
        (saved(CLEAN, "BMP"), "is BMP"),
        (png_header(9000, 9000), "9,000 by 9,000 pixels, but the limit is 67,108,864"),
        (png_header(2**31 - 1, 2**31 - 1), "but the limit is"),
        (png_header(1, 70_000), "65,535 on a side"),
        (saved(CLEAN, "JPEG") + b"\xff\xda" * 1000, "over 1,000 scans"),
    ],
    ids=range(9),
)
def test_what_cant_be_read_is_refused_from_its_header(data, message):
    with pytest.raises(ImageError, match=message):
        upright_size(data)


def test_a_file_over_the_limit_on_bytes_is_refused():
    with pytest.raises(ImageError, match="over the limit of 33,554,432"):
        upright_size(saved(CLEAN).ljust(MAX_IMAGE_BYTES + 1))
