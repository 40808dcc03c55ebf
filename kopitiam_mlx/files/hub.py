"""Models named `hf:owner/repo/file.gguf`, `hf:owner/repo:Q4_K_M` or `hf:owner/repo`."""

import contextlib
import re
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, ModelFileError, UnsupportedError, require_extra
from ..support.text import announce, byte_size
from . import hub_cache
from .companions import Role, among, certain_role, likely_role
from .downloading import download
from .library import gguf_files
from .shards import shard_names, without_suffixes

PATIENCE_SECONDS = 2.0  # for the Hub's list of files, when the cache has one that would do
_NAME = re.compile(r"hf:(?P<repo>[^/:]+/[^/:]+)(?:/(?P<file>.+)|:(?P<quant>[\w.-]+))?")
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # in order of preference, for a name that gives no quantization
_DRAFTERS_THAT_DONT_RUN = re.compile(r"eagle3|dspark", re.IGNORECASE)


class _HubName(NamedTuple):
    text: str
    repo: str
    file: str | None
    quant: str | None

    @classmethod
    def parse(cls, text: str) -> "_HubName":
        match = _NAME.fullmatch(text)
        if not match:
            raise InputError(f"{text}: write hf:owner/repo/file.gguf, hf:owner/repo:Q4_K_M or hf:owner/repo")
        return cls(text, match["repo"], match["file"], match["quant"])

    def matches(self, files: Collection[str], role: Role) -> list[str]:
        """The first shard of each whole model that it may mean, as llama.cpp's `-hf` chooses. The best comes first."""
        complete = [file for file in _first_shards(files) if set(shard_names(file)) <= set(files)]
        if self.file:
            return [file for file in complete if self.file in shard_names(file)]
        models = _files_with_role(complete, role)
        return _files_with_quant(models, self.quant) if self.quant else _usual_files(models)

    def surely_means(self, file: str, role: Role) -> bool:
        """Whether a file that it matches would be a good match among any others too."""
        has_quant = without_suffixes(file).upper().endswith((self.quant or _USUAL_QUANTS[0]).upper())
        return bool(self.file) or (has_quant and likely_role(file) is role)

    def choose(self, matches: list[str]) -> str:
        """The best match. The user is told if that is a guess."""
        if len(matches) > 1 or not (self.quant or self.file):
            announce(f"{self.text} is taken to mean {matches[0]}")
        return matches[0]


def fetch(text: str, role: Role = Role.MODEL, with_projector: bool = False) -> str:
    """The path of a file in Hugging Face's cache. Only one that isn't there is downloaded, with its shards.

    For a name that gives no file, `role` says which of the repository's files to choose among. If a model is
    downloaded, `with_projector` brings the repository's mmproj file too.
    """
    name = _HubName.parse(text)
    held = _cached_files(name.repo)
    held_matches = name.matches(held, role)
    if held_matches and name.surely_means(held_matches[0], role):
        return str(held[name.choose(held_matches)])
    try:
        with _asking_the_hub(name):
            file = _remote_file(name, role, PATIENCE_SECONDS if held_matches else None)
    except (ModelFileError, UnsupportedError):
        if not held_matches:
            raise
        file = name.choose(held_matches)
    if file in held:
        return str(held[file])
    with _asking_the_hub(name):
        if with_projector:  # It comes first, so that it isn't lost if the long download has to be resumed.
            _fetch_projector(name.repo, file)
        return _download_shards(name.repo, file)


def cached(text: str, role: Role) -> str | None:
    """The path of the best match in the cache, if there is one. The Hub isn't asked."""
    name = _HubName.parse(text)
    held = _cached_files(name.repo)
    matches = name.matches(held, role)
    return str(held[name.choose(matches)]) if matches else None


def pull(text: str, companions: Collection[Role]) -> str:
    """Download the latest version of a model and of its companions with these roles, and return the model's path."""
    name = _HubName.parse(text)
    with _asking_the_hub(name):
        file = _remote_file(name, Role.MODEL)
        path = _download_shards(name.repo, file)
        for role in companions:
            _fetch_companion(name.repo, file, role)
        return path


