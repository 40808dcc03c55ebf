"""Running a tower on a backend, in short slices of work.

The tower is cut at each attention. What lies between two cuts, a *span*, acts on each patch alone, so it is traced and
lowered as the text model is. All values are float32, because some towers' hidden states pass float16's range.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ..backends.base import Backend, Operation
from ..graph.nodes import Shape
from ..graph.row_graphs import trace_rows
from ..runner.encoder import RowProgram, Sliced
from ..runner.interface import Array
from .interface import Grid
from .reader import TowerReader
from .transformer import Places, Tower

_PREPARED_PATCHES = 1024  # in a slice of NumPy's work
# For each patch: its hidden state before and after a span, its queries, keys and values, their padded or joined
# copies, and attention's result.
_LIVE_WIDTHS = 9
_SPAN_WIDTHS = 16  # the temporary values of a span, besides three of the MLP's size


class TowerRunner:
    """Loads a tower at its first use, and turns tiles of pixels into image rows."""

    def __init__(self, tower: Tower, reader: TowerReader, backend: Backend[Any]) -> None:
        self._tower = tower
        self._reader = reader
        self._backend = backend
        self._encoder = backend.encoder()
        self._mean = reader.colours("image_mean")[:, None, None]
        self._deviation = reader.colours("image_std")[:, None, None]
        self._pixel_count = 3 * tower.patch**2
        self._spans: list[RowProgram] = []
        self._projections: dict[Operation, RowProgram] = {}

    @property
    def weight_bytes(self) -> int:
        """The memory that the weights take once they are loaded."""
        return self._reader.array_bytes + sum(product.held_bytes(self._backend) for product in self._reader.products)

    def working_bytes(self, grid: Grid) -> int:
        """The most memory that encoding a tile of this many tokens takes, besides its pixels and its result."""
        width = self._reader.width
        patches = grid.size * self._tower.merge**2
        whole_tile = patches * (self._pixel_count + _LIVE_WIDTHS * width)
        one_slice = self._encoder.slice_rows * (_SPAN_WIDTHS * width + 3 * self._tower.transformer.mlp_size)
        scratch = self._backend.scratch_bytes([product.matrix for product in self._reader.products], is_long=True)
        return 4 * (whole_tile + one_slice) + scratch

    def load(self) -> Sliced[None]:
        """Load and lower whatever isn't yet. An abandoned load keeps its progress, and two may be interleaved."""
        for product in self._reader.products:
            if product.linear is None:
                product.load(self._backend)
                yield
        while len(self._spans) <= len(self._tower.transformer.layers):
            self._spans.append(self._lowered_span(len(self._spans)))
            yield

    def encode(self, tile: np.ndarray) -> Sliced[np.ndarray]:
        """From uint8 `[height, width, 3]` to the tile's rows, with any deepstack features beside them."""
        tower = self._tower
        inputs, rope_factors = yield from self._prepared(tile)
        features = []
        for index, span in enumerate(self._spans):
            hidden, *heads = yield from span([*inputs, rope_factors])
            inputs.clear()  # This and the `clear` below free large arrays as early as possible.
            if index - 1 in tower.deepstack:
                features.append((yield from self._projected(tower.deepstack[index - 1], hidden)))
            if heads:
                attended = self._encoder.attend(heads[0], heads[1], heads[2], tower.transformer.scale)
                heads.clear()
                inputs += [hidden, (yield from attended)]
        rows = yield from self._projected(tower.project, hidden)
        return np.hstack([rows, *features])

    def _prepared(self, tile: np.ndarray) -> Sliced[tuple[list[Array], np.ndarray]]:
        """Each patch's normalized pixels and position embedding, and then its factors for RoPE."""
        tower = self._tower
        grid = Grid(tile.shape[0] // tower.patch, tile.shape[1] // tower.patch)
        patches = tile.reshape(grid.height, tower.patch, grid.width, tower.patch, 3).transpose(0, 2, 4, 1, 3)
        rows, columns = np.divmod(patch_order(grid, tower.merge), grid.width)
        pixels, positions, rope_factors = (np.empty((grid.size, *shape), np.float32) for shape in self._input_shapes(0))
        for start in range(0, grid.size, _PREPARED_PATCHES):
            part = slice(start, start + _PREPARED_PATCHES)
            places = Places(rows[part], columns[part], grid)
            colours = patches[places.rows, places.columns] / np.float32(255)
            pixels[part] = ((colours - self._mean) / self._deviation).reshape(len(colours), -1)
            positions[part] = tower.positions(places)
            if rope := tower.transformer.rope:
                rope_factors[part] = rope.factors(places, tower.transformer.head_size)
            yield
        return [pixels, positions], rope_factors

    def _input_shapes(self, span: int) -> list[Shape]:
        transformer = self._tower.transformer
        first = self._reader.width if span else self._pixel_count
        return [(first,), (self._reader.width,), (transformer.head_size if transformer.rope else 1,)]

    def _lowered_span(self, index: int) -> RowProgram:
        """The span from the attention of one layer, or from the pixels, up to that of layer `index`."""
        layers = self._tower.transformer.layers
        rope = self._tower.transformer.rope
        finish = layers[index - 1].after_attention if index else self._tower.embed

        def span(first: mx.array, second: mx.array, rope_factors: mx.array) -> list[mx.array]:
            hidden = finish(first, second)
            if index == len(layers):
                return [hidden]
            rotate = functools.partial(rope.rotated, factors=rope_factors) if rope else lambda heads: heads
            return [hidden, *layers[index].before_attention(hidden, rotate)]

        return self._lowered(span, self._input_shapes(index))

    def _projected(self, project: Operation, hidden: Array) -> Sliced[np.ndarray]:
        square = (self._tower.merge**2, self._reader.width)
        row = (square[0] * square[1],)
        if project not in self._projections:
            self._projections[project] = self._lowered(lambda x: [project(x.reshape(square))], [row])
        (rows,) = yield from self._projections[project]([hidden.reshape(-1, *row)])
        return np.asarray(rows)

    def _lowered(self, function: Callable[..., list[mx.array]], shapes: Sequence[Shape]) -> RowProgram:
        return self._encoder.lower(trace_rows(function, shapes))


def patch_order(grid: Grid, merge: int) -> np.ndarray:
    """The patches' indices, square by square. Attention ignores their order, and merging is then only a reshape."""
    indices = np.arange(grid.size).reshape(grid.height // merge, merge, grid.width // merge, merge)
    return indices.swapaxes(1, 2).ravel()
