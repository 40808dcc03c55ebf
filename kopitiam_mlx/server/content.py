"""The text and the images in a message's content, whichever API's parts hold it."""

import base64
import json
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..chat.messages import NOT_TEXT, unreadable_part
from ..errors import InputError
from .answers import JsonObject

_ROLES_WITH_CONTENT = ("user", "system", "developer")
# A record says what a provider did on its own side, such as a search. These are the types of Anthropic's.
_RECORD_TYPE = re.compile(
    r"\w+_tool_(use|result|listing)|tool_(addition|removal)|browser_state|container_upload|fallback"
)
_BOOKKEEPING_FIELD = re.compile(r"id|call_id|tool_use_id|caller|cache_control|signature|fingerprint|encrypted_\w+")
_ENCODED_FILE = re.compile(r"data:[\w/+.;=-]*;base64,.*|[A-Za-z0-9+/]{1024,}=*", re.DOTALL)
_TEXT_FILE = re.compile(r"data:(?:text/[\w+.-]+|application/(?:json|xml|yaml))(?P<parameters>(?:;[\w=-]+)*),")


class _Image(NamedTuple):
    url: str  # The engine refuses any but a `data:` URL.


_ContentPiece = str | _Image


def message_content(role: Any, content: Any) -> str | list[JsonObject]:
    """A message's content as one string, or as a `Chat`'s parts if it has images.

    A part of any other kind is refused, unless it is in a tool's result.
    """
    if content is None and role in _ROLES_WITH_CONTENT:
        raise InputError(f"a {role} message needs content")
    pieces = _pieces(content, refuses_media=role != "tool")
    texts = [piece for piece in pieces if isinstance(piece, str)]
    return "\n".join(texts) if len(texts) == len(pieces) else list(map(_as_part, pieces))


def message_text(role: Any, content: Any) -> str:
    """The same, where there may be no images."""
    text = message_content(role, content)
    if not isinstance(text, str):
        raise InputError("an image may be in a user's message or a tool's result; elsewhere there may be only text")
    return text


def with_prefix(prefix: str, content: str | list[JsonObject]) -> str | list[JsonObject]:
    """Content from `message_content`, with a text before it."""
    return prefix + content if isinstance(content, str) else [_as_part(prefix.rstrip()), *content]


def record_text(record: JsonObject) -> str:
    """A record of a provider's own tool, as JSON without what a model can't read. It is empty if nothing is left."""
    readable = _readable(record)
    return json.dumps(readable, ensure_ascii=False) if len(readable) > 1 else ""


def _as_part(piece: _ContentPiece) -> JsonObject:
    return {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image_url", "image_url": piece.url}


def _pieces(content: Any, refuses_media: bool) -> list[_ContentPiece]:
    if isinstance(content, str):
        return [content]
    if content is None or content == []:
        return [""]
    pieces: list[_ContentPiece] = []
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("type"), str):
            raise InputError("the content of messages must be a text, or a list of parts that each have a type")
        own_pieces = _part_pieces(part, refuses_media)
        if not own_pieces and refuses_media:
            raise unreadable_part(part["type"])
        pieces += own_pieces or [NOT_TEXT]
    return pieces


def _part_pieces(part: JsonObject, refuses_media: bool) -> list[_ContentPiece]:
    """There are none if the part is a sound, a PDF or anything else that we can't read."""
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return [text]
        case {"type": "image" | "image_url" | "input_image"}:
            return [_Image(_image_url(part))]
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return [*_headings(part.get("title"), part.get("context")), *_pieces(body, refuses_media)]
        case {"type": "search_result", "content": body}:
            return [*_headings(part.get("title"), part.get("source")), *_pieces(body, refuses_media)]
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            return _file_pieces(file)
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [f"The tool {name} is available."]
        case {"type": "compaction"}:
            return _pieces(part.get("content"), refuses_media)
    return [record_text(part)] if _RECORD_TYPE.fullmatch(part["type"]) else []


def _image_url(part: JsonObject) -> str:
    """It is empty for an image that is given in some other way, such as by a file's id."""
    match part:
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return url
        case {"source": {"type": "base64", "data": str(data)}} | {"data": str(data)}:  # Anthropic's shape, and MCP's
            return f"data:;base64,{data}"
    return ""


def _headings(*headings: Any) -> list[str]:
    return [heading for heading in headings if heading and isinstance(heading, str)]


def _file_pieces(file: JsonObject) -> list[_ContentPiece]:
    """The text or the image in a file that came as a data URL. There are none if it is of another kind."""
    url = file.get("file_data")
    if isinstance(url, str) and url.startswith("data:image/"):
        return [_Image(url)]
    header = _TEXT_FILE.match(url) if isinstance(url, str) else None
    if not header:
        return []
    data = header.string[header.end() :]
    is_base64 = header["parameters"].endswith(";base64")
    try:
        text = base64.b64decode(data).decode(errors="replace") if is_base64 else unquote(data)
    except ValueError:
        raise InputError("file_data isn't valid base64") from None
    return [*_headings(file.get("filename")), text]


def _readable(value: Any) -> Any:
    match value:
        case str() if _ENCODED_FILE.fullmatch(value):
            return NOT_TEXT
        case list():
            return [_readable(entry) for entry in value]
        case dict():
            fields = {name: _readable(field) for name, field in value.items() if field is not None}
            if "type" not in fields:  # It is a tool's own data, in which any name may matter.
                return fields
            return {name: field for name, field in fields.items() if not _BOOKKEEPING_FIELD.fullmatch(name)}
    return value
