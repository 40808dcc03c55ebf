"""The tables that the terminal and Markdown share. A column with nothing in it is left out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...support.text import byte_size
from ..report.figures import Line, row_label
from ..report.files import File
from ..report.records import Entrant, Interval, Quality, Result, Workload
from ..report.statistics import Estimate

REMARK = "remark"  # the cell of a row that has no figures, which runs across their columns
_BOUND_NAMES = {"memory": "memory", "arithmetic": "compute"}
_FIGURE_COLUMNS = ("ms", "tok/s", "95%", "GFLOP/s", "GB/s", "of limit", "speed-up", "accepted", "check")
_WIDEST_SPREAD = 0.5  # A wider interval is too lopsided to be written as a percentage either way.
NAME_SEPARATORS = "-.:/ "

Cells = dict[str, str]  # one row's text, by column


class TextTable(NamedTuple):
    """A table whose cells are already text."""

    columns: list[str]
    rows: list[Cells]
    left_aligned: Sequence[str]  # the columns of words


def without_empty_columns(rows: list[Cells], columns: Sequence[str], left_aligned: Sequence[str]) -> TextTable:
    """A table of those columns in which some row has text."""
    return TextTable([name for name in columns if any(row.get(name) for row in rows)], rows, left_aligned)


def number(value: float | None) -> str:
    """Write a number with at least three significant digits, and at most five decimals."""
    if value is None:
        return ""
    if value == 0:
        return "0"
    if value >= 99_950:
        return f"{value / 1000:.0f}k"
    magnitude = math.floor(math.log10(value * 1.0005))  # The factor allows for 9.999 being rounded up to 10.0.
    decimals = min(max(2 - magnitude, 0), 5)
    return f"{value:.{decimals}f}"


def ratio_text(ratio: float) -> str:
    """Write a ratio, with more decimals the smaller it is."""
    if ratio < 0.1:
        return f"{ratio:.3f}"
    if ratio < 9.995:
        return f"{ratio:.2f}"
    return f"{ratio:.1f}"


def _spread(estimate: Estimate) -> str:
    return f"±{estimate.spread:.0%}" if estimate.spread < _WIDEST_SPREAD else "wide"


def label(entrant: Entrant) -> str:
    """A contender's name, marked if it is ours."""
    return f"{entrant.name} (ours)" if entrant.ours else entrant.name


# The timings.


def timings(workload: Workload, lines: list[Line]) -> TextTable:
    """The table of each contender's speed in each row of a workload."""
    work_column = "tokens" if workload.kind == "block" else "work"
    rows = []
    for index, line in enumerate(lines):
        starts_row = index == 0 or lines[index - 1].row is not line.row
        cells = {work_column: row_label(line.row) if starts_row else "", "contender": label(line.entrant)}
        if line.time is None:
            rows.append(cells | {REMARK: why_untimed(line.result)})
            continue
        rows.append(cells | _speed_cells(line, line.time) | _outcome_cells(line))
        if line.queued:
            rows.append({"contender": "  queued"} | _speed_cells(line, line.queued))
    columns = (work_column, "contender", *_FIGURE_COLUMNS)
    return without_empty_columns(rows, columns, left_aligned=("work", "contender"))


def why_untimed(result: Result) -> str:
    """The words that stand in place of a result's figures."""
    if result.status != "wrong":
        return f"{result.status}: {result.note}"
    if result.error is None:
        return "WRONG: error not finite"
    return f"WRONG: error {result.error:.1e}, over {result.error_limit or 0:.0e}"


def _speed_cells(line: Line, time: Estimate) -> Cells:
    """The cells that follow from a time, which is the line's own or its queued one."""
    assert line.time
    gain = line.time.value / time.value
    cells = {"ms": number(time.value * 1e3), "95%": _spread(time)}
    rates = {"tok/s": line.tokens_per_second, "GFLOP/s": line.gflops, "GB/s": line.gigabytes_per_second}
    for column, rate in rates.items():
        cells[column] = "" if rate is None else number(rate * gain)
    if line.fraction_of_limit is not None and line.bound_by:
        cells["of limit"] = f"{line.fraction_of_limit * gain:.0%} {_BOUND_NAMES[line.bound_by]}"
    return cells


def _outcome_cells(line: Line) -> Cells:
    result = line.result
    return {
        "speed-up": speedup_text(line),
        "accepted": f"{(result.accepted or 0) / result.drafted:.0%}" if result.drafted else "",
        "check": "" if result.error is None else "ok",
    }


def speedup_text(line: Line) -> str:
    """A line's speed-up with its interval, or the reason that it has none."""
    if line.row.busy and line.baseline:
        return "busy"
    if line.baseline == line.entrant.name:
        return "best peer"
    if line.speedup:
        return f"{ratio_text(line.speedup.value)}x{_spread(line.speedup)}"
    return "unsettled" if line.is_unsettled else ""


