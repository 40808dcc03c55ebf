"""Finding markers in text that arrives a little at a time."""

from collections.abc import Iterable


def first_of(markers: Iterable[str], text: str) -> tuple[int, str] | None:
    """The place of the marker that starts first, and that marker."""
    return min(((at, marker) for marker in markers if (at := text.find(marker)) >= 0), default=None)


def safe_length(markers: Iterable[str], text: str) -> int:
    """The text's length, less any ending that more text could make into a marker."""
    length = len(text)
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker) + 1, 0), length)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, length)
        length = length if at < 0 else at
    return length
