"""Seeing what `generate` and `chat` ask of a model."""

from kopitiam_mlx.cli import streaming

_FIRST_PRINTABLE = 33
_PRINTABLE_COUNT = 94


def recorded_replies(monkeypatch):
    """A list that gets each reply that is streamed from now on."""
    replies = []
    stream = streaming.stream

    def recording(reply, *arguments, **options):
        replies.append(reply)
        stream(reply, *arguments, **options)

    monkeypatch.setattr(streaming, "stream", recording)
    return replies


def prompt_of(reply):
    """The ASCII characters of a prompt for a scripted model, without its white space."""
    return "".join(chr(token + _FIRST_PRINTABLE) for token in reply.prompt if token < _PRINTABLE_COUNT)
