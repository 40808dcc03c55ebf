"""A reply's text, one token at a time."""

import codecs
from collections.abc import Sequence

from gguf import TokenType
from mlx_lm.tokenizer_utils import StreamingDetokenizer

from ..text.vocabulary import SILENT, Vocabulary


class Detokenizer(StreamingDetokenizer):
    """Turns a stream of tokens into text for mlx-lm. The text continues the prompt, so no leading space is trimmed.

    Control tokens are left out, except for the `markers` that mlx-lm looks for, and any inside a tool call.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.markers: Sequence[str] = ()
        self.tool_call_start: str | None = None
        self.tool_call_end: str | None = None
        self.reset()

    def reset(self) -> None:
        self.text = ""
        self.offset = 0
        self.tokens: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._in_tool_call = False

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        spelling = self.vocabulary.tokens[token]
        kind = self.vocabulary.kinds[token]
        if kind not in SILENT:
            self.text += self._decoder.decode(self.vocabulary.bytes_of(token))
        elif kind == TokenType.CONTROL and self._shows_control_token(spelling):
            self.text += self._decoder.decode(spelling.encode())

        if spelling == self.tool_call_start:
            self._in_tool_call = True
        elif spelling == self.tool_call_end:
            self._in_tool_call = False

    def finalize(self) -> None:
        self.text += self._decoder.decode(b"", final=True)

    def _shows_control_token(self, spelling: str) -> bool:
        return self._in_tool_call or any(spelling in marker for marker in self.markers)
