"""A reply as one of OpenAI's responses, whole or as events."""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..chat.parsing import CallPart
from ..engine.reply import Reply
from .answers import JsonObject, event
from .blocks import BlockAnswer, ContentBlock
from .custom_tools import InputReader, input_of
from .exchange import Exchange
from .failures import Refusal

_ID_BYTES = 24  # An id is all that a client needs to read what is stored under it, so it mustn't be guessed.
# A response repeats these fields of its request.
_ECHOED_FIELDS = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "prompt_cache_key",
    "reasoning",
    "temperature",
    "text",
    "top_p",
)


class ClientTool(NamedTuple):
    """A tool as the client offered it, which is how calls to it must come back."""

    namespace: str | None
    name: str
    is_custom: bool


class _ItemKind(NamedTuple):
    """The names that differ between the kinds of item."""

    type: str
    id_prefix: str
    event: str  # Its text comes in events of this name. If it has a content part, this is that part's type too.
    field: str  # the one that holds its text


_REASONING = _ItemKind("reasoning", id_prefix="rs", event="reasoning_text", field="text")
_MESSAGE = _ItemKind("message", id_prefix="msg", event="output_text", field="text")
_FUNCTION_CALL = _ItemKind("function_call", id_prefix="fc", event="function_call_arguments", field="arguments")
_CUSTOM_CALL = _ItemKind("custom_tool_call", id_prefix="ctc", event="custom_tool_call_input", field="input")


class ResponsesAnswer(BlockAnswer):
    """A reply as a response, in which each block is an item of the `output`.

    `tools` has the offered tools by the names that the model knows. Without `input_digests`, it isn't stored.
    """

    def __init__(
        self, reply: Reply, exchange: Exchange, tools: Mapping[str, ClientTool], input_digests: bytes | None
    ) -> None:
        super().__init__(reply)
        self._tools = tools
        self._store = exchange.service.responses
        self._input_digests = input_digests
        self._sequence_numbers = itertools.count()
        # These two are by the index of the block.
        self._item_secrets: dict[int, str] = defaultdict(lambda: secrets.token_hex(_ID_BYTES))
        self._input_readers: dict[int, InputReader] = defaultdict(InputReader)
        body = exchange.body
        self._empty_response: JsonObject = {
            **{name: body.get(name) for name in _ECHOED_FIELDS},
            "id": f"resp_{secrets.token_hex(_ID_BYTES)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": exchange.model.name,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "store": input_digests is not None,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def summary(self) -> JsonObject:
        usage = self.reply.usage
        reached_limit = self.reply.finish == "length"
        is_incomplete = reached_limit or any(block.is_cut_off for block in self.blocks)
        return self._empty_response | {
            "status": "incomplete" if is_incomplete else "completed",
            "completed_at": None if is_incomplete else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if reached_limit else None,
            "output": self._stored_output(),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.tokens,
            },
        }

    def abandon(self) -> None:
        """The client has seen the ids so far, and may refer to them on its next turn."""
        self._stored_output()

    def opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._empty_response)
        yield self._event("in_progress", response=self._empty_response)

    def ping(self) -> bytes:
        return self.open_stream() or self._event("in_progress", response=self._empty_response)

    def block_start(self, block: ContentBlock) -> Iterator[bytes]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        if not block.call:
            yield self._event("content_part.added", **self._location(block), part=self._content_part(block, text=""))

    def block_delta(self, block: ContentBlock, text: str) -> bytes:
        kind = self._kind(block)
        if kind is _CUSTOM_CALL:
            text = self._input_readers[block.index].feed(text)
        return self._delta(block, kind, text)

    def block_end(self, block: ContentBlock) -> Iterator[bytes]:
        kind = self._kind(block)
        location = self._location(block)
        item = self._item(block, is_done=True)
        if kind is _CUSTOM_CALL:
            yield self._delta(block, kind, self._input_readers.pop(block.index, InputReader()).finish())
        if block.call:
            yield self._event(f"{kind.event}.done", **location, **{kind.field: item[kind.field]}, name=item["name"])
        else:
            yield self._event(f"{kind.event}.done", **location, text=block.text, logprobs=[])
            yield self._event("content_part.done", **location, part=item["content"][0])
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ending(self) -> Iterator[bytes]:
        response = self.summary()
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> bytes:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        response = self._empty_response | {"status": "failed", "error": error}
        return self.open_stream() + self._event("failed", response=response)

    def _stored_output(self) -> list[JsonObject]:
        """The items of the output. They are stored first, since the client's next request may come at once."""
        output = [self._item(block, is_done=True) for block in self.blocks]
        if self._input_digests is not None:
            self._store.add_response(self._empty_response["id"], self._input_digests, output)
        return output

    def _event(self, name: str, /, **fields: Any) -> bytes:
        name = f"response.{name}"
        return event({"type": name, "sequence_number": next(self._sequence_numbers), **fields}, name)

    def _delta(self, block: ContentBlock, kind: _ItemKind, text: str) -> bytes:
        if not text:
            return b""
        return self._event(f"{kind.event}.delta", **self._location(block), delta=text, logprobs=[])

    def _tool(self, call: CallPart) -> ClientTool:
        """A tool that the model made up comes back as a function."""
        return self._tools.get(call.name) or ClientTool(None, call.name, is_custom=False)

    def _kind(self, block: ContentBlock) -> _ItemKind:
        if block.call:
            return _CUSTOM_CALL if self._tool(block.call).is_custom else _FUNCTION_CALL
        return _REASONING if block.kind == "reasoning" else _MESSAGE

    def _item_id(self, block: ContentBlock) -> str:
        return f"{self._kind(block).id_prefix}_{self._item_secrets[block.index]}"

    def _location(self, block: ContentBlock) -> JsonObject:
        """The fields that say which block an event is about."""
        return {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}

    def _item(self, block: ContentBlock, is_done: bool) -> JsonObject:
        """A block as an item of the output. Its text is left out until it is done."""
        kind = self._kind(block)
        last_status = "incomplete" if block.is_cut_off else "completed"
        item = {"id": self._item_id(block), "type": kind.type, "status": last_status if is_done else "in_progress"}
        text = block.text if is_done else ""
        if block.call:
            return item | self._call_fields(block.call, kind, text)
        content = [self._content_part(block, text)] if is_done else []
        if kind is _REASONING:
            return item | {"summary": [], "content": content}
        return item | {"role": "assistant", "content": content}

    def _call_fields(self, call: CallPart, kind: _ItemKind, arguments: str) -> JsonObject:
        tool = self._tool(call)
        text = input_of(arguments) if tool.is_custom else arguments
        fields = {"call_id": call.id, "name": tool.name, kind.field: text}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        return fields

    def _content_part(self, block: ContentBlock, text: str) -> JsonObject:
        kind = self._kind(block)
        part: JsonObject = {"type": kind.event, "text": text}
        if kind is _MESSAGE:
            part |= {"annotations": [], "logprobs": []}
        return part
