"""Downloading one file into Hugging Face's cache so that a later run can resume it. The client's own start over."""

import fcntl
import hashlib
import re
import shutil
from pathlib import Path

from ..errors import ModelFileError
from ..support.text import announce, byte_size
from . import hub_cache

_SHA256 = re.compile(r"[0-9a-f]{64}")


def download(repo: str, file: str) -> str:
    """Make sure that the cache has the latest version of a repository's file, and return its path there."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    cache = hub_cache.cache_folder()
    url = hf_hub_url(repo, file)
    remote = get_hf_file_metadata(url)
    # A large file's tag is the digest of its content, and also the name of its blob. Plain HTTP serves up to 50 GB.
    if remote.etag and _SHA256.fullmatch(remote.etag) and 0 < (remote.size or 0) <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        blob = hub_cache.repo_folder(repo, cache) / "blobs" / remote.etag
        if not blob.exists():
            _download_blob(url, file, blob, remote.size or 0)
    return hf_hub_download(repo, file, cache_dir=cache)  # With the blob in place, this only makes the links.


def _download_blob(url: str, name: str, blob: Path, size: int) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    blob.parent.mkdir(parents=True, exist_ok=True)
    partial = blob.with_name(f"{blob.name}.kopitiam.incomplete")  # The client's own clean-up knows this ending.
    with partial.open("a+b") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)  # Another process may be downloading the same file.
        if blob.exists():
            partial.unlink(missing_ok=True)
            return
        held = stream.seek(0, 2)
        free = shutil.disk_usage(blob.parent).free
        if size - held > free:
            raise ModelFileError(
                f"{name} needs {byte_size(size - held)} in {blob.parents[2]}, which has {byte_size(free)}"
            )
        if held:
            announce(f"resuming {name} after {byte_size(held)}")
        if held < size:
            http_get(
                url, stream, resume_size=held, headers=build_hf_headers(), expected_size=size, displayed_filename=name
            )
        stream.seek(0)
        if hashlib.file_digest(stream, "sha256").hexdigest() != blob.name:
            partial.unlink()
            raise ModelFileError(f"{name} was damaged on its way here, and has been removed; fetch it again")
        partial.rename(blob)
