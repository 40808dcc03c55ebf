"""The graph's type. `interpreter.py` says what each operation means.

Shapes are for one token. Only the operations in `STATEFUL` look at any other, so length and batch never appear.
"""

import enum
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import UnsupportedError

Shape = tuple[int, ...]
# An input's index, or an elementwise function's name followed by its arguments.
Expression = int | tuple[Any, ...]

VIEWS = ("reshape", "transpose", "slice", "broadcast")
RECURRENT = ("convolution", "recurrence")
STATEFUL = ("kv_append", "kv_borrow", "after", "attention", "previous", *RECURRENT)
QUANTIZED = "int8"  # the dtype of a "kv_append" node that stores its rows as 8-bit codes with scales


class UnlowerableError(UnsupportedError):
    """The model does something that has no place in a graph, or no kernel. The message names it."""


@dataclass(frozen=True, eq=False)
class Node:
    """One operation on the results of other nodes. What `setting` holds depends on the operation."""

    operation: str
    inputs: tuple["Node", ...]
    shape: Shape
    setting: Any = None
    dtype: str = "float32"  # MLX's name for it. The CPU computes everything in float32.


class Graph(NamedTuple):
    """What a model computes for one token."""

    logits: Node
    layer_outputs: tuple[Node, ...] = ()  # the hidden state after each layer

    @property
    def final_hidden(self) -> Node:
        """The hidden state after the final norm, which the output matrix takes."""
        products = [node for node in ancestors([self.logits]) if node.operation == "product"]
        return _before_rotation(products[-1].inputs[0])


def _before_rotation(x: Node) -> Node:
    """A rotated matrix takes its input cut into blocks, then flipped and transformed, and then joined again."""
    if x.operation != "reshape":
        return x
    transform = _before_elementwise(x.inputs[0])
    if transform.operation != "hadamard":
        return x
    blocks = _before_elementwise(transform.inputs[0])
    return blocks.inputs[0]


def _before_elementwise(x: Node) -> Node:
    while x.operation in ("map", "cast"):
        x = x.inputs[0]
    return x


class Map(NamedTuple):
    """An elementwise expression of inputs that have one shape, then any reduction ("sum" or "max") along an axis."""

    expression: Expression
    reduction: str | None = None
    axis: int = 0


class TwoWay(enum.IntFlag):
    """The layers in which a segment's tokens also see its later tokens. A window still limits how far back they see."""

    NONE = 0
    WINDOWED = 1
    FULL = 2
    ALL = WINDOWED | FULL


class Attention(NamedTuple):
    """The setting of an "attention" node."""

    scale: float = 1.0
    window: int | None = None
    is_chunked: bool = False  # Then a token sees back only to the last multiple of the window.
    cap: float | None = None  # Scores are `cap * tanh(score / cap)`.
    sinks: np.ndarray | None = None  # For each head, the score of one more key, whose value is zero.
    value_size: int | None = None  # If it is set, a value is only this many numbers from the start of its cached head.

    @property
    def layer_kind(self) -> TwoWay:
        """The flag that makes this layer two-way."""
        return TwoWay.WINDOWED if self.window else TwoWay.FULL


class RecurrentState(NamedTuple):
    """One array that a sequence carries from token to token, and its place among mlx-lm's caches."""

    layer: int
    slot: int
    shape: Shape


class Temperature(NamedTuple):
    """A factor for queries that grows with their position."""

    rise: float
    period: int
    shift: int = 0

    def at(self, positions: Any, library: Any = np) -> Any:
        """The factor at these positions. `library` is NumPy or MLX, whichever holds them."""
        return 1 + self.rise * library.log1p(library.maximum(positions + self.shift, 0) // self.period)


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding, with every kind of scaling reduced to a period for each pair and one magnitude."""

    periods: np.ndarray  # Pair `i` turns by `position / periods[i]` radians.
    adjacent_pairs: bool
    head_size: int
    magnitude: float = 1.0
    long_periods: np.ndarray | None = None  # LongRoPE's, for all of a sequence that is longer than `short_range`
    short_range: int | None = None
    temperature: Temperature | None = None  # for the whole head
    pair_axes: np.ndarray | None = None  # M-RoPE's axis for each pair. Only `graph/images.py` reads it.
    axis: int = 0  # Axis 1 adds a token's row in its image to its position, and axis 2 adds its column.

    @property
    def pairs(self) -> np.ndarray:
        """`[2, pairs]`: where each pair's two elements are in a head."""
        places = np.arange(2 * len(self.periods))
        return places.reshape(-1, 2).T if self.adjacent_pairs else places.reshape(2, -1)

    def positions(self, positions: Sequence[int], cells: np.ndarray | None) -> Sequence[int]:
        """Some tokens' positions on this axis. cells: `[tokens, 2]`, each one's row and column in its image."""
        if cells is None or not self.axis:
            return positions
        return np.add(positions, cells[:, self.axis - 1]).tolist()

    def angles(self, positions: np.ndarray, is_long: np.ndarray) -> np.ndarray:
        """The angle of each pair at each position, as `[tokens, pairs]`."""
        if self.long_periods is None:
            return positions[:, None] / self.periods
        return positions[:, None] / np.where(is_long[:, None], self.long_periods, self.periods)


def needs_long_factors(short_range: int | None, sequence_length: int) -> bool:
    """LongRoPE's rule: once a sequence is longer than the short range, all of its tokens have the long factors."""
    return short_range is not None and sequence_length > short_range


def ancestors(
    roots: Iterable[Node],
    given: Iterable[Node] = (),
    inputs_of: Callable[[Node], Iterable[Node]] = operator.attrgetter("inputs"),
) -> list[Node]:
    """The roots and all that they need, each after its inputs. The `given` nodes come first, without their inputs.

    This is a loop, because a deep model would overflow a recursion.
    """
    done: dict[Node, None] = dict.fromkeys(given)
    pending: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while pending:
        node, inputs = pending[-1]
        unseen = next((source for source in inputs if source not in done), None)
        if unseen is not None:
            pending.append((unseen, iter(inputs_of(unseen))))
            continue
        pending.pop()
        if node is not None:
            done[node] = None
    return list(done)
