"""The files that go with a model but aren't one, such as a vision projector or a drafter.

Everything here goes by names, so a folder of many models costs no reading. Only a header can confirm a match.
"""

import enum
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from . import ollama_store
from .shards import shard_names


class Role(enum.Enum):
    """What a GGUF file is for."""

    MODEL = enum.auto()
    PROJECTOR = enum.auto()
    DRAFTER = enum.auto()
    IMPORTANCE_MATRIX = enum.auto()


# These names are llama.cpp's conventions, which leave no doubt.
_CERTAIN = {
    Role.PROJECTOR: re.compile(r"mmproj", re.IGNORECASE),
    # A name that also has a quantization, such as Q4_K_M, is that of a model that was made with such a matrix.
    Role.IMPORTANCE_MATRIX: re.compile(r"^(?!.*Q\d_).*imatrix", re.IGNORECASE),
    Role.DRAFTER: re.compile(r"^(mtp|eagle3|dflash2?|dspark)-", re.IGNORECASE),
}
# Publishers also put a drafter's kind elsewhere in its name, or name its folder so. A whole model may have such a word.
_LIKELY_DRAFTER = re.compile(r"\b(eagle3|dflash2?|dspark|assistant)\b|(^|/)mtp/", re.IGNORECASE)
_POSSIBLE_DRAFTER = re.compile(r"\b(mtp|draft|drafter)\b", re.IGNORECASE)
_OLLAMA_LAYERS = {Role.PROJECTOR: ollama_store.PROJECTOR_LAYER, Role.DRAFTER: ollama_store.DRAFT_LAYER}


def certain_role(name: str) -> Role:
    """The role that a file's name states. Any name that states none is taken for a model's."""
    base_name = PurePath(name).name
    return next((role for role, pattern in _CERTAIN.items() if pattern.search(base_name)), Role.MODEL)


def likely_role(name: str) -> Role:
    """The role that a file's name, or that of its folder within a repository, suggests."""
    role = certain_role(name)
    if role is not Role.MODEL:
        return role
    if _LIKELY_DRAFTER.search(name.replace("_", "-")):
        return Role.DRAFTER
    return Role.IMPORTANCE_MATRIX if "imatrix" in PurePath(name).name.lower() else Role.MODEL


def among(names: Iterable[str], model: str, role: Role) -> list[str]:
    """The first shard of each file that may have this role for a model. Names most like the model's come first."""
    first_shards = {shard_names(name)[0] for name in names if name.lower().endswith(".gguf")}
    candidates = sorted(name for name in first_shards - {shard_names(model)[0]} if _may_have(role, name))
    return sorted(candidates, key=lambda name: -len(_words(name) & _words(model)))


def beside(model: Path, role: Role) -> list[Path]:
    """The files on disk that may have this role for the model at this path, in the order of `among`.

    They are in its folder or in one just inside that. In Hugging Face's cache, they are anywhere in its snapshot.
    In Ollama's folder a manifest names them.
    """
    if ollama_store.is_blob(model):
        return ollama_store.blobs_beside(model, _OLLAMA_LAYERS[role])
    snapshot = next((folder for folder in model.parents if _is_snapshot(folder)), None)
    root = snapshot or model.parent
    names = []
    for folder, inner_folders, files in os.walk(root):  # It passes over any folder that can't be read.
        inside = Path(folder).relative_to(root)
        names += [(inside / file).as_posix() for file in files]
        if not snapshot:  # A home folder may hold anything, so only a folder that is named for the role is entered.
            inner_folders[:] = [name for name in inner_folders if not inside.parts and _may_have(role, f"{name}/")]
    return [root / name for name in among(names, model.relative_to(root).as_posix(), role)]


def _is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def _may_have(role: Role, name: str) -> bool:
    found = likely_role(name)
    if role is Role.DRAFTER and found is Role.MODEL:
        return bool(_POSSIBLE_DRAFTER.search(name.replace("_", "-")))
    return found is role


def _words(name: str) -> set[str]:
    return set(re.split(r"[-/]", name.lower().removesuffix(".gguf")))
