"""Models named `hf:owner/repo/file.gguf`, `hf:owner/repo:Q4_K_M` or `hf:owner/repo`."""

import re
import sys

from ..errors import InputError, ModelFileError, require_extra
from ..support.text import byte_size, printable
from .companions import Role, among, certain_role, likely_role
from .shards import shard_names

_NAME = re.compile(r"hf:(?P<repo>[^/:]+/[^/:]+)(?:/(?P<file>.+)|:(?P<quant>[\w.-]+))?")
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")  # in order of preference, for a name that gives no quantization


def fetch(name: str, role: Role = Role.MODEL, with_projector: bool = False) -> str:
    """Download a file and its shards into the Hugging Face cache, and return the path of one of them.

    For a name that gives no file, `role` says which of the repository's files to choose among. If a model is
    being downloaded for the first time, `with_projector` brings the repository's mmproj file too.
    """
    match = _NAME.fullmatch(name)
    if not match:
        raise InputError(f"{name}: write hf:owner/repo/file.gguf, hf:owner/repo:Q4_K_M or hf:owner/repo")
    require_extra("huggingface_hub", "hub", "fetching a model")
    from huggingface_hub import hf_hub_download

    repo = match["repo"]
    try:
        file = match["file"] or _file_for(name, match["quant"], _repo_files(repo), role)
        if with_projector:  # It comes first, so that it isn't lost if the long download has to be resumed.
            _fetch_projector(repo, file)
        paths = [hf_hub_download(repo, shard) for shard in shard_names(file)]
        return paths[0]
    except ModelFileError:
        raise
    except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
        raise ModelFileError(f"{name} can't be fetched: {' '.join(str(error).split())}") from error


def _fetch_projector(repo: str, model: str) -> None:
    """A model that has been downloaded already is left as it is. Without its projector, it still runs on text."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(try_to_load_from_cache(repo, shard_names(model)[0]), str):
        return
    try:
        files = _repo_files(repo)
        projectors = among(files, model, Role.PROJECTOR) if model in files else []
        if projectors and not isinstance(try_to_load_from_cache(repo, projectors[0]), str):
            size = byte_size(get_hf_file_metadata(hf_hub_url(repo, projectors[0])).size or 0)
            _say(f"fetching {projectors[0]} ({size}) too, so that the model can see images; --no-mmproj leaves it out")
            hf_hub_download(repo, projectors[0])
    except Exception as error:
        _say(f"no mmproj file was fetched from {repo}: {' '.join(str(error).split())}")


def _say(message: str) -> None:
    print(printable(f"kopitiam-mlx: {message}"), file=sys.stderr)


def _repo_files(repo: str) -> list[str]:
    """The repository's files, or the ones already in the cache when it can't be reached."""
    from huggingface_hub import list_repo_files, scan_cache_dir

    try:
        return list_repo_files(repo)
    except Exception as error:
        try:
            cached_repo = next(entry for entry in scan_cache_dir().repos if entry.repo_id == repo)
            cached = cached_repo.refs["main"]
        except Exception:
            raise error from None
        return [file.file_path.relative_to(cached.snapshot_path).as_posix() for file in cached.files]


def _file_for(name: str, quant: str | None, files: list[str], role: Role) -> str:
    """Choose among a repository's files as llama.cpp's `-hf` does, and tell the user if the choice is a guess."""
    first_shards = sorted({shard_names(file)[0] for file in files if file.lower().endswith(".gguf")})
    complete = [file for file in first_shards if set(shard_names(file)) <= set(files)]
    models = _files_with_role(complete, role)
    matches = _files_with_quant(models, quant) if quant else _usual_files(models)
    if not matches:
        found = ", ".join(first_shards) or "none"
        raise ModelFileError(f"{name}: no such model; the repository's GGUF files are: {found}")
    if len(matches) > 1 or not quant:
        _say(f"{name} is taken to mean {matches[0]}")
    return matches[0]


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
