"""A report on a terminal, in 80 columns."""

from rich.console import Console
from rich.text import Text

from ...support.output import plain, table
from ...support.text import printable
from ..report import figures
from ..report.records import Report, Workload
from . import prose


def print_report(report: Report, console: Console) -> None:
    for index, text in enumerate(prose.heading(report)):
        console.print(plain(text, "" if index else "bold"))
    everything = []
    for workload in report.workloads:
        everything += (lines := figures.lines(workload))
        console.print()
        console.print(plain(prose.title(workload), "bold"), plain(prose.subtitle(workload)), "", sep="\n")
        _print_timings(workload, prose.timing_rows(lines), console)
        console.print(table(prose.LOADING_COLUMNS, prose.loading_rows(workload), right=("load", "peak")))
        for remark in prose.remarks(workload, lines):
            console.print(plain(remark))
    console.print("", plain(prose.legend(report, everything), "dim"), "", sep="\n")
    console.print(plain(prose.conclusion(report, everything), "bold"))


def _print_timings(workload: Workload, rows: list[list[str]], console: Console) -> None:
    """Laid out here because a remark has to run across columns, which Rich's tables can't do."""
    rows = [[printable(cell) for cell in cells] for cells in rows]
    timed = [cells for cells in rows if len(cells) == len(prose.TIMING_COLUMNS)]
    used = [index for index in range(len(prose.TIMING_COLUMNS)) if index < 2 or any(cells[index] for cells in timed)]
    widths = {
        index: max(len(cells[index]) for cells in (prose.TIMING_COLUMNS, *(rows if index < 2 else timed)))
        for index in used
    }
    for spare in map(prose.TIMING_COLUMNS.index, ("GFLOP/s", "GB/s")):  # They follow from the time, and are in the CSV.
        if spare in used and sum(widths.values()) + len(used) - 1 > console.width:
            used.remove(spare)
            del widths[spare]
    gap = "  " if sum(widths.values()) + 2 * (len(used) - 1) <= console.width else " "

    def laid_out(cells: list[str]) -> str:
        shown = used if len(cells) == len(prose.TIMING_COLUMNS) else used[:2]
        aligned = [
            cells[index].ljust(widths[index]) if index == 1 else cells[index].rjust(widths[index]) for index in shown
        ]
        return gap.join(aligned if shown is used else [*aligned, cells[2]]).rstrip()

    header, ours = laid_out(list(prose.TIMING_COLUMNS)), {entrant.name for entrant in workload.entrants if entrant.ours}
    console.print(Text(header, "bold"), soft_wrap=True)
    for cells in rows:
        if cells[0]:
            console.rule(style="dim", characters="-" if console.options.ascii_only else "─")
        style = (
            "red"
            if cells[2].startswith(("WRONG", "failed"))
            else "dim"
            if len(cells) == 3
            else "cyan" * (cells[1] in ours)
        )
        console.print(Text(laid_out(cells), style), soft_wrap=len(cells) > 3)
    console.print()
