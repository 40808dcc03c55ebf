"""Gemma 3: every picture is squeezed into one square."""

from PIL import Image

from ...files.model import ModelFile
from ..interface import Grid, ImageLayout
from ..pictures import PixelSize
from ..reader import TowerReader
from ..transformer import mean_of_patches
from .base import VisionFamily
from .siglip import siglip, tile_grid


class Gemma3Vision(VisionFamily):
    """SigLIP, the mean of each square of patches, a norm and one product."""

    architectures = ("gemma3",)
    opening = "<start_of_image>"
    row_token = "<image_soft_token>"
    closing = "<end_of_image>"
    resampling = Image.Resampling.BILINEAR
    is_two_way = True

    def __init__(self, reader: TowerReader, text_model: ModelFile, token_bound: int | None) -> None:
        merge = reader.size("projector.scale_factor", default=4)
        norm = reader.rms_norm("mm.soft_emb_norm", reader.width)
        product = reader.product("mm.input_projection", reader.text_width, reader.width, is_transposed=True)
        self.tower = siglip(reader, merge, lambda square: product(norm(mean_of_patches(square))))
        self._grid = tile_grid(reader, merge)
        self.max_tokens = self._grid.size

    def grid(self, size: PixelSize) -> Grid:
        return self._grid

    def layout(self, size: PixelSize) -> ImageLayout:
        return f"\n\n{self.opening}", self._grid, f"{self.closing}\n\n"
