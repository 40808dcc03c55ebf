"""The options of a request. With none given, a reply is greedy and ends only where the model or the context does."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from ..errors import InputError
from ..files.model import ModelFile

T = TypeVar("T")
MOST_STOP_CHARACTERS = 4096
MOST_GRAMMAR_CHARACTERS = 1 << 18
LONGEST_ERROR = 300  # characters of another library's message, which may quote a whole request

Fraction = Annotated[float, Meta(ge=0, le=1)]
PenaltyAmount = Annotated[float, Meta(ge=-100, le=100)]
TokenCount = Annotated[int, Meta(ge=-1, le=2**31 - 1)]  # -1 is no limit.

LLAMA_SERVER_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
# OpenAI's and llama-server's names for options, each with the fields that it sets.
ALIASES = {
    "max_completion_tokens": ("max_tokens",),
    "n_predict": ("max_tokens",),
    "repeat_penalty": ("repetition_penalty",),
    "repeat_last_n": ("repetition_context_size", "presence_context_size", "frequency_context_size"),
    "thinking_budget_tokens": ("reasoning_budget",),
    "reasoning_budget_tokens": ("reasoning_budget",),
}


class _FileDefault(NamedTuple):
    key: str
    option: str
    kind: type


_FILE_DEFAULTS = [
    _FileDefault("general.sampling.temp", "temperature", float),
    _FileDefault("general.sampling.top_k", "top_k", int),
    _FileDefault("general.sampling.top_p", "top_p", float),
    _FileDefault("general.sampling.min_p", "min_p", float),
    _FileDefault("general.sampling.xtc_probability", "xtc_probability", float),
    _FileDefault("general.sampling.xtc_threshold", "xtc_threshold", float),
    _FileDefault("general.sampling.penalty_repeat", "repetition_penalty", float),
    _FileDefault("general.sampling.penalty_last_n", "repeat_last_n", int),
]


class Options(Struct, kw_only=True, frozen=True):
    """A request's options, checked. `keywords.py` lists them again for type checkers."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0
    top_k: TokenCount = 0
    top_p: Fraction = 1
    min_p: Fraction = 0
    xtc_probability: Fraction = 0
    xtc_threshold: Fraction = 0.1  # Above 0.5, no two tokens can reach it, so XTC removes none.
    repetition_penalty: Annotated[float, Meta(ge=0, le=100)] = 1  # Both 0 and 1 are no penalty.
    presence_penalty: PenaltyAmount = 0
    frequency_penalty: PenaltyAmount = 0
    repetition_context_size: TokenCount = 64
    presence_context_size: TokenCount = 64
    frequency_context_size: TokenCount = 64
    logit_bias: dict[int, Annotated[float, Meta(ge=-1e30, le=1e30)] | bool] = {}  # False bans a token.
    seed: int | None = None  # Both None and -1 are a random one.
    max_tokens: TokenCount = -1
    reasoning_budget: TokenCount = -1
    stop: str | Annotated[list[str], Meta(max_length=256)] = []
    ignore_eos: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None  # None is no log-probabilities at all.
    prompt_logprobs: bool = False
    json_schema: dict[str, Any] | None = None
    strict_schema: bool = False  # whether `json_schema` is refused if any of it can't be enforced
    grammar: Annotated[str, Meta(max_length=MOST_GRAMMAR_CHARACTERS)] = ""
    cache_prompt: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""  # Requests share cached prefixes only if theirs are equal.
    speculate: bool = True

    def __post_init__(self) -> None:
        if not -1 <= (self.seed or 0) < 2**64:
            raise ValueError("seed must be from -1 to 2**64 - 1")
        if sum(map(len, self.stops)) > MOST_STOP_CHARACTERS:
            raise ValueError(f"stop may have at most {MOST_STOP_CHARACTERS:,} characters in all")
        if self.prompt_logprobs and self.top_logprobs is None:
            raise ValueError("prompt_logprobs needs top_logprobs")
        if self.grammar and self.json_schema is not None:
            raise ValueError("grammar and a JSON schema can't both be given")

    @property
    def stops(self) -> list[str]:
        """The stop texts, less any that are empty."""
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


OPTION_NAMES = (*Options.__struct_fields__, *ALIASES)  # An alias comes later, so it wins if both names are given.


class FieldError(InputError):
    """Some data doesn't have the type that it must. `field` is empty if the fault is in the whole of it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem


def checked(given: Any, kind: type[T], names: Mapping[str, str] | None = None) -> T:
    """Convert plain data to this type, or raise an `InputError` that names the wrong field. A null is an absent field.

    `names` has what the user called each field, where that was something else.
    """
    if isinstance(given, dict):
        given = {key: _int_if_whole(value) for key, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except (msgspec.ValidationError, RecursionError) as error:
        # msgspec writes, for example: Expected `int`, got `str` - at `$.top_k`
        problem, _, path = str(error).partition(" - at `")
        field = path.rpartition("$")[2].strip(".`")
        name = (names or {}).get(field, field)
        problem = problem[:LONGEST_ERROR]
        raise FieldError(name, problem) from None


def _int_if_whole(value: Any) -> Any:
    """JSON has one type of number, and some clients write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def options_from(*layers: Mapping[str, Any]) -> Options:
    """The options that some mappings give together. A later mapping wins, and a key that is no option is ignored."""
    fields = {}
    names = {}
    for layer in layers:
        for name in OPTION_NAMES:
            if layer.get(name) is not None:
                for field in ALIASES.get(name, [name]):
                    fields[field] = layer[name]
                    names[field] = name
    if "logit_bias" in fields:
        fields["logit_bias"] = _as_json_object(fields["logit_bias"])
    return checked(fields, Options, names)


def _as_json_object(biases: Any) -> Any:
    """Python gives ids as numbers, OpenAI's API as texts, and llama-server's in a list of pairs."""
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        return {str(_int_if_whole(token)): bias for token, bias in biases}
    if isinstance(biases, Mapping):
        return {str(token): bias for token, bias in biases.items()}
    return biases


def file_defaults(file: ModelFile) -> dict[str, Any]:
    """The sampling options that the file recommends, and otherwise llama-server's defaults."""
    defaults: dict[str, Any] = dict(LLAMA_SERVER_DEFAULTS)
    for entry in _FILE_DEFAULTS:
        if entry.key in file.metadata:
            defaults[entry.option] = round(file.get(entry.key, entry.kind), 6)  # This undoes float32's rounding.
    try:
        options_from(defaults)
    except InputError as error:
        raise file.error(f"general.sampling has a wrong value: {error}") from None
    return defaults
