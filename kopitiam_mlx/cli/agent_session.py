"""Running an agent as a child, while a thread of this process serves it. It is imported only when `launch` runs."""

import argparse
import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..engine.engine import Engine
from ..errors import InputError
from ..files.shards import without_suffixes
from ..server.app import Server, application, listen
from ..server.exchange import Service
from ..server.failures import logging_to
from ..server.guards import Access
from ..server.pool import ModelPool
from ..support.open_files import raise_open_file_limit
from ..support.storage import notes_folder
from ..support.text import announce
from . import replying
from .agents import AGENTS, LocalService

LEAST_USEFUL_CONTEXT = 32_768
_HOST = "127.0.0.1"
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)  # The terminal sends these to the agent as well as to us.
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def run_session(program: str, for_agent: list[str], arguments: argparse.Namespace) -> int:
    """Load the model, run the agent to its end, and return its exit status as a shell would give it."""
    raise_open_file_limit()
    with contextlib.ExitStack() as stack:
        log_file = stack.enter_context(_open_log(arguments.agent))
        engine = stack.enter_context(replying.start_engine(arguments))
        stack.enter_context(logging_to(log_file))
        service = stack.enter_context(_served(engine, arguments.think))
        replying.note_missing_template(engine)
        announce(f"{service.model} has a context of {service.context:,} tokens. The server's log is {log_file.name}")
        if service.context < LEAST_USEFUL_CONTEXT:
            announce(f"With fewer than {LEAST_USEFUL_CONTEXT:,}, an agent's own instructions may fill the context.")

        private_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kopitiam-")))
        invocation = AGENTS[arguments.agent].invocation(service, private_folder)
        environment = {**os.environ, **invocation.variables, **_without_proxy()}
        with _errors_sent_to(log_file) as screen:
            status = _run_agent([program, *invocation.arguments, *for_agent], environment, screen)
    return 128 - status if status < 0 else status


def _open_log(agent: str) -> TextIO:
    """Each session starts the file afresh. It appends, so that two at once don't write over one another."""
    path = notes_folder() / f"launch-{agent}.log"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
        return path.open("a")
    except OSError as error:
        raise InputError(f"{path} can't be written: {error.strerror}; set KOPITIAM_CACHE to another folder") from None


@contextlib.contextmanager
def _served(engine: Engine, think: bool | None) -> Iterator[LocalService]:
    """Serve the engine on a free port of the loopback address, behind a random key."""
    # Agents give meanings of their own to brackets, braces and slashes in a name.
    name = re.sub(r"[^\w.:-]", "-", without_suffixes(Path(engine.preparer.file.name).name), flags=re.ASCII)
    key = secrets.token_hex(24)
    server = Server(application(Service(ModelPool.of_engine(engine, name), think), Access(api_key=key)))
    with listen(_HOST, 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="kopitiam-server", daemon=True)
        url = f"http://{_HOST}:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield LocalService(url, key, name, engine.context, engine.has_vision)
        finally:
            server.should_exit = True
            thread.join()


def _without_proxy() -> dict[str, str]:
    """The variables that keep the agent's requests, and so its prompts, away from any proxy that the user has set."""
    spellings = ("no_proxy", "NO_PROXY")
    exempt = next(filter(None, map(os.environ.get, spellings)), "")
    if exempt == "*":
        return {}
    return dict.fromkeys(spellings, f"{exempt},{_HOST}" if exempt else _HOST)


@contextlib.contextmanager
def _errors_sent_to(file: TextIO) -> Iterator[int]:
    """Send this process's standard error to a file, libraries' own writes included, and give the real one."""
    sys.stderr.flush()
    screen = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield screen
    finally:
        sys.stderr.flush()
        os.dup2(screen, 2)
        os.close(screen)


def _run_agent(command: list[str], environment: dict[str, str], screen: int) -> int:
    """The agent alone decides what a signal means."""
    with contextlib.ExitStack() as stack:
        for number in _TERMINAL_SIGNALS:  # The agent would inherit `SIG_IGN`, but not a handler that does nothing.
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        try:
            agent = subprocess.Popen(command, env=environment, stderr=screen)
        except OSError as error:
            raise InputError(f"{command[0]} can't be started: {error.strerror}") from None
        for number in _FORWARDED_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, lambda sent, _: agent.send_signal(sent)))
        return agent.wait()
