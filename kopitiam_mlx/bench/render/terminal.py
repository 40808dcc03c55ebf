"""A report on a terminal, in 80 columns: the detail, and then the answer, which fits one screen."""

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from ...support.output import plain, table
from ...support.text import printable
from ..report import figures, files
from ..report.files import File
from ..report.records import Report
from . import advice, prose, servers, tables
from .tables import REMARK, Cells, TextTable

# These are dropped in turn until the table fits. They follow from the other columns, and are in the CSV.
_OPTIONAL_COLUMNS = ("GFLOP/s", "GB/s", "ms")
ANSWER_LINES = 22  # A screen of 24 also has to hold the place of a saved report, and the shell's prompt.
_BRIEF_COLUMNS = ("file", "size", "peak\nmemory", "prompt\ntok/s", "gen.\ntok/s", "perpl.", "KL")


def print_report(report: Report, console: Console) -> None:
    """Print every table, and then the answer."""
    _print_detail(report, console)
    console.print()
    print_answer(report, console)


def print_answer(report: Report, console: Console) -> None:
    """Print the summary, any files in brief, and any advice. Lists are cut short until it all fits one screen."""
    summary = prose.summary(report, [line for workload in report.workloads for line in figures.lines(workload)])
    found = files.files(report)
    for most_items in range(ANSWER_LINES, -1, -1):
        answer = Group(*_summary(summary, most_items), *_files_in_brief(found, most_items), *_advice(found))
        if len(console.render_lines(answer)) <= ANSWER_LINES:
            break
    console.print(answer)


def _summary(sentences: list[str], most_items: int) -> list[Text]:
    items = [index for index, sentence in enumerate(sentences) if sentence.startswith(prose.LIST_ITEM)]
    shown = dict(enumerate(sentences))
    if cut := items[most_items:]:
        shown[cut[0]] = f"{prose.LIST_ITEM}and {len(cut)} more, in the tables"
        for index in cut[1:]:
            del shown[index]
    return [plain(sentence, "bold") for sentence in shown.values()]


def _files_in_brief(found: list[File], most_rows: int) -> list[RenderableType]:
    """The main columns of the table of files, with each on one line. Only perplexity keeps its interval."""
    if not found:
        return []
    whole = tables.choices(found)
    columns = [name for name in whole.columns if name in _BRIEF_COLUMNS]
    rows = []
    for row in whole.rows[:most_rows]:
        cells = {name: row.get(name, "").partition("\n")[0] for name in columns}
        rows.append(cells | {"perpl.": row.get("perpl.", "").replace("\n", " ")})
    shown: list[RenderableType] = ["", _grid(TextTable(columns, rows, whole.left_aligned))]
    if len(found) > most_rows:
        shown.append(plain(f"and {len(found) - most_rows} more, in the tables"))
    return shown


def _advice(found: list[File]) -> list[RenderableType]:
    if verdicts := advice.verdicts(found):
        return [plain(advice.rule(found), "dim"), *(plain(verdict, "bold") for verdict in verdicts)]
    return []


def _print_detail(report: Report, console: Console) -> None:
    lines_by_workload = [figures.lines(workload) for workload in report.workloads]
    all_lines = [line for lines in lines_by_workload for line in lines]
    for workload, lines in zip(report.workloads, lines_by_workload, strict=True):
        console.print("", plain(prose.title(workload), "bold"), plain(prose.subtitle(workload)), "", sep="\n")
        _print_timings(tables.timings(workload, lines), console)
        for detail in servers.details(lines):
            console.print(_grid(detail.table), plain(detail.caption), "", sep="\n")
        _print_loading(tables.loading(workload), console)
        if workload.cache_costs:
            console.print("", _grid(tables.cache_costs(workload)), plain(prose.ABOUT_CACHE_COSTS), sep="\n")
        for remark in prose.remarks(workload, lines):
            console.print(plain(remark))
    if found := files.files(report):
        console.print("", _grid(tables.choices(found)), *map(plain, prose.about_choices(found)), sep="\n")
    console.print()
    for sentence in (prose.legend(report, all_lines), *prose.software(report)):
        console.print(plain(sentence, "dim"))


def _grid(shown: TextTable) -> Grid:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for name in shown.columns:
        is_words = name in shown.left_aligned
        grid.add_column(
            Text(printable(name, keep="\n")),
            justify="left" if is_words else "right",
            no_wrap=not is_words,
            overflow="fold",
        )
    for row in shown.rows:
        grid.add_row(*(Text(printable(row.get(name, ""), keep="\n")) for name in shown.columns))
    return grid


def _print_loading(shown: TextTable, console: Console) -> None:
    rows = [[row[name] for name in shown.columns] for row in shown.rows]
    console.print(table(shown.columns, rows, right=("load", "peak")))


def _print_timings(shown: TextTable, console: Console) -> None:
    """This table is laid out by hand, because a remark has to run across columns, which Rich's tables can't do."""
    rows = [{name: printable(cell) for name, cell in row.items()} for row in shown.rows]
    columns = [name for name in shown.columns if name != "work"]  # The work is named in the rule above its lines.
    widths = _column_widths(columns, rows, console.width)
    gap = "  " if _table_width(widths, gap=2) <= console.width else " "

    def laid_out(row: Cells) -> str:
        cells = []
        for name, width in widths.items():
            if REMARK not in row or name in ("tokens", "contender"):
                text = row.get(name, "")
                cells.append(text.ljust(width) if name in shown.left_aligned else text.rjust(width))
        return gap.join([*cells, row.get(REMARK, "")]).rstrip()

    header = {name: name for name in widths}
    console.print(Text(laid_out(header), "bold"), soft_wrap=True)
    dash = "-" if console.options.ascii_only else "─"
    for row in rows:
        if row.get("tokens") or row.get("work"):
            console.rule(Text(row.get("work", "")), style="dim", characters=dash, align="left")
        console.print(Text(laid_out(row), _row_style(row)), soft_wrap=REMARK not in row)
    console.print()


def _column_widths(columns: list[str], rows: list[Cells], available: int) -> dict[str, int]:
    widths = {}
    for name in columns:
        widths[name] = max(len(name), *(len(row.get(name, "")) for row in rows))
    for name in _OPTIONAL_COLUMNS:
        if _table_width(widths, gap=1) > available:
            widths.pop(name, None)
    return widths


def _table_width(widths: dict[str, int], gap: int) -> int:
    return sum(widths.values()) + gap * (len(widths) - 1)


def _row_style(row: Cells) -> str:
    if REMARK in row:
        return "red" if row[REMARK].startswith(("WRONG", "failed")) else "dim"
    return "cyan" if row["contender"].endswith("(ours)") else ""
