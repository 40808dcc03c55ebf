"""Running `generate`, `chat` and `serve` under `mlx.launch`, which starts the same command on several machines."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InputError, KopitiamError, require_extra
from ..runner.cache_types import cache_type_named
from ..support.text import announce
from ..support.threads import set_threads
from .options import ERROR

if TYPE_CHECKING:
    from ..distributed.joining import Member
    from ..distributed.ring import Ring
    from ..engine.engine import Engine

COMMANDS = ("generate", "chat", "serve")
LAST_SECONDS = 2  # Once a process is lost, requests have this long to get their errors.
# Each of these needs memory or files that only one machine has.
_REFUSED = {
    "draft": "--draft",
    "cache_dir": "--cache-dir",
    "mmproj": "--mmproj",
    "image": "--image",
    "image_tokens": "--image-tokens",
    "idle_unload": "--idle-unload",
}


class SplitModel(NamedTuple):
    """A model whose layers the processes have loaded between them."""

    member: "Member"
    budget: int

    def start_engine(self, arguments: argparse.Namespace, **settings: Any) -> "Engine":
        """Start the engine in the first process. `settings` are more arguments for it."""
        from ..engine.engine import Engine
        from ..models.text.tokenizer import build_tokenizer

        model = self.member.model
        tokenizer = build_tokenizer(model.description.file, model.description.vocabulary)
        options = {"cache_type": arguments.cache_type, "speculate": arguments.speculate, **settings}
        return Engine(model, tokenizer, memory=self.budget, draft=False, **options)


def is_launched() -> bool:
    """Whether `mlx.launch` started this process beside others. With only one, the ring's file of hosts is empty."""
    if "MLX_RANK" not in os.environ:
        return int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1 and "MLX_MPI_LIBNAME" in os.environ
    hostfile = os.environ.get("MLX_HOSTFILE")
    return hostfile is None or os.path.getsize(hostfile) > len("\n")  # noqa: PTH202


def run(arguments: argparse.Namespace) -> int:
    """Load this process's layers. The first process then runs the command, and the others follow it in silence."""
    require_extra("mlx_lm", "llm", "running a whole model")
    from ..distributed.agreeing import DisagreementError
    from ..distributed.ring import Ring

    ring = Ring(on_lost=_end_soon)
    try:
        name = _checked_model_name(arguments)
        if ring.rank == 0:
            return _lead(_joined(ring, name, arguments), arguments)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The first process gets it too, and ends this one.
        with contextlib.redirect_stderr(io.StringIO()):
            member = _joined(ring, name, arguments)
        member.follow()
        return 0
    except KopitiamError as error:
        if ring.rank == 0:
            raise
        if not (ring.is_lost or isinstance(error, InputError | DisagreementError)):  # The first says those.
            announce(f"in process {ring.rank}: {error}")
        return ERROR


def _checked_model_name(arguments: argparse.Namespace) -> str:
    for name, option in _REFUSED.items():
        value = getattr(arguments, name, None)
        if value not in (None, []) and not isinstance(value, bool):
            raise InputError(f"{option} can't be used when a model is split by mlx.launch; leave it out")
    if arguments.command == "generate" and {arguments.text, arguments.prompt} <= {None, "-"}:
        raise InputError("mlx.launch never closes standard input, so give the prompt as an argument")
    names = arguments.models if arguments.command == "serve" else [arguments.model]
    if len(names) != 1:
        raise InputError("under mlx.launch, serve takes exactly one model")
    return names[0]


def _joined(ring: "Ring", name: str, arguments: argparse.Namespace) -> "Member":
    from ..distributed.joining import Member, ShareSettings
    from ..files.model import open_model

    set_threads(arguments.threads)
    cache_type = cache_type_named(arguments.cache_type)
    settings = ShareSettings(
        arguments.backend, arguments.dtype, arguments.context, cache_type, arguments.memory, arguments.wire
    )
    return Member(ring, open_model(name), settings)


def _lead(member: "Member", arguments: argparse.Namespace) -> int:
    from ..files.blocks import ranges

    announce(f"the processes hold layers {'; '.join(ranges(list(layers)) for layers in member.layers)}")
    runner, budget = member.lead()
    arguments.split_model = SplitModel(member, budget)
    arguments.mmproj = False
    if arguments.command == "generate":
        sys.stdin = io.TextIOWrapper(io.BytesIO())
    with contextlib.closing(runner):
        return arguments.run(arguments)


def _end_soon() -> None:
    """The process may be waiting for input or for a request, or be stuck in MLX, so it can't be left to end itself."""

    def end() -> None:
        if os.environ.get("MLX_RANK", "0") == "0":
            announce("stopping, because another process has ended or can't be reached")
        os._exit(ERROR)

    timer = threading.Timer(LAST_SECONDS, end)
    timer.daemon = True
    timer.start()
