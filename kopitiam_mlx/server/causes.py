"""What the log says of an error, whose message may quote the request that it refuses."""

import re
import traceback

from ..engine.options import FieldError
from ..errors import ContextError

_LEAST_PHRASE = 4  # characters. Shorter constants would match inside whatever is quoted.
_PROBLEMS_OF_TYPE = ("Expected `", "Object missing required field")  # msgspec quotes no value in these.
_FIELD = re.compile(r"[\w.\[\]]{1,100}", re.ASCII)


def cause_of(error: BaseException) -> str:
    """Its message with only the words that our source has, and "..." for whatever was put among them."""
    if isinstance(error, ContextError):  # It has only counts.
        return str(error)
    if isinstance(error, FieldError):
        problem = error.problem if error.problem.startswith(_PROBLEMS_OF_TYPE) else "a wrong value"
        return f"{error.field}: {problem}" if _FIELD.fullmatch(error.field) else problem
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    constants = frames[-1].f_code.co_consts if frames else ()
    phrases = [text for text in constants if isinstance(text, str) and len(text) >= _LEAST_PHRASE]
    if not phrases:
        return type(error).__name__
    pattern = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    message = str(error)
    cause = ""
    end = 0
    for match in re.finditer(pattern, message):
        if match[0] not in cause:  # A request could repeat a phrase to fill the log.
            cause += ("..." if match.start() > end else "") + match[0]
            end = match.end()
    if not cause:
        return type(error).__name__
    return cause + ("..." if end < len(message) else "")
