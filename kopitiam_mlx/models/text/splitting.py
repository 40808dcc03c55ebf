"""How each `tokenizer.ggml.pre` cuts text into words, before any merges. Patterns are applied in turn."""

from typing import NamedTuple

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_NOT_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[[\p{L}\p{M}]&&[^a-z]]", r"[[\p{L}\p{M}]&&[^A-Z]]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_NOT_WORD}\p{{L}}+"
_WORDS_WITH_MARKS = rf"{_CONTRACTION}|{_NOT_WORD}[\p{{L}}\p{{M}}]+"
_EASTERN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# DeepSeek's first tokenizer lists the cased letters, but for those in these ranges.
_LEFT_OUT = ("560-588", "10C7-10FF", "1C80-1C8A", "2D00-2D2D", "A790-AB68", "10570-105BC", "10D50-10D85", "16E40-1DF2A")
_CASED = r"[[\p{Lu}\p{Ll}\p{Lt}]&&[^" + "".join(r"\x{%s}-\x{%s}" % tuple(span.split("-")) for span in _LEFT_OUT) + "]]"  # noqa: UP031


def _pattern(words: str, digits: int, after_symbols: str = "", not_symbols: str = "") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}{not_symbols}]+[\r\n{after_symbols}]*|{_SPACES}"


def _cased_words(ending: str = "") -> str:
    return f"{_NOT_WORD}{_UPPER}*{_LOWER}+{ending}|{_NOT_WORD}{_UPPER}+{_LOWER}*{ending}"


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # A word that is in the vocabulary isn't built up by merges.
    adds_bos: bool = False


_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
_ASCII_AND_WIDE_MARKS = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
        "gpt-2 gigachat phi-2 mpt olmo granite-docling": Splitting((_GPT2,)),
        "smollm starcoder refact command-r": Splitting((r"\p{N}", _GPT2)),
        "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
        "qwen2 deepseek-r1-qwen": Splitting((_pattern(_WORDS, 1),)),
        "qwen35": Splitting((_pattern(_WORDS_WITH_MARKS, 1, not_symbols=r"\p{M}"),)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((_pattern(_WORDS, 3),), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe chatglm-bpe": Splitting((_pattern(_WORDS, 3),)),
        "glm4 glm5": Splitting((_pattern(_WORDS, 3),), whole_words=True),
        "tekken pixtral": Splitting((_pattern(_cased_words(), 1, "/"),), whole_words=True, adds_bos=True),
        "gpt-4o llama4 kanana2": Splitting((_pattern(_cased_words(f"{_CONTRACTION}?"), 3, "/"),)),
        "kimi-k2": Splitting((_pattern(rf"\p{{Han}}+|{_NOT_WORD}[\p{{L}}&&\P{{Han}}]+{_CONTRACTION}?", 3),)),
        "deepseek-llm": Splitting(
            (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_ASCII_AND_WIDE_MARKS}+", r"\s+\z", _EASTERN, r"\p{N}+")
        ),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, r"\p{N}")),
        "deepseek-v3 joyai-llm": Splitting(
            (r"\p{N}{1,3}", r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+", f"{_DEEPSEEK_WORDS}|{_SPACES}")
        ),
    }.items()
    for name in names.split()
}
