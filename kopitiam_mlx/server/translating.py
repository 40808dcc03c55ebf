"""What the APIs share on the way in."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ..chat.messages import Chat
from ..engine.options import Options, checked, options_from
from ..engine.reply import Reply
from ..engine.requests import Request
from ..errors import InputError
from .exchange import Exchange

MOST_CHOICES = 128
# Options of OpenAI, llama-server or mlx-lm that could change a reply and that we lack, and the values that don't.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "dry_multiplier", "dynatemp_range", "n_indent", "n_probs"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "best_of"), (1,)),
    **dict.fromkeys(("lora", "grammar_triggers", "preserved_tokens", "functions", "mcp_servers"), ([],)),
    **dict.fromkeys(("grammar_lazy", "post_sampling_probs", "background"), (False,)),
    **dict.fromkeys(("suffix", "reasoning_budget_message"), ("",)),
    **dict.fromkeys(("samplers", "audio", "web_search_options", "role_mapping", "chat_template"), ()),
    **dict.fromkeys(("previous_response_id", "conversation"), ()),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "function_call": ("none",),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek"),
    "truncation": ("disabled",),
}


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Common(Struct, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1


class Schema(Struct):
    schema: dict[str, Any] | None = None


class Format(Schema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    def as_options(self) -> dict[str, Any]:
        schema = (self.json_schema or self).schema
        if self.type == "json_schema" and schema is None:
            raise InputError("a format of type json_schema needs a schema")
        return {} if self.type == "text" else {"json_schema": {"type": "object"} if schema is None else schema}


def refuse_unsupported(body: Mapping[str, Any], more: Mapping[str, tuple[Any, ...]]) -> None:
    for name, harmless in {**UNSUPPORTED, **more}.items():
        if body.get(name) is not None and body[name] not in harmless:
            raise InputError(f"{name} isn't supported")


def options_of(exchange: Exchange, *translated: Mapping[str, Any], **unsupported: tuple[Any, ...]) -> Options:
    """The server's defaults, then whatever in the body has an option's name, then what the API calls otherwise."""
    refuse_unsupported(exchange.body, unsupported)
    own = {name: value for name, value in exchange.body.items() if name not in ("top_logprobs", "prompt_logprobs")}
    return options_from(exchange.engine.defaults, own, *translated)


def chat_of(exchange: Exchange, fields: Mapping[str, Any]) -> Chat:
    chat = checked({"chat_template_kwargs": exchange.body.get("chat_template_kwargs"), **fields}, Chat)
    if chat.think is None and not chat.reasoning_effort and "enable_thinking" not in chat.chat_template_kwargs:
        chat.think = exchange.service.think
    return chat


async def started(exchange: Exchange, *requests: Request) -> list[Reply]:
    jobs = await exchange.off_loop(lambda: [job for each in requests for job in exchange.engine.preparer.jobs(each)])
    return exchange.start(jobs)
