"""From whatever a user calls a model to the path of its file."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import ModelFileError
from ..support.text import announce
from . import hub, library
from .companions import Role
from .library import LocalModel

MOST_NAMES_SHOWN = 8
_PATH = re.compile(r"[./~].*|.*\.gguf|.*/|", re.IGNORECASE | re.DOTALL)
_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?")


class Whereabouts(NamedTuple):
    """Where a model is, and what to call it in messages."""

    name: str
    path: str


def locate(model: str | os.PathLike[str], role: Role = Role.MODEL, with_projector: bool = False) -> Whereabouts:
    """Find a path, a folder's only model, an `hf:` name, or a name from `list` or a part of one.

    Only an `hf:` name is ever downloaded. Whatever looks like a path never stands for a model from the list.
    """
    name = os.fspath(model)
    if name.startswith("hf:"):
        return Whereabouts(name, hub.fetch(name, role, with_projector))
    path = os.path.expanduser(name)  # noqa: PTH111  # `Path`'s methods raise for an unknown user or a long name.
    if os.path.isdir(path):  # noqa: PTH112
        file = _only_model_in(name, Path(path))
        return Whereabouts(file, file)
    if not isinstance(model, str) or os.path.lexists(path) or _PATH.fullmatch(name):
        return Whereabouts(name, name)
    return _listed_model(name, role)


def matching(name: str, models: Sequence[LocalModel]) -> list[LocalModel]:
    """The models that have this name, or else those that have it as a part of theirs. Case doesn't matter."""
    wanted = name.lower()
    exact = [model for model in models if model.name.lower() in (wanted, f"{wanted}:latest")]
    without_owner = [model for model in models if model.name.lower().endswith(f"/{wanted}")]
    partial = [model for model in models if wanted in model.name.lower()]
    by_file = {os.path.realpath(model.path): model for model in reversed(exact or without_owner or partial)}
    return list(reversed(by_file.values()))


def _listed_model(name: str, role: Role) -> Whereabouts:
    matches = matching(name, library.local_models())
    is_exact = len(matches) == 1 and matches[0].name.lower() == name.lower()
    is_repository = bool(_REPOSITORY.fullmatch(name))
    if is_repository and not is_exact and (cached := hub.cached(f"hf:{name}", role)):
        return Whereabouts(f"hf:{name}", cached)
    if len(matches) > 1:
        raise ModelFileError(f"{name} could be any of {_listing([model.name for model in matches])}; give more of one")
    if not matches:
        advice = f"to fetch it from Hugging Face, write hf:{name}" if is_repository else "`kopitiam-mlx list` has those"
        raise ModelFileError(f"{name} is not a file, nor a model on this machine; {advice}")
    if not is_exact:
        announce(f"{name} is taken to mean {matches[0].name}")
    return Whereabouts(matches[0].name, str(matches[0].path))


def _only_model_in(name: str, folder: Path) -> str:
    models = library.models_in(folder)
    if len(models) == 1:
        return str(models[0].path)
    if models:
        files = [str(model.path.relative_to(folder)) for model in models]
        raise ModelFileError(f"{name}: this is a folder of several models; give the path of one: {_listing(files)}")
    if any(folder.glob("*.safetensors")):
        advice = "convert its safetensors with llama.cpp's convert_hf_to_gguf.py"
    else:
        advice = "give the path of one"
    raise ModelFileError(f"{name}: this is a folder with no model in a GGUF file; {advice}")


def _listing(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES_SHOWN
    return ", ".join(names[:MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
