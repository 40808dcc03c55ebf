"""A report as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from ...support.text import printable
from ..report import figures
from ..report.figures import Line
from ..report.records import Report, Workload
from . import prose


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<|~$&#@]|(?<!\w)_|_(?!\w)|^[-+>=]|(?<=:)/(?=/))", r"\\\1", printable(text).strip())


def _markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[str]) -> str:
    rule = [":--" if name in left else "--:" for name in columns]
    cells = ([*map(_escaped, row), *[""] * (len(columns) - len(row))] for row in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, rule, *cells))


def markdown(report: Report, plots: Sequence[str] = ()) -> str:
    lines = [figures.lines(workload) for workload in report.workloads]
    everything = [line for found in lines for line in found]
    parts = ["# kopitiam-mlx report", _escaped(prose.conclusion(report, everything))]
    parts.append(
        "\n".join(f"- {_escaped(text)}" for text in (*prose.heading(report), f"Measured {report.created} by:"))
    )
    parts += [
        f"```\n{printable(report.command).replace('```', '` ` `')}\n```",
        _escaped(prose.legend(report, everything)),
    ]
    parts += [f"![{name.removesuffix('.svg')}]({name})" for name in plots]
    for workload, found in zip(report.workloads, lines, strict=True):
        parts += [f"## {_escaped(prose.title(workload))}", _escaped(prose.subtitle(workload))]
        parts.append(_markdown_table(prose.TIMING_COLUMNS, prose.timing_rows(found), ["contender"]))
        parts.append(_markdown_table(prose.LOADING_COLUMNS, prose.loading_rows(workload), ["contender", "what it is"]))
        parts += map(_escaped, prose.remarks(workload, found))
    return "\n\n".join(parts) + "\n"


def _record(report: Report, workload: Workload, line: Line) -> dict[str, object]:
    nothing = (None, None, None)
    return {
        "workload": workload.name,
        "hidden": workload.hidden,
        "ffn": workload.ffn,
        "types": "/".join(workload.types),
        "dtype": workload.dtype,
        "phase": line.row.phase,
        "length": line.row.length,
        "contender": line.entrant.name,
        "status": line.result.status,
        **dict(zip(("seconds", "seconds_low", "seconds_high"), line.time or nothing, strict=True)),
        "queued_seconds": line.queued and line.queued.value,
        "tokens_per_second": line.tokens_per_second,
        "gflops": line.gflops,
        "gigabytes_per_second": line.gigabytes_per_second,
        "share_of_limit": line.share,
        "bound_by": line.bound_by,
        **dict(zip(("speedup", "speedup_low", "speedup_high"), line.speedup or nothing, strict=True)),
        "baseline": line.baseline,
        "error": line.result.error,
        "samples": len(line.result.samples),
        "drift": line.drift,
        "load_seconds": line.entrant.load_seconds,
        "peak_load_bytes": line.entrant.peak_load_bytes,
        "partial": report.partial,
        "note": line.result.note,
    }


def _cell(value: object) -> object:
    if isinstance(value, str):  # A spreadsheet would run text that starts like a formula.
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return f"{value:.6g}" if isinstance(value, float) else value


def csv_text(report: Report) -> str:
    records = [_record(report, workload, line) for workload in report.workloads for line in figures.lines(workload)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [*map(list, records[:1]), *(map(_cell, r.values()) for r in records)]
    )
    return text.getvalue()
