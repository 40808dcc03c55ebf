"""A reply's text, one token at a time."""

import codecs
import re
from collections.abc import Sequence

import gguf
from gguf import TokenType
from mlx_lm.tokenizer_utils import StreamingDetokenizer

from .vocabulary import SPACE, Vocabulary

_BYTES = {character: bytes([byte]) for byte, character in gguf.vocab.bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_SILENT = (TokenType.CONTROL, TokenType.UNUSED, TokenType.UNKNOWN)


class Detokenizer(StreamingDetokenizer):
    """The prompt and this text together are what the model wrote, so no space is trimmed.

    Control tokens are left out, but for the `markers` that a server looks for, and any inside a tool call.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.markers: Sequence[str] = ()
        self.tool_call: tuple[str | None, str | None] = None, None  # its start and end
        self.reset()

    def reset(self) -> None:
        self.text, self.offset, self.tokens = "", 0, list[int]()
        self._decoder, self._in_call = codecs.getincrementaldecoder("utf-8")("replace"), False

    def add_token(self, token: int) -> None:
        self.tokens.append(token)
        piece, kind = self._vocabulary.tokens[token], self._vocabulary.kinds[token]
        if kind not in _SILENT:
            self.text += self._decoder.decode(self._bytes(piece, kind))
        elif kind == TokenType.CONTROL and (self._in_call or any(piece in marker for marker in self.markers)):
            self.text += self._decoder.decode(piece.encode())
        if piece in self.tool_call:
            self._in_call = piece == self.tool_call[0]

    def finalize(self) -> None:
        self.text += self._decoder.decode(b"", final=True)

    def _bytes(self, piece: str, kind: int) -> bytes:
        if kind == TokenType.USER_DEFINED and self._vocabulary.model == "gpt2":
            return piece.encode()
        if self._vocabulary.model == "gpt2":
            return b"".join(_BYTES.get(character) or character.encode() for character in piece)
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()
