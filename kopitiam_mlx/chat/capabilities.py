"""What a chat template can express, which is found by rendering small chats with it."""

import enum
import functools
from collections.abc import Callable
from typing import Any

from .messages import Signature

Turn = dict[str, Any]  # a message in the form that templates read
Variables = dict[str, Any]  # whatever else a template is given

_PROBE = "PROBE"  # If this comes out in the text, the template has shown the field that held it.
_RESULT = "RESULT"
_UNREAD = "UNREAD"  # This is in a field that no template knows, so it comes out only if a whole list is printed.
_CALL_IDS = ("123456789", "987654321")
_NO_GENERATION_PROMPT = {"add_generation_prompt": False}


class ArgumentStyle(enum.Enum):
    """The form in which a template takes the arguments of an earlier call."""

    OBJECT = enum.auto()
    JSON_TEXT = enum.auto()


def new_turn(role: str, content: str = "?", **fields: Any) -> Turn:
    """A message for a template. The default content is for probes in which it doesn't matter."""
    return {"role": role, "content": content, **fields}


def reasoning_fields(reasoning: str) -> dict[str, str]:
    """A turn's reasoning, under each of the names that templates read it by."""
    return dict.fromkeys(("reasoning_content", "reasoning", "thinking"), reasoning)


def content_parts(text: str, reasoning: str = "") -> list[dict[str, str]]:
    """A turn's content as a list of parts."""
    thinking = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
    return [*thinking, {"type": "text", "text": text}]


def tool_definition(tool: Signature) -> dict[str, Any]:
    """A tool for a template, with every field present, since templates don't check."""
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


