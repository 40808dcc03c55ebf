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
from mlx_lm.models.cache import BatchKVCache, KVCache

from ..backends.base import FLOAT_DTYPES
from ..backends.cpu.lowering import Advance, LoweredModel
from ..backends.cpu.lowering.state import Store
from ..backends.cpu.runtime.bridge import to_numpy
from ..errors import InputError
from .logits import Logits

_PARTS = ("keys", "values")


@dataclass
class _BorrowedState:
    """One row of a batch of caches, which already have room."""

    length: int
    table: np.ndarray
    seen_from: int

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


def takes(caches: Sequence[Any] | None) -> bool:
    return all(type(cache) in (KVCache, BatchKVCache) for cache in caches or ())


def run(lowered: LoweredModel, ids: mx.array, caches: Sequence[Any] | None, is_long: Sequence[bool]) -> Logits:
    """ids: `[batch, length]`."""
    (batch, length), stores = ids.shape, lowered.body.stores
    past = caches[0].size() if caches else 0
    try:
        states = _borrowed(stores, caches, batch, length) if caches else [lowered.new_state(0) for _ in range(batch)]
        rows = zip(states, to_numpy(ids), is_long, strict=True)
        results = lowered.rows([Advance(state, row, length, long) for state, row, long in rows])
    except BaseException:
        for cache in caches or ():
            cache.trim(cache.size() - past)
        raise

    def head(chosen: np.ndarray) -> mx.array:
        return mx.array(lowered.head.apply(chosen.reshape(-1, chosen.shape[-1])).reshape(*chosen.shape[:-1], -1))

    return Logits(results.reshape(batch, length, -1), head)


def _borrowed(stores: Sequence[Store], caches: Sequence[Any], batch: int, length: int) -> list[_BorrowedState]:
    past = caches[0].size()
    found = _grown_in_place(stores, caches, batch, length)
    if found is None:
        found = _grown_by_mlx(stores, caches, batch, length)
    paddings = to_numpy(caches[0].left_padding).tolist() if isinstance(caches[0], BatchKVCache) else [0] * batch
    tables = (found[:, :2] + np.outer(found[:, 2], [row, 0]) for row in range(batch))
    return [_BorrowedState(past, table, padding) for table, padding in zip(tables, paddings, strict=True)]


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
    for keys, values in zip(stores[::2], stores[1::2], strict=True):
        cache, new = caches[keys.layer], (zeros[keys.stored], zeros[values.stored])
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
    return np.array([_memory(caches[store.layer], _PARTS[store.part], dtype) for store in stores])


def _memory(cache: Any, part: str, dtype: mx.Dtype) -> tuple[int, int, int]:
    """Its address, its capacity, and the bytes of one sequence."""
    array = getattr(cache, part)
    if array.dtype != dtype or not (view := memoryview(array)).c_contiguous:
        setattr(cache, part, array := mx.contiguous(array.astype(dtype)))
        view = memoryview(array)  # type: ignore[arg-type]
    batch, _, capacity, _ = array.shape
    return np.frombuffer(view, np.uint8).__array_interface__["data"][0], capacity, view.nbytes // batch
