"""A file's tokens, what kind each is, and which of them end a reply."""

import re
from types import UnionType
from typing import Any, TypeVar

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from ...files.model import ModelFile
from .splitting import SPLITTINGS

T = TypeVar("T")

# The values of `tokenizer.ggml.model`.
SENTENCEPIECE = "llama"
BYTE_LEVEL_BPE = "gpt2"
GEMMA4_BPE = "gemma4"
_MODELS = {SENTENCEPIECE: "SentencePiece", BYTE_LEVEL_BPE: "byte-level BPE", GEMMA4_BPE: "Gemma 4's BPE"}

SPACE = "\u2581"  # how SentencePiece writes a space
SILENT = (TokenType.CONTROL, TokenType.UNUSED, TokenType.UNKNOWN)  # These aren't a part of a reply's text.
_BYTE_BY_LETTER = {letter: bytes([byte]) for byte, letter in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Any of these ends a reply, although files often name only one of them as EOS.
_KNOWN_ENDINGS = """
    <|eot_id|> <|eom_id|> <|eot|> <|end_of_text|> <|im_end|> <|ifm|im_end|> <|endoftext|> <|end|> <|return|> <|call|>
    <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <eos> </s> <EOT> _<EOT> [EOT] [EOS]
    [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>
"""
_ENDING_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # The token with each of these ends a reply too.
_DEEPSEEK = "<\uff5cfim\u2581%s\uff5c>"
# If the file names no token for a role, it is the first of these spellings that exists.
_SPELLINGS_BY_ROLE = {
    "fim_pre": f"<|fim_prefix|> <fim-prefix> <fim_prefix> {_DEEPSEEK % 'begin'} <PRE> {SPACE}<PRE> <|code_prefix|>",
    "fim_suf": f"<|fim_suffix|> <fim-suffix> <fim_suffix> {_DEEPSEEK % 'hole'} <SUF> {SPACE}<SUF> <|code_suffix|>",
    "fim_mid": f"<|fim_middle|> <fim-middle> <fim_middle> {_DEEPSEEK % 'end'} <MID> {SPACE}<MID> <|code_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLDER_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
# These separate gpt-oss's reasoning from its answer, so they must appear in a reply's text.
_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# Ollama's files call these normal tokens, which would split each into several.
_GEMMA_MARKERS = ("<start_of_turn>", "<start_of_image>", "<end_of_image>")


def checked_tokenizer_model(file: ModelFile) -> str:
    """The file's `tokenizer.ggml.model`. A tokenizer that we don't have is refused."""
    model = file.get("tokenizer.ggml.model", str)
    splitting = file.get("tokenizer.ggml.pre", str, "default")
    if model not in _MODELS:
        known = ", ".join(f"{name!r} ({meaning})" for name, meaning in _MODELS.items())
        raise file.unsupported(f"the tokenizer {model!r} isn't supported; these are: {known}")
    if model == BYTE_LEVEL_BPE and splitting not in SPLITTINGS:
        raise file.unsupported(
            f"tokenizer.ggml.pre is {splitting!r}, and only these are known: {', '.join(SPLITTINGS)}"
        )
    return model


class Vocabulary:
    """The tokens of a file, with the same corrections that llama.cpp makes to them."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.model = checked_tokenizer_model(file)
        spellings = self.get_list("tokens", str)
        self.tokens: list[str] = [spelling or f"[EMPTY_{index}]" for index, spelling in enumerate(spellings)]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.kinds: list[int] = self.get_list("token_type", int, [TokenType.NORMAL.value] * len(self.tokens)).copy()
        if not len(self.ids) == len(self.kinds) == len(self.tokens) > 0:
            raise file.error("the vocabulary is empty, repeats a token, or has the wrong number of token types")
        for index, spelling in enumerate(spellings):
            if not spelling:
                self.kinds[index] = TokenType.UNUSED

        for token in self.ids.keys() & _GEMMA_MARKERS:
            if self.kinds[self.ids[token]] == TokenType.NORMAL:
                self.kinds[self.ids[token]] = TokenType.CONTROL

        named_endings, guessed_endings = self._possible_endings()
        corrections = _corrected_kinds(guessed_endings)
        for token in corrections.keys() & self.ids.keys():
            self.kinds[self.ids[token]] = corrections[token]
        not_endings = {token for token, kind in corrections.items() if kind != TokenType.CONTROL}
        self.endings = {self.ids[token] for token in (named_endings | guessed_endings) - not_endings}

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The setting `tokenizer.ggml.KEY`, which is required unless it has a default."""
        return self.file.get(f"tokenizer.ggml.{key}", kind, default)

    def get_list(self, key: str, item_kind: type | UnionType, default: list[Any] | None = None) -> list[Any]:
        """Like `get`, for a list. All the items of a GGUF array have one type, so only the first is checked."""
        items = self.get(key, list, default)
        if items and not isinstance(items[0], item_kind):
            raise self.file.error(f"tokenizer.ggml.{key} can't be a list of {type(items[0]).__name__}")
        return items

    def token_for(self, role: str, default_id: int | None = None) -> str | None:
        """The token that the file names for a role, such as `bos`, or None if it names no valid one."""
        token_id = self.get(f"{role}_token_id", int, -1 if default_id is None else default_id)
        return self.tokens[token_id] if 0 <= token_id < len(self.tokens) else None

    def id_for(self, role: str) -> int | None:
        """The id of the token with a role, such as `fim_pre`, whether the file names it or only its spelling tells."""
        named = self.token_for(role) or self.token_for(_OLDER_ROLE_NAMES.get(role, role))
        spellings = [named] if named else _SPELLINGS_BY_ROLE.get(role, "").split()
        return next((self.ids[spelling] for spelling in spellings if spelling in self.ids), None)

    def bytes_of(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be only a part of a character."""
        spelling = self.tokens[token]
        kind = self.kinds[token]
        if kind in SILENT:
            return spelling.encode()
        if self.model == BYTE_LEVEL_BPE:
            if kind == TokenType.USER_DEFINED:
                return spelling.encode()
            return b"".join([_BYTE_BY_LETTER.get(letter) or letter.encode() for letter in spelling])
        byte = _BYTE_TOKEN.fullmatch(spelling)
        return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()

    def merges(self, default: list[str] | None = None) -> list[tuple[str, str]]:
        """The file's BPE merges in order of priority, without any that involve a missing token."""
        ids = self.ids
        pairs = []
        for merge in self.get_list("merges", str, default):
            separator = merge.find(" ", 1)  # The left half may itself start with a space.
            left = merge[:separator]
            right = merge[separator + 1 :]
            if left in ids and right in ids and left + right in ids:
                pairs.append((left, right))
        return pairs

    def _possible_endings(self) -> tuple[set[str], set[str]]:
        """The endings that the file names, and those that are guessed from their spelling."""
        listed = self.get_list("eos_token_ids", int, [])  # Only Ollama's files have these.
        named = {self.tokens[token_id] for token_id in listed if 0 <= token_id < len(self.tokens)}
        guessed = self.ids.keys() & _KNOWN_ENDINGS.split()
        for role in _ENDING_ROLES:
            if token := self.token_for(role):
                named.add(token)
            elif (token_id := self.id_for(role)) is not None:
                guessed.add(self.tokens[token_id])
        return named, guessed


def _corrected_kinds(guessed_endings: set[str]) -> dict[str, TokenType]:
    """The true kinds of the tokens that files get wrong. Only those that are control tokens end a reply."""
    kinds = dict.fromkeys(guessed_endings, TokenType.CONTROL)
    kinds |= dict.fromkeys(_HARMONY_MARKERS, TokenType.USER_DEFINED)
    has_call = bool(guessed_endings & {"<|call|>", "<|calls|>"})
    has_return = bool(guessed_endings & {"<|return|>", "<|flush|>"})
    if has_call and has_return:
        kinds["<|end|>"] = TokenType.USER_DEFINED  # In Harmony and its like, it ends only one message of a reply.
    if "<|tool_response>" in guessed_endings:
        kinds["</s>"] = TokenType.NORMAL  # In Gemma 4 it is an HTML tag.
    return kinds
