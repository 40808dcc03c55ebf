"""What the engine asks of a vision projector. Importing this loads neither Pillow nor any weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from ..errors import InputError
from ..runner.encoder import Sliced

MAX_IMAGE_BYTES = 32 << 20
MAX_IMAGE_PIXELS = 64 << 20  # A phone's largest usual photograph has 48 to 50 million.
MAX_IMAGE_SIDE = 65_535  # JPEG's and GIF's own limit. Resizing takes memory in proportion to a side.


class ImageError(InputError):
    """An image is damaged, past a limit, or of a kind that can't be read."""


class Grid(NamedTuple):
    """A rectangle of image tokens or of patches, which are listed row by row."""

    height: int
    width: int

    @property
    def size(self) -> int:
        return self.height * self.width


ImageLayout = tuple[str | Grid, ...]


@dataclass(frozen=True)
class CheckedImage:
    """An image that is within the limits, going by its header. Its pixels haven't been decoded."""

    data: bytes = field(repr=False)
    digest: bytes  # SHA-256 of all that its rows depend on: the bytes, the layout and the projector
    width: int  # in pixels, once it is upright
    height: int
    layout: ImageLayout  # what stands for it in a prompt: texts with special tokens, and runs of rows

    @property
    def grids(self) -> list[Grid]:
        """Its runs of image rows, in order."""
        return [part for part in self.layout if isinstance(part, Grid)]

    @property
    def row_count(self) -> int:
        """The image tokens in all its runs, without the marker tokens around them."""
        return sum(grid.size for grid in self.grids)


Tiles = Sequence[np.ndarray]  # An image's resized pixels: for each run of rows, uint8 `[height, width, 3]`.


class Projector(Protocol):
    """An opened mmproj file. `check` and `decode` may be called on any thread, and `encode` on the model's."""

    name: str  # of its file
    kind: str  # such as "idefics3"
    width: int  # of the text model's hidden state
    deepstack_layers: int  # how many of the text model's first layers have a feature added after them
    is_two_way: bool  # whether the rows of one run attend to the later ones too
    row_token: str  # the token whose places the image rows take
    max_tokens: int  # the most image rows that one image can have

    @property
    def weight_bytes(self) -> int:
        """The memory that its weights take once they are loaded."""

    def working_bytes(self, image: CheckedImage) -> int:
        """The memory that encoding this image takes besides, its result included."""

    def check(self, data: bytes) -> CheckedImage:
        """Read an image's header and lay it out. This is quick, and raises `ImageError`."""

    def decode(self, image: CheckedImage) -> Tiles:
        """Decode and resize the pixels. This is slow, lets other threads run, and raises `ImageError`."""

    def encode(self, tiles: Tiles) -> Sliced[np.ndarray]:
        """Turn pixels into rows, float32 `[row_count, (1 + deepstack_layers) * width]`.

        The first encoding loads the weights. Several may be interleaved, and any may be abandoned.
        """
