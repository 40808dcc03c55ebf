"""A reply's text, one token at a time."""

import codecs
from collections.abc import Sequence

from gguf import TokenType
from mlx_lm.tokenizer_utils import StreamingDetokenizer

from .vocabulary import SILENT, Vocabulary


class Detokenizer(StreamingDetokenizer):
    """The prompt and this text together are what the model wrote, so no space is trimmed.

    Control tokens are left out, but for the `markers` that mlx-lm looks for, and any inside a tool call.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.markers: Sequence[str] = ()
        self.tool_call: tuple[str | None, str | None] = None, None  # its start and end
        self.reset()

    def reset(self) -> None:
        self.text, self.offset, self.tokens = "", 0, list[int]()
        self._decoder, self._in_call = codecs.getincrementaldecoder("utf-8")("replace"), False

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        piece, kind = self.vocabulary.tokens[token], self.vocabulary.kinds[token]
        if kind not in SILENT:
            self.text += self._decoder.decode(self.vocabulary.bytes_of(token))
        elif kind == TokenType.CONTROL and (self._in_call or any(piece in marker for marker in self.markers)):
            self.text += self._decoder.decode(piece.encode())
        if piece in self.tool_call:
            self._in_call = piece == self.tool_call[0]

    def finalize(self) -> None:
        self.text += self._decoder.decode(b"", final=True)