# The contenders.


def loading(workload: Workload) -> TextTable:
    """The table of what each contender is, and what loading it cost."""
    rows = [
        {
            "contender": label(entrant),
            "load": "" if entrant.load_seconds is None else f"{entrant.load_seconds * 1e3:,.0f} ms",
            "peak": "" if entrant.peak_load_bytes is None else byte_size(entrant.peak_load_bytes),
            "what it is": f"unavailable: {entrant.unavailable}" if entrant.unavailable else entrant.description,
        }
        for entrant in workload.entrants
        if not entrant.is_not_installed  # The summary says that once.
    ]
    columns = ("contender", "load", "peak", "what it is")
    return without_empty_columns(rows, columns, left_aligned=("contender", "what it is"))


# The types of KV cache.


def cache_costs(workload: Workload) -> TextTable:
    """The table of what each type of KV cache takes in memory, and costs in quality."""
    rows = []
    for cost in workload.cache_costs:
        cells = {"contender": cost.contender, "cache": cost.cache_type}
        if cost.bytes_per_token:
            cells["1,000\ntokens"] = byte_size(1000 * cost.bytes_per_token)
        if cost.quality:
            cells |= _quality_cells(cost.quality, has_several=True)
        if cost.unavailable:
            cells["unavailable"] = cost.unavailable
        rows.append(cells)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return without_empty_columns(rows, columns, left_aligned=("contender", "cache", "unavailable"))


# The files.


def shared_name(workloads: list[Workload]) -> str:
    """The leading words that the workloads' names all share, with the separator after them."""
    names = [workload.name for workload in workloads]
    shared = ""
    for length, character in enumerate(names[0], start=1):
        if character in NAME_SEPARATORS and all(name.startswith(names[0][:length]) for name in names):
            shared = names[0][:length]
    return shared


def short_names(workloads: list[Workload]) -> list[str]:
    """The workloads' names without ".gguf", and if there are several, without the words that they share."""
    shared = shared_name(workloads) if len(workloads) > 1 else ""
    return [workload.name.removeprefix(shared).replace(".gguf", "") or workload.name for workload in workloads]


def choices(found: list[File]) -> TextTable:
    """The table of files side by side. In a cell, a line break parts a figure from its interval."""
    has_several = len(found) > 1
    rows = []
    for file, name in zip(found, short_names([file.workload for file in found]), strict=True):
        workload = file.workload
        cells = {
            "file": name,
            "size": byte_size(file.nbytes),
            "params": _parameter_count(workload.parameters or 0),
            "bits": number(file.bits_per_weight),
            "peak\nmemory": byte_size(workload.peak_bytes) if workload.peak_bytes else "",
            "prompt\ntok/s": _rate_cell(file.prompt, file.is_busy),
            "gen.\ntok/s": _rate_cell(file.generation, file.is_busy),
        }
        if workload.quality:
            cells |= _quality_cells(workload.quality, has_several)
        rows.append(cells)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return without_empty_columns(rows, columns, left_aligned=("file",))


def _stacked(*texts: str) -> str:
    return "\n".join(filter(None, texts))


def _parameter_count(count: int) -> str:
    return f"{number(count / 1e9)}B" if count >= 1e9 else f"{number(count / 1e6)}M"


def _rate_cell(rate: Estimate | None, is_busy: bool) -> str:
    if rate is None:
        return ""
    return _stacked(number(rate.value), "busy" if is_busy else _spread(rate))


def _quality_cells(quality: Quality, has_several: bool) -> Cells:
    baseline_mark = "base" if has_several else ""
    return {
        "perpl.": _perplexity_cell(quality, is_compared=has_several or bool(quality.divergence)),
        "KL": _interval_cell(quality.divergence) if quality.divergence else baseline_mark,
        "same\ntop": _interval_cell(quality.agreement, scale=100, unit="%") if quality.agreement else "",
    }


def _perplexity_cell(quality: Quality, is_compared: bool) -> str:
    """A perplexity's own interval is mostly the text's variety, which all files share. So a comparison omits it."""
    if ratio := quality.perplexity_ratio:
        margin = max(ratio.high - ratio.value, ratio.value - ratio.low)
        return _stacked(f"{ratio.value:.3f}x", f"±{margin:.3f}")
    return number(quality.perplexity.value) if is_compared else _interval_cell(quality.perplexity)


def _interval_cell(interval: Interval, scale: float = 1, unit: str = "") -> str:
    value = number(interval.value * scale)
    decimals = len(value.partition(".")[2])
    margin = max(interval.high - interval.value, interval.value - interval.low) * scale
    return _stacked(value + unit, f"±{margin:.{decimals}f}")
