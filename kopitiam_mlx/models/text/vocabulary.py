"""A file's tokens, what kind each is, and which of them end a reply."""

import re
from typing import Any

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from ...files.model import ModelFile
from .splitting import SPLITTINGS

SPACE = "\u2581"
SILENT = (TokenType.CONTROL, TokenType.UNUSED, TokenType.UNKNOWN)  # These aren't a part of a reply's text.
_BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
MODELS = {"llama": "SentencePiece", "gpt2": "byte-level BPE", "gemma4": "Gemma 4's BPE"}
# Files often name only one of these as EOS.
_ENDINGS = """
    <|eot_id|> <|eom_id|> <|eot|> <|end_of_text|> <|im_end|> <|ifm|im_end|> <|endoftext|> <|end|> <|return|> <|call|>
    <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> </s> <EOT> _<EOT> [EOT] [EOS]
    [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>
"""
# By the key that may name it, what else an ending may be called. The last three end a fill-in-the-middle.
_NAMED_ENDINGS = {
    "eot": "",
    "eom": "",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_HARMONY = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
)  # They part gpt-oss's reasoning from its answer.


def checked_model(file: ModelFile) -> str:
    """`tokenizer.ggml.model`, if this file's tokenizer is one that we have."""
    kind, name = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.pre", str, "default")
    if kind not in MODELS:
        known = ", ".join(f"{name!r} ({meaning})" for name, meaning in MODELS.items())
        raise file.unsupported(f"the tokenizer {kind!r} isn't supported; these are: {known}")
    if kind == "gpt2" and name not in SPLITTINGS:
        raise file.unsupported(f"tokenizer.ggml.pre is {name!r}, and only these are known: {', '.join(SPLITTINGS)}")
    return kind


class Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.model = file, checked_model(file)
        stored = self.listed("tokens", str)
        self.tokens: list[str] = [token or f"[EMPTY_{index}]" for index, token in enumerate(stored)]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.kinds = list(self.listed("token_type", int, [TokenType.NORMAL.value] * len(self.tokens)))
        if not len(self.ids) == len(self.kinds) == len(self.tokens) > 0:
            raise file.error("the vocabulary is empty, repeats a token, or has the wrong number of token types")
        for index in (index for index, token in enumerate(stored) if not token):
            self.kinds[index] = TokenType.UNUSED
        self.endings = self._endings()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        return self.file.get(f"tokenizer.ggml.{key}", kind, default)

    def listed(self, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
        items = self.get(key, list, default)
        if items and not isinstance(items[0], kind):
            raise self.file.error(f"tokenizer.ggml.{key} can't be a list of {type(items[0]).__name__}")
        return items

    def named(self, role: str, default: int = -1) -> str | None:
        index = self.get(f"{role}_token_id", int, default)
        return self.tokens[index] if 0 <= index < len(self.tokens) else None

    def bytes_of(self, token: int) -> bytes:
        piece, kind = self.tokens[token], self.kinds[token]
        if kind in SILENT or (kind == TokenType.USER_DEFINED and self.model == "gpt2"):
            return piece.encode()
        if self.model == "gpt2":
            return b"".join([_BYTES.get(character) or character.encode() for character in piece])
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()

    def merges(self, default: list[str] | None = None) -> list[tuple[str, str]]:
        """A merge's first half may itself start with a space."""
        ids, cuts = self.ids, ((merge, merge.find(" ", 1)) for merge in self.listed("merges", str, default))
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge, cut in cuts)
        return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]

    def _endings(self) -> set[int]:
        """Like llama.cpp, this also corrects the kinds that files get wrong."""
        named, found = set(), self.ids.keys() & _ENDINGS.split()
        for role, spellings in _NAMED_ENDINGS.items():
            if token := self.named(role):
                named.add(token)
            else:
                found.update([token for token in spellings.split() if token in self.ids][:1])
        kinds = dict.fromkeys(found, TokenType.CONTROL) | dict.fromkeys(_HARMONY, TokenType.USER_DEFINED)
        if found & {"<|call|>", "<|calls|>"} and found & {"<|return|>", "<|flush|>"}:
            kinds["<|end|>"] = TokenType.USER_DEFINED  # There it ends only one message of a reply.
        if "<|tool_response>" in found:
            kinds["</s>"] = TokenType.NORMAL  # In Gemma 4 it is HTML.
        for token in kinds.keys() & self.ids.keys():
            self.kinds[self.ids[token]] = kinds[token]
        return {self.ids[token] for token in named | found if kinds.get(token, TokenType.CONTROL) == TokenType.CONTROL}
