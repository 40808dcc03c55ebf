"""SmolVLM and Idefics3: a picture is cut into square tiles, which an overview of it follows."""

import math

from PIL import Image

from ...files.model import ModelFile
from ...support.arithmetic import round_up
from ..interface import Grid, ImageLayout
from ..pictures import PixelSize
from ..reader import TowerReader
from .base import VisionFamily
from .siglip import siglip, tile_grid

_MOST_TILES_ON_A_SIDE = 6  # The vocabulary has markers for this many rows and columns.


class Idefics3Vision(VisionFamily):
    """SigLIP, and one product with each square of patches side by side."""

    architectures = ("llama",)
    row_token = "<image>"
    opening = closing = "<fake_token_around_image>"
    resampling = Image.Resampling.LANCZOS

    def __init__(self, reader: TowerReader, text_model: ModelFile, token_bound: int | None) -> None:
        merge = reader.size("projector.scale_factor")
        product = reader.product("mm.model.fc", reader.text_width, merge * merge * reader.width)
        self.tower = siglip(reader, merge, lambda square: product(square.flatten()))
        self._grid = tile_grid(reader, merge)
        self._tile = reader.size("image_size")
        longest = reader.size("preproc_image_size", default=4 * self._tile)
        self._longest_side = min(longest, _MOST_TILES_ON_A_SIDE * self._tile)
        most_tokens = self._tokens(PixelSize(self._longest_side, self._longest_side))
        self.max_tokens = max(min(most_tokens, token_bound or most_tokens), self._grid.size)

    def grid(self, size: PixelSize) -> Grid:
        return self._grid

    def layout(self, size: PixelSize) -> ImageLayout:
        tiles = self._tiling(self._scaled(size))
        parts: list[str | Grid] = []
        for index in range(tiles.size):
            row, column = divmod(index, tiles.width)
            new_line = "\n" if row and not column else ""
            parts += [f"{new_line}{self.opening}<row_{row + 1}_col_{column + 1}>", self._grid]
        gap = "\n\n" if parts else ""
        return *parts, f"{gap}{self.opening}<global-img>", self._grid, self.closing

    def tiles(self, picture: Image.Image) -> list[Image.Image]:
        side = self._tile
        scaled = self._scaled(PixelSize(*picture.size))
        stretched = (round_up(scaled.width, side), round_up(scaled.height, side))
        whole = picture.resize(scaled, self.resampling).resize(stretched, self.resampling)
        tiles = self._tiling(scaled)
        corners = [(column * side, row * side) for row in range(tiles.height) for column in range(tiles.width)]
        crops = [whole.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*crops, whole.resize((side, side), self.resampling)]

    def _scaled(self, size: PixelSize) -> PixelSize:
        """The size with the longest side that the model wants, less a tile for as long as it has too many tokens."""
        longest = self._longest_side
        while self._tokens(_with_longest_side(size, longest)) > self.max_tokens:
            longest = round_up(longest, self._tile) - self._tile
        return _with_longest_side(size, longest)

    def _tiling(self, scaled: PixelSize) -> Grid:
        """The tiles that cover a scaled picture. It has none if the overview shows it all."""
        tiles = Grid(math.ceil(scaled.height / self._tile), math.ceil(scaled.width / self._tile))
        return tiles if tiles.size > 1 else Grid(0, 0)

    def _tokens(self, scaled: PixelSize) -> int:
        return (self._tiling(scaled).size + 1) * self._grid.size


def _with_longest_side(size: PixelSize, longest: int) -> PixelSize:
    """The shorter side is rounded down, and then up to an even number."""
    aspect = size.width / size.height
    shorter = int(longest / aspect if aspect >= 1 else longest * aspect)
    shorter = min(max(round_up(shorter, 2), 1), longest)
    return PixelSize(longest, shorter) if aspect >= 1 else PixelSize(shorter, longest)
