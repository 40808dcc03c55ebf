"""The requests of each serving task. Every server gets the same ones, measured out with our tokenizer."""

import bisect
import enum
import random
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...chat.messages import Chat
from ...engine.options import checked
from ...engine.prefix_cache import shared_length
from ...engine.prompts import Prompter
from ...models import load_tokenizer
from ..workloads import agent, tasks
from ..workloads.tasks import Messages

GREEDY = {"temperature": 0}
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
FULL_LENGTH = {"ignore_eos": True}
_NONCE_DIGITS = 12
_FILLER_QUESTION = "Continue this list of words:"


class CacheUse(enum.Enum):
    """What a request is meant to find in the prefix cache."""

    NOTHING = enum.auto()
    WHOLE_PROMPT = enum.auto()  # It is sent once beforehand.
    EARLIER_TURNS = enum.auto()


class ScriptedRequest(NamedTuple):
    """A request, and what is known of it before it is sent."""

    body: Mapping[str, Any]
    prompt_ids: list[int]
    tokens: int  # The reply's time is scaled to this many.
    cache_use: CacheUse
    name: str = ""  # of a turn in a session
    reusable_tokens: int = 0  # what its prompt shares with those before it in the session


Conversation = Sequence[ScriptedRequest]  # Each request is sent when the one before it has been answered.
ScriptStage = Sequence[Conversation]  # They go on at once.
Script = Sequence[ScriptStage]  # one timed call


def requests_in(script: Script) -> list[ScriptedRequest]:
    """All of a script's requests, in order."""
    return [request for stage in script for conversation in stage for request in conversation]


def alone(request: ScriptedRequest) -> Script:
    """The script of one request."""
    return [[[request]]]


class ScriptWriter:
    """Makes requests for one model, and counts tokens as that model does."""

    def __init__(self, path: Path) -> None:
        self._prompter = Prompter(load_tokenizer(path))

    def encode(self, text: str) -> list[int]:
        """The tokens of a reply's text."""
        return self._prompter.codec.encode(text) if text else []

    def prompt_ids(self, messages: Messages) -> list[int]:
        """The tokens of a chat's prompt."""
        return self._prompter.prompt(checked({"messages": messages, "think": False}, Chat)).ids

    def request(
        self, messages: Messages, tokens: int, options: Mapping[str, Any], cache_use: CacheUse = CacheUse.WHOLE_PROMPT
    ) -> ScriptedRequest:
        """A request for a reply of up to `tokens`."""
        body = {"messages": messages, "max_tokens": tokens, **options}
        if cache_use is CacheUse.NOTHING:
            body["cache_prompt"] = False  # This spares a server that knows it from storing what won't be used again.
        return ScriptedRequest(body, self.prompt_ids(messages), tokens, cache_use)

    def filler(self, length: int, tokens: int, cache_use: CacheUse) -> ScriptedRequest:
        """A request whose prompt is `length` tokens of random words, unlike any earlier one from its first word on."""
        nonce = _nonce()
        vocabulary = [word for word in tasks.quality_text().split() if word.isascii() and word.isalpha()]
        words = "".join(f" {word}" for word in random.choices(vocabulary, k=length))

        def messages(characters: int) -> Messages:
            question = _FILLER_QUESTION + words[:characters].rstrip()
            return [{"role": "system", "content": nonce}, {"role": "user", "content": question}]

        characters = bisect.bisect_left(range(len(words)), length, key=lambda n: len(self.prompt_ids(messages(n))))
        return self.request(messages(characters), tokens, GREEDY | FULL_LENGTH, cache_use)

    def session(self) -> Script:
        """A new replay of the agent's session. Each reply is made as long as the recorded one, which replaces it."""
        earlier_prompts: list[np.ndarray] = []

        def scripted(turn: agent.AgentTurn) -> ScriptedRequest:
            tokens = len(self.encode(turn.reply))
            request = self.request(turn.messages, tokens, GREEDY | FULL_LENGTH, CacheUse.EARLIER_TURNS)
            prompt = np.array(request.prompt_ids)
            reusable = max((shared_length(prompt, earlier) for earlier in earlier_prompts), default=0)
            earlier_prompts.append(prompt)
            return request._replace(name=turn.name, reusable_tokens=reusable)

        return [[list(map(scripted, turns)) for turns in stage] for stage in agent.session(_nonce())]


def _nonce() -> str:
    """A number that no server has seen, even in an earlier run."""
    return f"{secrets.randbelow(10**_NONCE_DIGITS):0{_NONCE_DIGITS}}"
