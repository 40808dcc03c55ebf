"""What the engine asks of a model, on every backend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from ..graph.nodes import TwoWay
from .cache import SequenceCache
from .layout import CacheLayout

Array = np.ndarray | mx.array  # An asynchronous runner takes and gives MLX's arrays, and any other NumPy's.
Tokens = Sequence[int] | mx.array  # An array's ids may not have been computed yet.
MAX_TWO_WAY_TOKENS = 280  # The CPU takes them in one run of a program. It is the size of Gemma 4's images.


@dataclass(slots=True)
class Segment:
    """One sequence's share of a step: the next tokens to add to its cache."""

    cache: SequenceCache
    tokens: Tokens
    positions: Sequence[int]  # RoPE's, one for each token. They need not be the tokens' places in the cache.
    logits_wanted: int = 0  # for this many of the last tokens
    wants_hidden: bool = False  # for all the tokens
    wants_layers: bool = False  # the same for the hidden states after the runner's chosen layers
    long_rope: bool = False  # whether the sequence has LongRoPE's long factors
    is_prompt: bool = False  # The CPU has faster kernels for prompts, which round differently.
    has_drafts: bool = False  # whether the cache may be truncated into these tokens afterwards
    hidden_input: Array | None = None  # `[tokens, width]`, for a draft layer
    lender: SequenceCache | None = None  # for a graph that borrows a KV cache. One token reads it as its last one did.
    two_way: TwoWay = TwoWay.NONE  # for at most `MAX_TWO_WAY_TOKENS`
    image_rows: np.ndarray | None = None  # float32, a row for each negative id in `tokens`. It needs an `ImageRunner`.
    cells: np.ndarray | None = None  # `[tokens, 2]`, for M-RoPE: the row and column in an image, or zeros for text


class SegmentOutput(NamedTuple):
    """What a segment asked for, in float32."""

    logits: Array | None = None  # `[logits wanted, vocabulary]`
    hidden: Array | None = None  # `[tokens, width]`, after the final norm
    layers: Array | None = None  # `[tokens, layers * width]`: the chosen layers' hidden states, side by side


class Runner(Protocol):
    """Runs a model on batches of segments."""

    is_async: bool  # whether `forward` returns while the device is still at work
    can_undo_drafts: bool  # whether a cache can be truncated into a segment that `has_drafts`
    prefill_chunk: int  # the most prompt tokens in a step while other requests are decoding
    lone_prefill_chunk: int  # the same while none is
    cache_layout: CacheLayout

    def new_cache(self) -> SequenceCache:
        """An empty cache, with no capacity yet."""

    def forward(self, batch: Sequence[Segment]) -> list[SegmentOutput]:
        """Add each segment's tokens to its cache, which must have the capacity.

        If this raises, or a wait for its outputs does, then no cache in the batch may be used again.
        """

    def wait(self) -> None:
        """Wait for every step so far. It raises any error that the device met in them."""

    def warm_up(self, with_hidden: bool = False) -> None:
        """Do now whatever would otherwise hold up a later step, such as compiling."""

    def idle_work(self) -> Iterator[None]:
        """Do what makes later steps faster, such as timing kernels, in short slices.

        It yields before each slice, and so not at all if there is nothing to do. The caller may drop it at any yield,
        which frees its memory, and a later call takes up what is left.
        """

    def output_layer(self) -> "OutputLayer":
        """The part of the model that turns final hidden states into logits. Once lowered, it keeps no other weights."""


class OutputLayer(Protocol):
    """A model's last product, and anything that follows it."""

    def __call__(self, hidden: np.ndarray, /) -> Array:
        """From `[tokens, width]` to `[tokens, vocabulary]`."""
