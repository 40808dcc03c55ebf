"""Start a coding agent against a model, with a server of its own."""

import argparse
import itertools
import re
import shutil

from ..errors import InputError, require_extra
from . import options, replying
from .agents import AGENTS

_END_OF_OPTIONS = "--"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("agent", choices=list(AGENTS))
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    rest_help = "for the agent, except the long options below if they come before -- and before any short option"
    rest = parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGUMENT", help=rest_help)
    rest.required = False
    replying.add_loading_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return the agent's exit status."""
    for_agent = _take_own_options(arguments)
    program = shutil.which(arguments.agent)
    if not program:
        package = AGENTS[arguments.agent].package
        raise InputError(f"{arguments.agent} isn't on the PATH; `npm install -g {package}` installs it")
    for module in ("mlx_lm", "starlette", "uvicorn", "llguidance"):
        require_extra(module, "llm", "serving a model")
    from .agent_session import run_session

    return run_session(program, for_agent, arguments)


def _take_own_options(arguments: argparse.Namespace) -> list[str]:
    """Read our options that follow the model into `arguments`, and return the other words there."""
    rest = arguments.rest
    if arguments.words[-len(rest) - 1] == _END_OF_OPTIONS:  # argparse has taken it with the model.
        return rest
    # Short options such as -c mean other things to the agents.
    mixed = list(itertools.takewhile(lambda word: word != _END_OF_OPTIONS and not re.match(r"-\w", word), rest))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    replying.add_loading_arguments(parser)
    try:
        _, unknown = parser.parse_known_args(mixed, arguments)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    later = rest[len(mixed) :]
    if later[:1] == [_END_OF_OPTIONS]:
        later = later[1:]
    return unknown + later
