"""Log-probabilities in the shapes of OpenAI's chats and completions.

Each token's entry is encoded as soon as it is made. One call that encoded them all would hold the GIL throughout.
"""

from typing import Any

import msgspec

from ..engine.codec import Codec
from ..engine.reply import Likelihood, Piece, Reply
from .answers import JsonObject

_MOST_ON_LOOP = 2048


def are_many(count: int) -> bool:
    """Whether encoding so many would stall the event loop."""
    return count > _MOST_ON_LOOP


class LogprobWriter:
    """Writes the entries of a `content` list."""

    def __init__(self, codec: Codec) -> None:
        self._vocabulary = codec.vocabulary

    def text(self, token: int) -> str:
        """How a token is shown."""
        return self._vocabulary.bytes_of(token).decode(errors="replace")

    def entry(self, likelihood: Likelihood) -> msgspec.Raw:
        """A token with its log-probability, and the likeliest tokens in its place."""
        top = [self._fields(token, logprob) for token, logprob in likelihood.top]
        return _encoded(self._fields(likelihood.token, likelihood.logprob) | {"top_logprobs": top})

    def entries(self, pieces: list[Piece]) -> list[msgspec.Raw]:
        """Those of the pieces that have a likelihood."""
        return [self.entry(piece.likelihood) for piece in pieces if piece.likelihood]

    def unscored_entry(self, token: int) -> msgspec.Raw:
        """A prompt's first token. Nothing comes before it, so it has no probability."""
        return _encoded(self._fields(token, logprob=None) | {"top_logprobs": None})

    def top_by_text(self, likelihood: Likelihood) -> msgspec.Raw:
        """The likeliest tokens as a map. It is filled in reverse, so that the likeliest wins if texts are equal."""
        return _encoded({self.text(token): logprob for token, logprob in reversed(likelihood.top)})

    def _fields(self, token: int, logprob: float | None) -> JsonObject:
        spelling = self._vocabulary.bytes_of(token)
        return {"id": token, "token": spelling.decode(errors="replace"), "bytes": list(spelling), "logprob": logprob}


class CompletionLogprobs:
    """The `logprobs` of one choice of a completion, which may be sent in several chunks."""

    def __init__(self, writer: LogprobWriter) -> None:
        self._writer = writer
        self._next_offset = 0

    def next(self, reply: Reply, echo: str, pieces: list[Piece]) -> JsonObject:
        """Those of any echo and of the next pieces, as OpenAI's four parallel lists and llama-server's `content`."""
        writer = self._writer
        likelihoods = [piece.likelihood for piece in pieces if piece.likelihood]
        if echo:
            likelihoods = reply.prompt_likelihoods + likelihoods
        lists: dict[str, list[Any]] = {
            "tokens": [writer.text(likelihood.token) for likelihood in likelihoods],
            "token_logprobs": [likelihood.logprob for likelihood in likelihoods],
            "top_logprobs": [writer.top_by_text(likelihood) for likelihood in likelihoods],
            "content": [writer.entry(likelihood) for likelihood in likelihoods],
        }
        if echo:
            lists["tokens"].insert(0, writer.text(reply.prompt[0]))
            lists["token_logprobs"].insert(0, None)
            lists["top_logprobs"].insert(0, None)
            lists["content"].insert(0, writer.unscored_entry(reply.prompt[0]))
        return lists | {"text_offset": self._text_offsets(echo, lists["tokens"])}

    def _text_offsets(self, echo: str, texts: list[str]) -> list[int]:
        """Where each of the choice's next tokens starts in its whole text."""
        offsets = []
        for position, text in enumerate(texts):
            offsets.append(self._next_offset)
            is_added_bos = position == 0 and echo and not echo.startswith(text)
            if not is_added_bos:  # The tokenizer added that one, so it isn't in the text.
                self._next_offset += len(text)
        return offsets


def _encoded(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
