"""OpenAI's Responses API, which Codex and the Vercel AI SDK use."""

from typing import Any, Literal

from msgspec import Struct, structs

from ..engine.options import TokenCount, checked
from ..engine.requests import Request
from ..errors import InputError
from .answers import ApiAnswer, JsonObject
from .custom_tools import InputFormat, as_function
from .exchange import Exchange
from .responses_input import all_items, chat_messages, flat_name
from .responses_output import ClientTool, ResponsesAnswer
from .translating import ONE_PLAIN_CHOICE, ResponseFormat, chat_of, format_options, options_of, start_requests

_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


class ResponsesTool(Struct):
    """An entry in a request's `tools`: a function, a custom tool, a built-in tool, or a namespace of tools."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: "list[ResponsesTool] | None" = None  # of a namespace
    namespace: str | None = None


class ResponsesToolChoice(Struct):
    """A `tool_choice` that names one tool, or lists those that are allowed."""

    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponsesTool] = []


class ResponsesReasoning(Struct, frozen=True):
    """A request's `reasoning`."""

    effort: str | None = None


class ResponsesText(Struct, frozen=True):
    """A request's `text`."""

    format: ResponseFormat | None = None


class ResponsesBody(Struct):
    """The fields that we read of a request for a response, beyond the engine's own options."""

    input: str | list[JsonObject] = []
    previous_response_id: str | None = None
    store: bool = True
    instructions: str = ""
    tools: list[ResponsesTool] = []
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ResponsesReasoning = ResponsesReasoning()
    text: ResponsesText = ResponsesText()
    max_output_tokens: TokenCount | None = None
    stream: bool = False


async def responses(exchange: Exchange) -> ApiAnswer:
    """Handle `POST /responses`."""
    body = checked(exchange.body, ResponsesBody)
    await exchange.use_model()
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = await exchange.off_loop(all_items, exchange, body.previous_response_id, given)
    if not items and "input" not in exchange.body:
        raise InputError("the request needs input, or a previous_response_id")
    tools = await exchange.off_loop(_offered_tools, body, items)
    (reply,) = await start_requests(exchange, await exchange.off_loop(_request, exchange, body, items, tools))

    input_digests = await exchange.off_loop(exchange.service.responses.add_input, items) if body.store else None
    client_tools = {name: ClientTool(tool.namespace, tool.name, tool.type == "custom") for name, tool in tools.items()}
    return ResponsesAnswer(reply, exchange, client_tools, input_digests)


def _request(
    exchange: Exchange, body: ResponsesBody, items: list[JsonObject], tools: dict[str, ResponsesTool]
) -> Request:
    messages = chat_messages(items)
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    chat_fields = {
        "messages": messages,
        "tools": [{"function": _function(name, tool)} for name, tool in tools.items()],
        "tool_choice": _chat_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
    }
    translated = {"max_tokens": body.max_output_tokens, **format_options(body.text.format)}
    options = options_of(exchange, translated, also_unsupported={**ONE_PLAIN_CHOICE, "prompt": ()})
    return Request(chat_of(exchange, chat_fields), options)


def _offered_tools(body: ResponsesBody, items: list[JsonObject]) -> dict[str, ResponsesTool]:
    """The tools that the model can call, by their flat names."""
    entries = list(body.tools)
    for item in items:
        if item.get("type") in _ITEMS_WITH_TOOLS:
            entries += checked(item.get("tools"), list[ResponsesTool])
    tools = _by_flat_name(entries)
    choice = body.tool_choice
    if isinstance(choice, str) or choice.type != "allowed_tools":
        return tools
    allowed = _by_flat_name(choice.tools)
    return {name: tool for name, tool in tools.items() if name in allowed}


def _by_flat_name(entries: list[ResponsesTool]) -> dict[str, ResponsesTool]:
    """The functions and custom tools, with those in namespaces. Built-in ones, such as web search, are skipped."""
    tools = []
    for entry in entries:
        if entry.type == "namespace":
            tools += [structs.replace(tool, namespace=entry.name) for tool in entry.tools or []]
        else:
            tools.append(entry)
    return {flat_name(tool.namespace, tool.name): tool for tool in tools if tool.type in ("function", "custom")}


def _function(name: str, tool: ResponsesTool) -> JsonObject:
    if tool.type == "custom":
        return as_function(name, tool.description, tool.format)
    return {"name": name, "description": tool.description, "parameters": tool.parameters, "strict": tool.strict}


def _chat_tool_choice(choice: str | ResponsesToolChoice) -> str | JsonObject:
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        return choice.mode
    return {"function": {"name": flat_name(choice.namespace, choice.name)}}
