"""Choosing a token from logits. `base.py` defines how, and there is a sampler for each place where logits can be."""

from collections.abc import Collection

from ...runner.drawing import RowDrawer
from ..options import Options
from .base import Sampler
from .in_graph import GraphSampler
from .on_host import HostSampler


def sampler_for(
    options: Options,
    vocabulary: int,
    endings: Collection[int],
    is_async: bool,
    choice: int = 0,
    banned: Collection[int] = (),
    draw_rows: RowDrawer | None = None,
) -> Sampler:
    """An asynchronous runner's logits are sampled in MLX's graph, and any other's on the host."""
    if is_async:
        return GraphSampler(options, vocabulary, endings, choice, banned, draw_rows)
    return HostSampler(options, vocabulary, endings, choice, banned)
