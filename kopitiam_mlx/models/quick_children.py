"""Faster access to a module's children, which a model does about ten times for each layer and token.

`nn.Module` finds a child only after Python's own lookup has failed, which takes half as long as adding a product to
the graph. The children stay where they are, so they can still be replaced.
"""

import functools
from typing import Any


class _Child:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type) -> Any:
        try:
            return self if module is None else module[self.name]
        except KeyError:
            raise AttributeError(self.name) from None


@functools.cache
def _with_children(kind: type, names: tuple[str, ...]) -> type:
    return type(kind.__name__, (kind,), {name: _Child(name) for name in names})


def speed_up(layer: Any) -> None:
    """For one of mlx-lm's layers, and its parts that are mlx-lm's too."""
    for module in layer.modules():
        if type(module).__module__.startswith("mlx_lm."):
            module.__class__ = _with_children(module.__class__, tuple(module))
