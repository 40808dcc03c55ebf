"""OpenAI's Responses API, which Codex uses. Nothing is stored, so each request holds its whole chat."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from ..chat.messages import Part, text_of
from ..engine.options import Count, checked
from ..engine.reply import Reply
from ..engine.requests import Request
from ..errors import InputError
from .blocks import NOT_TEXT, Block, BlockAnswer
from .exchange import Answer, Exchange, event
from .failures import Refusal
from .translating import Format, chat_of, options_of, started

# A custom tool takes free text. The model sees a function of one string.
_CUSTOM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "reasoning", "text")


class _Item(Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[Part] | None = None


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    tools: "list[_Tool] | None" = None  # of a namespace


class _Choice(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Reasoning(Struct, frozen=True):
    effort: str | None = None


class _Text(Struct, frozen=True):
    format: Format | None = None


class _Body(Struct):
    input: str | list[_Item]
    instructions: str = ""
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    max_output_tokens: Count | None = None
    stream: bool = False


class _Offered(NamedTuple):
    namespace: str | None
    tool: _Tool


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


async def responses(exchange: Exchange) -> Answer:
    body = checked(exchange.body, _Body)
    offered = {  # Built-in tools, such as web search, are skipped.
        _flat(namespace, tool.name): _Offered(namespace, tool)
        for outer in body.tools
        for namespace, tools in [(outer.name, outer.tools or []) if outer.type == "namespace" else (None, [outer])]
        for tool in tools
        if tool.type in ("function", "custom")
    }
    choice, form = body.tool_choice, body.text.format
    fields = {
        "messages": [{"role": "system", "content": body.instructions}] * bool(body.instructions) + _turns(body.input),
        "tools": [{"function": _function(name, tool)} for name, (_, tool) in offered.items()],
        "tool_choice": {"function": {"name": _flat(choice.namespace, choice.name)}}
        if isinstance(choice, _Choice)
        else choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
    }
    own = {"max_tokens": body.max_output_tokens} | (form.as_options() if form else {})
    options = options_of(exchange, own, n=(1,), top_logprobs=(0,), prompt=())
    (reply,) = await started(exchange, Request(chat_of(exchange, fields), options))
    return _Answer(reply, exchange, offered)


def _function(name: str, tool: _Tool) -> dict[str, Any]:
    parameters = _CUSTOM if tool.type == "custom" else tool.parameters
    return {"name": name, "description": tool.description, "parameters": parameters, "strict": tool.strict}


def _turns(items: str | list[_Item]) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are items of their own here, and one message to a template."""
    turns: list[dict[str, Any]] = []

    def assistant(unless_it_has: tuple[str, ...] = ()) -> dict[str, Any]:
        if not turns or turns[-1]["role"] != "assistant" or turns[-1].keys() & unless_it_has:
            turns.append({"role": "assistant"})
        return turns[-1]

    for item in [_Item(content=items)] if isinstance(items, str) else items:
        if item.type == "message" and item.role == "assistant":
            assistant(("content",))["content"] = text_of(item.content)
        elif item.type == "message":
            turns.append({"role": item.role, "content": text_of(item.content)})
        elif item.type == "reasoning":
            assistant(("content", "reasoning_content"))["reasoning_content"] = text_of(item.content or item.summary)
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            function = {"name": _flat(item.namespace, item.name), "arguments": arguments}
            assistant().setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            parts = item.output if isinstance(item.output, list) else [Part("text", item.output or "")]
            output = "\n".join(NOT_TEXT if part.text is None else part.text for part in parts)
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif not item.type.endswith(("_call", "_output")):  # Those are of built-in tools.
            raise InputError(f"input: an item of type {item.type[:40]!r} isn't supported")
    return turns


class _Answer(BlockAnswer):
    def __init__(self, reply: Reply, exchange: Exchange, offered: dict[str, _Offered]) -> None:
        super().__init__(reply)
        self._offered, self._id, self._numbers, body = offered, secrets.token_hex(12), itertools.count(), exchange.body
        self._head: dict[str, Any] = {name: body.get(name) for name in _ECHOED} | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": exchange.service.name,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}, f"response.{name}")

    def summary(self) -> Any:
        usage, is_cut = self.reply.usage, self.reply.finish == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, is_done=True) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.tokens,
            },
        }

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._head)
        yield self.ping()

    def ping(self) -> bytes:
        return self._event("in_progress", response=self._head)

    def started(self, block: Block) -> Iterator[bytes]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block, ""))

    def grown(self, block: Block, text: str) -> Iterator[bytes]:
        name, _, whole = self._field(block) if block.kind == "call" else (_part(block, "")["type"], "", text)
        yield self._event(f"{name}.delta", **self._place(block), delta=whole, logprobs=[])

    def ended(self, block: Block) -> Iterator[bytes]:
        name, key, whole = self._field(block)
        named: dict[str, Any] = {"name": block.call.name} if block.kind == "call" else {"logprobs": []}
        yield self._event(f"{name}.done", **self._place(block), **{key: whole}, **named)
        if block.kind != "call":
            yield self._event("content_part.done", **self._place(block), part=_part(block, whole))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block, is_done=True))

    def closing(self) -> Iterator[bytes]:
        yield from self.last_block_ended()
        yield self._event((response := self.summary())["status"], response=response)

    def failure(self, refusal: Refusal) -> bytes:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        return self._event("failed", response=self._head | {"status": "failed", "error": error})

    def _place(self, block: Block) -> dict[str, Any]:
        return {"item_id": f"{block.kind}_{self._id}{block.index}", "output_index": block.index, "content_index": 0}

    def _field(self, block: Block) -> tuple[str, str, str]:
        """The name of a block's events, and the key and value of its text."""
        if block.kind != "call":
            return _part(block, "")["type"], "text", block.text
        if (offered := self._offered.get(block.call.name)) and offered.tool.type == "custom":
            text = json.loads(block.text).get("input")
            return "custom_tool_call_input", "input", text if isinstance(text, str) else block.text
        return "function_call_arguments", "arguments", block.text

    def _item(self, block: Block, is_done: bool) -> dict[str, Any]:
        item: dict[str, Any] = {
            "id": self._place(block)["item_id"],
            "status": "completed" if is_done else "in_progress",
        }
        name, key, text = self._field(block)
        if block.kind == "call":
            namespace, tool = self._offered.get(block.call.name) or (None, block.call)
            item |= {"type": name.rpartition("_")[0], "call_id": block.call.id, "name": tool.name, key: text * is_done}
            return item | ({"namespace": namespace} if namespace else {})
        own: dict[str, Any] = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [_part(block, text)] * is_done}


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
