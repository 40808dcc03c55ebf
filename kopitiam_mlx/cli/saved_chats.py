"""A chat in a file: `{"messages": [...]}`, which is also a request to `/v1/chat/completions`.

Users keep these files, so every release must open all that an earlier one wrote.
"""

import base64
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..chat.messages import Chat, Message
from ..engine.options import checked
from ..errors import InputError
from ..support.storage import check_destination, save_text
from .texts import PlainMessage, checked_text, read_limited

MAX_CHAT_BYTES = 512 << 20
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAPE = 'a chat is {"messages": [...]} with OpenAI\'s messages, or just that list'


class SavedChat(NamedTuple):
    """What a file holds."""

    messages: list[PlainMessage]
    unused_fields: list[str]  # such as a request's `tools`, which the model won't see


def save_chat(path: Path, messages: Sequence[PlainMessage], replace: bool) -> None:
    """Write a chat to a file that only the user can read. Each image is inside it, as a `data:` URL."""
    if "\0" in str(path):
        raise InputError(f"{path} can't be a file's name")
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises for an unknown user.)
    check_destination(path, replace, advice=", or write /save --force FILE to replace it")
    text = json.dumps({"messages": list(map(_as_openai, messages))}, indent=2, ensure_ascii=False) + "\n"
    if len(text.encode()) > MAX_CHAT_BYTES:
        raise InputError(f"the chat is over the limit of {MAX_CHAT_BYTES >> 20} MiB for a file")
    save_text(path, text, is_private=True)


def _as_openai(message: PlainMessage) -> PlainMessage:
    if not isinstance(message.get("content"), list):
        return message
    parts = [
        _image_part(part["image"]) if isinstance(part.get("image"), bytes) else part for part in message["content"]
    ]
    return message | {"content": parts}


def _image_part(data: bytes) -> dict[str, Any]:
    from PIL import Image

    media_type = Image.open(io.BytesIO(data)).get_format_mimetype()
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{base64.b64encode(data).decode()}"}}


def load_chat(path: Path) -> SavedChat:
    """Read a chat that was saved here, or by any program that keeps OpenAI's messages."""
    data = read_limited(path, path, MAX_CHAT_BYTES)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} isn't JSON ({error}); {_SHAPE}") from None
    if not isinstance(document, dict):
        document = {"messages": document}
    messages = document.get("messages")
    try:
        chat = checked({"messages": messages}, Chat)
    except InputError as error:
        raise InputError(f"{path}: {error}; {_SHAPE}") from None
    assert isinstance(messages, list)
    checked_text(json.dumps(messages, ensure_ascii=False), path)
    for index, message in enumerate(chat.messages):
        if message.role not in _ROLES:
            raise InputError(f"{path}: messages[{index}] has the role {message.role[:40]!r}, not {' or '.join(_ROLES)}")

    unused = {name for name, value in document.items() if value and name != "messages"}
    unused |= {
        name for own in messages for name, value in own.items() if value and name not in Message.__struct_fields__
    }
    return SavedChat(messages, sorted(unused))
