"""A recorded session of a coding agent, as the requests that replay it.

Tools, calls and results are plain text in system, assistant and user messages. So any model's template can render the
session, and no server gets a shorter prompt by leaving out tools that its template lacks.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from .tasks import Messages


class _ToolRecord(msgspec.Struct):
    name: str
    description: str
    parameters: dict[str, Any]
    is_read_only: bool = False


class _TurnRecord(msgspec.Struct):
    reply: str
    result: str = ""
    subagents: list["_SubagentRecord"] = []  # Their answers are its result.


class _SubagentRecord(msgspec.Struct):
    question: str
    turns: list[_TurnRecord]
    answer: str


class _SessionRecord(msgspec.Struct):
    instructions: str
    subagent_instructions: str
    calling: str
    request: str
    tools: list[_ToolRecord]
    turns: list[_TurnRecord]


class AgentTurn(NamedTuple):
    """One request of the session, and the reply that was recorded for it."""

    name: str
    messages: Messages
    reply: str


def session(nonce: str) -> list[list[list[AgentTurn]]]:
    """The session's stages, in order. A stage has conversations that go on at once, and each of those has turns.

    Every prompt starts with `nonce`, so that a session finds nothing of an earlier one in a prefix cache.
    """
    record = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_SessionRecord)
    system = _system_prompt(nonce, record.instructions, record.calling, record.tools)
    read_only_tools = [tool for tool in record.tools if tool.is_read_only]
    subagent_system = _system_prompt(nonce, record.subagent_instructions, record.calling, read_only_tools)

    stages = []
    for turn, recorded in zip(_turns("turn", system, record.request, record.turns), record.turns, strict=True):
        stages.append([[turn]])
        conversations = []
        for number, subagent in enumerate(recorded.subagents, start=1):
            turns = [*subagent.turns, _TurnRecord(subagent.answer)]
            conversations.append(list(_turns(f"subagent {number}, turn", subagent_system, subagent.question, turns)))
        if conversations:
            stages.append(conversations)
    return stages


def _system_prompt(nonce: str, instructions: str, calling: str, tools: Iterable[_ToolRecord]) -> str:
    definitions = []
    for tool in tools:
        schema = {"type": "object", "properties": tool.parameters}
        definitions.append(json.dumps({"name": tool.name, "description": tool.description, "parameters": schema}))
    return "\n".join([f"{nonce} is this session's number.", instructions, calling, *definitions])


def _turns(name: str, system: str, question: str, records: list[_TurnRecord]) -> Iterator[AgentTurn]:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    for number, record in enumerate(records, start=1):
        yield AgentTurn(f"{name} {number}", list(messages), record.reply)
        result = record.result or "\n".join(subagent.answer for subagent in record.subagents)
        messages.append({"role": "assistant", "content": record.reply})
        messages.append({"role": "user", "content": f"Result:\n{result.rstrip()}"})
