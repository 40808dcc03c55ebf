"""What the APIs share in translating a request's body to the engine's request."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from msgspec import Struct

from ..chat.messages import Chat
from ..engine.codec import Codec
from ..engine.job import Job
from ..engine.options import Options, checked, options_from
from ..engine.reply import Reply
from ..engine.requests import Request
from ..errors import ContextError, InputError
from .exchange import Exchange
from .failures import Refusal

MOST_BIASED_CHARACTERS = 1 << 16  # in all the texts of a `logit_bias`
_RANDOM_SEED = 2**32 - 1  # It is llama-server's other spelling of -1.
_TOKEN_ID = re.compile(r"-?[0-9]+")
_DEFAULT_SAMPLERS = ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]


class PromptObject(Struct):
    """llama-server's shape for a text that may come with media."""

    prompt_string: str
    multimodal_data: list[str] | None = None


# A prompt or a list of them. A prompt is a text, or a list of token ids that may have texts among them.
TextsOrTokens = str | PromptObject | list[str | int | PromptObject | list[int | str]]
HarmlessValues = Mapping[str, tuple[Any, ...]]  # for each unsupported field, the values that change nothing

# Options of OpenAI, llama-server or mlx-lm that we lack and that could change an answer. A request is refused if it
# gives one any value but null or those listed here.
UNSUPPORTED: HarmlessValues = {
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "n_indent": (0,),
    "top_n_sigma": (-1, 0),
    "t_max_predict_ms": (-1, 0),
    "typical_p": (1,),
    "typ_p": (1,),
    "tfs_z": (1,),
    "best_of": (1,),
    "lora": ([],),
    "adapters": ("", []),
    "response_fields": ([],),
    "grammar_triggers": ([],),
    "preserved_tokens": ([],),
    "functions": ([],),
    "mcp_servers": ([],),
    "grammar_lazy": (False,),
    "post_sampling_probs": (False,),
    "return_tokens": (False,),
    "reasoning_control": (False,),
    "background": (False,),
    "suffix": ("",),
    "reasoning_budget_message": ("",),
    "reasoning_budget_start_tag": ("",),
    "reasoning_budget_end_tag": ("",),
    "reasoning_budget_end_tags": ([],),
    "samplers": (_DEFAULT_SAMPLERS, ["penalties", "dry", "top_n_sigma", *_DEFAULT_SAMPLERS[1:]], "edskypmxt"),
    "audio": (),
    "web_search_options": (),
    "role_mapping": (),
    "chat_template": (),
    "conversation": (),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "function_call": ("none",),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    "truncation": ("disabled",),
}
# The same, for the APIs whose answer has one choice and no log-probabilities or progress.
ONE_PLAIN_CHOICE: HarmlessValues = {
    "n": (1,),
    "n_cmpl": (1,),
    "n_probs": (0,),
    "top_logprobs": (0,),
    "return_progress": (False,),
}
# Only an API's translation sets these options, because their meaning in a body differs from the engine's.
_NEVER_FROM_BODY = ("top_logprobs", "prompt_logprobs")


class SchemaField(Struct):
    """An object that may hold a JSON schema."""

    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(SchemaField, kw_only=True):
    """The format that an answer must have. Chat completions put the schema in `json_schema`, and the others don't."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaField | None = None


def format_options(response_format: ResponseFormat | None) -> dict[str, Any]:
    """The engine's options that enforce a format."""
    if response_format is None or response_format.type == "text":
        return {}
    field = response_format.json_schema or response_format
    if field.schema is not None:
        return {"json_schema": field.schema, "strict_schema": field.strict}
    if response_format.type == "json_schema":
        raise InputError("a format of type json_schema needs a schema")
    return {"json_schema": {"type": "object"}}


