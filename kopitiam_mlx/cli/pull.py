"""Fetch a model from Hugging Face, with its mmproj file and its drafter."""

import argparse

from ..support.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="hf:owner/repo, hf:owner/repo:Q4_K_M or hf:owner/repo/file.gguf")
    add("--no-mmproj", dest="mmproj", action="store_false", help="leave out the file that lets it see images")
    add("--no-draft", dest="draft", action="store_false", help="leave out any drafter")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from ..files import hub, library
    from ..files.companions import Role

    is_wanted = {Role.PROJECTOR: arguments.mmproj, Role.DRAFTER: arguments.draft}
    name = "hf:" + arguments.model.removeprefix("hf:")
    path = hub.pull(name, companions=[role for role, wanted in is_wanted.items() if wanted])
    listed = next((model.name for model in library.local_models() if str(model.path) == path), name)
    print(printable(f"{listed} is ready. Try: kopitiam-mlx chat {listed}"))
    return 0
