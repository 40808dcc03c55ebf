"""The tables that the terminal and Markdown share. A column with nothing in it is left out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...support.text import byte_size
from ..report import files
from ..report.figures import Line, row_label
from ..report.files import File
from ..report.records import Entrant, Interval, Workload
from ..report.statistics import Estimate

REMARK = "remark"  # the cell of a row that has no figures; it runs across their columns
_BOUNDS = {"memory": "memory", "arithmetic": "compute"}


class Table(NamedTuple):
    columns: list[str]
    rows: list[dict[str, str]]
    left: Sequence[str]  # the columns of words


def _table(rows: list[dict[str, str]], order: Sequence[str], left: Sequence[str]) -> Table:
    return Table([name for name in order if any(row.get(name) for row in rows)], rows, left)


def number(value: float | None) -> str:
    """At least three significant digits."""
    if not value:
        return "" if value is None else "0"
    if value >= 99_950:
        return f"{value / 1000:.0f}k"
    return f"{value:.{min(max(2 - math.floor(math.log10(value * 1.0005)), 0), 5)}f}"


def times(ratio: float) -> str:
    return f"{ratio:.{3 if ratio < 0.1 else 2 if ratio < 9.995 else 1}f}x"


def _spread(estimate: Estimate) -> str:
    """An interval that reaches past zero can't be written as a percentage either way."""
    return f"±{estimate.spread:.0%}" if estimate.spread < 0.5 else "wide"


def label(entrant: Entrant) -> str:
    return entrant.name + " (ours)" * entrant.ours


def _speedup(line: Line) -> str:
    if line.row.busy and line.baseline:
        return "busy"
    if line.baseline == line.entrant.name:
        return "best peer"
    return f"{times(line.speedup.value)}{_spread(line.speedup)}" if line.speedup else "unsettled" * line.is_unsettled


def _speed_cells(line: Line, time: Estimate) -> dict[str, str]:
    """For the line's own time, or its queued one."""
    assert line.time
    gain = line.time.value / time.value
    rates = {"tok/s": line.tokens_per_second, "GFLOP/s": line.gflops, "GB/s": line.gigabytes_per_second}
    share = f"{line.share * gain:.0%} {_BOUNDS[line.bound_by]}" if line.share is not None and line.bound_by else ""
    cells = {name: number(rate and rate * gain) for name, rate in rates.items()}
    return cells | {"ms": number(time.value * 1e3), "95%": _spread(time), "of limit": share}


def timings(workload: Workload, lines: list[Line]) -> Table:
    first, rows = "tokens" if workload.kind == "block" else "work", list[dict[str, str]]()
    for index, line in enumerate(lines):
        result, starts = line.result, not index or lines[index - 1].row is not line.row
        rows.append(row := {first: row_label(line.row) * starts, "contender": label(line.entrant)})
        if line.time is None:
            error = "not finite" if result.error is None else f"{result.error:.1e}, over {result.error_limit or 0:.0e}"
            row[REMARK] = f"WRONG: error {error}" if result.status == "wrong" else f"{result.status}: {result.note}"
            continue
        row |= _speed_cells(line, line.time) | {
            "speed-up": _speedup(line),
            "check": "" if result.error is None else "ok",
        }
        row["accepted"] = f"{(result.accepted or 0) / result.drafted:.0%}" if result.drafted else ""
        rows += [{"contender": "  queued", **_speed_cells(line, line.queued)}] if line.queued else []
    figures = ("ms", "tok/s", "95%", "GFLOP/s", "GB/s", "of limit", "speed-up", "accepted", "check")
    return _table(rows, (first, "contender", *figures), ("work", "contender"))


def loading(workload: Workload) -> Table:
    rows = [
        {
            "contender": label(entrant),
            "load": "" if entrant.load_seconds is None else f"{entrant.load_seconds * 1e3:,.0f} ms",
            "peak": "" if entrant.peak_load_bytes is None else byte_size(entrant.peak_load_bytes),
            "what it is": f"unavailable: {entrant.unavailable}" if entrant.unavailable else entrant.description,
        }
        for entrant in workload.entrants
    ]
    return _table(rows, ("contender", "load", "peak", "what it is"), ("contender", "what it is"))


def short_names(workloads: list[Workload]) -> list[str]:
    """Without the start and the ending that they all share."""
    names = [workload.name.replace(".gguf", "") for workload in workloads]
    start = max(
        (
            at + 1
            for at, char in enumerate(names[0])
            if char in "-.:/ " and all(n[: at + 1] == names[0][: at + 1] for n in names)
        ),
        default=0,
    )
    return [name[start:] or name for name in names] if len(names) > 1 else names


def _within(interval: Interval | None, scale: float = 1, unit: str = "") -> tuple[str, str]:
    if interval is None:
        return "", ""
    value = number(interval.value * scale)
    margin = max(interval.high - interval.value, interval.value - interval.low) * scale
    return value + unit, f"±{margin:.{len(value.partition('.')[2])}f}"


def choices(found: list[File]) -> Table:
    """A figure and its interval are parted by a line break."""
    rows, best = [], files.unbeaten(found) * (len(found) > 1)
    for file, name in zip(found, short_names([file.workload for file in found]), strict=True):
        workload, quality = file.workload, file.workload.quality
        count = workload.parameters or 0
        cells: dict[str, tuple[str, ...]] = {
            "file": (name, "unbeaten" * any(file is other for other in best)),
            "size": (byte_size(workload.file_bytes or 0),),
            "params": (f"{number(count / 1e9)}B" if count >= 1e9 else f"{number(count / 1e6)}M",),
            "bits": (number(file.bits),),
            "peak\nmemory": (byte_size(workload.peak_bytes) if workload.peak_bytes else "",),
        }
        for column, rate in (("prompt\ntok/s", file.prompt), ("gen.\ntok/s", file.generation)):
            cells[column] = (number(rate.value), "busy" if file.is_busy else _spread(rate)) if rate else ()
        if quality:
            cells["perpl."] = _within(quality.perplexity)
            cells["KL"] = _within(quality.divergence) if quality.divergence else ("base" * (len(found) > 1),)
            cells["same\ntop"] = _within(quality.agreement, 100, "%")
        rows.append({column: "\n".join(filter(None, parts)) for column, parts in cells.items()})
    return _table(rows, list(dict.fromkeys(column for row in rows for column in row)), ("file",))
