"""Qwen3-VL, and Qwen3.5 and later: a picture keeps its own size, within bounds."""

import math

import mlx.core as mx
import numpy as np
from PIL import Image

from ...backends.base import Operation
from ...files.model import ModelFile
from ..interface import Grid
from ..pictures import PixelSize
from ..reader import TowerReader
from ..transformer import AxialRope, Places, Tower, read_transformer
from .base import VisionFamily

_FEWEST_TOKENS = 64
_MOST_TOKENS = 16_384
_DEFAULT_MOST_TOKENS = 4096  # As in llama.cpp. The tower's time grows with the square of the tokens.


class Qwen3Vision(VisionFamily):
    """A transformer with RoPE, and an MLP on each square of patches. Deepstack has more of them, on earlier layers."""

    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    row_token = "<|image_pad|>"
    opening = "<|vision_start|>"
    closing = "<|vision_end|>"
    resampling = Image.Resampling.BICUBIC

    def __init__(self, reader: TowerReader, text_model: ModelFile, token_bound: int | None) -> None:
        self.tower = _tower(reader)
        area = self.tower.token_side**2
        files_most = max(reader.size("image_max_pixels", default=_MOST_TOKENS * area) // area, 1)
        self.max_tokens = min(token_bound or _DEFAULT_MOST_TOKENS, files_most)
        self._min_tokens = reader.size("image_min_pixels", default=_FEWEST_TOKENS * area) // area

    def grid(self, size: PixelSize) -> Grid:
        side = self.tower.token_side
        grid = Grid(round(size.height / side), round(size.width / side))
        pixels = size.height * size.width
        if grid.size < max(self._min_tokens, 1):
            growth = math.sqrt(max(self._min_tokens, 1) * side * side / pixels)
            grid = Grid(math.ceil(size.height * growth / side), math.ceil(size.width * growth / side))
        if grid.size > self.max_tokens:
            shrinkage = math.sqrt(pixels / (self.max_tokens * side * side))
            sides = (math.floor(length / shrinkage / side) for length in (size.height, size.width))
            grid = Grid(*(min(max(tokens, 1), self.max_tokens) for tokens in sides))
        return grid


def _tower(reader: TowerReader) -> Tower:
    merge = reader.size("spatial_merge_size", default=2)
    square_width = merge * merge * reader.width
    kernel = reader.two_frame_kernel()
    side = max(reader.size("image_size") // reader.patch, 1)
    table = reader.table("v.position_embd.weight", (side * side, reader.width), slice(0, side * side))
    transformer = read_transformer(reader, reader.layer_norm, AxialRope(10_000.0, columns_first=False, sections=1))

    def merger(first_stem: str, second_stem: str) -> Operation:
        first = reader.product(first_stem, square_width, square_width)
        second = reader.product(second_stem, reader.text_width, square_width)
        return lambda x: second(_exact_gelu(first(x)))

    def deepstack_merger(stem: str) -> Operation:
        norm = reader.layer_norm(f"{stem}.norm", square_width)
        mlp = merger(f"{stem}.fc1", f"{stem}.fc2")
        return lambda square: mlp(norm(square.flatten()))

    final_norm = reader.layer_norm("v.post_ln", reader.width)
    final_mlp = merger("mm.0", "mm.2")
    stems = {index: f"v.deepstack.{index}" for index in range(len(transformer.layers))}
    return Tower(
        patch=reader.patch,
        merge=merge,
        positions=lambda places: _interpolated(table().reshape(side, side, -1), places),
        embed=lambda pixels, position: kernel(pixels) + position,
        transformer=transformer,
        project=lambda square: final_mlp(final_norm(square).flatten()),
        deepstack={index: deepstack_merger(stem) for index, stem in stems.items() if reader.has(f"{stem}.fc1.weight")},
    )


def _exact_gelu(x: mx.array) -> mx.array:
    return x * 0.5 * (1 + mx.erf(x * 0.5**0.5))


def _interpolated(table: np.ndarray, places: Places) -> np.ndarray:
    """Sample `[side, side, width]` bilinearly, with its corners stretched to the corners of the grid."""
    last = len(table) - 1

    def neighbours(indices: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Along one axis, the entries on either side of each index, with their weights."""
        exact = indices * (last / max(count - 1, 1))
        below = exact.astype(int)
        weights = (exact - below).astype(np.float32)[:, None]
        return [(below, 1 - weights), (np.minimum(below + 1, last), weights)]

    result = np.zeros((len(places.rows), table.shape[-1]), np.float32)
    for rows, row_weights in neighbours(places.rows, places.grid.height):
        for columns, column_weights in neighbours(places.columns, places.grid.width):
            result += table[rows, columns] * (row_weights * column_weights)
    return result
