"""A report as Markdown and as CSV."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence

from ...support.text import printable
from ..report import figures, files
from ..report.figures import Line
from ..report.records import Report, Workload
from . import prose, tables
from .tables import REMARK, Table


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<|~$&#@]|(?<!\w)_|_(?!\w)|^[-+>=]|(?<=:)/(?=/))", r"\\\1", printable(text).strip())


def _markdown_table(shown: Table) -> str:
    def cells(row: dict[str, str]) -> Iterator[str]:
        first_figure = next((name for name in shown.columns if name not in ("tokens", *shown.left)), None)
        for name in shown.columns:
            text = row.get(REMARK if name == first_figure and REMARK in row else name, "")
            is_last_word = first_figure is None and name == shown.columns[-1]
            yield _escaped(text.replace("\n", " ") + f": {row.get(REMARK)}" * (is_last_word and REMARK in row))

    rule = [":--" if name in shown.left else "--:" for name in shown.columns]
    header = [name.replace("\n", " ") for name in shown.columns]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *map(cells, shown.rows)))


def markdown(report: Report, plots: Sequence[str] = ()) -> str:
    lines, parts = [figures.lines(workload) for workload in report.workloads], ["# kopitiam-mlx report"]
    for is_item, texts in itertools.groupby(prose.summary(report, lines), lambda text: text.startswith("  ")):
        parts.append("\n".join("- " * is_item + _escaped(text) for text in texts))
    if found := files.files(report):
        parts += [_markdown_table(tables.choices(found)), *map(_escaped, prose.about_choices(found))]
    parts += [f"![{name.removesuffix('.svg')}]({name})" for name in plots]
    for workload, own in zip(report.workloads, lines, strict=True):
        parts += [f"## {_escaped(prose.title(workload))}", _escaped(prose.subtitle(workload))]
        parts += [_markdown_table(tables.timings(workload, own)), _markdown_table(tables.loading(workload))]
        parts += map(_escaped, prose.remarks(workload, own))
    parts += ["## Method", _escaped(prose.legend(report, [line for own in lines for line in own]))]
    parts.append(
        "\n".join(f"- {_escaped(text)}" for text in (*prose.software(report), f"Measured {report.created} by:"))
    )
    parts.append(f"```\n{printable(report.command).replace('```', '` ` `')}\n```")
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
        "ours": line.entrant.ours,
        **{name: getattr(line.row, name) for name in ("tokens", "depth", "parallel", "task", "drafts", "busy")},
        "drafted": line.result.drafted,
        "accepted": line.result.accepted,
        **{name: getattr(workload, name) for name in ("file_bytes", "parameters", "peak_bytes")},
        **{
            f"{name}{suffix}": getattr(getattr(workload.quality, name, None), end, None)
            for name in ("perplexity", "divergence", "agreement")
            for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high"))
        },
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
