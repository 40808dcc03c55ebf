"""A tokenizer from GGUF metadata alone, giving llama.cpp's ids."""

import functools
import importlib
from typing import Any, NamedTuple

from gguf import TokenType
from mlx_lm import tokenizer_utils
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ..files.model import ModelFile
from .adapter import tool_parser_name

MAX_MERGED_LENGTH = 512  # Real pieces are far shorter, and trying every split costs the square of the length.
_SPACE = "\u2581"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NOT_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[[\p{L}\p{M}]&&[^a-z]]", r"[[\p{L}\p{M}]&&[^A-Z]]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _pattern(words: str, digits: int, after_symbols: str = "") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str) -> str:
    return f"{_NOT_WORD}{_UPPER}*{_LOWER}+{ending}|{_NOT_WORD}{_UPPER}+{_LOWER}*{ending}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # A word that is in the vocabulary isn't built up by merges.
    adds_bos: bool = False


_WORDS = rf"{_CONTRACTION}|{_NOT_WORD}\p{{L}}+"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2": _Splitting((_GPT2,)),
        "smollm": _Splitting((r"\p{N}", _GPT2)),
        "qwen2 deepseek-r1-qwen": _Splitting((_pattern(_WORDS, 1),)),
        "llama-bpe llama3 llama-v3 falcon3": _Splitting((_pattern(_WORDS, 3),), whole_words=True, adds_bos=True),
        "tekken pixtral": _Splitting((_pattern(_cased_words(""), 1, "/"),), whole_words=True, adds_bos=True),
        "gpt-4o": _Splitting((_pattern(_cased_words(f"{_CONTRACTION}?"), 3, "/"),)),
    }.items()
    for name in names.split()
}
# Tokens that end a turn or a text. Files often name only one of them as EOS.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
)


class _Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.tokens: list[str] = self.listed("tokens", str)
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.kinds = self.listed("token_type", int, [TokenType.NORMAL.value] * len(self.tokens))
        if not len(self.ids) == len(self.kinds) == len(self.tokens) > 0:
            raise file.error("the vocabulary is empty, repeats a token, or has the wrong number of token types")

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        return self.file.get(f"tokenizer.ggml.{key}", kind, default)

    def listed(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        items = self.get(key, list, default)
        if items and not isinstance(items[0], kind):
            raise self.file.error(f"tokenizer.ggml.{key} should be a list of {kind.__name__}")
        return items

    def named(self, role: str, default: int = -1) -> str | None:
        index = self.get(f"{role}_token_id", int, default)
        return self.tokens[index] if 0 <= index < len(self.tokens) else None


def build_tokenizer(file: ModelFile, embedding_rows: int | None = None) -> Any:
    vocabulary = _Vocabulary(file)
    if embedding_rows not in (None, len(vocabulary.tokens)):
        raise file.error(
            f"the vocabulary has {len(vocabulary.tokens):,} tokens, but the embedding has {embedding_rows:,}"
        )
    kind = vocabulary.get("model", str)
    if kind not in ("llama", "gpt2"):
        raise file.unsupported(f"the tokenizer {kind!r} isn't supported; 'llama' (SentencePiece) and 'gpt2' (BPE) are")
    pieces = kind == "llama"
    # transformers copies the tokenizer that it is given, so it gets an empty one, which is then filled.
    fast = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), clean_up_tokenization_spaces=False)
    tokenizer = fast.backend_tokenizer
    detokenizer, adds_bos = (_sentencepiece if pieces else _byte_pairs)(tokenizer, vocabulary)
    _add_special_tokens(tokenizer, vocabulary)
    bos, eos = vocabulary.named("bos", 1 if pieces else -1), vocabulary.named("eos", 2 if pieces else -1)
    first = bos if vocabulary.get("add_bos_token", bool, adds_bos) else None
    last = eos if vocabulary.get("add_eos_token", bool, False) else None
    around = [(role, vocabulary.ids[token]) for role, token in (("first", first), ("last", last)) if token]
    template = ["first"] * bool(first) + ["$A"] + ["last"] * bool(last)
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=around)

    fast.bos_token, fast.eos_token, fast.chat_template = bos, eos, _chat_template(file, first)
    endings = (*_ENDINGS, vocabulary.named("eot"), vocabulary.named("eom"))
    stops = {vocabulary.ids[token] for token in endings if token in vocabulary.ids}
    return tokenizer_utils.TokenizerWrapper(fast, detokenizer, eos_token_ids=stops, **_tool_calling(fast))


