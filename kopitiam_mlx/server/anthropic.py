"""Anthropic's messages, which Claude Code uses."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from ..chat.messages import Chat
from ..engine.options import TokenCount, checked
from ..engine.reply import Reply
from ..engine.requests import Request
from .answers import ApiAnswer, JsonObject, event
from .blocks import BlockAnswer, ContentBlock
from .content import message_content, message_text, with_prefix
from .exchange import Exchange
from .failures import Refusal
from .translating import ONE_PLAIN_CHOICE, ResponseFormat, chat_of, format_options, options_of, start_requests

# Claude Code starts its system prompt with this. It changes with each request, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^;\s]*;?)*+[ \t]*\r?\n?", re.MULTILINE)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class AnthropicMessage(Struct):
    """An entry in a request's `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[JsonObject]


class AnthropicTool(Struct):
    """An entry in a request's `tools`."""

    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # Anthropic's own tools have none, and are skipped.
    strict: bool | None = None


class AnthropicToolChoice(Struct, frozen=True):
    """A request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class AnthropicThinking(Struct):
    """A request's `thinking`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None


class AnthropicOutputConfig(Struct, frozen=True):
    """A request's `output_config`."""

    effort: str | None = None
    format: ResponseFormat | None = None


class AnthropicBody(Struct):
    """The fields that we read of a request for a message, beyond the engine's own options."""

    messages: list[AnthropicMessage]
    system: str | list[JsonObject] = ""
    tools: list[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: AnthropicThinking | None = None
    output_config: AnthropicOutputConfig = AnthropicOutputConfig()
    output_format: ResponseFormat | None = None  # an older name for `output_config.format`
    stop_sequences: list[str] | None = None
    stream: bool = False


async def messages(exchange: Exchange) -> ApiAnswer:
    """Handle `POST /messages`."""
    body = checked(exchange.body, AnthropicBody)
    await exchange.use_model()
    request = await exchange.off_loop(_request, exchange, body)
    (reply,) = await start_requests(exchange, request)
    return AnthropicAnswer(reply, exchange.model.name, request.options.max_tokens)


async def count_tokens(exchange: Exchange) -> JsonObject:
    """Handle `POST /messages/count_tokens`, which gives the length of a chat's prompt."""
    body = checked(exchange.body, AnthropicBody)
    await exchange.use_model()
    chat = await exchange.off_loop(_chat, exchange, body)
    return {"input_tokens": await exchange.off_loop(exchange.engine.preparer.count, chat)}


# From a request to a chat in OpenAI's shapes.


def _request(exchange: Exchange, body: AnthropicBody) -> Request:
    translated = {
        "stop": body.stop_sequences,
        "reasoning_budget": body.thinking.budget_tokens if body.thinking else None,
        **format_options(body.output_config.format or body.output_format),
    }
    options = options_of(exchange, translated, also_unsupported=ONE_PLAIN_CHOICE)
    return Request(_chat(exchange, body), options)


def _chat(exchange: Exchange, body: AnthropicBody) -> Chat:
    chat_messages = []
    for message in body.messages:
        chat_messages += _chat_messages(message)
    system = _system_text(body.system)
    if system and chat_messages:  # A system prompt alone is refused, as an empty chat.
        chat_messages.insert(0, {"role": "system", "content": system})
    fields = {
        "messages": chat_messages,
        "tools": [_chat_tool(tool) for tool in body.tools if tool.input_schema is not None],
        "tool_choice": _chat_tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "think": body.thinking.type != "disabled" if body.thinking else None,
        "reasoning_effort": body.output_config.effort,
    }
    return chat_of(exchange, fields)


def _as_blocks(content: str | list[JsonObject]) -> list[JsonObject]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _system_text(system: str | list[JsonObject]) -> str:
    texts = [_BILLING_HEADER.sub("", message_text("system", [block])) for block in _as_blocks(system)]
    return "\n".join(filter(None, texts))


def _chat_messages(message: AnthropicMessage) -> list[JsonObject]:
    """Each tool result becomes a message of its own, and the other blocks become one message after those."""
    if message.role == "system":
        system = _system_text(message.content)
        return [{"role": "system", "content": system}] if system else []
    results = []
    parts = []
    thoughts = []
    calls = []
    for block in _as_blocks(message.content):
        match block.get("type"):
            case "tool_result":
                results.append(_tool_result(block))
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "function": function})
            case "thinking":
                thoughts.append(message_text("assistant", block.get("thinking")))
            case "redacted_thinking":
                pass  # It is encrypted.
            case _:
                parts.append(block)
    if results and not (parts or thoughts or calls):
        return results
    rest = {
        "role": message.role,
        "content": message_content(message.role, parts),
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": calls,
    }
    return [*results, rest]


