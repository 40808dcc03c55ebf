"""What a family of vision models defines."""

import abc

from PIL import Image

from ..interface import Grid, ImageLayout
from ..pictures import PixelSize
from ..transformer import Tower


class VisionFamily(abc.ABC):
    """A tower, and its publisher's way to size a picture for it. By default a picture is one tile between markers."""

    architectures: tuple[str, ...]  # of the text models
    row_token: str
    opening: str  # the marker before a tile
    closing: str
    resampling: Image.Resampling
    is_two_way = False
    tower: Tower
    max_tokens: int

    @abc.abstractmethod
    def grid(self, size: PixelSize) -> Grid:
        """The tokens of one tile, for a picture of this size."""

    def layout(self, size: PixelSize) -> ImageLayout:
        """What stands for a picture of this size in a prompt."""
        return self.opening, self.grid(size), self.closing

    def tiles(self, picture: Image.Image) -> list[Image.Image]:
        """The pixels for each grid in the picture's layout."""
        grid = self.grid(PixelSize(*picture.size))
        side = self.tower.token_side
        return [picture.resize((grid.width * side, grid.height * side), self.resampling)]
