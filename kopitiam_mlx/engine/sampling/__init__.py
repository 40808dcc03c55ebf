"""Choosing a token, in llama.cpp's order: biases, penalties, top-k, top-p, min-p, XTC and then temperature.

Top-k and top-p keep any tokens that tie with their last.
"""

from collections.abc import Collection

from ..options import Options
from .base import Sampler
from .in_graph import GraphSampler
from .on_host import HostSampler


def sampler_for(options: Options, vocabulary: int, endings: Collection[int], is_lazy: bool, choice: int = 0) -> Sampler:
    return (GraphSampler if is_lazy else HostSampler)(options, vocabulary, endings, choice)
