"""Taking images through a template. In a message's text, and in the rendered prompt, a numbered mark stands for each.

A mark has random digits that no client knows, so no text can pass for an image.
"""

import re
import secrets

from .capabilities import Capabilities, Turn

_MARK_START = str(10**19 + secrets.randbelow(10**19))
IMAGE_MARK = re.compile(_MARK_START + r"([0-9]{3})")  # Its group is the image's index.


def image_mark(index: int) -> str:
    """The text that stands for a chat's image with this index."""
    return f"{_MARK_START}{index:03}"


def with_image_parts(turn: Turn, template: Capabilities) -> Turn:
    """Give a user's images as parts if the template reads those, since it may space them in a way of its own."""
    content = turn["content"]
    if turn["role"] != "user" or _MARK_START not in content or not template.image_placeholder:
        return turn
    first_text, *rest = IMAGE_MARK.split(content)
    parts = _text_parts(first_text)
    for index, text in zip(rest[::2], rest[1::2], strict=True):
        parts += [{"type": "image"}, *_text_parts(image_mark(int(index))), *_text_parts(text)]
    return turn | {"content": parts}


def without_placeholders(text: str, template: Capabilities) -> str:
    """A rendered text in which each mark has moved into the place of what the template wrote for its image."""
    if _MARK_START not in text or not template.image_placeholder:
        return text
    return re.sub(rf"{re.escape(template.image_placeholder)}(\s*)({IMAGE_MARK.pattern})", r"\2\1", text)


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []
