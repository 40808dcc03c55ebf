"""The texts that a user gives to `generate` or `chat`, and the messages that are made of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ..errors import InputError
from .images import ImageFile

MAX_TEXT_BYTES = 16 << 20
PlainMessage = dict[str, Any]  # in OpenAI's shape


def message(role: str, text: str, images: Sequence[ImageFile] = ()) -> PlainMessage:
    """A chat message with a user's text, after any images."""
    text = checked_text(text)
    parts = [{"type": "image", "image": image.data} for image in images]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}] if images else text}


def opening(system: str | None) -> list[PlainMessage]:
    """The messages that a chat starts with: the system prompt, if there is one."""
    return [message("system", system)] if system else []


def checked_text(text: str, name: object = "the text") -> str:
    """The text, unless it holds bytes that weren't UTF-8."""
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{name} isn't valid UTF-8") from None
    return text


def read_limited(source: Path | IO[bytes], name: object, most_bytes: int) -> bytes:
    """All of a file or a stream, unless it is longer than this."""
    if isinstance(source, Path):
        try:
            with source.expanduser().open("rb") as stream:
                return read_limited(stream, name, most_bytes)
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} can't be read: {getattr(error, 'strerror', error)}") from error
    data = source.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise InputError(f"{name} is over the limit of {most_bytes >> 20} MiB")
    return data


def read_text(source: Path | IO[bytes], name: object) -> str:
    """The text of a file or a stream, without its last line break."""
    text = read_limited(source, name, MAX_TEXT_BYTES).decode("utf-8-sig", "surrogateescape")
    return checked_text(text, name).replace("\r\n", "\n").removesuffix("\n")
