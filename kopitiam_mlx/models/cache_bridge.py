"""Running a CPU program on mlx-lm's own caches.

Kernels only read them, and they take the new keys and values through their own method. A copy of one shares its
memory, so writing to it in place would change both.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import BatchKVCache, KVCache

from ..backends.base import FLOAT_DTYPES
from ..backends.cpu.kernels.heads import CACHE_WORDS
from ..backends.cpu.linear import MAX_TOKENS
from ..backends.cpu.lowering import LoweredModel
from ..backends.cpu.lowering.body import Run
from ..backends.cpu.lowering.state import Store
from ..backends.cpu.rows import chunks
from ..backends.cpu.runtime.bridge import to_numpy
from ..backends.cpu.runtime.programs import lock
from ..errors import InputError
from .logits import Logits

_BITS_AS = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


def takes(caches: Sequence[Any] | None) -> bool:
    return all(type(cache) in (KVCache, BatchKVCache) for cache in caches or ())


def run(lowered: LoweredModel, ids: np.ndarray, caches: Sequence[Any] | None, is_long: Sequence[bool]) -> Logits:
    """ids: `[batch, length]`."""
    caches = caches or [KVCache() for _ in range(1 + max(store.layer for store in lowered.body.stores))]
    rows = np.empty((*ids.shape, lowered.width), np.float32)
    for part in chunks(ids.shape[1], max(MAX_TOKENS // len(ids), 1)):
        _advance(lowered, ids[:, part], caches, is_long, rows[:, part])

    def head(chosen: np.ndarray) -> mx.array:
        return mx.array(lowered.head.apply(chosen.reshape(-1, lowered.width)).reshape(*chosen.shape[:-1], -1))

    return Logits(rows, head)


def _advance(
    lowered: LoweredModel, ids: np.ndarray, caches: Sequence[Any], is_long: Sequence[bool], out: np.ndarray
) -> None:
    (batch, length), body = ids.shape, lowered.body
    states = [cache.state for cache in caches]
    mx.eval(states)
    past, tables = states[0][-1], np.ones((batch, len(body.stores), CACHE_WORDS), np.int64)
    paddings = to_numpy(caches[0].left_padding).tolist() if isinstance(caches[0], BatchKVCache) else [0] * batch
    held = [_memory(states[store.layer][store.part], store, batch, past) for store in body.stores] if past else []
    if held:
        addresses, capacities, sequence_bytes = np.array([found for _, *found in held]).T
        tables[..., 0], tables[..., 1] = addresses + sequence_bytes * np.arange(batch)[:, None], capacities
    new: list[list[mx.array]] = [[] for _ in body.stores]
    for part in chunks(batch, MAX_TOKENS // length):
        runs = [Run(ids[row], past, tables[row], paddings[row], is_long[row]) for row in range(part.start, part.stop)]
        with lock:
            out[part] = body.advance(runs).reshape(len(runs), length, -1)
            for arrays, (_, _, stored, _), rows in zip(new, body.stores, body.new, strict=True):
                typed = rows[:, : len(runs) * length].view(_BITS_AS[stored.dtype])
                arrays.append(mx.array(typed.reshape(stored.heads, len(runs), length, -1).swapaxes(0, 1)))
    del held, states  # With these alive, MLX would copy each cache to leave them intact.
    dtype = FLOAT_DTYPES[body.stores[0].stored.dtype]
    whole = [(arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)).view(dtype) for arrays in new]
    for store, keys, values in zip(body.stores[::2], whole[::2], whole[1::2], strict=True):
        caches[store.layer].update_and_fetch(keys, values)


def _memory(array: mx.array, store: Store, batch: int, past: int) -> tuple[np.ndarray, int, int, int]:
    """What keeps a cache's memory alive, its address, its capacity, and the bytes of one sequence."""
    shape, stored = array.shape, store.stored
    if (*shape[:2], shape[3]) != (batch, stored.heads, stored.size) or shape[2] < past:
        raise InputError(f"the cache holds {list(shape)}, which isn't from this model at a batch of {batch}")
    if array.dtype != FLOAT_DTYPES[stored.dtype] or not memoryview(array).c_contiguous:  # type: ignore[arg-type]
        array = mx.contiguous(array.astype(FLOAT_DTYPES[stored.dtype]))
    memory = np.frombuffer(array, np.uint8)  # type: ignore[call-overload]
    return memory, memory.ctypes.data, shape[2], memory.size // batch
