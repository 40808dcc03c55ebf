"""Choosing the mmproj file through which a model sees images. Only headers are read here."""

import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.base import Backend
from ..errors import InputError, KopitiamError, UnsupportedError
from ..files.companions import Role, beside
from ..files.model import ModelFile, ModelPath, open_model
from ..vision.interface import Projector

_STATED_SIZE = re.compile(r"(?<![A-Z0-9.])[AE]?[0-9]+(?:\.[0-9]+)?B(?![A-Z0-9])")  # such as 0.8B, E2B or A3B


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
            if not is_named:
                _refuse_another_size(open_model(path), file)
            return ProjectorChoice(open_projector(path, file, backend, image_tokens))
        except InputError:  # It is about `image_tokens`.
            raise
        except KopitiamError as error:
            if is_named and not isinstance(error, UnsupportedError):
                raise
            if is_named:
                warnings.warn(f"The model takes only text: {error}", RuntimeWarning, stacklevel=3)
            refusal = refusal or _without_folders(error, path, file.name)
    return ProjectorChoice(refusal=refusal)


def _refuse_another_size(projector: ModelFile, model: ModelFile) -> None:
    """Shapes can't tell a small dense model from a large one with experts that is as wide, but names often can."""
    projectors_sizes = _stated_sizes(projector)
    models_sizes = _stated_sizes(model)
    if projectors_sizes and models_sizes and not projectors_sizes & models_sizes:
        raise projector.error(
            f"it is named for a model of {'-'.join(sorted(projectors_sizes))}, and this one is "
            f"{'-'.join(sorted(models_sizes))}; if it is the right file, name it with --mmproj"
        )


def _stated_sizes(file: ModelFile) -> set[str]:
    file_name = Path(file.name).name
    return set(_STATED_SIZE.findall(f"{file_name} {file.metadata.get('general.name', '')}".upper()))


def _without_folders(error: Exception, *paths: ModelPath) -> str:
    """A server's clients are told this, and where its files are is private."""
    message = str(error)
    for path in paths:
        message = message.replace(str(path), Path(path).name)
    return message
