"""Reading Ollama's folder, in which a manifest for each name lists the blobs that make up its model."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from .globbing import readable_matches

SERVICE_STORE = "/usr/share/ollama/.ollama/models"
MAX_MANIFEST_BYTES = 1 << 20
MODEL_LAYER = "application/vnd.ollama.image.model"
PROJECTOR_LAYER = "application/vnd.ollama.image.projector"
DRAFT_LAYER = "application/vnd.ollama.image.draft"
TEMPLATE_LAYER = "application/vnd.ollama.image.template"
CONFIG = "application/vnd.docker.container.image.v1+json"
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_RENDERER = re.compile(r'"renderer"\s*:\s*"[^"]')
_DEFAULT_HOST = "registry.ollama.ai/"
_DEFAULT_NAMESPACE = "library/"


class _ManifestLayer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _ManifestFile(msgspec.Struct):
    layers: list[_ManifestLayer]
    config: _ManifestLayer | None = None


class Manifest(NamedTuple):
    """One of Ollama's models."""

    name: str  # as `ollama list` shows it
    blobs: dict[str, Path]  # by their media type


def store_folders() -> list[Path]:
    """Where Ollama may keep its models: the user's choice, its default, and that of its service on Linux."""
    chosen = [folder] if (folder := os.environ.get("OLLAMA_MODELS")) else []
    return [Path(each).expanduser() for each in (*chosen, "~/.ollama/models", SERVICE_STORE)]


def manifests_in(store: Path) -> Iterator[Manifest]:
    """Its manifests. Any that can't be read are passed over, as Ollama does."""
    root = store / "manifests"
    for path in readable_matches(root, "*/*/*/*"):
        try:
            if not path.is_file() or path.stat().st_size > MAX_MANIFEST_BYTES:
                continue
            listed = msgspec.json.decode(path.read_bytes(), type=_ManifestFile)
        except (OSError, msgspec.DecodeError, RecursionError):
            continue
        blobs: dict[str, Path] = {}
        for layer in filter(None, [*listed.layers, listed.config]):
            if digest := _DIGEST.fullmatch(layer.digest):
                blobs.setdefault(layer.media_type, store / "blobs" / f"sha256-{digest[1]}")
        repository = path.parent.relative_to(root).as_posix()
        short_name = repository.removeprefix(_DEFAULT_HOST).removeprefix(_DEFAULT_NAMESPACE)
        yield Manifest(f"{short_name}:{path.name}", blobs)


def is_blob(path: Path) -> bool:
    """Whether a file lies where Ollama would put one."""
    return path.parent.name == "blobs" and bool(_DIGEST.fullmatch(path.name))


def blobs_beside(model: Path, media_type: str) -> list[Path]:
    """The blobs of this type that any manifest lists together with a model's blob."""
    manifests = manifests_in(model.parents[1])
    found = [manifest.blobs.get(media_type) for manifest in manifests if manifest.blobs.get(MODEL_LAYER) == model]
    return [blob for blob in dict.fromkeys(found) if blob and blob.is_file()]


def go_template_of(model: Path) -> str:
    """The template with which Ollama writes a model's prompts. It is empty if no manifest gives one."""
    return _text_beside(model, TEMPLATE_LAYER)


def has_renderer(model: Path) -> bool:
    """Whether Ollama writes a model's prompts with code of its own, in place of a template."""
    return bool(_RENDERER.search(_text_beside(model, CONFIG)))


def _text_beside(model: Path, media_type: str) -> str:
    if not is_blob(model):
        return ""
    for blob in blobs_beside(model, media_type):
        with contextlib.suppress(OSError), blob.open("rb") as stream:
            return stream.read(MAX_MANIFEST_BYTES).decode(errors="replace")
    return ""
