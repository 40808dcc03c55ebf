"""Keeping a model's CPU program in step with its modules, which a user may replace or wrap at any time."""

import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..backends.base import Linear, dtype_name
from ..backends.cpu.lowering import LoweredModel
from ..graph.nodes import Node, UnlowerableError
from ..graph.tracing import trace


def traced(model: Any, doubtful: bool = False) -> Node:
    mx.eval(model.parameters())  # What is still lazy would be traced with its whole history.
    return trace(model.as_traced, list(map(bool, model.description.caches)), doubtful)


class Tracker:
    def __init__(self) -> None:
        self._contents: list[Iterable[Any]] = []  # live views
        self._seen: list[Any] | None = None
        self._lowered: LoweredModel | None = None

    def program(self, model: Any) -> LoweredModel | None:
        """None if this model has to run as mlx-lm's layers."""
        now = list(itertools.chain.from_iterable(self._contents))
        if self._seen is not None and len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return self._lowered
        try:
            lowered = LoweredModel(traced(model, self._seen is not None), dtype_name(model.description.dtype))
        except UnlowerableError as reason:
            message = f"This model runs as mlx-lm's layers, which is slower: the CPU's program can't hold {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            lowered = None
        self._lowered, self._contents = lowered, list(_contents(model, {}))
        self._seen = list(itertools.chain.from_iterable(self._contents))
        return lowered


def _contents(owner: Any, visited: dict[int, Any]) -> Iterator[Iterable[Any]]:
    """All that modules, and other things that are called, hold."""
    if id(owner) in visited or isinstance(owner, Linear | type):
        return
    visited[id(owner)] = owner
    views = [owner] if isinstance(owner, list | tuple) else [owner.values()] if isinstance(owner, dict) else []
    if isinstance(owner, nn.Module) or (callable(owner) and hasattr(owner, "__dict__")):
        views.append(vars(owner).values())
    for view in views:
        yield view
        for item in view:
            yield from _contents(item, visited)