def _cached_files(repo: str) -> dict[str, Path]:
    """The GGUF files of any of a repository's commits. A model's shards all come from one commit."""
    held: dict[str, Path] = {}
    for snapshot in hub_cache.snapshots_of(repo, hub_cache.cache_folder()):
        files = set(gguf_files(snapshot))
        for file in files - held.keys():
            if set(shard_names(file)) <= files:
                held[file] = snapshot / file
    return held


@contextlib.contextmanager
def _asking_the_hub(name: _HubName) -> Iterator[None]:
    require_extra("huggingface_hub", "hub", "fetching a model")
    try:
        yield
    except ModelFileError:
        raise
    except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
        raise ModelFileError(f"{name.text} can't be fetched: {' '.join(str(error).split())}") from error


def _remote_file(name: _HubName, role: Role, timeout: float | None = None) -> str:
    if name.file:
        return name.file
    files = _repo_files(name.repo, timeout)
    matches = name.matches(files, role)
    if not matches:
        found = ", ".join(_first_shards(files)) or "none"
        raise ModelFileError(f"{name.text}: no such model; the repository's GGUF files are: {found}")
    return name.choose(matches)


def _repo_files(repo: str, timeout: float | None = None) -> list[str]:
    """The client has no timeout for this call, so it runs in a thread that can be left behind."""
    from huggingface_hub import list_repo_files

    files: Future[list[str]] = Future()

    def ask() -> None:
        try:
            files.set_result(list_repo_files(repo))
        except Exception as error:
            files.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return files.result(timeout)


def _download_shards(repo: str, file: str) -> str:
    paths = [download(repo, shard) for shard in shard_names(file)]
    return paths[0]


def _fetch_projector(repo: str, model: str) -> None:
    """Without its projector a model still runs on text, so a failure is only mentioned."""
    try:
        _fetch_companion(repo, model, Role.PROJECTOR)
    except Exception as error:
        announce(f"no mmproj file was fetched from {repo}: {' '.join(str(error).split())}")


def _fetch_companion(repo: str, model: str, role: Role) -> None:
    """A name that merely might be a drafter's isn't enough here, since it could be that of another whole model."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    files = _repo_files(repo)
    if model not in files:
        return
    for file in among(files, model, role):
        is_like_the_model = likely_role(model) is role and certain_role(file) is not role
        if likely_role(file) is role and not is_like_the_model and not _DRAFTERS_THAT_DONT_RUN.search(file):
            size = byte_size(get_hf_file_metadata(hf_hub_url(repo, file)).size or 0)
            purpose = "to see images; --no-mmproj" if role is Role.PROJECTOR else "to draft tokens; --no-draft"
            announce(f"fetching {file} ({size}) too, for the model {purpose} leaves it out")
            _download_shards(repo, file)
            return


def _first_shards(files: Collection[str]) -> list[str]:
    return sorted({shard_names(file)[0] for file in files if file.lower().endswith(".gguf")})


def _files_with_role(files: list[str], role: Role) -> list[str]:
    """Where no name suggests the role, any file that may be a model will do. A draft model is an ordinary one."""
    likely = [file for file in files if likely_role(file) is role]
    return likely or [file for file in files if certain_role(file) is Role.MODEL]


def _files_with_quant(files: list[str], quant: str) -> list[str]:
    """Unlike llama.cpp, this prefers names that end in the quantization to those that only contain it."""
    quant = re.escape(quant)
    at_end = rf"(^|[-._/]){quant}(-\d{{5}}-of-\d{{5}})?\.gguf$"
    anywhere = rf"(^|[-./]){quant}[-.]"
    for pattern in (at_end, anywhere):
        if matches := [file for file in files if re.search(pattern, file, re.IGNORECASE)]:
            return matches
    return []


def _usual_files(files: list[str]) -> list[str]:
    """The files with the first usual quantization that any has, or else all of them."""
    for quant in _USUAL_QUANTS:
        if matches := _files_with_quant(files, quant):
            return matches
    return files
