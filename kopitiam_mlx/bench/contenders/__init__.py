"""Everything that the harness can time: our backends, and their peers.

The contenders for one block are listed here, and those for a whole model in `models.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from ...backends import default_backend
from ...backends.metal.candidates import CANDIDATES
from ...errors import InputError, UnsupportedError
from ...formats.matrix import BlockWeights
from ...support import host
from .base import Contender
from .ours import Ours
from .peers import DenseMlx, LlamaCpp, Numpy, Stock

OUR_CONTENDERS = ("metal", *(f"metal:{candidate}" for candidate in CANDIDATES), "cpu", "mlx")
CONTENDERS: dict[str, Callable[[BlockWeights, mx.Dtype], Contender]] = {
    **{name: functools.partial(Ours, name) for name in OUR_CONTENDERS},
    "stock": Stock,
    "dense": DenseMlx,
    "numpy": Numpy,
    "llama.cpp": LlamaCpp,
    "llama.cpp:pack": functools.partial(LlamaCpp, repack=True),
    "llama.cpp:blas": functools.partial(LlamaCpp, blas=True),
    "llama.cpp:gpu": functools.partial(LlamaCpp, gpu=True),
}


class Unavailable(NamedTuple):
    """Stands in for a contender that can't run."""

    reason: str


def create(name: str, weights: BlockWeights, dtype: mx.Dtype) -> Contender | Unavailable:
    """The named contender for this block, with no weights loaded yet."""
    try:
        return CONTENDERS[name](weights, dtype)
    except UnsupportedError as error:
        return Unavailable(str(error))


def select(names: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """Expand the names that a user gave into the contenders to run, in order.

    A name brings its variants (`name:...`) along. `auto` is this machine's backend, which comes first by default.
    Without Metal, a contender that needs it is left out unless it is named.
    """
    families = [name.partition(":")[0] for name in known]
    if not host.current.metal:
        families = [family for family in families if family != "metal"]
    chosen = []
    for name in names or ["auto", *families]:
        if name == "auto":
            name = default_backend()
        if name not in known:
            raise InputError(f"{name!r} is not a contender; choose from auto, {', '.join(known)}")
        variants = [other for other in known if other.startswith(f"{name}:")]
        if not host.current.metal:
            variants = [variant for variant in variants if not _needs_gpu(variant)]
        chosen += [name, *variants]
    return list(dict.fromkeys(chosen))


def _needs_gpu(variant: str) -> bool:
    return variant.startswith("metal:") or variant.endswith(":gpu")
