"""What a sequence's cache holds, and how many bytes that takes. Every count of cache memory comes from here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..graph.nodes import QUANTIZED, RECURRENT, Node, ancestors
from .cache_types import CacheType

MAX_DRAFT = 32  # A cache can always drop this many of its latest tokens, if they were drafts.
MIN_CAPACITY = 32  # The CPU's attention reads keys in blocks of this many.
_STATE_NUMBER_BYTES = 4

# From a head's size to the bytes that it takes in each of the buffers in which a backend holds it in 8 bits.
QuantizedHeadBytes = Callable[[int], Sequence[int]]


class KvShape(NamedTuple):
    """One KV buffer: the keys of one layer, or its values, or in 8 bits perhaps only their codes or their scales."""

    width: int  # the numbers for each token, in all its heads
    window: int | None = None  # how far back attention looks, if there is a limit
    heads: int = 1
    latent_width: int = 0  # the numbers of a key that are also the value, in a layer that has no buffer of values

    def rows(self, capacity: int) -> int:
        """The tokens that are allocated for a sequence of this capacity.

        A window needs slack: one draft's length so that drafts can be undone, and another so that MLX has to move the
        window back to the start of its buffer only now and then.
        """
        rows = max(capacity, MIN_CAPACITY)
        return min(rows, self.window + 2 * MAX_DRAFT) if self.window else rows


@dataclass(frozen=True)
class CacheLayout:
    """The sizes of all that a model remembers of a sequence."""

    kv_shapes: tuple[KvShape, ...]
    kv_number_bytes: int
    recurrent_numbers: int  # in the states of all recurrent layers
    recurrent_input_numbers: int  # that those layers take for each token
    cache_type: CacheType = CacheType.F16

    def quantized(self, head_bytes: QuantizedHeadBytes) -> "CacheLayout":
        """The same cache in 8 bits. Its widths count bytes, including those of the scales."""
        shapes = tuple(
            shape._replace(width=shape.heads * size)
            for shape in self.kv_shapes
            for size in head_bytes(shape.width // shape.heads)
        )
        return replace(self, kv_shapes=shapes, kv_number_bytes=1, cache_type=CacheType.Q8_0)

    def cache_bytes(self, capacity: int) -> int:
        """For one sequence with this capacity, in tokens, and no checkpoints."""
        return self._kv_bytes(self.kv_shapes, capacity) + self._state_bytes

    def checkpoint_bytes(self, length: int) -> int:
        """For a checkpoint at this length, which holds whatever later tokens overwrite."""
        return self._kv_bytes([shape for shape in self.kv_shapes if shape.window], length) + self._state_bytes

    def undo_bytes(self, tokens: int) -> int:
        """What a recurrent model keeps in order to undo a segment of this many tokens."""
        return self._state_bytes + tokens * self.recurrent_input_numbers * _STATE_NUMBER_BYTES

    @property
    def bytes_per_token(self) -> int:
        """How a cache grows once it is longer than any window."""
        return sum(shape.width for shape in self.kv_shapes if not shape.window) * self.kv_number_bytes

    @cached_property
    def narrowest_window(self) -> int | None:
        return min((shape.window for shape in self.kv_shapes if shape.window), default=None)

    @cached_property
    def windowed_buffers(self) -> list[int]:
        """The indices of the `kv_shapes` that have a window."""
        return [index for index, shape in enumerate(self.kv_shapes) if shape.window]

    @cached_property
    def full_buffers(self) -> list[int]:
        """The indices of the others."""
        return [index for index, shape in enumerate(self.kv_shapes) if not shape.window]

    @property
    def needs_checkpoints(self) -> bool:
        """Whether some layer's state can't be rolled back to an arbitrary position."""
        return bool(self.recurrent_numbers or self.narrowest_window)

    @property
    def _state_bytes(self) -> int:
        return self.recurrent_numbers * _STATE_NUMBER_BYTES

    def _kv_bytes(self, shapes: Sequence[KvShape], capacity: int) -> int:
        return sum(shape.rows(capacity) * shape.width for shape in shapes) * self.kv_number_bytes


class CacheNodes(NamedTuple):
    """The nodes of a graph that keep something in a sequence's cache, in the order of their layers."""

    kv_nodes: list[Node]
    recurrent: list[Node]
    layout: CacheLayout


def cache_nodes(outputs: Sequence[Node], kv_number_bytes: int, head_bytes: QuantizedHeadBytes) -> CacheNodes:
    """Find what the graph with these outputs keeps in a cache."""
    nodes = ancestors(outputs)
    kv_nodes = sorted((node for node in nodes if node.operation == "kv_append"), key=lambda node: node.setting)
    recurrent = sorted((node for node in nodes if node.operation in RECURRENT), key=lambda node: node.setting[0])
    attentions = [node for node in nodes if node.operation == "attention"]

    def kv_shape(kv_node: Node) -> KvShape:
        readers = [attention.setting for attention in attentions if kv_node in attention.inputs]
        windows = [reader.window for reader in readers]
        heads = kv_node.shape[1]
        latent_width = heads * max((reader.value_size or 0 for reader in readers), default=0)
        window = max(windows) if windows and all(windows) else None
        return KvShape(math.prod(kv_node.shape), window, heads, latent_width)

    layout = CacheLayout(
        kv_shapes=tuple(map(kv_shape, kv_nodes)),
        kv_number_bytes=kv_number_bytes,
        recurrent_numbers=sum(math.prod(node.setting[0].shape) for node in recurrent),
        recurrent_input_numbers=sum(math.prod(source.shape) for node in recurrent for source in node.inputs),
    )
    if any(node.dtype == QUANTIZED for node in kv_nodes):
        layout = layout.quantized(head_bytes)
    return CacheNodes(kv_nodes, recurrent, layout)