class Capabilities:
    """Probes one template. Each probe runs once, when its answer is first needed.

    `try_render` returns the template's text, which is empty if the template refuses the chat. A template that refuses
    even the plainest chat tells us nothing, so it is taken to express everything, and gets a client's chat as it is.
    """

    def __init__(self, try_render: Callable[[list[Turn], Variables], str]) -> None:
        self._try_render = try_render

    @functools.cached_property
    def no_tools(self) -> Variables:
        """How it is told that there are no tools. transformers gives None, and llama.cpp leaves them undefined."""
        as_none: Variables = {"tools": None}
        return as_none if self._try_render([new_turn("user")], as_none) else {}

    def takes(self, variables: Variables) -> bool:
        """Whether it renders a plain chat with these variables."""
        return bool(self._text([new_turn("user")], variables))

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether it tells the model about the offered tools."""
        return self._shows([new_turn("user")], _tools(_PROBE))

    @functools.cached_property
    def takes_system(self) -> bool:
        """Whether it shows a system message that starts the chat."""
        return self._shows([new_turn("system", _PROBE), new_turn("user")])

    @functools.cached_property
    def takes_later_system(self) -> bool:
        """Whether it shows system messages anywhere else too."""
        system = new_turn("system", _PROBE)
        return self._shows_times(3, [system, system, new_turn("user"), new_turn("assistant"), system, new_turn("user")])

    @functools.cached_property
    def takes_repeated_roles(self) -> bool:
        """Whether it shows two messages in a row from the same role."""
        user = new_turn("user", _PROBE)
        return self._shows_times(2, [user, user])

    @functools.cached_property
    def takes_no_user(self) -> bool:
        """Whether it shows a chat that has no message from the user."""
        return self._shows([new_turn("system", _PROBE)])

    @functools.cached_property
    def takes_tools_with_no_user(self) -> bool:
        """Whether it still does when tools are offered."""
        return self._shows([new_turn("system", _PROBE)], _tools("tool"))

    @functools.cached_property
    def takes_reply_first(self) -> bool:
        """Whether it shows a chat that the assistant starts."""
        return self._shows([new_turn("assistant", _PROBE), new_turn("user")])

    @functools.cached_property
    def takes_call_first(self) -> bool:
        """Whether it shows a chat that starts with a call."""
        return self._shows([*self._tool_loop(), new_turn("assistant"), new_turn("user")], _tools("tool"))

    @functools.cached_property
    def takes_user_after_call(self) -> bool:
        """Whether the user may speak in a tool loop, before the assistant has answered."""
        return self._shows([new_turn("user"), *self._tool_loop(), new_turn("user")])

    @functools.cached_property
    def takes_several_calls(self) -> bool:
        """Whether it shows every call of a turn that has more than one."""
        return self._shows_times(2, [new_turn("user"), *self._tool_loop(calls=2)])

    @functools.cached_property
    def takes_result_without_call(self) -> bool:
        """Whether it shows a tool's result that follows no call."""
        user = new_turn("user")
        reply = new_turn("assistant")
        return self._shows([user, reply, _result(_CALL_IDS[0], _PROBE), reply, user])

    @functools.cached_property
    def has_form_for_results(self) -> bool:
        """Whether it shows a tool's result in a form of its own, unlike a user's message or one in an unknown role."""
        start = [new_turn("user"), new_turn("assistant")]
        result = _result(_CALL_IDS[0], _RESULT)
        as_result = self._text([*start, result])
        as_user = self._text([*start, result | {"role": "user"}])
        as_unknown = self._text([*start, result | {"role": "unknown"}])
        return _RESULT in as_result and as_result != as_user and _RESULT not in as_unknown

    @functools.cached_property
    def takes_reasoning_beside_text(self) -> bool:
        """Whether a turn with calls may have both reasoning and content."""
        calling, result = self._tool_loop()
        calling |= {"content": "?", **reasoning_fields("?")}
        return self._shows([new_turn("user"), calling, result])

    @functools.cached_property
    def wants_reasoning_as_part(self) -> bool:
        """Whether it shows reasoning only as a part of a turn's content."""
        in_fields = new_turn("assistant", **reasoning_fields(_PROBE))
        if self._shows([new_turn("user"), in_fields]):
            return False
        return _PROBE in self._text_with_parts(content_parts("?", _PROBE))

    @functools.cached_property
    def image_placeholder(self) -> str:
        """What it writes for an image among a user's parts. It is empty if it doesn't read such parts."""
        parts = [*content_parts(_PROBE), {"type": "image", "unread": _UNREAD}, *content_parts(_RESULT)]
        text = self._text([{"role": "user", "content": parts}])
        if _UNREAD in text or _RESULT not in text:
            return ""
        return text.partition(_PROBE)[2].partition(_RESULT)[0].strip()

    @functools.cached_property
    def empty_reply(self) -> str | list[dict[str, str]]:
        """The least content that it takes in a reply with no calls."""
        user = new_turn("user", _PROBE)
        if self._shows([user, new_turn("assistant", ""), user]):
            return ""
        return content_parts("") if self._text_with_parts(content_parts("")) else "..."

    @functools.cached_property
    def turn_end(self) -> str:
        """What it writes after the assistant's text. It is empty if that is no more than white space."""
        text = self._text([new_turn("user"), new_turn("assistant", _PROBE)], _NO_GENERATION_PROMPT)
        end = text.partition(_PROBE)[2]
        return end if end.strip() else ""

    def generation_prompt(self, variables: Variables) -> str:
        """What it writes to open the assistant's turn, with these variables."""
        closed = self._text([new_turn("user")], variables | _NO_GENERATION_PROMPT)
        opened = self._text([new_turn("user")], variables)
        return opened.removeprefix(closed) if closed and opened.startswith(closed) else ""

    @property
    def shows_calls(self) -> bool:
        """Whether it shows earlier calls and their results."""
        return self.argument_style is not None

    @functools.cached_property
    def argument_style(self) -> ArgumentStyle | None:
        """How it takes an earlier call's arguments. None if it shows the call and its result in neither style."""
        if self._probe_variables is None:
            return ArgumentStyle.OBJECT
        for style in ArgumentStyle:
            text = self._text([new_turn("user"), *_tool_loop(style, calls=1)])
            if _PROBE in text and _RESULT in text:
                return style
        return None

    @functools.cached_property
    def _probe_variables(self) -> Variables | None:
        """The variables with which it renders the plainest chat, or None if we know of none."""
        for variables in (self.no_tools, _tools("tool")):
            if self._try_render([new_turn("user")], variables):
                return variables
        return None

    def _tool_loop(self, calls: int = 1) -> list[Turn]:
        return _tool_loop(self.argument_style or ArgumentStyle.OBJECT, calls)

    def _text(self, turns: list[Turn], variables: Variables | None = None) -> str:
        return self._try_render(turns, (self._probe_variables or {}) | (variables or {}))

    def _shows(self, turns: list[Turn], variables: Variables | None = None) -> bool:
        return self._probe_variables is None or _PROBE in self._text(turns, variables)

    def _shows_times(self, times: int, turns: list[Turn]) -> bool:
        return self._probe_variables is None or self._text(turns).count(_PROBE) == times

    def _text_with_parts(self, parts: list[dict[str, str]]) -> str:
        """The text of a chat with a reply of these parts. It is empty unless the template really reads parts."""
        reply = {"role": "assistant", "content": [part | {"unread": _UNREAD} for part in parts]}
        text = self._text([new_turn("user"), reply])
        return "" if _UNREAD in text else text


def _tools(name: str) -> Variables:
    return {"tools": [tool_definition(Signature(name))]}


def _tool_loop(style: ArgumentStyle, calls: int) -> list[Turn]:
    """A turn with this many calls, each with the probe in its arguments, and then their results."""
    arguments = {"key": _PROBE} if style is ArgumentStyle.OBJECT else f'{{"key": "{_PROBE}"}}'
    function = {"name": "tool", "arguments": arguments}
    ids = _CALL_IDS[:calls]
    tool_calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    return [new_turn("assistant", "", tool_calls=tool_calls), *(_result(call_id, _RESULT) for call_id in ids)]


def _result(call_id: str, content: str) -> Turn:
    return new_turn("tool", content, tool_call_id=call_id, name="tool")
