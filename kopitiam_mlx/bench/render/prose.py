"""The words and cells that the terminal and Markdown renderings share."""

import math
from collections import defaultdict

from ...support.text import byte_size, counted
from ..report import figures
from ..report.figures import Line, row_label
from ..report.records import Report, Workload
from ..report.statistics import Estimate

TIMING_COLUMNS = ("seq", "contender", "ms", "95%", "tok/s", "GFLOP/s", "GB/s", "limit", "speed-up", "error")
LOADING_COLUMNS = ("contender", "load", "peak", "what it is")
_LIMIT_NAMES = {
    "bandwidth": "memory {} GB/s",
    "int8": "int8 {} GOP/s",
    "float32": "float32 {} GFLOP/s",
    "float16": "float16 {} GFLOP/s",
}


def number(value: float | None) -> str:
    """At least three significant digits."""
    if value is None:
        return ""
    if value >= 99_950:
        return f"{value / 1000:.0f}k"
    return f"{value:.{min(max(2 - math.floor(math.log10(value * 1.0005)), 0), 4)}f}"


def percent_spread(estimate: Estimate) -> str:
    return f"±{estimate.spread:.0%}"


def heading(report: Report) -> list[str]:
    machine = report.machine
    parts = [machine.get(key) for key in ("gpu", "cpu", "instructions")]
    parts += [
        f"{report.settings.get('threads')} of {machine.get('cores')} cores",
        machine.get("memory"),
        machine.get("system"),
    ]
    versions = ", ".join(f"{name} {version}" for name, version in sorted(report.versions.items()))
    partial = ["PARTIAL: the run was interrupted, and these are the rows that it finished."] * report.partial
    return [", ".join(dict.fromkeys(filter(None, parts))), versions, *partial, *report.notes]


def title(workload: Workload) -> str:
    return workload.name + " (synthetic file, random weights)" * workload.synthetic


def subtitle(workload: Workload) -> str:
    shape = f"{workload.hidden} -> {workload.ffn} -> {workload.hidden}"
    what = "One block" if workload.kind == "block" else "Whole model, blocks of"
    return f"{what} {shape}, {'/'.join(workload.types)}, {workload.activation}, {workload.dtype}"


def _speedup(line: Line) -> str:
    if line.speedup is None:
        return ""
    if line.baseline == line.entrant.name:
        return "best peer"
    decimals = 3 if line.speedup.value < 0.1 else 2 if line.speedup.value < 9.995 else 1
    return f"{line.speedup.value:.{decimals}f}x{percent_spread(line.speedup)}"


def timing_cells(line: Line, first_of_row: bool) -> list[list[str]]:
    """The line's cells, and those of its queued timing. One that wasn't timed has a remark as its third and last."""
    result, start = line.result, [row_label(line.row) if first_of_row else "", line.entrant.name]
    if line.time is None:
        error = "not finite" if result.error is None else f"{result.error:.1e}, over {result.error_limit or 0:.0e}"
        return [[*start, f"WRONG: error {error}" if result.status == "wrong" else f"{result.status}: {result.note}"]]
    flags = "~" if line.drift else "!" if line.noisy else ""
    shown_error = "" if result.error is None else f"{result.error:.0e}".replace("e-0", "e-")
    rows = [[*start, *_speed_cells(line, line.time, flags), _speedup(line), shown_error]]
    if line.queued:
        rows.append(["", "  queued", *_speed_cells(line, line.queued), "", ""])
    return rows


def _speed_cells(line: Line, time: Estimate, flags: str = "") -> list[str]:
    """From the time to the share of the limit, for the line's own time or its queued one."""
    assert line.time
    gain = line.time.value / time.value
    rates = (rate and rate * gain for rate in (line.tokens_per_second, line.gflops, line.gigabytes_per_second))
    share = "" if line.share is None or not line.bound_by else f"{line.share * gain:.0%} {line.bound_by[0]}"
    return [number(time.value * 1e3), flags + percent_spread(time), *map(number, rates), share]


def timing_rows(lines: list[Line]) -> list[list[str]]:
    starts = [index == 0 or lines[index - 1].row is not line.row for index, line in enumerate(lines)]
    return [cells for line, first in zip(lines, starts, strict=True) for cells in timing_cells(line, first)]


def loading_rows(workload: Workload) -> list[list[str]]:
    return [
        [
            entrant.name,
            "" if entrant.load_seconds is None else f"{entrant.load_seconds * 1e3:,.0f} ms",
            "" if entrant.peak_load_bytes is None else byte_size(entrant.peak_load_bytes),
            f"unavailable: {entrant.unavailable}" if entrant.unavailable else entrant.description,
        ]
        for entrant in workload.entrants
    ]


def remarks(workload: Workload, lines: list[Line]) -> list[str]:
    found, rates = [], defaultdict(list)
    for row in workload.rows:
        for name in row.limits:
            rates[name].append((figures.limit(row, name) or 0) / 1e9)
    limits = []
    for name, values in rates.items():
        device, _, kind = name.partition("_")
        span = "-".join(dict.fromkeys(f"{value:.0f}" for value in (min(values), max(values))))
        limits.append(f"{device.upper()} {_LIMIT_NAMES.get(kind, '{}').format(span)}")
    if limits:
        found.append(f"Measured limits: {', '.join(limits)}.")
    for short, long in figures.steps(lines):
        assert short.time and long.time
        jump = long.time.value / short.time.value
        found.append(
            f"Step: {long.entrant.name} takes {jump:.1f}x as long at {long.row.length} as at {short.row.length}."
        )
    if over := [f"{line.entrant.name} at {row_label(line.row)}" for line in lines if round(line.share or 0, 2) > 1]:
        found.append(
            f"Fault in the method: over 100% of the limit for {', '.join(over)}. "
            "The weights stayed in cache, or the limit's probe ran slow."
        )
    return found


def legend(report: Report, lines: list[Line]) -> str:
    kinds = {workload.kind for workload in report.workloads}
    parts = ["tok/s is for one block, not for a model."] * ("block" in kinds)
    parts += ["ppN is a prompt of N tokens, and tg@N is generation after it."] * ("model" in kinds)
    parts.append("Times are medians, with 95% intervals. Speed-up is over the fastest correct peer.")
    if any(line.bound_by for line in lines):
        parts.append("Limit is the share of the one that binds: memory (m) or arithmetic (a).")
    parts += ["Queued is the time a call when several are evaluated together."] * any(line.queued for line in lines)
    parts += ["! marks noise."] * any(line.noisy and not line.drift for line in lines)
    parts += ["~ marks drift during the run."] * any(line.drift for line in lines)
    return " ".join(parts)


def conclusion(report: Report, lines: list[Line]) -> str:
    if faults := figures.faults(report):
        return f"These were wrong or failed, so their speed doesn't count: {', '.join(faults)}."
    lead = next((line.entrant.name for line in lines if line.entrant.ours and line.time), None)
    compared = [line for line in lines if line.entrant.name == lead and line.speedup]
    if not compared:
        timed = sum(line.time is not None for line in lines)
        return f"{counted(timed, 'timing')} finished, with no pair of our backend and a peer to compare."
    ratios = [line.speedup.value for line in compared if line.speedup]
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}x" for ratio in (min(ratios), max(ratios))))
    peers = " or ".join(sorted({str(line.baseline).partition(":")[0] for line in compared}))
    mean = f", {figures.geometric_mean(ratios):.2f}x in geometric mean" if len(ratios) > 1 else ""
    return f"Our {lead} backend ran at {span} the speed of the fastest peer ({peers}){mean}."
