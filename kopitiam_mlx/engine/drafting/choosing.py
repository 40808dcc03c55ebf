"""Which model drafts for an engine: the one that the user named, one that lies beside the target, or the file's own."""

import operator
import os
from collections.abc import Iterator, Sequence

import mlx.core as mx

from ...errors import InputError, KopitiamError
from ...files import companions
from ...files.drafters import DrafterKind, drafter_kind
from ...files.model import ModelFile, open_model
from ...models.describing.description import Description, describe
from ...models.draft_layer import draft_layer_of, has_draft_layer
from ...models.drafters.loading import describe_drafter, load_drafter
from ...models.interface import Model
from ...models.running.footprint import Footprint
from ...models.running.runtime import runner_for
from ...support.text import announce
from ..arguments import LoadedModel, loaded_model
from ..assembly import LoopSettings
from ..budget import Budget
from ..sequence import SequenceFactory
from .drafter import waiting_hidden_bytes

_LEAST_SHARED_VOCABULARY = 0.99  # Models of one family may differ in their padding and in a few special tokens.
AMPLE_CONTEXT = 32_768  # A drafter that nobody asked for may shorten a model's own context, but not below this.


def draft_model_for(target: LoadedModel, draft: object, settings: LoopSettings) -> Model | None:
    """Load the model that `Engine`'s argument `draft` stands for, onto the target's backend."""
    if draft is False or not settings.speculate:
        return None
    if draft is None:
        beside = _drafter_beside(target, settings)
        return draft_layer_of(target.model, target.tokenizer.vocabulary.file) if beside is None else beside
    if not isinstance(draft, str | os.PathLike):
        loaded = loaded_model(draft, "draft")
        _require_same_vocabulary(loaded.tokenizer.vocabulary.file, loaded.tokenizer.vocabulary.tokens, target)
        return loaded.model
    description = _described(open_model(draft, companions.Role.DRAFTER), target)
    memory_left = settings.memory and max(settings.memory - target.model.runtime.footprint.weight_bytes, 0)
    return load_drafter(description, target.model, memory_left)


def _described(file: ModelFile, target: LoadedModel) -> Description:
    if kind := drafter_kind(file):
        description = describe_drafter(file, kind, target.model)
    else:
        description = describe(file, _chosen_dtype(target.model.description))
    _require_same_vocabulary(file, file.get("tokenizer.ggml.tokens", list), target)
    return description


def _chosen_dtype(description: Description) -> mx.Dtype | None:
    """The dtype that the user chose in place of the architecture's own, if any."""
    return None if description.dtype == getattr(mx, description.definition.dtype) else description.dtype


def _require_same_vocabulary(file: ModelFile, tokens: Sequence[str], target: LoadedModel) -> None:
    ours = target.tokenizer.vocabulary
    shared = sum(map(operator.eq, ours.tokens, tokens))
    if shared < _LEAST_SHARED_VOCABULARY * max(len(ours.tokens), len(tokens)):
        raise InputError(f"the draft model {file.name} has another vocabulary than {ours.file.name}")


def _drafter_beside(target: LoadedModel, settings: LoopSettings) -> Model | None:
    """Nobody asked for it, so a file that can't be used is no error."""
    for description in _matching_drafters(target):
        if not _has_room(target.model, description, settings):
            announce(f"{description.name} isn't used as a drafter, because memory is short; --draft would use it")
            continue
        try:
            drafter = load_drafter(description, target.model)
        except KopitiamError as error:
            announce(f"a drafter isn't used: {error}")
            continue
        announce(f"drafting with {description.name}, which is beside the model; --no-draft turns that off")
        return drafter
    return None


def _matching_drafters(target: LoadedModel) -> Iterator[Description]:
    """A folder may hold other models' drafters too, so those are passed over in silence."""
    targets_file = target.model.description.file
    has_own_layer = has_draft_layer(target.model, targets_file)
    for path in companions.beside(targets_file.path, companions.Role.DRAFTER):
        try:
            file = open_model(path)
            kind = drafter_kind(file)
            if kind is DrafterKind.DRAFT_LAYER and has_own_layer:  # Only its own is sure to have been trained for it.
                continue
            if kind:
                yield _described(file, target)
        except InputError:
            continue
        except KopitiamError as error:
            announce(f"a drafter isn't used: {error}")


def _has_room(model: Model, drafter: Description, settings: LoopSettings) -> bool:
    """Whether the context would stay as long as it is, or would still be ample where the user hasn't set it."""
    runner = runner_for(model, cache_type=settings.cache_type)
    cache_type = runner.cache_layout.cache_type
    description = model.description
    footprint = model.runtime.footprint.with_cache_type(cache_type)
    budget = Budget([footprint], SequenceFactory(runner), description.context, settings.memory)
    file = description.file
    is_set_by_user = description.context < file.get(f"{file.architecture}.context_length", int)
    context = budget.context if is_set_by_user else min(budget.context, AMPLE_CONTEXT)
    added = Footprint(drafter, model.runtime.backend, cache_type)
    caches = runner.cache_layout.cache_bytes(context) + added.cache_layout.cache_bytes(context)
    return added.weight_bytes + caches + waiting_hidden_bytes(drafter.hidden_input_width) <= budget.cache_bytes
