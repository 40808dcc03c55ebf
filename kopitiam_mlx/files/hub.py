"""Models named `hf:owner/repo/file.gguf` or `hf:owner/repo:Q4_K_M`."""

import re

from ..errors import InputError, ModelFileError, require_extra
from .shards import shard_names

_NAME = re.compile(r"hf:(?P<repo>[^/:]+/[^/:]+)(?:/(?P<file>.+)|:(?P<quant>[\w.-]+))")


def fetch(name: str) -> str:
    """Download the model and its shards into the Hugging Face cache, and return the path of one of its files."""
    match = _NAME.fullmatch(name)
    if not match:
        raise InputError(f"{name}: write hf:owner/repo/file.gguf or hf:owner/repo:Q4_K_M")
    require_extra("huggingface_hub", "hub", "fetching a model")
    from huggingface_hub import hf_hub_download

    repo = match["repo"]
    try:
        file = match["file"] or _file_for(name, match["quant"], _repo_files(repo))
        paths = [hf_hub_download(repo, shard) for shard in shard_names(file)]
        return paths[0]
    except ModelFileError:
        raise
    except Exception as error:  # The client lets through the errors of whichever HTTP library it uses.
        raise ModelFileError(f"{name} can't be fetched: {' '.join(str(error).split())}") from error


def _repo_files(repo: str) -> list[str]:
    """The repository's files, or the ones already in the cache when it can't be reached."""
    from huggingface_hub import list_repo_files, scan_cache_dir

    try:
        return list_repo_files(repo)
    except Exception as error:
        try:
            cached = next(entry for entry in scan_cache_dir().repos if entry.repo_id == repo).refs["main"]
        except Exception:
            raise error from None
        return [file.file_path.relative_to(cached.snapshot_path).as_posix() for file in cached.files]


def _file_for(name: str, quant: str, files: list[str]) -> str:
    models = sorted({shard_names(file)[0] for file in files if file.lower().endswith(".gguf")})
    ending = re.compile(rf"(?:^|[-._/]){re.escape(quant)}(?:-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    matches = [file for file in models if ending.search(file) and "mmproj" not in file.lower()]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ModelFileError(f"{name} could be any of {', '.join(matches)}; name the file")
    raise ModelFileError(f"{name}: no such file; the repository's GGUF files are: {', '.join(models) or 'none'}")
