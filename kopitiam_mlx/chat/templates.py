"""A chat as a prompt's text, through the file's template, with stand-ins for whatever that template can't say."""

import functools
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from . import sandbox
from .messages import Chat, Message, Signature, short_call_id, text_of
from .syntaxes import Syntax, syntax_of

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOOLS_NOTE = "You can use these tools:\n{}\n\nTo use one, write:\n{}"
_OURS = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "chat_template"}
Turn = dict[str, Any]  # a message as templates read it


class Prompt(NamedTuple):
    text: str
    syntax: Syntax
    opening: str  # the start of the reply that the text ends with
    thinks: bool | None  # whether the reply starts inside its reasoning; None if the model decides
    boundaries: list[int]  # places in the text up to which a later prompt is likely to be the same


def _turn(role: str, content: str = "?", **more: Any) -> Turn:
    return {"role": role, "content": content, **more}


class Template:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        """`tokens` has `bos_token` and `eos_token`."""
        self.source, self.tokens, self.syntax = source, tokens, syntax_of(source)

    def prompt(self, chat: Chat, finds_boundaries: bool = False) -> Prompt:
        syntax = self.syntax
        variables, last, marks = self._variables(chat), chat.messages[-1], syntax.reasoning
        is_continued = last.role == "assistant" and not last.tool_calls and len(chat.messages) > 1
        turns = self._turns(chat.messages[:-1] if is_continued else chat.messages, chat.offered)
        text = self._render(turns, variables)
        is_open, is_closed = text.rstrip().endswith(marks.start), text.rstrip().endswith(marks.end.strip())
        added = marks.end if is_open and not variables.get("enable_thinking", True) else ""
        if is_continued:
            added = self._continuation(last, syntax, is_open)
        opening = marks.start * is_open + added
        may_think = not (opening or is_closed) and variables.get("enable_thinking", True) and self._reasons
        thinks = None if may_think else marks.start in opening and marks.end not in opening
        boundaries = self._boundaries(turns, variables, text) if finds_boundaries else []
        return Prompt(text + added, syntax, opening, thinks, boundaries)

    @staticmethod
    def _continuation(message: Message, syntax: Syntax, is_open: bool) -> str:
        marks, said = syntax.reasoning, text_of(message.content)
        thought = message.reasoning_content or message.reasoning or ""
        if said.startswith(marks.start):
            return said.removeprefix(marks.start * is_open)
        started = marks.start * bool(thought and not is_open) + thought
        return started + (marks.end * bool(thought or is_open) + marks.answer + said if said else "")

    def _variables(self, chat: Chat) -> dict[str, Any]:
        if taken := chat.chat_template_kwargs.keys() & _OURS:
            raise InputError(f"chat_template_kwargs may hold only the template's own variables, not {min(taken)}")
        effort, variables = chat.reasoning_effort, dict[str, Any]()
        think = chat.think if chat.think is False or not effort else effort != "none"
        if think is not None:
            variables["thinking"] = think
        if think is not None or self._reasons:
            variables["enable_thinking"] = think is not False
        if effort or think is False:  # Templates that know efforts have none lower than this.
            variables["reasoning_effort"] = variables["reasoning_strength"] = effort if think else "low"
        if chat.offered and self._shows_tools:
            variables["tools"] = list(map(_described, chat.offered))
        return variables | chat.chat_template_kwargs

    def _render(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        given = {"messages": turns, "tools": None, "add_generation_prompt": True}
        return sandbox.render(self.source, {**self.tokens, **given, **variables})

    def _turns(self, messages: list[Message], tools: list[Signature]) -> list[Turn]:
        turns, names = [], dict[str, str]()
        for message in messages:
            turn = self._plain(message, names)
            if message.tool_calls and not self._calls:
                calls = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.pop("tool_calls")]
                turn["content"] = f"{turn['content']}\n{self.syntax.spelling.written(calls)}".lstrip("\n")
            if turn["role"] == "tool" and not (self._calls or self._shows_tools):
                turn = _turn("user", f"<tool_response>\n{turn['content']}\n</tool_response>")
            turns.append(turn)
        if tools and not self._shows_tools:
            listed = "\n".join(json.dumps(_described(tool)["function"], ensure_ascii=False) for tool in tools)
            example = self.syntax.spelling.written([("tool_name", {"parameter_name": "value"})])
            turns.insert(turns[0]["role"] == "system", _turn("system", _TOOLS_NOTE.format(listed, example)))
            turns = _joined(turns, "system")
        if any(turn["role"] == "system" for turn in turns[1:]) and not self._takes_later_system:
            first, *rest = _joined(turns, "system")
            turns = [first, *map(_from_user, rest)]
        if turns[0]["role"] == "system" and not self._takes_system:
            turns[0] = _from_user(turns[0])
        for role in ("user", "assistant"):
            if len(joined := _joined(turns, role)) < len(turns) and not self._takes_repeats:
                turns = joined
        return turns

    def _plain(self, message: Message, names: dict[str, str]) -> Turn:
        """`names` has the tool of each call so far."""
        role = "system" if message.role == "developer" else message.role
        turn, as_id = _turn(role, text_of(message.content)), short_call_id if "[TOOL_CALLS]" in self.source else str
        if thought := message.reasoning_content or message.reasoning:
            turn["reasoning_content"] = thought
            if not (message.tool_calls and turn["content"]):  # gpt-oss's template refuses all three.
                turn["thinking"] = thought
        for number, call in enumerate(message.tool_calls or ()):
            call_id, arguments = as_id(call.id or str(number)), _as_object(call.function.arguments)
            names[call_id] = call.function.name
            arguments = json.dumps(arguments, ensure_ascii=False) if self._calls is str else arguments
            function = {"name": call.function.name, "arguments": arguments}
            turn.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        if role == "tool":
            turn["tool_call_id"] = as_id(message.tool_call_id or "0")
        if name := message.name or names.get(turn.get("tool_call_id", "")):
            turn["name"] = name
        return turn

    def _boundaries(self, turns: list[Turn], variables: dict[str, Any], text: str) -> list[int]:
        """Where the prompt would part from a new chat's, an edited question's, and those of the next turns."""
        users = [index for index, turn in enumerate(turns) if turn["role"] == "user"] or [len(turns)]
        other, reply = _turn("user", "\0"), _turn("assistant", "\0")
        futures = [*([*turns[:at], other] for at in {users[0], users[-1]}), [*turns, reply, other]]
        futures += [[*turns, reply]] * (turns[-1]["role"] != "user")
        return sorted({len(os.path.commonprefix([text, self._tried(future, variables)])) for future in futures})  # noqa: RUF071

    # What the template can say is found by trying it.

    def _tried(self, turns: list[Turn], variables: dict[str, Any] | None = None) -> str:
        try:
            return self._render(turns, variables or {})
        except sandbox.RunawayError:
            raise
        except sandbox.TemplateError:
            return ""

    @functools.cached_property
    def _reasons(self) -> bool:
        return bool(self.syntax.message_end) or self.syntax.reasoning.start in self.source

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return "PROBE" in self._tried([_turn("user")], {"tools": [_described(Signature("PROBE"))]})

    @functools.cached_property
    def _takes_system(self) -> bool:
        return "PROBE" in self._tried([_turn("system", "PROBE"), _turn("user")])

    @functools.cached_property
    def _takes_later_system(self) -> bool:
        turns = [_turn("system", "PROBE"), _turn("system", "PROBE"), _turn("user"), _turn("assistant")]
        return self._tried([*turns, _turn("system", "PROBE"), _turn("user")]).count("PROBE") == 3

    @functools.cached_property
    def _takes_repeats(self) -> bool:
        return self._tried([_turn("user", "PROBE")] * 2).count("PROBE") == 2

    @functools.cached_property
    def _calls(self) -> type | None:
        """The type that it takes a past call's arguments as, if it shows calls and their results at all."""
        for arguments in ({"key": "PROBE"}, '{"key": "PROBE"}'):
            call = {"id": "123456789", "type": "function", "function": {"name": "tool", "arguments": arguments}}
            result = _turn("tool", "RESULT", tool_call_id="123456789", name="tool")
            text = self._tried([_turn("user"), _turn("assistant", "", tool_calls=[call]), result])
            if "PROBE" in text and "RESULT" in text:
                return type(arguments)
        return None


def _described(tool: Signature) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _as_object(arguments: str | dict[str, Any] | None) -> Any:
    """A call that was cut off still belongs to the history."""
    try:
        value = json.loads(arguments or "{}") if not isinstance(arguments, dict) else arguments
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


def _from_user(turn: Turn) -> Turn:
    return turn | {"role": "user"} if turn["role"] == "system" else turn


def _joined(turns: list[Turn], role: str) -> list[Turn]:
    """Neighbours in this role become one."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if groups and turn["role"] == groups[-1][-1]["role"] == role and "tool_calls" not in groups[-1][-1]:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [group[-1] | {"content": "\n\n".join(turn["content"] for turn in group)} for group in groups]
