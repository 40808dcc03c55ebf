"""The commands that can be typed in `chat`."""

import difflib
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..chat.messages import Chat, text_of
from ..engine.options import ALIASES, OPTION_NAMES, checked, options_from
from ..errors import InputError
from ..support.text import counted, printable
from . import texts
from .conversation import Conversation
from .images import typed_path
from .saved_chats import load_chat, save_chat
from .streaming import note

KEYS_HELP = """\
Enter sends. For a new line, press Alt-Enter or end the line with a backslash.
Up and Down go through earlier messages.
Ctrl-C clears the line, or stops a reply and keeps what it has said.
"""
_COMMAND_LINE = re.compile(r"(/[\w?!-]+)(?:\s+(.*))?", re.DOTALL)  # A path with a second slash is a message.
_CHAT_SETTINGS = ("think", "reasoning_effort")
_SETTING_NAMES = {"temp": "temperature", "num_predict": "max_tokens"}
_SWITCHES = {"on": True, "off": False}


class Leave(Exception):
    """The user has asked to end the chat."""


class ChatCommand(NamedTuple):
    """A command, and its line of help."""

    name: str
    operand: str  # as the help shows it. One in brackets may be left out.
    description: str
    run: Callable[[Conversation, str], None]
    other_names: tuple[str, ...] = ()  # that llama-cli and Ollama have for it


def obey(line: str, conversation: Conversation) -> bool:
    """Run the line if it is a command, and return whether it was. One that is mistyped is refused."""
    match = _COMMAND_LINE.fullmatch(line.rstrip())
    if not match:
        return False
    name = match[1].lower()
    operand = match[2] or ""
    commands = {each: command for command in COMMANDS for each in (command.name, *command.other_names)}
    if name not in commands:
        advice = _nearest(name, commands) or "/help lists them"
        raise InputError(f"{name[:40]} isn't a command ({advice}); to send it as text, put a space before it")
    command = commands[name]
    if bool(operand) != bool(command.operand) and not command.operand.startswith("["):
        raise InputError(f"write {command.name} {command.operand or 'alone'}")
    command.run(conversation, operand)
    return True


def _nearest(name: str, names: Iterable[str]) -> str:
    return "".join(f"did you mean {near}?" for near in difflib.get_close_matches(name[:40], list(names), 1, 0.7))


def _system(conversation: Conversation, text: str) -> None:
    if text:
        conversation.opening = texts.opening(None if text == "none" else text)
        note("the system prompt is set" if conversation.opening else "there is no system prompt")
    elif conversation.opening:
        for message in checked({"messages": conversation.opening}, Chat).messages:
            print(printable(text_of(message.content), keep="\n\t"), file=sys.stderr)
    else:
        note("there is no system prompt")


def _set(conversation: Conversation, operand: str) -> None:
    if operand:
        conversation.settings = _with_setting(conversation.settings, operand)
    settings = conversation.engine.defaults | conversation.settings
    note(", ".join(f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()))


def _with_setting(settings: dict[str, Any], operand: str) -> dict[str, Any]:
    """The name may be written as on the command line, or after Ollama's word `parameter`."""
    name, *rest = re.split(r"\s*=\s*|\s+", operand.removeprefix("parameter "), maxsplit=1)
    name = name.lstrip("-").replace("-", "_").lower()
    name = _SETTING_NAMES.get(name, name)
    if name not in (names := (*OPTION_NAMES, *_CHAT_SETTINGS)):
        advice = _nearest(name, names) or "some are temperature, top_p, top_k, min_p, max_tokens, seed and think"
        raise InputError(f"{name[:40]} isn't a setting ({advice})")
    if not rest:
        raise InputError(f"write /set {name} VALUE, or /set {name} default")
    changed = settings | dict.fromkeys(ALIASES.get(name, [name]), _value_of(rest[0]))
    changed = {name: value for name, value in changed.items() if value is not None}
    options = options_from(changed)
    checked({"messages": [{"role": "user"}], **changed}, Chat)
    return {name: getattr(options, name, value) for name, value in changed.items()}


def _value_of(text: str) -> Any:
    if text == "default":
        return None
    try:
        return json.loads(f"0{text}" if text.startswith(".") and text[1:].isdigit() else text)
    except (ValueError, RecursionError):
        return _SWITCHES.get(text, text)


def _save(conversation: Conversation, operand: str) -> None:
    name = re.sub(r"^--force(\s+|$)|\s+--force$", "", operand)
    if not name:
        raise InputError("write /save --force FILE")
    if not conversation.messages:
        raise InputError("there is nothing to save yet")
    path = typed_path(name)
    save_chat(path, conversation.messages, replace=name != operand)
    note(f"saved {counted(len(conversation.turns), 'turn')} in {path}")


def _load(conversation: Conversation, name: str) -> None:
    path = typed_path(name)
    saved = load_chat(path)
    try:
        chat = conversation.engine.chat_request(saved.messages).prompt
        assert isinstance(chat, Chat)
        conversation.engine.preparer.count(chat)  # What the model can't take is refused now, and not at each turn.
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    conversation.replace(saved.messages)
    note(f"loaded {counted(len(conversation.turns), 'turn')}{' and a system prompt' if conversation.opening else ''}")
    if saved.unused_fields:
        note(f"these fields aren't used: {', '.join(saved.unused_fields)[:200]}")
    if saved.messages[-1]["role"] == "user":
        note("the last message has no reply; /retry asks for one")


def _reset(conversation: Conversation, _: str) -> None:
    conversation.reset()
    note("started again")


def _help(*_: object) -> None:
    lines = [f"{f'{command.name} {command.operand}':<19}{command.description}" for command in COMMANDS]
    print(KEYS_HELP, *lines, sep="\n", file=sys.stderr)


def _quit(*_: object) -> None:
    raise Leave


COMMANDS = (
    ChatCommand("/undo", "", "drop any attachments, or else the last turn", lambda chat, _: chat.undo()),
    ChatCommand("/retry", "", "answer the last message again", lambda chat, _: chat.retry(), ("/regen",)),
    ChatCommand("/system", "[TEXT]", "show the system prompt, or set it; `none` removes it", _system),
    ChatCommand("/set", "[NAME VALUE]", "show the settings, or change one, as in /set temp 0.2", _set),
    ChatCommand(
        "/read", "FILE", "send a text file with the next message", lambda chat, name: chat.attach_text(typed_path(name))
    ),
    ChatCommand(
        "/image",
        "FILE",
        "send an image with it, as dropping a file here does",
        lambda chat, name: chat.attach_images([typed_path(name)]),
    ),
    ChatCommand("/save", "FILE", "write the chat as OpenAI's messages in JSON", _save),
    ChatCommand("/load", "FILE", "go on from such a file, in place of this chat", _load),
    ChatCommand("/reset", "", "start again with the same system prompt and settings", _reset, ("/clear",)),
    ChatCommand("/help", "", "show this", _help, ("/?",)),
    ChatCommand("/quit", "", "leave, as Ctrl-D does", _quit, ("/bye", "/exit")),
)
