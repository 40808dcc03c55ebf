"""The options of `bench` that name other servers. Their values never reach a report, and no error repeats them."""

import argparse
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from ..errors import InputError
from . import options

if TYPE_CHECKING:
    from ..bench.contenders.client import ServerAddress

DEFAULT_PEER_TIMEOUT = 120  # seconds for one request
PRIVATE_OPTIONS = ("--peer", "--peer-model", "--peer-key")
_PEER_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,23}")
_VISIBLE_ASCII = re.compile(r"[!-~]+")


class _NamedValue(NamedTuple):
    name: str
    value: str


def _named_value(text: str) -> _NamedValue:
    name, _, value = text.partition("=")
    if not value or not _PEER_NAME.fullmatch(name):
        raise argparse.ArgumentTypeError(
            "give NAME=VALUE, where the name is a letter and then up to 23 letters, digits, dots, dashes or underscores"
        )
    return _NamedValue(name, value)


def add_arguments(group: "argparse._ArgumentGroup") -> None:
    """Declare the options."""
    for option, metavar, help_text in (
        ("--peer", "NAME=URL", "also time this running OpenAI-compatible server; may be repeated"),
        ("--peer-model", "NAME=MODEL", "the model to ask that peer for (default: the one that it lists)"),
        ("--peer-key", "NAME=KEY", "that peer's API key (default: KOPITIAM_PEER_KEY_NAME, or none)"),
    ):
        group.add_argument(option, type=_named_value, action="append", default=[], metavar=metavar, help=help_text)
    group.add_argument(
        "--peer-timeout",
        type=options.between(0.1, 86_400, float),
        metavar="SECONDS",
        help=f"for each request to a peer (default: {DEFAULT_PEER_TIMEOUT})",
    )


def addresses(arguments: argparse.Namespace) -> dict[str, "ServerAddress"]:
    """Each peer's address, by its name."""
    from ..bench.contenders.client import ServerAddress

    urls = _by_name("--peer", arguments.peer)
    models = _by_name("--peer-model", arguments.peer_model)
    keys = _by_name("--peer-key", arguments.peer_key)
    if (models | keys).keys() - urls.keys():
        raise InputError("--peer-model and --peer-key take NAME=VALUE, with the name of a --peer")
    if urls and len(arguments.models) != 1:
        raise InputError("--peer needs exactly one MODEL, which is the one that the peer serves")
    timeout = arguments.peer_timeout or DEFAULT_PEER_TIMEOUT
    return {
        name: ServerAddress(_base_url(name, url), models.get(name), _key(name, keys.get(name)), timeout)
        for name, url in urls.items()
    }


def public_words(option: str, value: str) -> list[str]:
    """What a report's command keeps of one of `PRIVATE_OPTIONS`: a peer's name, and nothing else."""
    return [option, f"{value.partition('=')[0]}=URL"] if option == "--peer" else []


def _by_name(option: str, given: Sequence[_NamedValue]) -> dict[str, str]:
    values = dict(given)
    if len(values) < len(given):
        raise InputError(f"{option} is given twice with the same name")
    return values


def _key(name: str, given: str | None) -> str | None:
    variable = "KOPITIAM_PEER_KEY_" + re.sub(r"\W", "_", name).upper()
    key = (given or os.environ.get(variable, "")).strip()
    if key and not _VISIBLE_ASCII.fullmatch(key):
        raise InputError(f"the key of the peer {name} may have only visible ASCII characters")
    return key or None


def _base_url(name: str, url: str) -> str:
    """The base of a server's routes, from that, from its root, or from its route for chats."""
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not _VISIBLE_ASCII.fullmatch(url):
        raise InputError(f"the peer {name} needs a URL such as http://localhost:11434/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"the URL of the peer {name} may have no user, password or query; for a key, see --peer-key")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=path or "/v1").geturl()
