"""Everything that the harness can time on one block: our backends, and their peers."""

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx

from ...backends import default_backend
from ...backends.metal.candidates import CANDIDATES
from ...errors import InputError
from ...formats.matrix import BlockWeights
from ...support import host
from .base import Contender
from .ours import Ours
from .peers import DenseMlx, LlamaCpp, Numpy, Stock

CONTENDERS: dict[str, Callable[[BlockWeights, mx.Dtype], Contender]] = {
    **{name: functools.partial(Ours, name) for name in ("metal", *(f"metal:{c}" for c in CANDIDATES), "cpu", "mlx")},
    "stock": Stock,
    "dense": DenseMlx,
    "numpy": Numpy,
    "llama.cpp": LlamaCpp,
    "llama.cpp:pack": functools.partial(LlamaCpp, repack=True),
    "llama.cpp:blas": functools.partial(LlamaCpp, blas=True),
    "llama.cpp:gpu": functools.partial(LlamaCpp, gpu=True),
}


def select(names: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    """A name brings its variants (`name:...`) along. `auto` is this machine's backend, which comes first by default."""
    families = list(dict.fromkeys(name.partition(":")[0] for name in known))
    chosen = []
    for name in names or ["auto", *families]:
        name = default_backend() if name == "auto" else name
        if name not in known:
            raise InputError(f"{name!r} is not a contender; choose from auto, {', '.join(known)}")
        variants = [other for other in known if other.startswith(f"{name}:")]
        needs_gpu = (variant for variant in variants if variant.startswith("metal:") or variant.endswith(":gpu"))
        chosen += [name, *sorted(set(variants) - set(() if host.current.metal else needs_gpu), key=known.index)]
    return list(dict.fromkeys(chosen))