def _tool_result(block: JsonObject) -> JsonObject:
    content = message_content("tool", block.get("content"))
    if block.get("is_error"):
        content = with_prefix("Error: ", content)
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _chat_tool(tool: AnthropicTool) -> JsonObject:
    return {
        "function": {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.input_schema,
            "strict": tool.strict,
        }
    }


def _chat_tool_choice(choice: AnthropicToolChoice) -> str | JsonObject:
    match choice.type:
        case "any":
            return "required"
        case "tool":
            return {"function": {"name": choice.name}}
        case _:
            return choice.type


# From a reply to a message.


class AnthropicAnswer(BlockAnswer):
    """A reply as one of Anthropic's messages."""

    def __init__(self, reply: Reply, model: str, max_tokens: int) -> None:
        super().__init__(reply)
        self._max_tokens = max_tokens
        self._common_fields = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def summary(self) -> JsonObject:
        content = [_whole_block(block) for block in self.blocks]
        return {**self._common_fields, "content": content, **self._stop_fields(), "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        message: JsonObject = {
            **self._common_fields,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._input_usage() | {"output_tokens": 0},
        }
        yield _event("message_start", message=message)

    def block_start(self, block: ContentBlock) -> Iterator[bytes]:
        yield _event("content_block_start", index=block.index, content_block=_empty_block(block))

    def block_delta(self, block: ContentBlock, text: str) -> bytes:
        match block.kind:
            case "text":
                delta = {"type": "text_delta", "text": text}
            case "reasoning":
                delta = {"type": "thinking_delta", "thinking": text}
            case "call":
                delta = {"type": "input_json_delta", "partial_json": text}
        return _event("content_block_delta", index=block.index, delta=delta)

    def block_end(self, block: ContentBlock) -> Iterator[bytes]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block)}
            yield _event("content_block_delta", index=block.index, delta=delta)
        yield _event("content_block_stop", index=block.index)

    def ending(self) -> Iterator[bytes]:
        yield _event("message_delta", delta=self._stop_fields(), usage=self._usage())
        yield _event("message_stop")

    def ping(self) -> bytes:
        return self.open_stream() + _event("ping")

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.body, "error")

    def _stop_fields(self) -> JsonObject:
        reply = self.reply
        if reply.finish == "stop" and reply.stop_text:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_text}
        if reply.finish == "length" and reply.usage.tokens != self._max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS.get(reply.finish or ""), "stop_sequence": None}

    def _input_usage(self) -> JsonObject:
        usage = self.reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> JsonObject:
        usage = self.reply.usage
        details = {"thinking_tokens": usage.reasoning_tokens}
        return self._input_usage() | {"output_tokens": usage.tokens, "output_tokens_details": details}


def _event(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name)


def _empty_block(block: ContentBlock) -> JsonObject:
    """A block as it starts in a stream."""
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole_block(block: ContentBlock) -> JsonObject:
    match block.kind:
        case "call":  # `input` must be an object, and half of the arguments aren't one.
            fields = {"input": {} if block.is_cut_off else json.loads(block.text)}
        case "reasoning":
            fields = {"thinking": block.text, "signature": _signature(block)}
        case "text":
            fields = {"text": block.text}
    return _empty_block(block) | fields


def _signature(block: ContentBlock) -> str:
    """Clients drop reasoning that has no signature from their history. We never check one that comes back."""
    return hashlib.sha256(block.text.encode()).hexdigest()
