"""Rendering a chat as a prompt, with the template from the model's file."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ..errors import InputError
from . import sandbox
from .capabilities import Capabilities, Turn, Variables, new_turn, tool_definition
from .conversation import turns_for
from .efforts import reasoning_variables, with_accepted_effort
from .images import with_image_parts, without_placeholders
from .messages import Chat, Message
from .notation import Syntax
from .opening import ReasoningState, open_reply
from .quoting import Quoter, unquote
from .syntaxes import syntax_of

# For a file that has no template.
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "chat_template"}
_UNLIKE_ANY_MESSAGE = "\0"
_NO_REASONING: Turn = {"reasoning_content": ""}


class Prompt(NamedTuple):
    """A rendered chat, and what is needed to parse or constrain its reply."""

    text: str
    syntax: Syntax
    opening: str  # the start of the reply, with which the text ends
    reasoning_state: ReasoningState  # where the reasoning stands after that
    boundaries: list[int]  # the lengths of the prefixes of the text that later prompts are likely to share
    quoted: Sequence[int] = ()  # A control token that covers one of these positions is the client's text.


class Template:
    """A Jinja chat template.

    `tokens` has the text of `bos_token` and `eos_token`, and `control_tokens` the spellings that only it may write.
    """

    def __init__(self, source: str, tokens: Mapping[str, str], control_tokens: Collection[str] = ()) -> None:
        self.source = source
        self.tokens = tokens
        self.syntax = syntax_of(source)
        self._can_reason = self.syntax.can_reason(source)
        self._capabilities = Capabilities(self._try_render)
        self._quoter = Quoter(control_tokens, source)

    def prompt(self, chat: Chat, finds_boundaries: bool = False) -> Prompt:
        """Render a chat. Finding its boundaries takes a few more renderings, so it is done only on request."""
        tools = self._quoter.data([tool_definition(tool) for tool in chat.offered])
        settings = self._settings(chat)
        shows_tools = tools and self._capabilities.shows_tools
        variables = settings | ({"tools": tools} if shows_tools else self._capabilities.no_tools)
        continued = _continued_message(chat)
        history = chat.messages if continued is None else chat.messages[:-1]
        turns = turns_for(history, tools, self.syntax, self._capabilities, self._quoter)
        turns = [with_image_parts(turn, self._capabilities) for turn in turns]
        rendered = self._with_open_turn(self._render(turns, variables), variables)
        syntax = self.syntax.after(rendered)
        opening = open_reply(
            rendered,
            syntax.reasoning,
            self._quoter,
            continued=continued,
            wants_reasoning=bool(settings.get("enable_thinking", True)),
            can_reason=self._can_reason,
        )
        text, quoted = unquote(rendered + opening.added)
        return Prompt(
            text=text,
            syntax=syntax,
            opening=unquote(opening.text).text,
            reasoning_state=opening.state,
            boundaries=self._boundaries(turns, variables, rendered) if finds_boundaries else [],
            quoted=quoted,
        )

    def _settings(self, chat: Chat) -> Variables:
        """The template's variables, other than the messages and the tools."""
        if reserved := chat.chat_template_kwargs.keys() & _RESERVED_VARIABLES:
            raise InputError(f"chat_template_kwargs may hold only the template's own variables, not {min(reserved)}")
        variables = reasoning_variables(chat, self.source, self._can_reason)
        variables |= self._quoter.data(chat.chat_template_kwargs)
        return with_accepted_effort(variables, self._capabilities)

    def _render(self, turns: list[Turn], variables: Variables) -> str:
        if any(turn["role"] == "assistant" for turn in turns) and self._demands_reasoning:
            turns = [_NO_REASONING | turn if turn["role"] == "assistant" else turn for turn in turns]
        return without_placeholders(self._render_as_given(turns, variables), self._capabilities)

    def _render_as_given(self, turns: list[Turn], variables: Variables) -> str:
        defaults = {"messages": turns, "add_generation_prompt": True}
        return sandbox.render(self.source, {**self.tokens, **defaults, **variables})

    @functools.cached_property
    def _demands_reasoning(self) -> bool:
        """Whether it refuses a reply that has no field for reasoning, as K2 Horizon's does. All probes need to know."""

        def takes(reply: Turn) -> bool:
            return bool(_unless_refused(lambda: self._render_as_given([new_turn("user"), reply], {})))

        reply = new_turn("assistant")
        return not takes(reply) and takes(reply | _NO_REASONING)

    def _with_open_turn(self, text: str, variables: Variables) -> str:
        """A template may close the assistant's turn and open no other, as Gemma 4's does after text beside a call."""
        turn_end = self._capabilities.turn_end
        if not turn_end or not text.endswith(turn_end):
            return text
        generation_prompt = self._capabilities.generation_prompt(variables)
        return text if text.endswith(generation_prompt) else text + generation_prompt

    def _try_render(self, turns: list[Turn], variables: Variables) -> str:
        """The text of a chat that we made up, which is empty if the template refuses it."""
        return _unless_refused(lambda: self._render(turns, variables))

    def _boundaries(self, turns: list[Turn], variables: Variables, text: str) -> list[int]:
        """The positions at which the prompts of likely later chats first differ from this text."""
        boundaries = set()
        for later_turns in _likely_later_chats(turns):
            later_text = self._try_render(later_turns, variables)
            shared = os.path.commonprefix([text, later_text])  # noqa: RUF071 (These aren't paths.)
            boundaries.add(len(unquote(shared).text))
        return sorted(boundaries)


def _unless_refused(render: Callable[[], str]) -> str:
    try:
        return render()
    except sandbox.RunawayError:
        raise
    except sandbox.TemplateError:
        return ""


def _continued_message(chat: Chat) -> Message | None:
    """The chat's last message, if it is the start of a reply that the model should finish."""
    last = chat.messages[-1]
    if last.role == "assistant" and not last.tool_calls and len(chat.messages) > 1:
        return last
    return None


def _likely_later_chats(turns: list[Turn]) -> list[list[Turn]]:
    """The chats that a client is likely to send after this one."""
    question = new_turn("user", _UNLIKE_ANY_MESSAGE)
    reply = new_turn("assistant", _UNLIKE_ANY_MESSAGE)
    user_positions = [position for position, turn in enumerate(turns) if turn["role"] == "user"] or [len(turns)]
    first = user_positions[0]
    last = user_positions[-1]

    chats = [[*turns[:first], question]]  # a new chat with the same system prompt
    if last != first:
        chats.append([*turns[:last], question])  # the last question, edited
    chats.append([*turns, reply, question])  # the next question
    if turns[-1]["role"] != "user":
        chats.append([*turns, reply])  # an agent's next step, with no question before it
    return chats
