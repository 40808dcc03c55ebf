"""Fitting a run into memory: first a smaller rotation, then fewer contenders, and only then a refusal."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...formats.matrix import BlockWeights
from ...support import capacity
from ...support.text import byte_size
from ..contenders.base import Contender
from ..hardware import machine

MAX_COPIES = 1024
PROGRAM_BYTES = 500 << 20  # Python, its libraries and the compiler
DROPPED = "left out, so that the run fits in memory"


class Fit(NamedTuple):
    rotation: int  # bytes of each contender's weights; zero for a single copy
    wanted_rotation: int
    dropped: list[str]

    def notes(self, workload: str) -> list[str]:
        changes = [f"leaves out {', '.join(self.dropped)}"] * bool(self.dropped)
        if self.rotation < self.wanted_rotation:
            how = f"rotates through only {byte_size(self.rotation)}" if self.rotation else "doesn't rotate"
            changes.append(f"{how}, so some weights may stay in cache")
        return [f"To fit in memory, {workload} {' and '.join(changes)}."] * bool(changes)


def copy_count(contender: Contender, rotation: int) -> int:
    return min(max(math.ceil(rotation / contender.weight_bytes), 1), MAX_COPIES)


def memory_needed(weights: BlockWeights, contenders: Sequence[Contender], rotation: int, longest: int) -> int:
    held: dict[object, int] = {}
    for contender in contenders:
        size = (contender.weight_bytes + contender.added_bytes) * copy_count(contender, rotation)
        held[contender.layout or contender] = max(size, held.get(contender.layout, 0))
    activations = longest * (16 * weights.ffn + 40 * weights.hidden)
    probes = machine.rotation_bytes() * len({contender.bandwidth_limit for contender in contenders})
    return PROGRAM_BYTES + sum(held.values()) + max(c.passing_bytes for c in contenders) + activations + probes


def fit_block(weights: BlockWeights, contenders: Mapping[str, Contender], rotate: bool, longest: int) -> Fit:
    def needs(names: Sequence[str], rotation: int) -> int:
        return memory_needed(weights, [contenders[name] for name in names], rotation, longest)

    names, wanted, usable = list(contenders), machine.rotation_bytes() * rotate, capacity.usable_memory()
    rotation = wanted if needs(names, wanted) <= usable else wanted // 2  # still twice the cache
    if needs(names[:2], rotation) > usable:  # A comparison is worth more than the rotation.
        rotation = 0
    spare = sorted(names[1:], key=lambda name: -needs([name], rotation))
    return fit_by_dropping(names, spare, lambda kept: needs(kept, rotation), rotation, wanted)


def fit_by_dropping(
    names: Sequence[str], spare: Sequence[str], needs: Callable[[Sequence[str]], int], rotation: int, wanted: int
) -> Fit:
    """`spare` is the order to drop them in. Any that then fits after all is taken back."""
    kept, usable = list(names), capacity.usable_memory()
    for name in spare:
        if needs(kept) > usable:
            kept.remove(name)
    capacity.require_memory(needs(kept), "this run", "choose smaller weights or a shorter --seq")
    for name in reversed(spare):
        if name not in kept and needs([*kept, name]) <= usable:
            kept.append(name)
    return Fit(rotation, wanted, [name for name in names if name not in kept])
