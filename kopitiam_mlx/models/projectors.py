"""Choosing the mmproj file through which a model sees images. Only headers are read here."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..errors import InputError, KopitiamError, UnsupportedError
from ..files.companions import Role, beside
from ..files.model import ModelFile, ModelPath
from ..vision.interface import Projector


class ProjectorChoice(NamedTuple):
    """A model's projector, or else what to tell a user who sends it an image."""

    projector: Projector | None = None
    refusal: str = ""


def chosen_projector(
    file: ModelFile, backend: Backend[Any], mmproj: ModelPath | bool, image_tokens: int | None
) -> ProjectorChoice:
    """The projector for `km.load`'s arguments. One of a kind that we can't run leaves the model to run on text."""
    if mmproj is False:
        return ProjectorChoice(refusal="it was loaded with --no-mmproj, or mmproj=False")
    is_named = mmproj is not True
    candidates = beside(file.path, Role.PROJECTOR) if mmproj is True else [mmproj]
    if file.towers and not is_named:
        candidates = [*candidates, file.path]
    refusal = ""
    for path in candidates:
        from ..vision.projector import open_projector  # Most models have no candidate, and start sooner without it.

        try:
            return ProjectorChoice(open_projector(path, file, backend, image_tokens))
        except UnsupportedError as error:
            refusal = refusal or _without_folder(error, path)
            if is_named:
                warnings.warn(f"The model takes only text: {error}", RuntimeWarning, stacklevel=3)
        except KopitiamError as error:
            if is_named or isinstance(error, InputError):  # An `InputError` is about `image_tokens`.
                raise
    return ProjectorChoice(refusal=refusal)


def _without_folder(error: Exception, path: ModelPath) -> str:
    """A server's clients are told this, and where its files are is private."""
    return str(error).replace(str(path), Path(path).name)
