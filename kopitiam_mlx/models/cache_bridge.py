"""Running a CPU program on mlx-lm's own caches.

A copy of a cache shares its memory, so kernels can't simply write to it. The cache first takes zeros through its own
method, which makes MLX give it memory that nothing else sees. The kernels then fill those rows in. No copy
can see past them, so later calls add rows in place for as long as nothing else has changed the cache.
"""

import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, BatchKVCache, KVCache

from ..backends.base import FLOAT_DTYPES
from ..backends.cpu.linear import BULK_FROM
from ..backends.cpu.lowering import Advance, LoweredModel
from ..backends.cpu.lowering.body import Body
from ..backends.cpu.lowering.state import Store
from ..backends.cpu.runtime.bridge import to_numpy
from ..errors import InputError
from ..graph.nodes import Memory, Shape
from .logits import Logits

_PARTS = ("keys", "values")


@dataclass
class _BorrowedState:
    """One row of a batch of caches, which already have room."""

    length: int
    table: np.ndarray
    seen_from: int
    real_until: int

    def reserve(self, tokens: int) -> None: ...

    def advance(self, tokens: int) -> None:
        self.length += tokens


class _Claim(NamedTuple):
    """How the last call left a sequence's caches."""

    length: int
    stores: Sequence[Store]  # of the model that ran
    memory: np.ndarray
    arrays: list[mx.array]  # While these share the memory, any update by MLX moves the cache elsewhere.


_claims: weakref.WeakKeyDictionary[Any, _Claim] = weakref.WeakKeyDictionary()  # by the first layer's cache


def takes(lowered: LoweredModel, caches: Sequence[Any] | None) -> bool:
    kinds = [type(cache) for cache in caches or ()]
    return not kinds or 2 * sum(kind in (KVCache, BatchKVCache) for kind in kinds) == len(lowered.body.stores)


def run(lowered: LoweredModel, ids: mx.array, caches: Sequence[Any] | None, is_long: Sequence[bool]) -> Logits:
    """ids: `[batch, length]`."""
    (batch, length), body = ids.shape, lowered.body
    keyed = [cache for cache in caches or () if type(cache) is not ArraysCache]
    past = keyed[0].size() if keyed else 0
    try:
        states = _borrowed(body, caches, keyed, ids.shape) if caches else [lowered.new_state(0) for _ in range(batch)]
        rows = zip(states, to_numpy(ids), is_long, strict=True)
        results = lowered.rows([Advance(state, row, length, long) for state, row, long in rows], length >= BULK_FROM)
    except BaseException:
        for cache in keyed:
            cache.trim(cache.size() - past)
        raise
    for cache in caches or ():
        if type(cache) is ArraysCache:
            cache.advance(length)

    def head(chosen: np.ndarray) -> mx.array:
        flat = chosen.reshape(-1, chosen.shape[-1])
        return mx.array(
            lowered.head.apply(flat, chosen.size >= BULK_FROM * batch * flat.shape[1]).reshape(*chosen.shape[:-1], -1)
        )

    return Logits(results.reshape(batch, length, -1), head)


def _borrowed(body: Body, caches: Sequence[Any], keyed: Sequence[Any], shape: Shape) -> list[_BorrowedState]:
    (batch, length), past = shape, keyed[0].size()
    found = _grown_in_place(body.stores, keyed, batch, length)
    if found is None:
        found = _grown_by_mlx(body.stores, keyed, batch, length)
    paddings = to_numpy(keyed[0].left_padding).tolist() if isinstance(keyed[0], BatchKVCache) else [0] * batch
    real = [length] * batch
    if body.memories:
        found = np.concatenate([found, _own_memories(body.memories, caches, batch)])
        lengths = caches[body.memories[0].layer].lengths
        real = real if lengths is None else to_numpy(lengths).tolist()
    tables = (found[:, :2] + np.outer(found[:, 2], [row, 0]) for row in range(batch))
    rows = zip(tables, paddings, real, strict=True)
    return [_BorrowedState(past, table, padding, past + count) for table, padding, count in rows]


def _own_memories(memories: Sequence[Memory], caches: Sequence[Any], batch: int) -> np.ndarray:
    """Kernels change these in place. Each is first given one of its own values, so MLX copies any that is shared."""
    for layer, slot, shape in memories:
        held = caches[layer][slot]
        if held is not None and held.shape != (batch, *shape):
            raise InputError(f"the cache holds {list(held.shape)}, which isn't from this model at a batch of {batch}")
        held = mx.zeros((batch, *shape)) if held is None else mx.contiguous(held.astype(mx.float32))
        held[(0,) * held.ndim] = mx.array(np.asarray(held).flat[0])
        caches[layer][slot] = held
    del held
    mx.eval(arrays := [caches[layer][slot] for layer, slot, _ in memories])
    return np.array([(_address(array), 0, array.nbytes // batch) for array in arrays])


def _address(array: Any) -> int:
    return np.frombuffer(array, np.uint8).__array_interface__["data"][0]


def _grown_in_place(stores: Sequence[Store], caches: Sequence[Any], batch: int, length: int) -> np.ndarray | None:
    claim = _claims.pop(caches[0], None)
    if not claim or claim.stores is not stores or batch > 1 or any(cache.offset != claim.length for cache in caches):
        return None
    if claim.length + length > claim.memory[:, 1].min() or not np.array_equal(_memories(stores, caches), claim.memory):
        return None
    for cache in caches:
        cache.offset += length
    _claims[caches[0]] = claim._replace(length=claim.length + length)
    return claim.memory


def _grown_by_mlx(stores: Sequence[Store], caches: Sequence[Any], batch: int, length: int) -> np.ndarray:
    past, dtype = caches[0].size(), FLOAT_DTYPES[stores[0].stored.dtype]
    zeros = {
        stored: mx.broadcast_to(mx.array(0, dtype), (batch, stored.heads, length, stored.size))
        for stored in {store.stored for store in stores}
    }
    for cache, keys, values in zip(caches, stores[::2], stores[1::2], strict=True):
        new = zeros[keys.stored], zeros[values.stored]
        if cache.keys is not None:
            held, wanted = cache.keys.shape, new[0].shape
            if held[:2] != wanted[:2] or held[3] != wanted[3] or cache.size() != past:
                raise InputError(f"the cache holds {list(held)}, which isn't from this model at a batch of {batch}")
        cache.update_and_fetch(*new)
    mx.eval([(cache.keys, cache.values) for cache in caches])
    found = _memories(stores, caches)
    if batch == 1 and type(caches[0]) is KVCache:
        arrays = [copy.copy(getattr(cache, part)) for cache in caches for part in _PARTS]
        _claims[caches[0]] = _Claim(past + length, stores, found, arrays)
    return found


def _memories(stores: Sequence[Store], caches: Sequence[Any]) -> np.ndarray:
    dtype = FLOAT_DTYPES[stores[0].stored.dtype]
    return np.array([_memory(cache, part, dtype) for cache in caches for part in _PARTS])


def _memory(cache: Any, part: str, dtype: mx.Dtype) -> tuple[int, int, int]:
    """Its address, its capacity, and the bytes of one sequence."""
    array = getattr(cache, part)
    if array.dtype != dtype or not (view := memoryview(array)).c_contiguous:
        setattr(cache, part, array := mx.contiguous(array.astype(dtype)))
        view = memoryview(array)  # type: ignore[arg-type]
    batch, _, capacity, _ = array.shape
    return _address(view), capacity, view.nbytes // batch
