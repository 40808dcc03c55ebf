"""Prompts that ask for the text between a prefix and a suffix, for models with fill-in-the-middle tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import InputError
from ..models.text.vocabulary import Vocabulary
from .codec import Codec

WINDOW_TOKENS = 2048  # how much of the text around an editor's cursor is used. It is llama-server's batch.
_MOST_REPLY_ROOM = 1024  # the tokens that an editor's other files leave free
_ROLES = ("fim_pre", "fim_suf", "fim_mid")
# These are the texts with which llama-server frames the files, so that a model sees the same prompt from both.
_REPOSITORY_NAME = "myproject\n"
_CURRENT_FILE_NAME = "filename\n"
_SNIPPET_HEADING = "\n\n--- snippet ---\n\n"


class Snippet(NamedTuple):
    """A piece of another file, which an editor sends as context."""

    text: str
    filename: str


def can_infill(vocabulary: Vocabulary) -> bool:
    """Whether it has the tokens that mark a prefix, a suffix and the middle."""
    return all(vocabulary.id_for(role) is not None for role in _ROLES)


class InfillWriter:
    """Writes such prompts for one model. In the texts that it is given, a control token's spelling stays text."""

    def __init__(self, codec: Codec, context: int) -> None:
        if not can_infill(codec.vocabulary):
            raise InputError("this model has no fill-in-the-middle tokens, so it can't take a suffix; use a code model")
        self._codec = codec
        self._context = context

    def whole(self, prefix: str, suffix: str) -> list[int]:
        """The prompt with all of both texts."""
        before = self._codec.encode(prefix, self._context, parse_special=False)
        after = self._codec.encode(suffix, self._context, parse_special=False)
        return self._codec.first + self._around_gap(before, after)

    def for_editor(self, prefix: str, typed: str, suffix: str, snippets: Sequence[Snippet]) -> list[int]:
        """The prompt with the text nearest to the cursor, after as much of the latest snippets as fits.

        `typed` is the start of the cursor's line. It follows the prefix, and is never cut.
        """
        # The room doesn't depend on the request, so that one with only snippets fills the prefix cache for the next.
        room = self._context - min(self._context // 4, _MOST_REPLY_ROOM) - len(self._codec.first) - len(_ROLES)
        window = min(WINDOW_TOKENS, room)
        line = self._codec.encode(typed, self._context, parse_special=False)
        before = self._codec.tail(prefix, 3 * (window // 4))
        after = self._codec.head(suffix, window // 4 - 2 - len(line))
        return self._codec.first + self._other_files(snippets, room - window) + self._around_gap(before + line, after)

    def _around_gap(self, before: list[int], after: list[int]) -> list[int]:
        return [*self._marker("fim_pre"), *before, *self._marker("fim_suf"), *after, *self._marker("fim_mid")]

    def _other_files(self, snippets: Sequence[Snippet], room: int) -> list[int]:
        """The last `room` tokens of the snippets, laid out as a repository if the model has the tokens for that."""
        separator = self._marker("fim_sep")
        ids = self._heading("fim_sep", _CURRENT_FILE_NAME)
        for snippet in reversed(snippets):
            if len(ids) >= room:
                break
            heading = f"{snippet.filename}\n" if separator else _SNIPPET_HEADING
            ids[:0] = separator + self._codec.tail(heading, room) + self._codec.tail(snippet.text, room)
        ids[:0] = self._heading("fim_rep", _REPOSITORY_NAME)
        return ids[max(len(ids) - room, 0) :]

    def _heading(self, role: str, text: str) -> list[int]:
        marker = self._marker(role)
        return marker + self._codec.encode(text) if marker else []

    def _marker(self, role: str) -> list[int]:
        """The token with this role, as a list of one or of none."""
        token = self._codec.vocabulary.id_for(role)
        return [] if token is None else [token]
