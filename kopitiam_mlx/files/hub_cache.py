"""Reading Hugging Face's cache of downloads, which llama.cpp shares. This needs neither its client nor the network."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .globbing import readable_matches

_REPO_PREFIX = "models--"


def cache_folder() -> Path:
    """Where Hugging Face's client keeps its downloads."""
    if chosen := os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE"):
        return Path(chosen).expanduser()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HF_HOME") or caches / "huggingface").expanduser() / "hub"


def repo_folder(repo: str, cache: Path) -> Path:
    """The folder for the repository `owner/name`."""
    return cache / (_REPO_PREFIX + repo.replace("/", "--"))


def repos_in(cache: Path) -> Iterator[str]:
    """The repositories that a cache has a folder for."""
    for folder in readable_matches(cache, f"{_REPO_PREFIX}*"):
        yield folder.name.removeprefix(_REPO_PREFIX).replace("--", "/")


def snapshots_of(repo: str, cache: Path) -> list[Path]:
    """The folder of each commit that has files here. The main branch's comes first, and then the latest."""
    folder = repo_folder(repo, cache)
    main = None
    with contextlib.suppress(OSError, UnicodeError):
        main = (folder / "refs" / "main").read_text().strip()
    snapshots = readable_matches(folder, "snapshots/*/")
    return sorted(snapshots, key=lambda snapshot: (snapshot.name == main, snapshot.stat().st_mtime), reverse=True)
