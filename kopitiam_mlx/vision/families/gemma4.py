"""Gemma 4: a picture keeps its aspect, and is scaled to fill a budget of tokens."""

import abc
import math
from collections.abc import Callable

import mlx.core as mx
import numpy as np
from PIL import Image

from ...files.model import ModelFile
from ...runner.interface import MAX_TWO_WAY_TOKENS
from ..interface import Grid
from ..pictures import PixelSize
from ..reader import TowerReader
from ..transformer import AxialRope, Places, Tower, Transformer, mean_of_patches, read_transformer
from .base import VisionFamily

_TRAINED_BUDGETS = (70, 140, 280, 560, 1120)
_DEFAULT_BUDGET = 280
_LAYER_NORM_EPSILON = 1e-5  # The file's epsilon is that of the RMS norms.


class _Gemma4Family(VisionFamily):
    architectures = ("gemma4",)
    row_token = "<|image|>"
    opening = "<|image>"
    closing = "<image|>"
    resampling = Image.Resampling.BICUBIC

    def __init__(self, reader: TowerReader, text_model: ModelFile, token_bound: int | None) -> None:
        # No file says so, but the models with per-layer embeddings, E2B and E4B, are the ones that stay causal.
        self.is_two_way = not text_model.get("gemma4.embedding_length_per_layer_input", int, 0)
        bound = token_bound or _DEFAULT_BUDGET
        if self.is_two_way:
            bound = min(bound, MAX_TWO_WAY_TOKENS)
        self.max_tokens = max((budget for budget in _TRAINED_BUDGETS if budget <= bound), default=bound)
        self.tower = self._tower(reader, reader.size("projector.scale_factor", default=3))

    @abc.abstractmethod
    def _tower(self, reader: TowerReader, merge: int) -> Tower: ...

    def grid(self, size: PixelSize) -> Grid:
        side = self.tower.token_side
        growth = math.sqrt(self.max_tokens * side * side / (size.height * size.width))
        sides = (math.floor(growth * length / side) for length in (size.height, size.width))
        return Grid(*(min(max(tokens, 1), self.max_tokens) for tokens in sides))

    def _positions(self, reader: TowerReader, merge: int) -> Callable[[Places], np.ndarray]:
        """The sum of a row from the table for x and one from the table for y. Most of their rows are never needed."""
        name = "v.position_embd.weight"
        length = math.prod(reader.file.tensor(name).shape[1:-1])
        needed = self.max_tokens * merge
        shape = (2, max(length, needed), reader.width)
        by_column = reader.table(name, shape, slice(0, needed))
        by_row = reader.table(name, shape, slice(length, length + needed))
        return lambda places: by_column()[places.columns] + by_row()[places.rows]


class Gemma4Vision(_Gemma4Family):
    """A transformer like Gemma's own, the mean of each square of patches, a norm and one product."""

    def _tower(self, reader: TowerReader, merge: int) -> Tower:
        width = reader.width
        kernel = reader.patch_kernel()
        transformer = read_transformer(reader, reader.rms_norm, AxialRope(100.0, columns_first=True, sections=2))
        product = reader.product("mm.input_projection", reader.text_width, width)
        statistics = [reader.vector(name, width) for name in ("v.std_bias", "v.std_scale") if reader.has("v.std_bias")]

        def project(square: mx.array) -> mx.array:
            pooled = mean_of_patches(square) * math.sqrt(width)
            if statistics:
                bias, scale = statistics
                pooled = (pooled - bias()) * scale()
            return product(reader.plain_rms_norm(pooled))

        return Tower(
            patch=reader.patch,
            merge=merge,
            positions=self._positions(reader, merge),
            embed=lambda pixels, position: kernel(2 * pixels - 1) + position,
            transformer=transformer._replace(scale=1.0),
            project=project,
        )


class Gemma4UnifiedVision(_Gemma4Family):
    """No transformer: each token is one wide patch, which goes through norms and two products."""

    def _tower(self, reader: TowerReader, merge: int) -> Tower:
        width = reader.width
        patch = reader.patch * merge
        pixel_count = 3 * patch * patch
        pixel_norm = reader.layer_norm("v.patch_norm.1", pixel_count, _LAYER_NORM_EPSILON)
        kernel = reader.product("v.patch_embd", width, pixel_count)
        patch_norm = reader.layer_norm("v.patch_norm.2", width, _LAYER_NORM_EPSILON)
        position_norm = reader.layer_norm("v.patch_norm.3", width, _LAYER_NORM_EPSILON)
        product = reader.product("mm.input_projection", reader.text_width, width)
        return Tower(
            patch=patch,
            merge=1,
            positions=self._positions(reader, merge=1),
            embed=lambda pixels, position: position_norm(patch_norm(kernel(pixel_norm(pixels))) + position),
            transformer=Transformer(),
            project=lambda square: product(reader.plain_rms_norm(square.flatten())),
        )
