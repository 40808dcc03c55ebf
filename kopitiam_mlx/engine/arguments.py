"""Checking what a Python program gives to `Engine`. A likely mistake either works or raises `InputError`."""

import operator
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..chat.parsing import Call
from ..errors import InputError
from ..files.model import ModelPath
from ..models import load_for_engine
from ..models.interface import EngineTokenizer, Model
from ..support.sizes import Size, optional_bytes
from .disk.folder import CacheFolder
from .images.sources import image_bytes
from .reply import Reply, as_tool_call

ModelSource = tuple[Model, EngineTokenizer] | ModelPath  # the result of `km.load`, or what it takes
DEFAULT_CACHE_DISK = 16 << 30


class LoadedModel(NamedTuple):
    """What `km.load` gives."""

    model: Model
    tokenizer: EngineTokenizer


def loaded_model(source: Any, name: str, **loading: Any) -> LoadedModel:
    """The model and tokenizer for an argument of this name. A path is loaded, with these arguments for `km.load`."""
    if isinstance(source, str | os.PathLike):
        return LoadedModel(*load_for_engine(source, **loading))
    match source:
        case (model, tokenizer) if hasattr(model, "runtime") and hasattr(tokenizer, "vocabulary"):
            return LoadedModel(model, tokenizer)
    parts = source if isinstance(source, tuple) else [source]
    found = " and ".join(type(part).__name__ for part in parts)
    raise InputError(f"{name} must be a path, or both the model and the tokenizer that km.load gives, not {found}")


def cache_folder(cache_dir: object, cache_disk: Size | None) -> CacheFolder | None:
    """The folder for the prefix cache on disk, if one is wanted."""
    limit = optional_bytes(cache_disk, "cache_disk")
    if cache_dir is None:
        if limit is not None:
            raise InputError("a size for the prefix cache on disk needs a folder too: --cache-dir, or cache_dir")
        return None
    if not isinstance(cache_dir, str | os.PathLike) or not os.fspath(cache_dir) or "\0" in os.fspath(cache_dir):
        raise InputError(f"cache_dir must be the path of a folder, not {cache_dir!r}")
    return CacheFolder(cache_dir, DEFAULT_CACHE_DISK if limit is None else limit)


def known_options(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The options, if each has one of these names."""
    if not isinstance(options, Mapping):
        raise InputError(f"options must be a dict, not {type(options).__name__}")
    for name in options:
        if name not in names:
            raise InputError(f"there is no option {name!r}")
    return dict(options)


def text_or_ids(prompt: Any, name: str) -> str | list[int]:
    """Ids may be in any sequence, or in a NumPy or MLX array."""
    if isinstance(prompt, str):
        return prompt
    try:
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, bytes):
            return list(map(operator.index, ids))
    except TypeError:
        pass
    raise InputError(f"{name} must be a text or a list of token ids; for a list of messages, use `chat`")


def plain_messages(messages: Any) -> Any:
    """The messages, with any of our own replies, calls and images among them put into a `Chat`'s shapes."""
    if not isinstance(messages, list | tuple):
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    return list(map(_plain_message, messages))


def _plain_message(message: Any) -> Any:
    match message:
        case Reply():
            return message.wait().message
        case {"tool_calls": [*calls]}:
            return {**message, "tool_calls": [as_tool_call(call) if isinstance(call, Call) else call for call in calls]}
        case {"content": [*parts]}:
            return {**message, "content": list(map(_plain_part, parts))}
    return message


def _plain_part(part: Any) -> Any:
    match part:
        case {"image": source} if source is not None:
            return {**part, "image": image_bytes(source)}
    return part
