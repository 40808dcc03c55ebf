"""Anthropic's messages, which Claude Code uses."""

import json
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from ..chat.messages import Chat
from ..engine.options import Count, checked
from ..engine.reply import Reply
from ..engine.requests import Request
from ..errors import InputError
from .blocks import NOT_TEXT, Block, BlockAnswer
from .exchange import Answer, Exchange, event
from .failures import Refusal
from .translating import Format, chat_of, options_of, started

_BILLING = "x-anthropic-billing-header"  # It changes with each request, and would defeat the prefix cache.
_NOT_FOR_THE_MODEL = ("redacted_thinking", "server_tool_use", "web_search_tool_result")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Content(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[_Content] | dict[str, Any] | None" = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Content]


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # Anthropic's own tools have none, and are skipped.
    strict: bool | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class _Output(Struct, frozen=True):
    effort: str | None = None
    format: Format | None = None


class _Body(Struct):
    messages: list[_Message]
    system: str | list[_Content] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Format | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False


async def messages(exchange: Exchange) -> Answer:
    body = checked(exchange.body, _Body)
    own = {"stop": body.stop_sequences, "reasoning_budget": body.thinking and body.thinking.budget_tokens}
    form = body.output_config.format or body.output_format
    options = options_of(exchange, own, form.as_options() if form else {}, n=(1,))
    (reply,) = await started(exchange, Request(_chat(exchange, body), options))
    return _Answer(reply, exchange.service.name)


async def count_tokens(exchange: Exchange) -> Any:
    chat = _chat(exchange, checked(exchange.body, _Body))
    return {"input_tokens": await exchange.off_loop(exchange.engine.preparer.count, chat)}


def _chat(exchange: Exchange, body: _Body) -> Chat:
    texts = (block.text for block in _blocks(body.system))
    system = "\n".join(filter(None, (text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)))
    turns = [turn for message in body.messages for turn in _turns(message)]
    tools = [
        {"function": {"name": t.name, "description": t.description, "parameters": t.input_schema, "strict": t.strict}}
        for t in body.tools
        if t.input_schema is not None
    ]
    choice = body.tool_choice
    fields = {
        "messages": [{"role": "system", "content": system}] * bool(system and turns) + turns,
        "tools": tools,
        "tool_choice": {"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "think": body.thinking and body.thinking.type != "disabled",
        "reasoning_effort": body.output_config.effort,
    }
    return chat_of(exchange, fields)


def _blocks(content: Any) -> list[_Content]:
    return content if isinstance(content, list) else [_Content("text", content)] if isinstance(content, str) else []


def _turns(message: _Message) -> Iterator[dict[str, Any]]:
    texts, thoughts, calls = [], [], []
    for block in _blocks(message.content):
        if block.type == "tool_result":
            result = "\n".join(part.text if part.type == "text" else NOT_TEXT for part in _blocks(block.content))
            yield {
                "role": "tool",
                "tool_call_id": block.tool_use_id,
                "content": "Error: " * bool(block.is_error) + result,
            }
        elif block.type == "tool_use":
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "text":
            texts.append(block.text)
        elif block.type not in _NOT_FOR_THE_MODEL:
            raise InputError(f"this model takes only text, not a block of type {block.type[:40]!r}")
    if texts or thoughts or calls:
        said = {"content": "\n".join(texts), "reasoning_content": "\n".join(thoughts), "tool_calls": calls}
        yield {"role": message.role, **said}


def _event(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name)


class _Answer(BlockAnswer):
    def __init__(self, reply: Reply, model: str) -> None:
        super().__init__(reply)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}

    def summary(self) -> Any:
        content = [_content(block, block.text) for block in self.blocks]
        return self._head | {"content": content, **self._stop(), "usage": self._usage()}

    def opening(self) -> Iterator[bytes]:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": self.reply.usage.prompt_tokens, "output_tokens": 0}
        yield _event("message_start", message=self._head | empty | {"usage": usage})

    def started(self, block: Block) -> Iterator[bytes]:
        yield _event("content_block_start", index=block.index, content_block=_content(block, ""))

    def grown(self, block: Block, text: str) -> Iterator[bytes]:
        kind, key = {"text": ("text",) * 2, "reasoning": ("thinking",) * 2}.get(
            block.kind, ("input_json", "partial_json")
        )
        yield _event("content_block_delta", index=block.index, delta={"type": f"{kind}_delta", key: text})

    def ended(self, block: Block) -> Iterator[bytes]:
        yield _event("content_block_stop", index=block.index)

    def closing(self) -> Iterator[bytes]:
        yield from self.last_block_ended()
        yield _event("message_delta", delta=self._stop(), usage=self._usage())
        yield _event("message_stop")

    def ping(self) -> bytes:
        return _event("ping")

    def failure(self, refusal: Refusal) -> bytes:
        return event(refusal.body, "error")

    def _stop(self) -> dict[str, Any]:
        text = self.reply.stop_text if self.reply.finish == "stop" else None
        return {
            "stop_reason": "stop_sequence" if text else _STOP_REASONS.get(self.reply.finish or ""),
            "stop_sequence": text,
        }

    def _usage(self) -> dict[str, int]:
        usage = self.reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.tokens,
        }


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": json.loads(text or "{}")}
    return (
        {"type": "text", "text": text}
        if block.kind == "text"
        else {"type": "thinking", "thinking": text, "signature": ""}
    )
