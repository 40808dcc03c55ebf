"""Models named `hf:owner/repo/file.gguf`, `hf:owner/repo:Q4_K_M` or `hf:owner/repo`."""

import re
import sys

from ..errors import InputError, ModelFileError, require_extra
from ..support.text import printable
from .shards import shard_names

_NAME = re.compile(r"hf:(?P<repo>[^/:]+/[^/:]+)(?:/(?P<file>.+)|:(?P<quant>[\w.-]+))?")
_COMPANION = re.compile(r"(?i:mmproj|imatrix)[^/]*$|(?:mtp|eagle3|dflash)-[^/]*$")
_USUAL_QUANTS = ("Q4_K_M", "Q8_0")


def fetch(name: str) -> str:
    """Download the model and its shards into the Hugging Face cache, and return the path of one of its files."""
    match = _NAME.fullmatch(name)
    if not match:
        raise InputError(f"{name}: write hf:owner/repo/file.gguf, hf:owner/repo:Q4_K_M or hf:owner/repo")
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


def _file_for(name: str, quant: str | None, files: list[str]) -> str:
    """As llama.cpp's `-hf` chooses, except that a name which ends in the quantization beats one which only has it."""
    firsts = sorted({shard_names(file)[0] for file in files if file.lower().endswith(".gguf")})
    models = [file for file in firsts if not _COMPANION.search(file) and set(shard_names(file)) <= set(files)]
    patterns = [
        pattern.replace("QUANT", re.escape(wanted))
        for wanted in ([quant] if quant else _USUAL_QUANTS)
        for pattern in (r"(^|[-._/])QUANT(-\d{5}-of-\d{5})?\.gguf$", "(^|[-./])QUANT[-.]")
    ]
    for pattern in patterns if quant else [*patterns, ""]:
        if matches := [file for file in models if re.search(pattern, file, re.IGNORECASE)]:
            if len(matches) > 1 or not quant:
                print(printable(f"kopitiam-mlx: {name} is taken to mean {matches[0]}"), file=sys.stderr)
            return matches[0]
    raise ModelFileError(f"{name}: no such model; the repository's GGUF files are: {', '.join(firsts) or 'none'}")
