"""How each value of `tokenizer.ggml.pre` cuts text into words before any merges. The patterns match llama.cpp's."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """A pre-tokenizer for byte-level BPE, and the defaults that llama.cpp ties to its name."""

    patterns: tuple[str, ...]  # Each in turn cuts the pieces that the earlier ones left.
    whole_words: bool = False  # A word that is in the vocabulary isn't built up by merges.
    adds_bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# Words.
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"  # A word may take one space or symbol before it.
_UPPER = r"[[\p{L}\p{M}]&&[^a-z]]"
_LOWER = r"[[\p{L}\p{M}]&&[^A-Z]]"
_WORDS = rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+"
_WORDS_WITH_MARKS = rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}]+"
_WORDS_WITH_JOINERS = rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}\x{{200C}}\x{{200D}}]+"
_KIMI_WORDS = rf"\p{{Han}}+|{_WORD_PREFIX}[\p{{L}}&&\P{{Han}}]+{_CONTRACTION}?"

# DeepSeek's classes of characters.
_ASIAN_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_HAN_AND_KANA = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_ASCII_AND_WIDE_MARKS = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"
_DEEPSEEK_V3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
# DeepSeek's first tokenizer lists every cased letter except those in these ranges.
_UNLISTED_LETTERS = (
    r"\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}"
)
_DEEPSEEK_LETTER = r"[[\p{Lu}\p{Ll}\p{Lt}]&&[^" + _UNLISTED_LETTERS + "]]"


def _gpt4_style(words: str, *, max_digits: int, after_symbols: str = "", not_symbols: str = "") -> str:
    """Words, short runs of digits, runs of symbols with the line breaks after them, and spaces."""
    digits = rf"\p{{N}}{{1,{max_digits}}}"
    symbols = rf" ?[^\s\p{{L}}\p{{N}}{not_symbols}]+[\r\n{after_symbols}]*"
    return f"{words}|{digits}|{symbols}|{_SPACES}"


def _camel_case_words(ending: str = "") -> str:
    """Words that end where a lower-case letter is followed by an upper-case one."""
    return f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{ending}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{ending}"


_QWEN2 = _gpt4_style(_WORDS, max_digits=1)
_QWEN35 = _gpt4_style(_WORDS_WITH_MARKS, max_digits=1, not_symbols=r"\p{M}")
_LLAMA3 = _gpt4_style(_WORDS, max_digits=3)
_TEKKEN = _gpt4_style(_camel_case_words(), max_digits=1, after_symbols="/")
_GPT4O = _gpt4_style(_camel_case_words(ending=f"{_CONTRACTION}?"), max_digits=3, after_symbols="/")
_KIMI = _gpt4_style(_KIMI_WORDS, max_digits=3)

# Each key lists the names that share a splitting.
_SPLITTINGS_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 gigachat phi-2 mpt olmo granite-docling": Splitting((_GPT2,)),
    "smollm starcoder refact command-r": Splitting((r"\p{N}", _GPT2)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "qwen2 deepseek-r1-qwen": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4 glm5": Splitting((_LLAMA3,), whole_words=True),
    "tekken pixtral": Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": Splitting((_GPT4O,)),
    "kimi-k2": Splitting((_KIMI,)),
    "k2-horizon": Splitting((_gpt4_style(_WORDS_WITH_JOINERS, max_digits=3),)),
    "deepseek-llm": Splitting(
        (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTER}+", rf"\s?{_ASCII_AND_WIDE_MARKS}+", r"\s+\z", _ASIAN_SCRIPTS, r"\p{N}+")
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, r"\p{N}")),
    "deepseek-v3 joyai-llm": Splitting((r"\p{N}{1,3}", _HAN_AND_KANA, f"{_DEEPSEEK_V3_WORDS}|{_SPACES}")),
}
SPLITTINGS = {name: splitting for names, splitting in _SPLITTINGS_BY_NAMES.items() for name in names.split()}
