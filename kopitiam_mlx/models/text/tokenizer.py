"""Making a tokenizer from a file's vocabulary."""

import re
import warnings
from dataclasses import dataclass

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from ...files.model import ModelFile
from .ollama_templates import with_chat_template
from .splitting import SPLITTINGS, Splitting
from .vocabulary import BYTE_LEVEL_BPE, GEMMA4_BPE, SENTENCEPIECE, SPACE, Vocabulary

MAX_MERGED_LENGTH = 512  # Real tokens are far shorter, and trying every split costs the square of the length.
_SENTENCEPIECE_BOS_ID = 1
_SENTENCEPIECE_EOS_ID = 2
_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class FileTokenizer:
    """An `EngineTokenizer` and no more, which needs neither mlx-lm nor transformers."""

    vocabulary: Vocabulary
    backend_tokenizer: tokenizers.Tokenizer
    chat_template: str | None
    bos_token: str | None
    eos_token: str | None

    @property
    def eos_token_ids(self) -> set[int]:
        named = {self.vocabulary.ids[self.eos_token]} if self.eos_token else set()
        return self.vocabulary.endings | named


def build_tokenizer(file: ModelFile, embedding_rows: int | None = None) -> FileTokenizer:
    """The file's tokenizer. With `embedding_rows`, a vocabulary of any other size is refused."""
    file = with_chat_template(file)
    vocabulary = Vocabulary(file)
    if embedding_rows not in (None, len(vocabulary.tokens)):
        raise file.error(
            f"the vocabulary has {len(vocabulary.tokens):,} tokens, but the embedding has {embedding_rows:,}"
        )
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if vocabulary.model == BYTE_LEVEL_BPE:
        splitting = _splitting_of(vocabulary)
        _use_byte_level_bpe(tokenizer, vocabulary, splitting)
        adds_bos_by_default = splitting.adds_bos
    else:
        _use_character_bpe(tokenizer, vocabulary)
        adds_bos_by_default = True
    _add_special_tokens(tokenizer, vocabulary)

    is_sentencepiece = vocabulary.model == SENTENCEPIECE
    bos = vocabulary.token_for("bos", _SENTENCEPIECE_BOS_ID if is_sentencepiece else None)
    eos = vocabulary.token_for("eos", _SENTENCEPIECE_EOS_ID if is_sentencepiece else None)
    # Some of Gemma 4's files wrongly say that it has no BOS.
    adds_bos = vocabulary.get("add_bos_token", bool, adds_bos_by_default) or vocabulary.model == GEMMA4_BPE
    adds_eos = vocabulary.get("add_eos_token", bool, False)
    first_token = bos if adds_bos else None
    last_token = eos if adds_eos else None
    tokenizer.post_processor = _wrapping_in(vocabulary, first_token, last_token)
    return FileTokenizer(vocabulary, tokenizer, _chat_template(file, first_token), bos, eos)


# Byte-level BPE.


def _splitting_of(vocabulary: Vocabulary) -> Splitting:
    name = vocabulary.get("pre", str, "")
    if not name:
        message = "This file doesn't say how to split text (tokenizer.ggml.pre), so its replies may be poor."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return SPLITTINGS[name or "default"]


def _use_byte_level_bpe(tokenizer: tokenizers.Tokenizer, vocabulary: Vocabulary, splitting: Splitting) -> None:
    tokenizer.model = models.BPE(vocabulary.ids, vocabulary.merges(), ignore_merges=splitting.whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.Sequence([*_user_token_respellings(vocabulary), decoders.ByteLevel()])


def _user_token_respellings(vocabulary: Vocabulary) -> list[decoders.Replace]:
    """A user-defined token is plain text, but the decoder takes it for bytes if all its letters can stand for bytes.

    So each such token is first replaced by the letters that stand for its own UTF-8.
    """
    letter_by_byte = gguf.vocab.bytes_to_unicode()
    letters = set(letter_by_byte.values())
    respellings = []
    for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True):
        if kind == TokenType.USER_DEFINED and not token.isascii() and letters.issuperset(token):
            spelling = "".join(letter_by_byte[byte] for byte in token.encode())
            respellings.append(decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), spelling))
    return respellings


# SentencePiece and Gemma 4, which merge characters and fall back on bytes.


def _use_character_bpe(tokenizer: tokenizers.Tokenizer, vocabulary: Vocabulary) -> None:
    is_gemma4 = vocabulary.model == GEMMA4_BPE
    merges = vocabulary.merges() if is_gemma4 else _merges_by_score(vocabulary)
    tokenizer.model = models.BPE(vocabulary.ids, merges, byte_fallback=True)
    if is_gemma4:
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")

    normalizing = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", bool, not is_gemma4):
        normalizing.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1, right=0))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring token, which is BPE with every split as a merge."""
    ids = vocabulary.ids
    scores = vocabulary.get_list("scores", float | int, [0.0] * len(ids))
    if len(scores) != len(ids):
        raise vocabulary.file.error("the vocabulary has the wrong number of scores")
    if len(set(scores)) == 1:  # Equal scores give no order, so the file's merges are better if it has any.
        merges = vocabulary.merges(default=[])
        if merges:
            return merges

    merges = []
    for token in sorted(ids, key=lambda token: -scores[ids[token]]):
        if len(token) > MAX_MERGED_LENGTH:
            continue
        splits = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        pairs = [(left, right) for left, right in splits if left in ids and right in ids]
        merges += sorted(pairs, key=lambda pair: ids[pair[0]])
    return merges


# Special tokens and chat.


def _add_special_tokens(tokenizer: tokenizers.Tokenizer, vocabulary: Vocabulary) -> None:
    # Phi-3's special tokens absorb the spaces after them. llama.cpp also knows this only by the model's name.
    name = vocabulary.file.get("general.name", str, "").lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    special_kinds = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    added = []
    for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True):
        if kind in special_kinds:
            absorbs_spaces = is_phi3 and token not in _PHI3_KEEPS_SPACES_AFTER
            is_plain_text = kind == TokenType.USER_DEFINED
            added.append(AddedToken(token, normalized=False, special=not is_plain_text, rstrip=absorbs_spaces))
    tokenizer.add_tokens(added)


def _wrapping_in(vocabulary: Vocabulary, first: str | None, last: str | None) -> processors.TemplateProcessing:
    """A post-processor that puts these tokens around an encoded text."""
    template = ["$A"]  # the text itself
    special_tokens = []
    if first:
        template.insert(0, "first")
        special_tokens.append(("first", vocabulary.ids[first]))
    if last:
        template.append("last")
        special_tokens.append(("last", vocabulary.ids[last]))
    return processors.TemplateProcessing(single=template, special_tokens=special_tokens)


def _chat_template(file: ModelFile, bos: str | None) -> str | None:
    """Chats are encoded with nothing added, so the template must write BOS, once, if the model wants it."""
    template = file.get("tokenizer.chat_template", str, "")
    if template and bos and "bos_token" not in template and bos not in template:
        return "{{ bos_token }}" + template
    return template or None
