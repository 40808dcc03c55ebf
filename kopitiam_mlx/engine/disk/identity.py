"""All that a saved cache's contents depend on, besides its tokens. A file is used only where this is the same."""

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

import xxhash

from ...files.datafile import DataFile
from ...files.header import LazyArray
from ...models.interface import Model
from ...runner.layout import CacheLayout
from ...support.storage import Remembered

_READ_BYTES = 16 << 20
_PARTS_THAT_SHAPE_A_CACHE = ("backends", "engine/disk", "engine/images", "graph", "models", "runner", "vision")


def identity_of(model: Model, layout: CacheLayout) -> str:
    """The identity of this model's caches: its weights, their layout, and the code that computes them."""
    file = model.description.file
    shards = dict.fromkeys(tensor.file for tensor in file.tensors.values())
    # The shard that has the metadata may have no tensors.
    settings = {key: value for key, value in file.metadata.items() if not isinstance(value, LazyArray)}
    weights = [*map(_digest_of, shards), settings]
    return repr((weights, model.runtime.backend.name, model.description.dtype, layout, _code_digest()))


def _digest_of(file: DataFile) -> str:
    """Every byte counts, since two fine-tunes can differ in few. So a file is read once, and its digest remembered."""
    with file.open() as stream:
        status = os.fstat(stream.fileno())
        remembered = Remembered("weights", repr((status.st_dev, status.st_ino)))
        version = repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        if known := remembered.read().get(version):
            return str(known)
        digest = xxhash.xxh3_128()
        while data := stream.read(_READ_BYTES):
            digest.update(data)
    remembered.add(version, digest.hexdigest())
    return digest.hexdigest()


@functools.cache
def _code_digest() -> str:
    """After an upgrade that could change a cache's format or its numbers, the old files are left to be evicted."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256(importlib.metadata.version("mlx-lm").encode())
    for part in _PARTS_THAT_SHAPE_A_CACHE:
        for path in sorted((package / part).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
