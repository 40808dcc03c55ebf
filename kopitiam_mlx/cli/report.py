"""Check and time this whole machine in about five minutes, and end with one page to paste."""

import argparse
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from ..bench.workloads.parts import PART_NAMES, ReportPart, report_parts
from ..support import host
from ..support.text import announce
from . import options

if TYPE_CHECKING:
    from ..bench.report.parts import PartOutcome

PAGE_NAME = "page.md"
DEFAULT_TIMEOUT = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="where to write the page, and each part's own report and log")
    add("--only", action="append", choices=PART_NAMES, help="run just this part; it may be repeated")
    add(
        "--timeout",
        type=options.between(0.1, 86_400, float),
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"for each part (default: {DEFAULT_TIMEOUT})",
    )
    add("--tiny", action="store_true", help="try it out on tiny models, whose times mean nothing")
    add("--force", action="store_true", help="replace an existing report")


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from ..bench.measure import parts_run

    wanted = arguments.only or PART_NAMES
    parts = [part for part in report_parts(host.current.is_mac, arguments.tiny) if part.name in wanted]
    _check_destinations(parts, arguments)
    outcomes: list[PartOutcome] = []
    page = _save_page(parts, outcomes, arguments)
    # A part is in a process group of its own, so it has to be stopped from here.
    handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in (signal.SIGTERM, signal.SIGHUP)}
    try:
        for number, part in enumerate(parts, start=1):
            announce(f"part {number} of {len(parts)}: {' '.join(part.words)}")
            outcome = parts_run.run_part(part, arguments.folder, arguments.timeout)
            outcomes.append(outcome)
            page = _save_page(parts, outcomes, arguments)
            if outcome.failure:
                announce(f"{part.name} {outcome.failure}")
            if outcome.failure == parts_run.INTERRUPTED:
                return options.INTERRUPTED
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        announce(f"this page is saved as {arguments.folder / PAGE_NAME}")
        print(page, end="")
    return options.MISS if any(outcome.failure for outcome in outcomes) else 0


def _check_destinations(parts: list[ReportPart], arguments: argparse.Namespace) -> None:
    from ..bench.measure.parts_run import log_path
    from ..bench.render import saving
    from ..support.storage import check_destination

    check_destination(arguments.folder / PAGE_NAME, arguments.force)
    for part in parts:
        check_destination(log_path(part, arguments.folder), arguments.force)
        if part.is_timed:
            saving.check_folder(arguments.folder / part.name, arguments.force)


def _save_page(parts: list[ReportPart], outcomes: "list[PartOutcome]", arguments: argparse.Namespace) -> str:
    """It is saved after each part, so that it survives even a crash of the whole machine."""
    from ..bench.render.page import page
    from ..support.storage import save_text

    text = page(outcomes, [part.name for part in parts[len(outcomes) :]], arguments.tiny)
    save_text(arguments.folder / PAGE_NAME, text)
    return text
