"""Start a coding agent against a model, with a server of its own."""

import argparse
import itertools
import shutil

from ..errors import InputError, require_extra
from . import options, replying
from .agents import AGENTS

_END_OF_OPTIONS = "--"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    _add_own_arguments(parser)
    rest_help = "for the agent: all that follows --, and before that whatever isn't one of the options below"
    rest = parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGUMENT", help=rest_help)
    rest.required = False


def _add_own_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", choices=list(AGENTS))
    options.add_model(parser)
    replying.add_loading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return the agent's exit status."""
    arguments, for_agent = _sorted_out(arguments.words[1:])
    program = shutil.which(arguments.agent)
    if not program:
        package = AGENTS[arguments.agent].package
        raise InputError(f"{arguments.agent} isn't on the PATH; `npm install -g {package}` installs it")
    for module in ("mlx_lm", "starlette", "uvicorn", "llguidance"):
        require_extra(module, "llm", "serving a model")
    from .agent_session import run_session

    return run_session(program, for_agent, arguments)


def _sorted_out(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our own arguments, which may follow the model too, and the agent's."""
    mixed = list(itertools.takewhile(lambda word: word != _END_OF_OPTIONS, words))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_own_arguments(parser)
    try:
        own, unknown = parser.parse_known_args(mixed)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    return own, [*unknown, *words[len(mixed) + 1 :]]
