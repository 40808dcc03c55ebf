"""Which files hold a sequence's cache, for one model.

The keys and values of full attention are saved in *chunks* of consecutive tokens. A chunk is named by a hash of all the
tokens up to and including its first. So the chunks form a tree: a sequence follows one for as long as their tokens
agree, and then looks for a chunk that starts where they parted. A new turn adds chunks only for its own tokens.

Windows and recurrent states are saved whole, as *checkpoints*, each named by its length and a hash of its tokens.
"""

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...runner.cache import SequenceCache
from ..images.prompt import outside_images
from ..prefix_cache import shared_length
from .folder import CacheFile, CacheFolder

CHUNK_TOKENS = 256  # A chunk is read into memory whole, so this bounds what that takes.
LEAST_GAIN = 32  # tokens. Fewer are prefilled about as soon as a chunk is read.
_MOST_ATTEMPTS = 3  # Each attempt that fails has dropped one damaged file.


class Snapshot(NamedTuple):
    """A cache's memory, not copied, for another thread to save. The cache mustn't change until that is done."""

    tokens: np.ndarray
    full_kv: list[np.ndarray]  # each `[heads, tokens, bytes]`
    checkpoints: dict[int, list[np.ndarray]]  # by length

    @classmethod
    def of(cls, cache: SequenceCache, tokens: np.ndarray) -> "Snapshot":
        """The snapshot of a cache that holds the first of these tokens."""
        checkpoints = {length: cache.export_checkpoint(length) for length in cache.checkpoints}
        return cls(tokens[: cache.length], cache.export_full_kv(), checkpoints)


class _Link(NamedTuple):
    """A saved chunk, and the range of a sequence's tokens that it serves."""

    name: str
    start: int
    stop: int


class _FileNames:
    """The names of the files along one sequence. Asking for them in order hashes each token only once."""

    def __init__(self, identity: bytes, tokens: np.ndarray) -> None:
        self._empty_hash = hashlib.blake2b(hashlib.blake2b(identity).digest(), digest_size=20)
        self._tokens = tokens.astype("<i8")
        self._hash = self._empty_hash.copy()
        self._hashed = 0

    def chunk(self, start: int) -> str:
        return f"chunk-{self._hash_of_first(start + 1)}"

    def checkpoint(self, length: int) -> str:
        return f"{length}-{self._hash_of_first(length)}"

    def _hash_of_first(self, count: int) -> str:
        if count < self._hashed:
            self._hash = self._empty_hash.copy()
            self._hashed = 0
        self._hash.update(self._tokens[self._hashed : count].data)
        self._hashed = count
        return self._hash.hexdigest()


class PrefixStore:
    """The files of one `identity`, which stands for all but the tokens that a cache's contents depend on."""

    def __init__(self, folder: CacheFolder, identity: bytes) -> None:
        self._folder = folder
        self._identity = identity

    def restore(self, cache: SequenceCache, tokens: np.ndarray) -> None:
        """Extend a cache, which holds the first of these tokens, as far along them as the files reach."""
        for _ in range(_MOST_ATTEMPTS):
            if len(tokens) < cache.length + LEAST_GAIN:
                return
            chain = self._chain(tokens)
            length = outside_images(tokens, chain[-1].stop if chain else 0)
            if cache.layout.needs_checkpoints:
                length = self._last_checkpoint(tokens[:length])
            if length < cache.length + LEAST_GAIN or self._load(cache, tokens[:length], chain):
                return

    def save(self, snapshot: Snapshot) -> None:
        """Write what the folder lacks of this sequence. If it can't all fit, its start is kept."""
        chain = self._chain(snapshot.tokens)
        names = [link.name for link in chain]
        space = self._folder.limit - self._folder.mark_used(names)
        new_files = []
        for file in self._missing_files(snapshot, saved_length=chain[-1].stop if chain else 0):
            if file.nbytes > space:
                break
            space -= file.nbytes
            new_files.append(file)
        if not new_files:
            return
        self._folder.make_room(sum(file.nbytes for file in new_files))
        try:
            for file in new_files:
                self._folder.write(file)
        finally:
            # A chunk is useless without those before it, so a sequence's end must be the first part to be evicted.
            self._folder.mark_used([*names, *(file.name for file in new_files)])
        self._folder.make_room(0)  # Another process may have been filling the same room.

    def _chain(self, tokens: np.ndarray) -> list[_Link]:
        """The saved chunks that hold the start of these tokens."""
        names = _FileNames(self._identity, tokens)
        chain: list[_Link] = []
        start = 0
        while start < len(tokens):
            name = names.chunk(start)
            shared = shared_length(np.array(self._folder.tokens_in(name), np.int64), tokens[start:])
            if not shared:
                break
            chain.append(_Link(name, start, start + shared))
            start += shared
        return chain

    def _last_checkpoint(self, tokens: np.ndarray) -> int:
        """The greatest length along these tokens that has a saved checkpoint, or zero."""
        names = _FileNames(self._identity, tokens)
        existing = set(self._folder.names())
        name_starts = (name.partition("-")[0] for name in existing)
        lengths = sorted({int(start) for start in name_starts if start.isdecimal() and int(start) <= len(tokens)})
        return max((length for length in lengths if names.checkpoint(length) in existing), default=0)

    def _load(self, cache: SequenceCache, tokens: np.ndarray, chain: list[_Link]) -> bool:
        """Returns whether every file was sound. Until then, nothing that the cache reads has changed."""
        for link in chain:
            start = max(link.start, cache.length)
            stop = min(link.stop, len(tokens))
            if start < stop:
                chunk = self._folder.read(link.name)
                wanted = tokens[link.start : stop].tolist()
                if not chunk or chunk.tokens[: len(wanted)] != wanted:  # Another process may have replaced it.
                    return False
                cache.import_full_kv(start, [rows[:, start - link.start : stop - link.start] for rows in chunk.arrays])
        names = [link.name for link in chain]
        if not cache.layout.needs_checkpoints:
            cache.resume_at(len(tokens))
        elif checkpoint := self._folder.read(_FileNames(self._identity, tokens).checkpoint(len(tokens))):
            cache.resume_at(len(tokens), checkpoint.arrays)
            names.append(checkpoint.name)
        else:
            return False
        self._folder.mark_used(names)
        return True

    def _missing_files(self, snapshot: Snapshot, saved_length: int) -> Iterator[CacheFile]:
        """The chunks in order, each followed by any checkpoints that it makes usable."""
        tokens = snapshot.tokens
        names = _FileNames(self._identity, tokens)
        existing = set(self._folder.names()) if snapshot.checkpoints else set()
        pending = sorted(snapshot.checkpoints)
        stop = saved_length
        while True:
            while pending and pending[0] <= stop:
                length = pending.pop(0)
                name = names.checkpoint(length)
                if name not in existing:
                    yield CacheFile(name, [], snapshot.checkpoints[length])
            if stop == len(tokens):
                return
            start = stop
            stop = min(start + CHUNK_TOKENS, len(tokens))
            rows = [buffer[:, start:stop] for buffer in snapshot.full_kv]
            yield CacheFile(names.chunk(start), tokens[start:stop].tolist(), rows)
