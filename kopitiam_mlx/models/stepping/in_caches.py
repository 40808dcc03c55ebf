"""Sequences on mlx-lm's caches. A batch of those is padded to its longest, so only similar lengths share one."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache

from ...support.arithmetic import round_up
from ..logits import Logits
from .base import Output, Stepper

MOST_PADDED = 2  # A batch's caches may take this many times what its sequences would alone.


def _fresh_caches(model: Any) -> list[Any]:
    return (model.runner.is_lazy and model.windowed_cache()) or make_prompt_cache(model)


def _settle(caches: Sequence[Any]) -> None:
    """Until it is evaluated, a part of an array keeps the whole alive."""
    mx.eval([cache.state for cache in caches])


class CacheSequence:
    carried: Any = None

    def __init__(self, model: Any) -> None:
        self._model, self._caches = model, _fresh_caches(model)
        self.length, self.marks = 0, dict[int, dict[int, Any]]()
        self.batch: _Batch | None = None  # which then has its caches

    @property
    def caches(self) -> list[Any]:
        """Its own, or while it is in a batch a copy."""
        if self.batch is None:
            return self._caches
        return [cache.extract(self.batch.members.index(self)) for cache in self.batch.caches]

    def hold(self, caches: list[Any], batch: "_Batch | None" = None) -> None:
        self._caches, self.batch = caches, batch

    def rest(self) -> None:
        if self.batch:
            self.batch.dissolve()

    def mark(self) -> None:
        overwritten = {index: cache for index, cache in enumerate(self.caches) if type(cache) is not KVCache}
        self.marks[self.length] = copy.deepcopy(overwritten)

    def keep_marks(self, lengths: Collection[int]) -> None:
        self.marks = {at: mark for at, mark in self.marks.items() if at in lengths}

    def nearest(self, length: int) -> int:
        caches = self.batch.caches if self.batch else self._caches
        if length == self.length or all(cache.is_trimmable() and self._is_in_order(cache) for cache in caches):
            return length
        return max((at for at in self.marks if at <= length), default=0)

    def _is_in_order(self, cache: Any) -> bool:
        return self.length < getattr(cache, "max_size", self.length + 1)

    def go_back_to(self, length: int) -> None:
        self.rest()
        if not length:
            self._caches = _fresh_caches(self._model)
        elif length < self.length:
            marked = copy.deepcopy(self.marks.get(length, {}))
            for index, cache in enumerate(self._caches):
                if index in marked:
                    self._caches[index] = marked[index]
                else:
                    cache.trim(self.length - length)
        self.length, self.marks = length, {at: mark for at, mark in self.marks.items() if at <= length}

    def saved(self, length: int, room: int) -> "CacheSequence":
        twin = copy.copy(self)
        twin.hold(copy.deepcopy(self.caches))
        twin.go_back_to(length)
        for cache in twin.caches:
            if type(cache) is KVCache and length:
                cache.keys, cache.values = map(mx.contiguous, cache.keys_and_values())
        return twin

    def make_room(self, room: int, prompt_length: int) -> None: ...


class _Batch:
    def __init__(self, members: list[CacheSequence]) -> None:
        for member in members:
            member.rest()
        self.members = members
        self.caches = [own[0].merge(own) for own in zip(*(member.caches for member in members), strict=True)]
        for member in members:
            member.hold([], self)

    def dissolve(self) -> None:
        for member in self.members:
            member.hold(member.caches)
        self.caches = []
        _settle([cache for member in self.members for cache in member.caches])


class CacheStepper(Stepper[CacheSequence]):
    chunk = 512

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._model, self.is_lazy = model, model.runner.is_lazy
        # One token's graph gives the caches' shapes, and is never evaluated.
        self._call(mx.zeros((1, 1), mx.uint32), caches := _fresh_caches(model), mx.zeros((1, self.carried_width)))
        self._token_bytes, self._recurrent_bytes, self._windows = 0, 0, list[tuple[int, int]]()
        for cache in (cache for cache in caches if not cache.empty()):
            if type(cache) is KVCache:
                self._token_bytes += cache.nbytes // cache.keys.shape[2]
            elif type(cache) is RotatingKVCache:
                self._windows.append((cache.max_size, cache.nbytes // cache.keys.shape[2]))
            else:
                self._recurrent_bytes += cache.nbytes
        self.rewinds_drafts = not self.mark_bytes(1)

    def _call(self, ids: mx.array, caches: list[Any], carried: Any) -> Logits:
        if self.carried_width:
            self._model.runner.carry(self._model, mx.array(carried)[None])
        return self._model.runner.call(self._model, ids, caches, None, is_trusted=True)

    def new_sequence(self) -> CacheSequence:
        return CacheSequence(self._model)

    def sequence_bytes(self, room: int) -> int:
        return self._token_bytes * round_up(room, KVCache.step) + self.mark_bytes(room)

    def mark_bytes(self, length: int) -> int:
        rows = round_up(length, KVCache.step)
        return self._recurrent_bytes + sum(min(rows, window + self.chunk) * size for window, size in self._windows)

    def read(self, pieces: Sequence[tuple[CacheSequence, Sequence[int]]], output: Output | None = None) -> list[Any]:
        results = []
        for sequence, ids in pieces:
            sequence.rest()
            logits = self._call(mx.array([ids], mx.uint32), sequence.caches, sequence.carried)
            sequence.length += len(ids)
            if output:
                results.append(self._result(logits[:, :, :] if output == "logits" else logits.rows)[0])
            _settle(sequence.caches)
            mx.clear_cache()
        return results

    def advance(
        self, pieces: Sequence[tuple[CacheSequence, Any, int]], spare_bytes: int = 0, hidden: Any = None
    ) -> list[Any]:
        given, results, states = (
            {sequence: (mx.array(ids, mx.uint32), wanted) for sequence, ids, wanted in pieces},
            {},
            {},
        )
        single = [sequence for sequence, (ids, _) in given.items() if len(ids) == 1 and not self.carried_width]
        for members in (*self._groups(single, spare_bytes), *([each] for each in given if each not in single)):
            (ids, wanted), first = given[members[0]], members[0]
            if len(members) == 1:
                first.rest()
                ids, caches = ids[None], first.caches
            else:
                batch = first.batch if first.batch and first.batch.members == members else _Batch(members)
                ids, caches = mx.stack([given[member][0] for member in members]), batch.caches
            output = self._call(ids, caches, first.carried)
            logits = self._result(output[:, slice(-wanted, None) if wanted < ids.shape[1] else slice(None), :])
            if self.is_lazy:
                mx.async_eval(logits)
            for index, member in enumerate(members):
                member.length += ids.shape[1]
                results[member], states[member] = logits[index], hidden is None or self._result(output.rows[index])
        if hidden is not None:
            hidden += (states[sequence] for sequence in given)
        return [results[sequence] for sequence in given]

    def output(self, alone: bool = False) -> Callable[[Any], Any]:
        model = self._model
        if alone:
            model[model.description.trunk].layers.clear()
        dtype = model.description.dtype if self.is_lazy else mx.float32
        return lambda hidden: model.head(mx.array(hidden, dtype)[None])[0].astype(mx.float32)

    def _result(self, values: mx.array) -> Any:
        return values.astype(mx.float32) if self.is_lazy else np.array(values.astype(mx.float32))

    def _groups(self, sequences: list[CacheSequence], spare_bytes: int) -> Iterator[list[CacheSequence]]:
        """The longest first. Making a batch copies its caches, so the whole of it must fit in what is spare."""
        group: list[CacheSequence] = []
        widest = alone = 0
        for sequence in sorted(sequences, key=lambda sequence: -sequence.length):
            own, padded = self.sequence_bytes(sequence.length + 1), widest * (len(group) + 1)
            if group and not (sequence.length and padded <= min(MOST_PADDED * (alone + own), spare_bytes)):
                yield group
                spare_bytes -= widest * len(group) - alone
                group, alone = [], 0
            widest, alone = widest if group else own, alone + own
            group.append(sequence)
        yield from [group] * bool(group)