def options_of(
    exchange: Exchange, translated: Mapping[str, Any], also_unsupported: HarmlessValues, obeyed: Collection[str] = ()
) -> Options:
    """A request's options. The body's fields override the server's defaults, and `translated` overrides both.

    `translated` has the options that this API calls by other names, and `obeyed` the fields that only it supports.
    """
    unsupported = {**UNSUPPORTED, **also_unsupported}
    refuse_unsupported(exchange, {name: unsupported[name] for name in unsupported if name not in obeyed})
    from_body = {name: value for name, value in exchange.body.items() if name not in _NEVER_FROM_BODY}
    from_body["logit_bias"] = _biases_by_id(from_body.get("logit_bias"), exchange.engine.preparer.codec)
    if from_body.get("seed") == _RANDOM_SEED:
        from_body["seed"] = -1
    temperature = from_body.get("temperature")
    if isinstance(temperature, int | float) and temperature < 0:  # llama-server takes that as greedy.
        from_body["temperature"] = 0
    return options_from(exchange.engine.defaults, from_body, translated)


def refuse_unsupported(exchange: Exchange, unsupported: HarmlessValues) -> None:
    """Refuse a request, by the field's name, if it asks for something that we lack."""
    body = exchange.body
    for name, harmless in unsupported.items():
        if body.get(name) is not None and body[name] not in harmless:
            raise Refusal(400, f"{name} isn't supported")


def _biases_by_id(biases: Any, codec: Codec) -> Any:
    """Give the bias of a text to each of its tokens. What is malformed is left for `Options` to refuse."""
    if isinstance(biases, dict):
        # An object's keys are all strings, so there a number in a string is an id.
        is_text = {key: not _TOKEN_ID.fullmatch(key) for key in biases}
        by_text = [(key, bias) for key, bias in biases.items() if is_text[key]]
        by_id = [[key, bias] for key, bias in biases.items() if not is_text[key]]
    elif isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        by_text = [(key, bias) for key, bias in biases if isinstance(key, str)]
        by_id = [[key, bias] for key, bias in biases if not isinstance(key, str)]
    else:
        return biases

    if sum(len(text) for text, _ in by_text) > MOST_BIASED_CHARACTERS:
        raise InputError(f"the texts in logit_bias may have at most {MOST_BIASED_CHARACTERS:,} characters in all")
    for text, bias in by_text:
        if text:
            by_id += [[token, bias] for token in codec.encode(text, parse_special=False)]
    return by_id


def chat_of(exchange: Exchange, fields: Mapping[str, Any]) -> Chat:
    """A checked chat from fields in OpenAI's shapes. If it says nothing of reasoning, it gets the server's default."""
    chat = checked({"chat_template_kwargs": exchange.body.get("chat_template_kwargs"), **fields}, Chat)
    if chat.think is None and not chat.reasoning_effort and "enable_thinking" not in chat.chat_template_kwargs:
        chat.think = exchange.service.think
    if chat.image_count and exchange.engine.has_vision:  # A small file can have many pixels to decode.
        exchange.note_slow_work()
    return chat


def prompts_of(given: TextsOrTokens) -> list[Any]:
    """The prompts in a field that may hold one or several. A list that has a token id in it is one prompt."""
    if not isinstance(given, list) or not given or any(isinstance(item, int) for item in given):
        return [given]
    return given


def plain_prompt(exchange: Exchange, prompt: str | PromptObject | list[Any]) -> str | list[int]:
    """One of those prompts as the engine takes it: a text, or token ids."""
    if isinstance(prompt, PromptObject):
        if prompt.multimodal_data:
            raise InputError("multimodal_data isn't supported")
        return prompt.prompt_string
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return prompt

    codec = exchange.engine.preparer.codec
    context = exchange.engine.context
    ids: list[int] = []
    for position, item in enumerate(prompt):
        if len(ids) > context:
            raise ContextError(len(ids) * len(prompt) // position, context, is_estimate=True)
        if isinstance(item, int):
            ids.append(item)
        elif not isinstance(item, str):
            raise InputError("a prompt with token ids may hold only ids and texts")
        elif item:
            ids += codec.encode(item, context)
    return codec.with_bos(ids) if isinstance(prompt[0], str) else ids


def jobs_of(exchange: Exchange, requests: Iterable[Request]) -> list[Job]:
    """A job for each choice of each request. This is slow, so call it off the event loop."""
    jobs = []
    for request in requests:
        jobs += exchange.engine.preparer.jobs(request)
    return jobs


async def start_requests(exchange: Exchange, *requests: Request) -> list[Reply]:
    """Prepare requests off the event loop, start them, and return a reply for each choice of each."""
    return exchange.start(await exchange.off_loop(jobs_of, exchange, requests))
