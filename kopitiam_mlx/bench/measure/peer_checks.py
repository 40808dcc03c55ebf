"""Meeting a server that was named with `--peer`: its model's name, the options that it takes, and what it serves."""

import contextlib
import statistics
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from ..contenders.client import ApiClient, RefusedError, ServerAddress, StreamedReply
from ..contenders.model_base import CallError
from ..contenders.servers import ServerContender
from ..report.records import Entrant
from .serving_scripts import FULL_LENGTH, GREEDY, SAMPLING, ScriptWriter

# A greedy reply's tokens are, on average, this much less likely to our model than its own choices, in nats, before the
# peer is said to serve another model.
OTHER_MODEL_SHORTFALL = 0.25
_PROBE_TOKENS = 32
_PROBE_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}  # It displaces a server's own default.
_PROBE_QUESTIONS = (
    "Invent a proverb about bridges, and explain it.",
    "Describe an imaginary animal that lives in libraries.",
    "Write the opening of a mystery story that is set on a ferry.",
)
_BAD_OPTION = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_ADVICE: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "check its key",
    HTTPStatus.FORBIDDEN: "check its key",
    HTTPStatus.NOT_FOUND: "check its URL, and --peer-model",
}
_ESSENTIAL_OPTIONS = ("model", "messages", "max_tokens", "stream")


class _ListedName(msgspec.Struct):
    id: str


class _ListedNames(msgspec.Struct):
    data: list[_ListedName]


def connect(
    name: str, address: ServerAddress, path: Path, ours: ServerContender, writer: ScriptWriter
) -> ServerContender:
    """The peer as a contender. If it can't be timed, its entrant says why."""
    entrant = Entrant(name, ours=False, description="an OpenAI-compatible server, as it was set up", external=True)
    peer = ServerContender(entrant, ApiClient(address), {})
    try:
        peer.fixed_options["model"] = address.model or _model_name(peer.client, path)
        _find_refused_options(peer)
        replies = {question: peer.chat(_probe(question)) for question in _PROBE_QUESTIONS}
    except CallError as error:
        peer.explain(error)
        advice = _ADVICE.get(error.status) if isinstance(error, RefusedError) else None
        entrant.unavailable = f"{error}: {advice}" if advice else str(error)
        return peer
    peer.settle()
    _check_model(peer, replies, ours, writer)
    return peer


def _model_name(client: ApiClient, path: Path) -> str:
    """The only model that the server lists, or else the one that is named like our file."""
    try:
        names = [model.id for model in client.json("/models", None, _ListedNames).data]
    except RefusedError:
        return path.stem  # If more is wrong than a missing list, the first request will show it.
    alike = [name for name in names if path.stem.lower() in name.lower()]
    if len(names) > 1 and len(alike) != 1:
        raise CallError(f"it lists {len(names):,} models, so choose one with --peer-model")
    return next(iter(alike or names), path.stem)


def _probe(question: str) -> dict[str, Any]:
    return {"messages": [_PROBE_SYSTEM, {"role": "user", "content": question}], "max_tokens": _PROBE_TOKENS, **GREEDY}


def _find_refused_options(peer: ServerContender) -> None:
    """Send every option that a task may use. If that is refused, try them one at a time."""
    body = _probe("Hello.") | SAMPLING | FULL_LENGTH | {"max_tokens": 1, "seed": 0, "cache_prompt": False}
    if _accepts(peer, body):
        return
    optional = [name for name in peer.fixed_options | body if name not in _ESSENTIAL_OPTIONS]
    peer.refused_options = set(optional)
    peer.chat(body)  # If even this is refused, the peer can't be timed.
    for name in optional:
        peer.refused_options.remove(name)
        if not _accepts(peer, body):
            peer.refused_options.add(name)
    if peer.refused_options:
        peer.add_caveat(f"refused these options, which were left out: {', '.join(sorted(peer.refused_options))}")


def _accepts(peer: ServerContender, body: dict[str, Any]) -> bool:
    try:
        peer.chat(body)
    except RefusedError as error:
        if error.status in _BAD_OPTION:
            return False
        raise
    return True


def _check_model(
    peer: ServerContender, replies: dict[str, StreamedReply], ours: ServerContender, writer: ScriptWriter
) -> None:
    """Rounding makes two engines' greedy replies part ways, so they aren't compared. Our model scores the peer's."""
    shortfalls: list[float] = []
    for question, reply in replies.items():
        if not reply.has_reasoning:  # Our prompt, which asks for none, would make any reasoning look unlikely.
            prompt = writer.prompt_ids(_probe(question)["messages"])
            with contextlib.suppress(CallError):
                shortfalls += _shortfalls(ours, prompt, writer.encode(reply.text)[:_PROBE_TOKENS])
    if shortfalls:
        peer.entrant.other_model = statistics.mean(shortfalls) > OTHER_MODEL_SHORTFALL
    else:
        peer.add_caveat("gave no plain greedy reply, so its model wasn't checked")


def _shortfalls(ours: ServerContender, prompt: list[int], reply: list[int]) -> list[float]:
    """For each token of a reply, how far its log-probability is below that of the likeliest token."""
    body = {"prompt": prompt + reply, "echo": True, "logprobs": 1, "max_tokens": 1, "cache_prompt": False}
    (choice,) = ours.client.json("/completions", body, dict)["choices"]
    entries = choice["logprobs"]["content"][len(prompt) : len(prompt) + len(reply)]
    return [entry["top_logprobs"][0]["logprob"] - entry["logprob"] for entry in entries]
