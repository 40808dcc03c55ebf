"""Running each part of a machine's report in a process of its own, so that a crash or a hang ends only that part."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ...errors import ReportError
from ...support.storage import save_text
from ..report.parts import PartOutcome
from ..report.privacy import without_paths
from ..report.records import Report, read_report
from ..workloads.parts import ReportPart

PROGRAM = (sys.executable, "-P", "-X", "faulthandler", "-m", "kopitiam_mlx")
GRACE_SECONDS = 10  # for a part that has been told to stop, to save the rows that it finished
INTERRUPTED = "was interrupted"
_TUNING_VARIABLES = ("KOPITIAM_THREADS", "KOPITIAM_ISA")  # The report is of what a user gets by default.
_MOST_LOG_BYTES = 1 << 20
_LONGEST_REASON = 200  # characters


class _Ending(NamedTuple):
    status: int
    why_stopped: str | None  # if it didn't end by itself


def log_path(part: ReportPart, folder: Path) -> Path:
    """Where all that a part prints is kept."""
    return folder / f"{part.name}.txt"


def run_part(part: ReportPart, folder: Path, most_seconds: float) -> PartOutcome:
    """Run a part, and leave its log and any report of its own in the folder. No process or scratch file outlives it."""
    words = part.words
    report_folder = folder / part.name
    if part.is_timed:
        (report_folder / "report.json").unlink(missing_ok=True)  # An earlier run's mustn't pass for this one's.
        words = [*words, f"--report={report_folder}", "--force"]
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="kopitiam-") as scratch:
        ending = _run(words, Path(scratch), most_seconds)
        printed = _shareable_text(Path(scratch, "out"))
        errors = _shareable_text(Path(scratch, "errors"))
    seconds = time.monotonic() - start
    save_text(log_path(part, folder), f"$ kopitiam-mlx {' '.join(part.words)}\n{errors}{printed}")
    report = _saved_report(report_folder) if part.is_timed else None
    return PartOutcome(part.name, part.title, seconds, _failure(ending, errors), errors + printed, report)


def _run(words: list[str], scratch: Path, most_seconds: float) -> _Ending:
    environment = {name: value for name, value in os.environ.items() if name not in _TUNING_VARIABLES}
    environment |= {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
    with (scratch / "out").open("wb") as out, (scratch / "errors").open("wb") as errors:
        process = subprocess.Popen(
            [*PROGRAM, *words], stdin=subprocess.DEVNULL, stdout=out, stderr=errors, env=environment, process_group=0
        )
    try:
        return _Ending(process.wait(most_seconds), why_stopped=None)
    except subprocess.TimeoutExpired:
        return _stopped(process, f"was stopped after {most_seconds:g} s")
    except KeyboardInterrupt:
        return _stopped(process, INTERRUPTED)
    finally:
        # Its group also holds any server that it started. macOS refuses to signal a group of only dead processes.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a GPU's driver can't be killed.
            process.wait(GRACE_SECONDS)


def _stopped(process: subprocess.Popen[bytes], why: str) -> _Ending:
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    return _Ending(-signal.SIGINT, why)


def _shareable_text(path: Path) -> str:
    """The end of a log, without its paths."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - _MOST_LOG_BYTES, 0))
        return without_paths(stream.read(_MOST_LOG_BYTES).decode(errors="replace"))


def _saved_report(folder: Path) -> Report | None:
    try:
        return read_report(str(folder))
    except ReportError:
        return None


def _failure(ending: _Ending, errors: str) -> str | None:
    if ending.why_stopped or not ending.status:
        return ending.why_stopped
    if ending.status < 0:
        return f"crashed ({signal.strsignal(-ending.status)})"
    if ending.status == 1 and "Traceback" not in errors:
        return "failed a check"
    last_line = errors.strip().rpartition("\n")[2].removeprefix("kopitiam-mlx: ")
    return f"failed: {last_line[:_LONGEST_REASON] or f'exit status {ending.status}'}"
