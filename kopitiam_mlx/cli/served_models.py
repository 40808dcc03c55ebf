"""From the arguments of `serve` to its models, and to their engines. It is imported only when the command runs."""

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..engine.budget import default_shared_total
from ..engine.engine import Engine
from ..engine.shared_memory import MemoryShare, SharedMemory
from ..errors import InputError, KopitiamError, ModelFileError
from ..files import library
from ..files.companions import Role, beside
from ..files.drafters import is_companion
from ..files.library import LocalModel, Origin
from ..files.model import open_model
from ..files.naming import locate, matching
from ..files.shards import without_suffixes
from ..models.survey import LoadingOptions, survey
from ..runner.cache_types import cache_type_named
from ..server.failures import log
from ..server.pool import ModelLoader
from ..server.served import ServedModel, choices
from ..support.text import byte_size, printable
from . import replying


def served_models(arguments: argparse.Namespace) -> list[ServedModel]:
    """The models that the arguments name, or else those on this machine. Any `hf:` name is fetched here."""
    found = [model for name in arguments.models for model in _models_called(name, arguments.mmproj is True)]
    if not arguments.models:
        found = _without_companions(library.local_models())
    if not found:
        raise ModelFileError("no GGUF model is on this machine; give one's path, or run `kopitiam-mlx pull`")
    position = {model.path: index for index, model in reversed(list(enumerate(found)))}
    distinct = sorted(library.with_distinct_names(found), key=lambda model: position[model.path])
    models = [ServedModel(model.name, model.path) for model in distinct]
    if len(models) == 1:  # It isn't surveyed, and the limit on bodies is set before it has loaded.
        is_named = isinstance(arguments.mmproj, str)
        models[0].has_vision = is_named or bool(arguments.mmproj and beside(models[0].path, Role.PROJECTOR))
    for alias in reversed(arguments.alias):
        _add_alias(alias, models)
    return models


def _models_called(name: str, with_projector: bool) -> Iterator[LocalModel]:
    folder = Path(os.path.expanduser(name))  # noqa: PTH111  # `Path`'s methods raise for an unknown user or a long name.
    if name and os.path.isdir(folder) and (inside := _without_companions(library.models_in(folder))):  # noqa: PTH112
        yield from inside
        return
    located = locate(name, with_projector=with_projector)
    path = Path(os.path.expanduser(located.path))  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113
        open_model(located.path)  # Its error says what is there instead.
    is_listed = located.name != located.path and not located.name.startswith("hf:")
    yield LocalModel(located.name if is_listed else without_suffixes(Path(located.name).name), path, Origin.FOLDER)


def _without_companions(models: Sequence[LocalModel]) -> list[LocalModel]:
    """Only its header shows what a projector, a drafter or a vocabulary with an ordinary name is."""
    return [model for model in models if not _is_companion(model.path)]


def _is_companion(path: Path) -> bool:
    try:
        return is_companion(open_model(path))
    except KopitiamError:
        return False  # It is served, so that its requests are told what is wrong.


def _add_alias(alias: str, models: Sequence[ServedModel]) -> None:
    name, _, target = alias.partition("=")
    candidates = [LocalModel(each, model.path, Origin.FOLDER) for model in models for each in model.names]
    paths = {candidate.path for candidate in matching(target, candidates)}
    matches = [model for model in models if model.path in paths]
    if not name or len(matches) != 1:
        raise InputError(f"--alias {alias} must be NAME=MODEL, with a part of only one model's name; {choices(models)}")
    if any(model.answers_to(name) for model in models if model is not matches[0]):
        raise InputError(f"--alias {alias}: another model has that name")
    matches[0].rename(name)


class CommandLoader(ModelLoader):
    """Loads models as the arguments say. An only model has the budget to itself, as in the other commands."""

    def __init__(self, arguments: argparse.Namespace, models: Sequence[ServedModel]) -> None:
        self._arguments = arguments
        self._models = models
        self._is_shared = len(models) > 1
        self.memory = SharedMemory(arguments.memory or default_shared_total(), arguments.cache_memory)
        self._draft = arguments.draft if arguments.speculate else False
        if self._draft and isinstance(self._draft, str):  # It is fetched now, so that no request can cause a download.
            self._draft = locate(self._draft, Role.DRAFTER).path
        self._mmproj = arguments.mmproj
        if isinstance(self._mmproj, str):
            self._mmproj = locate(self._mmproj, Role.PROJECTOR).path

    def survey_all(self) -> None:
        """Note what the header of each of several models tells."""
        if not self._is_shared:
            return
        for model in self._models:
            try:
                self.loading_bytes(model)
            except (KopitiamError, OSError) as error:
                model.note_failure(error)

    def loading_bytes(self, model: ServedModel) -> int:
        if not self._is_shared:
            return 0
        arguments = self._arguments_for(model)
        cache_type = cache_type_named(arguments.cache_type)
        options = LoadingOptions(
            self.memory.total, arguments.backend, arguments.dtype, arguments.context, cache_type, arguments.mmproj
        )
        drafters = [Path(arguments.draft).expanduser()] if arguments.draft else []
        if arguments.draft is None:
            drafters = beside(model.path, Role.DRAFTER)[:1]
        sizes = survey(model.path, options, drafters)
        model.context = model.context or sizes.context
        model.memory_bytes = model.memory_bytes or sizes.weight_bytes
        model.has_vision = sizes.has_vision
        return sizes.loading_bytes

    def start(self, model: ServedModel, share: MemoryShare) -> Engine:
        arguments = self._arguments_for(model)
        engine = replying.start_engine(
            arguments,
            parallel=arguments.parallel,
            cache_memory=arguments.cache_memory,
            share=share if self._is_shared else None,
        )
        engine.defaults |= replying.reply_options(arguments)
        replying.note_missing_template(engine)
        for line in _description_of(engine):
            log.info(f"{printable(model.name)}: {line}" if self._is_shared else line)
        return engine

    def _arguments_for(self, model: ServedModel) -> argparse.Namespace:
        """A drafter or a projector that is named belongs to the first model. The others look beside their files."""
        arguments = argparse.Namespace(**vars(self._arguments), model=str(model.path))
        arguments.draft = self._draft
        arguments.mmproj = self._mmproj
        if self._is_shared:
            arguments.memory = self.memory.total
        if model is not self._models[0]:
            arguments.draft = False if self._draft is False else None
            arguments.mmproj = bool(arguments.mmproj)
        return arguments


def _description_of(engine: Engine) -> Iterator[str]:
    budget = engine.budget
    yield (
        f"A context of {budget.context:,} tokens fits. Of a budget of {byte_size(budget.total)}, caches may take "
        f"{byte_size(budget.cache_bytes)}, and the prefix cache {byte_size(budget.prefix_limit)} of that."
    )
    if engine.context_with_q8_0 > budget.context:
        yield f"With --cache-type q8_0, a context of {engine.context_with_q8_0:,} tokens would fit."
    if projector := engine.preparer.images.vision.projector:
        weights = byte_size(projector.weight_bytes)
        yield f"It sees images through {printable(projector.name)}, which takes {weights} from the first one on."
