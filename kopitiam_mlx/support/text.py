"""Text for people to read."""

import sys
import unicodedata

_BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: object, keep: str = "") -> str:
    """`text` with everything that could steer a terminal escaped, except the characters in `keep`."""
    return "".join(ascii(char)[1:-1] if char not in keep and _is_control(char) else char for char in str(text))


def _is_control(char: str) -> bool:
    return unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp") or unicodedata.bidirectional(char) in _BIDI_CONTROLS


def announce(message: str) -> None:
    """Tell the user something on standard error."""
    print(printable(f"kopitiam-mlx: {message}"), file=sys.stderr)


def byte_size(count: float) -> str:
    """Such as "1.5 GB", in powers of 1,000."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """Such as "1 token" or "2,048 tokens"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
