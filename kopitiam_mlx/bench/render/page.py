"""The one page that sums up a whole report on a machine, as Markdown to paste."""

import re
from collections.abc import Sequence

from ...support.text import counted
from ..report import figures
from ..report.figures import Line, row_label
from ..report.parts import PartOutcome
from ..report.records import Report, Row
from . import prose, tables
from .exports import escaped, markdown_list, markdown_table
from .tables import Cells, TextTable

TINY_WARNING = "**The sizes are tiny, so these times mean nothing.** They show only that each part runs."
MOST_FAULTS_LISTED = 8  # of one part
_WARNING = re.compile(r"RuntimeWarning: (.*)")  # A model whose kernel fails its check only warns, and runs without it.
_LAST_COLUMNS = ("speed-up", "best candidate")
_LEGEND = (
    "Figures are tokens a second, on random weights and without speculation. A block's are for one block, not for a "
    "model. A peer is at its fastest set-up, and the speed-up is over the fastest peer, with a 95% interval. "
    "stock is MLX's own block, and both it and mlx-lm run on requantized weights."
)


def page(outcomes: Sequence[PartOutcome], unfinished: Sequence[str], is_tiny: bool) -> str:
    """The page for the parts that have ended. `unfinished` names the rest."""
    reports = [outcome.report for outcome in outcomes if outcome.report]
    paragraphs = ["# kopitiam-mlx on this machine"]
    if is_tiny:
        paragraphs.append(TINY_WARNING)
    if reports:
        paragraphs += [escaped(f"{prose.machine(reports[0])}."), markdown_table(_speeds(outcomes)), _LEGEND]
        paragraphs.append(markdown_list(_caveats(reports)))
    endings = [sentence for outcome in outcomes for sentence in _ending(outcome)]
    if unfinished:
        endings.append(f"NOT FINISHED: {', '.join(unfinished)}.")
    paragraphs += [_verdict(outcomes, unfinished), markdown_list(endings)]
    return "\n\n".join(paragraphs) + "\n"


def _speeds(outcomes: Sequence[PartOutcome]) -> TextTable:
    rows: list[Cells] = []
    for outcome in outcomes:
        if outcome.report is None:
            continue
        for workload in outcome.report.workloads:
            lines = figures.lines(workload)
            for index, row in enumerate(workload.rows):
                cells = {"part": "" if index else f"{outcome.title}: {workload.name}", "work": _work(row)}
                rows.append(cells | _speed_cells([line for line in lines if line.row is row]))
    used = dict.fromkeys(column for cells in rows for column in cells)
    columns = sorted(used, key=lambda column: column in _LAST_COLUMNS)
    return TextTable(columns, rows, left_aligned=("part", "work", "best candidate"))


def _work(row: Row) -> str:
    return counted(row.length, "token") if row.phase == "block" else row_label(row)


def _speed_cells(lines: list[Line]) -> Cells:
    """Our default contender, which is the first, each peer's best, and the fastest of any Metal candidates."""
    cells = {}
    for line in [line for line in lines if line.entrant.ours][:1]:
        cells[tables.label(line.entrant)] = tables.number(line.tokens_per_second) or line.result.status
        cells["speed-up"] = tables.speedup_text(line)
    for line in figures.best_setups([line for line in lines if line.time and not line.entrant.ours]):
        cells[line.entrant.name.partition(":")[0]] = tables.number(line.tokens_per_second)
    candidates = [line for line in lines if line.time and line.entrant.name.startswith("metal:")]
    if fastest := min(candidates, key=lambda line: line.time or (), default=None):
        name = fastest.entrant.name.removeprefix("metal:")
        cells["best candidate"] = f"{name} {tables.number(fastest.tokens_per_second)}"
    return cells


def _caveats(reports: list[Report]) -> list[str]:
    sentences = [sentence for report in reports for sentence in prose.software(report)]
    if any(row.busy for report in reports for workload in report.workloads for row in workload.rows):
        sentences.append(f"{prose.BUSY} for the rows marked busy.")
    if any(map(prose.lacks_llama_cpp, reports)):
        sentences.append(prose.NO_LLAMA_CPP)
    return list(dict.fromkeys(sentences))


def _verdict(outcomes: Sequence[PartOutcome], unfinished: Sequence[str]) -> str:
    seconds = sum(outcome.seconds for outcome in outcomes)
    passed = sum(outcome.failure is None for outcome in outcomes)
    return f"**{passed} of {counted(len(outcomes) + len(unfinished), 'part')} passed**, in {seconds:.0f} s:"


def _ending(outcome: PartOutcome) -> list[str]:
    faults = _faults(outcome)
    if len(faults) > MOST_FAULTS_LISTED:
        faults[MOST_FAULTS_LISTED:] = [f"{len(faults) - MOST_FAULTS_LISTED} more"]
    if outcome.failure:
        sentences = [f"{outcome.name} {outcome.failure}; see {outcome.name}.txt."]
    else:
        sentences = [f"{outcome.name} passed, in {outcome.seconds:.0f} s."]
    return sentences + [f"{outcome.name}: {fault}" for fault in faults]


def _faults(outcome: PartOutcome) -> list[str]:
    """Each warning, each check that failed, and each contender that is installed and couldn't run."""
    faults = _WARNING.findall(outcome.log)
    if outcome.report is None:
        return faults + [line.strip() for line in outcome.log.splitlines() if ": FAILED" in line]
    for workload in outcome.report.workloads:
        for line in figures.lines(workload):
            if line.result.status in ("wrong", "failed"):
                faults.append(f"{line.entrant.name} at {_work(line.row)}, {tables.why_untimed(line.result)}")
        for entrant in workload.entrants:
            if entrant.unavailable and not entrant.is_not_installed:
                faults.append(f"{entrant.name} was unavailable: {entrant.unavailable}")
    return faults
