"""A report as Markdown and as CSV."""

import csv
import io
import itertools
import re
from collections.abc import Sequence

from ...support.text import printable
from ..report import figures, files
from ..report.figures import Line
from ..report.records import Interval, Report, Workload
from ..report.statistics import Estimate
from . import advice, prose, servers, tables
from .tables import REMARK, Cells, TextTable

# Text from a model's file must stay text, so whatever Markdown or GitHub would act on is escaped.
_MARKDOWN_SYNTAX = re.compile(
    r"""
      [\\`*\[\]<|~$&#@]     # These are special anywhere.
    | (?<!\w)_ | _(?!\w)    # An underscore is special at either end of a word.
    | ^[-+>=]               # These would start a list or a quote, or underline a heading.
    | (?<=:)/(?=/)          # This would make a link of a URL.
    """,
    re.VERBOSE,
)
_FORMULA_STARTS = ("=", "+", "-", "@")  # A spreadsheet would run text that starts with one of these.


def markdown(report: Report, plots: Sequence[str] = ()) -> str:
    """The report as a Markdown page, which shows the named SVG files."""
    lines_by_workload = [figures.lines(workload) for workload in report.workloads]
    all_lines = [line for lines in lines_by_workload for line in lines]
    parts = ["# kopitiam-mlx report", *_summary_parts(prose.summary(report, all_lines))]
    if found := files.files(report):
        parts.append(markdown_table(tables.choices(found)))
        parts += map(escaped, prose.about_choices(found))
    if verdicts := advice.verdicts(found):
        parts += ["## Advice", markdown_list(verdicts), escaped(advice.rule(found))]
    parts += [f"![{name.removesuffix('.svg')}]({name})" for name in plots]
    for workload, lines in zip(report.workloads, lines_by_workload, strict=True):
        parts += [
            f"## {escaped(prose.title(workload))}",
            escaped(prose.subtitle(workload)),
            markdown_table(tables.timings(workload, lines)),
        ]
        for detail in servers.details(lines):
            parts += [markdown_table(detail.table), escaped(detail.caption)]
        parts.append(markdown_table(tables.loading(workload)))
        if workload.cache_costs:
            parts += [markdown_table(tables.cache_costs(workload)), escaped(prose.ABOUT_CACHE_COSTS)]
        parts += map(escaped, prose.remarks(workload, lines))
    command = printable(report.command).replace("```", "` ` `")
    parts += [
        "## Method",
        escaped(prose.legend(report, all_lines)),
        markdown_list([*prose.software(report), f"Measured {report.created} by:"]),
        f"```\n{command}\n```",
    ]
    return "\n\n".join(parts) + "\n"


def escaped(text: str) -> str:
    """Text that Markdown will show as it is."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text).strip())


def markdown_list(items: Sequence[str]) -> str:
    """A list of items of plain text."""
    return "\n".join(f"- {escaped(item)}" for item in items)


def _summary_parts(summary: list[str]) -> list[str]:
    parts = []
    for is_list, group in itertools.groupby(summary, lambda text: text.startswith(prose.LIST_ITEM)):
        texts = list(group)
        parts.append(markdown_list(texts) if is_list else "\n".join(map(escaped, texts)))
    return parts


def markdown_table(shown: TextTable) -> str:
    """A table in GitHub's form."""
    header = [escaped(name.replace("\n", " ")) for name in shown.columns]
    alignments = [":--" if name in shown.left_aligned else "--:" for name in shown.columns]
    body = [_markdown_cells(shown, row) for row in shown.rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignments, *body))


def _markdown_cells(shown: TextTable, row: Cells) -> list[str]:
    """A Markdown cell can't span columns. So a remark takes the first figure's place, or else ends the last cell."""
    texts = {name: row.get(name, "").replace("\n", " ") for name in shown.columns}
    if REMARK in row:
        figure_columns = [name for name in shown.columns if name not in ("tokens", *shown.left_aligned)]
        if figure_columns:
            texts[figure_columns[0]] = row[REMARK].replace("\n", " ")
        else:
            texts[shown.columns[-1]] += f": {row[REMARK]}"
    return list(map(escaped, texts.values()))


def csv_text(report: Report) -> str:
    """The report as CSV, with a line for each contender in each row."""
    records = [_record(report, workload, line) for workload in report.workloads for line in figures.lines(workload)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if records:
        writer.writerow(records[0].keys())
    for record in records:
        writer.writerow(map(_csv_cell, record.values()))
    return text.getvalue()


def _record(report: Report, workload: Workload, line: Line) -> dict[str, object]:
    quality = workload.quality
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
        **_interval_columns("seconds", line.time),
        "queued_seconds": line.queued.value if line.queued else None,
        "tokens_per_second": line.tokens_per_second,
        "gflops": line.gflops,
        "gigabytes_per_second": line.gigabytes_per_second,
        "share_of_limit": line.fraction_of_limit,
        "bound_by": line.bound_by,
        **_interval_columns("speedup", line.speedup),
        "baseline": line.baseline,
        "error": line.result.error,
        "samples": len(line.result.samples),
        "drift": line.drift,
        "load_seconds": line.entrant.load_seconds,
        "peak_load_bytes": line.entrant.peak_load_bytes,
        "partial": report.partial,
        "note": line.result.note,
        "ours": line.entrant.ours,
        "tokens": line.row.tokens,
        "depth": line.row.depth,
        "parallel": line.row.parallel,
        "task": line.row.task,
        "drafts": line.row.drafts,
        "busy": line.row.busy,
        "drafted": line.result.drafted,
        "accepted": line.result.accepted,
        "file_bytes": workload.file_bytes,
        "parameters": workload.parameters,
        "peak_bytes": workload.peak_bytes,
        **_interval_columns("perplexity", quality.perplexity if quality else None),
        **_interval_columns("divergence", quality.divergence if quality else None),
        **_interval_columns("agreement", quality.agreement if quality else None),
        "first_token_seconds": line.first_token_seconds,
        "decoding_tokens_per_second": line.decoding_rate,
        "prefilled_again": line.result.prefilled_again,
        "other_model": line.entrant.other_model,
        **_interval_columns("perplexity_ratio", quality.perplexity_ratio if quality else None),
    }


def _interval_columns(name: str, interval: Estimate | Interval | None) -> dict[str, float | None]:
    if interval is None:
        return dict.fromkeys((name, f"{name}_low", f"{name}_high"))
    return {name: interval.value, f"{name}_low": interval.low, f"{name}_high": interval.high}


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str):
        quote = "'" if value.lstrip().startswith(_FORMULA_STARTS) else ""
        return quote + printable(value)
    return value