def _byte_pairs(tokenizer: Tokenizer, vocabulary: _Vocabulary) -> tuple[Any, bool]:
    """Fills the tokenizer, and returns its detokenizer and whether it adds BOS by default."""
    name = vocabulary.get("pre", str, "")
    if name not in _SPLITTINGS:
        raise vocabulary.file.unsupported(
            f"tokenizer.ggml.pre is {name!r}, and only these are known: {', '.join(_SPLITTINGS)}"
        )
    splitting, ids = _SPLITTINGS[name], vocabulary.ids
    pairs = (merge.partition(" ")[::2] for merge in vocabulary.listed("merges", str))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    tokenizer.model = models.BPE(ids, merges, ignore_merges=splitting.whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer_utils.BPEStreamingDetokenizer, splitting.adds_bos


def _sentencepiece(tokenizer: Tokenizer, vocabulary: _Vocabulary) -> tuple[Any, bool]:
    """SentencePiece joins the neighbours that make the best-scoring token, which is BPE with every split as a merge."""
    ids, scores = vocabulary.ids, vocabulary.listed("scores", float, [0.0] * len(vocabulary.tokens))
    if len(scores) != len(ids):
        raise vocabulary.file.error("the vocabulary has the wrong number of scores")
    merges = []
    for token in sorted(ids, key=lambda token: -scores[ids[token]]):
        splits = ((token[:cut], token[cut:]) for cut in range(1, len(token) if len(token) <= MAX_MERGED_LENGTH else 0))
        merges += sorted(((a, b) for a, b in splits if a in ids and b in ids), key=lambda pair: ids[pair[0]])
    tokenizer.model = models.BPE(ids, merges, byte_fallback=True)
    prefixed = vocabulary.get("add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    )
    restore = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(restore + [decoders.Strip(" ", 1, 0)] * prefixed)
    return functools.partial(tokenizer_utils.SPMStreamingDetokenizer, trim_space=prefixed), True


def _add_special_tokens(tokenizer: Tokenizer, vocabulary: _Vocabulary) -> None:
    name = vocabulary.file.get("general.name", str, "").lower()
    eats_spaces = "phi-3" in name or "phi3" in name  # llama.cpp knows this by the model's name, too.
    added = [
        AddedToken(
            token,
            normalized=False,
            special=kind != TokenType.USER_DEFINED or token in _ENDINGS,
            rstrip=eats_spaces and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.kinds, strict=True)
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED) or token in _ENDINGS
    ]
    tokenizer.add_tokens(added)


def _chat_template(file: ModelFile, bos: str | None) -> str | None:
    """Chats are encoded with nothing added, so the template must write BOS, once, if the model wants it."""
    template = file.get("tokenizer.chat_template", str, "")
    if template and bos and "bos_token" not in template and bos not in template:
        return "{{ bos_token }}" + template
    return template or None


def _tool_calling(tokenizer: Any) -> dict[str, Any]:
    if (name := tool_parser_name(tokenizer)) is None:
        return {}
    parser = importlib.import_module(f"mlx_lm.tool_parsers.{name}")
    return {
        "tool_parser": parser.parse_tool_call,
        "tool_call_start": parser.tool_call_start,
        "tool_call_end": parser.tool_call_end,
    }
