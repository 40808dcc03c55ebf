"""The vision transformer that all the families share. Every function here acts on one patch's row, and is traced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..backends.base import Operation, activate
from .interface import Grid
from .reader import TowerReader

NormReader = Callable[[str, int], Operation]  # from a stem and a size


class Places(NamedTuple):
    """Where some patches are in their image's grid of patches."""

    rows: np.ndarray
    columns: np.ndarray
    grid: Grid


class AxialRope(NamedTuple):
    """RoPE in two dimensions: half of a head's pairs turn with a patch's row, and the others with its column."""

    base: float
    columns_first: bool
    sections: int  # A head is cut into this many, and each pairs its first half with its second.

    def factors(self, places: Places, head_size: int) -> np.ndarray:
        """`[patches, head size]`: the cosine of each pair's angle, and then the sines."""
        axis_pairs = head_size // 4
        frequencies = self.base ** -(np.arange(axis_pairs) / axis_pairs)
        axes = (places.columns, places.rows) if self.columns_first else (places.rows, places.columns)
        angles = np.hstack([np.outer(positions, frequencies) for positions in axes])
        return np.hstack([np.cos(angles), np.sin(angles)])

    def rotated(self, heads: mx.array, factors: mx.array) -> mx.array:
        """Turn each pair of `[heads, head size]`."""
        cosines, sines = mx.split(factors.reshape(2, self.sections, -1), 2)
        first, second = mx.split(heads.reshape(len(heads), self.sections, -1), 2, axis=-1)
        halves = [first * cosines - second * sines, first * sines + second * cosines]
        return mx.concatenate(halves, axis=-1).reshape(heads.shape)


class TowerLayer:
    """One layer, as the part before its attention and the part after. Its tensors say which options it has."""

    def __init__(self, reader: TowerReader, index: int, heads: int, norm: NormReader) -> None:
        stem = f"v.blk.{index}"
        width = reader.width

        def optional_norm(name: str, size: int) -> Operation:
            return norm(f"{stem}.{name}", size) if reader.has(f"{stem}.{name}.weight") else _unchanged

        self._heads = heads
        self._attention_norm = norm(f"{stem}.ln1", width)
        self._qkv = _qkv_projection(reader, stem)
        self._query_norm = optional_norm("attn_q_norm", width // heads)
        self._key_norm = optional_norm("attn_k_norm", width // heads)
        # Gemma 4, which alone has norms for heads, also has one without weights for its values.
        self._value_norm = _unchanged if self._key_norm is _unchanged else reader.plain_rms_norm
        self._output = reader.product(f"{stem}.attn_out", width, width)
        self._post_attention_norm = optional_norm("attn_post_norm", width)
        self._mlp_norm = norm(f"{stem}.ln2", width)
        self._mlp = _mlp(reader, stem)
        self._post_mlp_norm = optional_norm("ffn_post_norm", width)

    def before_attention(self, hidden: mx.array, rotate: Operation) -> list[mx.array]:
        """The queries, keys and values, each `[heads, head size]`."""
        queries, keys, values = (part.reshape(self._heads, -1) for part in self._qkv(self._attention_norm(hidden)))
        return [rotate(self._query_norm(queries)), rotate(self._key_norm(keys)), self._value_norm(values)]

    def after_attention(self, hidden: mx.array, attended: mx.array) -> mx.array:
        """The layer's result."""
        hidden = hidden + self._post_attention_norm(self._output(attended))
        return hidden + self._post_mlp_norm(self._mlp(self._mlp_norm(hidden)))


class Transformer(NamedTuple):
    """A tower's layers, and what their attention has in common."""

    layers: Sequence[TowerLayer] = ()
    head_size: int = 0
    mlp_size: int = 0
    scale: float = 1.0
    rope: AxialRope | None = None


def read_transformer(reader: TowerReader, norm: NormReader, rope: AxialRope | None = None) -> Transformer:
    """Read all the layers."""
    heads = reader.size("attention.head_count")
    if reader.width % (8 * heads):
        raise reader.file.unsupported(f"{heads} heads in a width of {reader.width} don't have a size that 8 divides")
    layers = [TowerLayer(reader, index, heads, norm) for index in range(reader.size("block_count"))]
    head_size = reader.width // heads
    return Transformer(layers, head_size, reader.size("feed_forward_length"), head_size**-0.5, rope)


@dataclass(frozen=True)
class Tower:
    """A family's way from patches to image rows. Each square of `merge` by `merge` patches becomes one row."""

    patch: int  # a patch's side, in pixels
    merge: int
    positions: Callable[[Places], np.ndarray]  # the learned position embeddings, `[patches, width]`
    embed: Callable[[mx.array, mx.array], mx.array]  # from a patch's pixels and its position embedding
    transformer: Transformer
    project: Operation  # from a square's hidden states, `[merge * merge, width]`, to its row
    deepstack: Mapping[int, Operation] = field(default_factory=dict)  # the same, on the results of these layers

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that one image row stands for."""
        return self.patch * self.merge


def mean_of_patches(square: mx.array) -> mx.array:
    """Pool `[patches, width]` to `[width]`."""
    return square.sum(axis=0) * (1 / len(square))


def _unchanged(x: mx.array) -> mx.array:
    return x


def _qkv_projection(reader: TowerReader, stem: str) -> Callable[[mx.array], list[mx.array]]:
    width = reader.width
    if reader.has(f"{stem}.attn_qkv.weight"):
        joined = reader.product(f"{stem}.attn_qkv", 3 * width, width)
        return lambda x: list(mx.split(joined(x), 3))
    products = [reader.product(f"{stem}.attn_{name}", width, width) for name in "qkv"]
    return lambda x: [product(x) for product in products]


def _mlp(reader: TowerReader, stem: str) -> Operation:
    width = reader.width
    size = reader.size("feed_forward_length")
    # Older converters gave up and down each other's names.
    is_swapped = reader.file.tensor(f"{stem}.ffn_up.weight").shape[0] != size
    up_name, down_name = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
    up = reader.product(f"{stem}.{up_name}", size, width)
    down = reader.product(f"{stem}.{down_name}", width, size)
    if not reader.has(f"{stem}.ffn_gate.weight"):
        return lambda x: down(activate(up(x), mx.array(1.0), "gelu"))
    gate = reader.product(f"{stem}.ffn_gate", size, width)
    return lambda x: down(activate(gate(x), up(x), "gelu"))
