"""The models that are already on this machine. They are found by their names alone, and their folders are only read."""

import collections
import contextlib
import enum
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from ..support.storage import user_caches
from . import hub_cache, ollama_store
from .companions import Role, certain_role
from .shards import shard_names, without_suffixes

MOST_FOLDER_DEPTH = 3  # LM Studio has a folder for the publisher, for the repository and perhaps for the quantization.


class Origin(enum.StrEnum):
    """Whose folder a model is in."""

    HUGGING_FACE = "huggingface"
    LLAMA_CPP = "llama.cpp"
    LM_STUDIO = "lmstudio"
    OLLAMA = "ollama"
    FOLDER = "folder"  # one that the user named


class LocalModel(NamedTuple):
    """A model's file, or the first of its shards."""

    name: str
    path: Path
    origin: Origin


def local_models() -> list[LocalModel]:
    """The models in Hugging Face's cache and in llama.cpp's, LM Studio's and Ollama's folders. No two share a name."""
    llama_cache = Path(os.environ.get("LLAMA_CACHE") or user_caches() / "llama.cpp").expanduser()
    found = [
        *_in_hub_cache(hub_cache.cache_folder(), Origin.HUGGING_FACE),
        *_in_hub_cache(llama_cache, Origin.LLAMA_CPP),
        *_in_folder(llama_cache, Origin.LLAMA_CPP, depth=0),  # Older versions put their downloads side by side.
        *(model for folder in _lm_studio_folders() for model in _in_lm_studio(folder)),
        *(model for store in ollama_store.store_folders() for model in _in_ollama(store)),
    ]
    return with_distinct_names(found)


def models_in(folder: Path) -> list[LocalModel]:
    """The models in a folder and in those inside it. No two share a name."""
    return with_distinct_names([*_in_folder(folder, Origin.FOLDER), *_in_ollama(folder)])


def gguf_files(folder: Path, depth: int = MOST_FOLDER_DEPTH) -> list[str]:
    """The GGUF files down to this depth, relative to the folder. Hidden files and broken links are left out."""
    names = []
    for parent, inner_folders, files in os.walk(folder, followlinks=True):  # It passes over what can't be read.
        inside = Path(parent).relative_to(folder)
        inner_folders[:] = [name for name in inner_folders if len(inside.parts) < depth and not name.startswith(".")]
        for file in files:
            is_gguf = file.lower().endswith(".gguf") and not file.startswith(".")
            if is_gguf and os.path.isfile(Path(parent, file)):  # noqa: PTH113 (`is_file` raises if it may not look.)
                names.append((inside / file).as_posix())
    return sorted(names)


def _model_files(folder: Path, depth: int = MOST_FOLDER_DEPTH) -> list[str]:
    """One file for each model. A model that lacks its first shard is listed too, so that the user learns of it."""
    by_first_shard: dict[str, str] = {}
    for name in gguf_files(folder, depth):
        if certain_role(name) is Role.MODEL:
            by_first_shard.setdefault(shard_names(name)[0], name)
    return list(by_first_shard.values())


def _in_folder(folder: Path, origin: Origin, depth: int = MOST_FOLDER_DEPTH) -> Iterator[LocalModel]:
    for file in _model_files(folder, depth):
        yield LocalModel(without_suffixes(PurePath(file).name), folder / file, origin)


def _in_hub_cache(cache: Path, origin: Origin) -> Iterator[LocalModel]:
    for repo in hub_cache.repos_in(cache):
        paths: dict[str, Path] = {}
        for snapshot in hub_cache.snapshots_of(repo, cache):
            for file in _model_files(snapshot):
                paths.setdefault(file, snapshot / file)
        for file, path in paths.items():
            yield LocalModel(_published_name(f"{repo}/{file}"), path, origin)


def _in_lm_studio(folder: Path) -> Iterator[LocalModel]:
    for file in _model_files(folder):
        yield LocalModel(_published_name(file), folder / file, Origin.LM_STUDIO)


def _in_ollama(store: Path) -> Iterator[LocalModel]:
    for manifest in ollama_store.manifests_in(store):
        if blob := manifest.blobs.get(ollama_store.MODEL_LAYER):  # A model in the cloud or in MLX's format has none.
            yield LocalModel(manifest.name, blob, Origin.OLLAMA)


def _lm_studio_folders() -> list[Path]:
    """Its users may move its home, and apart from that its models."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with contextlib.suppress(OSError, UnicodeError):
        homes.insert(0, Path((Path.home() / ".lmstudio-home-pointer").read_text().strip()))
    folders = []
    for home in filter(Path.is_absolute, homes):
        with contextlib.suppress(OSError, msgspec.DecodeError, LookupError, TypeError):
            folders.append(Path(msgspec.json.decode((home / "settings.json").read_bytes())["downloadsFolder"]))
        folders.append(home / "models")
    return list(filter(Path.is_absolute, folders))


def _published_name(path: str) -> str:
    """From `owner/repo/file.gguf` to `owner/file`. The repository stays if the file's name doesn't say which it is."""
    *folders, file = path.split("/")
    stem = without_suffixes(file)
    if len(folders) < 2:
        return "/".join([*folders, stem])
    owner, repo = folders[:2]
    first_word = re.split(r"[-_.]", repo)[0]
    return f"{owner}/{stem}" if first_word.lower() in stem.lower() else f"{owner}/{repo}/{stem}"


def with_distinct_names(models: Iterable[LocalModel]) -> list[LocalModel]:
    """A file that is reached twice under one name is listed once. Of different files, the later ones get a number."""
    files: dict[str, list[str]] = collections.defaultdict(list)
    distinct = []
    for model in models:
        namesakes = files[model.name.lower()]
        real_path = os.path.realpath(model.path)
        if real_path not in namesakes:
            namesakes.append(real_path)
            distinct.append(model if len(namesakes) == 1 else model._replace(name=f"{model.name}@{len(namesakes)}"))
    return sorted(distinct, key=lambda model: model.name.lower())
