"""A report on a terminal, in 80 columns."""

from rich import box
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from ...support.output import plain, table
from ...support.text import printable
from ..report import figures, files
from ..report.records import Report
from . import prose, tables
from .tables import REMARK, Table


def print_report(report: Report, console: Console) -> None:
    lines = [figures.lines(workload) for workload in report.workloads]
    for text in prose.summary(report, lines):
        console.print(plain(text, "bold"))
    if found := files.files(report):
        console.print("", _grid(tables.choices(found)), *map(plain, prose.about_choices(found)), sep="\n")
    for workload, own in zip(report.workloads, lines, strict=True):
        console.print("", plain(prose.title(workload), "bold"), plain(prose.subtitle(workload)), "", sep="\n")
        _print_timings(tables.timings(workload, own), console)
        columns, rows, _ = tables.loading(workload)
        console.print(table(columns, ([row[name] for name in columns] for row in rows), right=("load", "peak")))
        for remark in prose.remarks(workload, own):
            console.print(plain(remark))
    console.print()
    for text in (prose.legend(report, [line for own in lines for line in own]), *prose.software(report)):
        console.print(plain(text, "dim"))


def _grid(shown: Table) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for name in shown.columns:
        grid.add_column(
            name, justify="left" if name in shown.left else "right", no_wrap=name not in shown.left, overflow="fold"
        )
    for row in shown.rows:
        grid.add_row(*(Text(printable(row.get(name, ""), keep="\n")) for name in shown.columns))
    return grid


def _print_timings(shown: Table, console: Console) -> None:
    """Laid out here because a remark has to run across columns, which Rich's tables can't do."""
    rows = [{name: printable(cell) for name, cell in row.items()} for row in shown.rows]
    widths = {
        name: max(len(name), *(len(row.get(name, "")) for row in rows)) for name in shown.columns if name != "work"
    }
    for spare in ("GFLOP/s", "GB/s", "ms"):  # They follow from the rest, and are in the CSV.
        if sum(widths.values()) + len(widths) - 1 > console.width:
            widths.pop(spare, None)
    gap = "  " if sum(widths.values()) + 2 * (len(widths) - 1) <= console.width else " "

    def laid_out(row: dict[str, str]) -> str:
        names = [name for name in widths if REMARK not in row or name in ("tokens", "contender")]
        cells = (
            row.get(name, "").ljust(widths[name]) if name in shown.left else row.get(name, "").rjust(widths[name])
            for name in names
        )
        return gap.join([*cells, row.get(REMARK, "")]).rstrip()

    console.print(Text(laid_out({name: name for name in widths}), "bold"), soft_wrap=True)
    for row in rows:
        if row.get("tokens") or row.get("work"):
            dash = "-" if console.options.ascii_only else "─"
            console.rule(Text(row.get("work", "")), style="dim", characters=dash, align="left")
        is_fault = row.get(REMARK, "").startswith(("WRONG", "failed"))
        style = "red" if is_fault else "dim" if REMARK in row else "cyan" * row["contender"].endswith("(ours)")
        console.print(Text(laid_out(row), style), soft_wrap=REMARK not in row)
    console.print()
