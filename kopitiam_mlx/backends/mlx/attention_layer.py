"""An attention node, as a step sees it: MLX's operations for one sequence, and what a kernel for several needs."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...graph.nodes import QUANTIZED, Attention, Node
from .attention import MlxAttention, QuantizedAttention
from .packed import MIN_BUFFER_ELEMENTS

_NO_SINK = -1e30  # a score that gets no weight


class HeadLayout(NamedTuple):
    """The sizes and types of a layer's heads."""

    query_count: int
    key_count: int
    key_size: int
    cached_value_size: int
    value_size: int  # It is less than the cached size where a value is the start of a key.
    dtype: mx.Dtype  # of the queries and the result
    is_quantized: bool = False
    is_capped: bool = False

    @classmethod
    def of(cls, node: Node) -> "HeadLayout":
        """The layout of an "attention" node."""
        queries, keys, values = node.inputs
        return cls(
            query_count=queries.shape[1],
            key_count=keys.shape[1],
            key_size=keys.shape[-1],
            cached_value_size=values.shape[-1],
            value_size=node.shape[-1],
            dtype=getattr(mx, node.dtype),
            is_quantized=keys.dtype == QUANTIZED,
            is_capped=bool(node.setting.cap),
        )


class AttentionLayer:
    """One layer's attention. `attend` takes one sequence, as `MlxAttention.attend` does."""

    def __init__(self, setting: Attention, heads: HeadLayout) -> None:
        self.setting = setting
        self.heads = heads
        self.numbers = _numbers(setting, heads.query_count)
        self.attend: Callable[..., mx.array]
        if heads.is_quantized:
            self.attend = QuantizedAttention(setting, heads.value_size).attend
        else:
            self.attend = MlxAttention(setting, heads.dtype).attend


def _numbers(setting: Attention, heads: int) -> mx.array:
    """For a kernel: the scale, the cap or zero, and each head's sink. It is padded to be in device memory."""
    sinks = np.full(heads, _NO_SINK) if setting.sinks is None else setting.sinks
    return mx.array(np.array([setting.scale, setting.cap or 0, *sinks, *[0] * MIN_BUFFER_ELEMENTS], np.float32))
