"""Making sure that all the processes would compute the same model."""

import hashlib
import importlib.metadata
import zlib
from pathlib import Path

from ..errors import UnsupportedError
from ..files.header import LazyArray
from ..files.model import ModelFile
from .ring import Ring

SAMPLE_BYTES = 4096  # of each tensor. Reading all of a file would take longer than loading one's own share of it.


class DisagreementError(UnsupportedError):
    """The processes differ in something that matters. Every one of them raises this."""


def require_agreement(ring: Ring, file: ModelFile, settings: object) -> None:
    """Refuse to go on unless every process has the same software, the same file and equal settings."""
    facts = {
        "other versions of kopitiam-mlx, MLX or mlx-lm; install the same everywhere": _software(),
        f"another file as {file.name}; copy the same one to every machine": _fingerprint(file),
        "another backend, dtype, context or cache type; give --backend, and the same options everywhere": settings,
    }
    digests = ring.gathered([_digest(fact) for fact in facts.values()])
    for difference, by_process in zip(facts, digests.T, strict=True):
        for rank, digest in enumerate(by_process):
            if digest != by_process[0]:
                raise DisagreementError(f"beside process 0, process {rank} has {difference}")


def _digest(fact: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(fact).encode()).digest()[:7])


def _software() -> object:
    """Two checkouts may differ under one version number, so the source counts."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    libraries = [importlib.metadata.version(name) for name in ("mlx", "mlx-lm")]
    return libraries, [zlib.crc32(source.read_bytes()) for source in sources]


def _fingerprint(file: ModelFile) -> object:
    metadata = {key: value.count if isinstance(value, LazyArray) else value for key, value in file.metadata.items()}
    tensors = []
    for tensor in file.tensors.values():
        size = min(tensor.nbytes, SAMPLE_BYTES)
        middle = tensor.file.read(tensor.offset + (tensor.nbytes - size) // 2, size)
        tensors.append((tensor.name, tensor.type_id, tensor.shape, zlib.crc32(middle.data)))
    return metadata, tensors
