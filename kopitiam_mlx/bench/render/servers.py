"""What a report says of servers: first tokens, the agent's session, and how each `--peer` behaved."""

from collections.abc import Sequence
from typing import NamedTuple

from ..report import statistics
from ..report.figures import Line, row_label
from ..report.records import Report, Workload
from .tables import Cells, TextTable, label, number, without_empty_columns

_PHASE_COLUMNS = ("work", "contender", "first token,\nms", "prefill,\ntok/s", "decoding,\ntok/s")
_ABOUT_PHASES = (
    "These are medians of what the client saw. Prefill is the prompt over the wait for its first token. Decoding is "
    "the rate of one reply after that, and tok/s in the first table is the total."
)
_ABOUT_SESSION = (
    "Each turn gives the seconds until its first token. Prefilled again counts the tokens that a prompt shared with an "
    "earlier one, but that the server, by its own account, didn't take from its cache."
)


class CaptionedTable(NamedTuple):
    """A table, and the paragraph that follows it."""

    table: TextTable
    caption: str


def details(lines: list[Line]) -> list[CaptionedTable]:
    """The tables that apply to one workload's lines."""
    timed = [line for line in lines if line.time]
    found = []
    if replies := [line for line in timed if line.result.first_token_samples and not line.result.turns]:
        found.append(CaptionedTable(_phases(replies), _ABOUT_PHASES))
    if sessions := [line for line in timed if line.result.turns]:
        found.append(CaptionedTable(_sessions(sessions), _ABOUT_SESSION))
    return found


def _once_each(lines: list[Line]) -> list[Line]:
    """The rows of one task repeat the results that don't depend on our drafts."""
    firsts: dict[object, Line] = {}
    for line in lines:
        firsts.setdefault((line.row.task, line.row.parallel, line.entrant.name, *line.result.samples), line)
    return list(firsts.values())


def _phases(lines: list[Line]) -> TextTable:
    rows = []
    for line in _once_each(lines):
        first_token = line.first_token_seconds
        cells = [
            row_label(line.row),
            label(line.entrant),
            number(first_token and first_token * 1e3),
            number(line.row.tokens / first_token if first_token and line.row.phase == "prompt" else None),
            number(line.decoding_rate),
        ]
        rows.append(dict(zip(_PHASE_COLUMNS, cells, strict=True)))
    return without_empty_columns(rows, _PHASE_COLUMNS, left_aligned=("work", "contender"))


def _sessions(lines: list[Line]) -> TextTable:
    heading = "agent's session"
    prompt_column = "prompt,\ntokens"
    rows: dict[str, Cells] = {}
    columns = [heading, prompt_column]
    for line in _once_each(lines):
        is_drafting = line.entrant.ours and line.row.drafts != "none"
        column = label(line.entrant) + ("\ndrafting" if is_drafting else "")
        columns.append(column)
        again = line.result.prefilled_again
        cells = {
            "total, s": number(line.time and line.time.value),
            "prefilled again, tokens": "not told" if again is None else f"{again:,}",
            "decoding, tok/s": number(line.decoding_rate),
            **{turn.name: number(_median(turn.samples)) for turn in line.result.turns},
        }
        for name, cell in cells.items():
            rows.setdefault(name, {heading: name})[column] = cell
        for turn in line.result.turns:
            rows[turn.name][prompt_column] = f"{turn.prompt_tokens:,}"
    return TextTable(columns, list(rows.values()), left_aligned=(heading,))


def _median(samples: Sequence[float]) -> float | None:
    return statistics.median(samples).value if samples else None


def warnings(report: Report, lines: list[Line]) -> list[str]:
    """The summary's sentences on peers whose figures are missing, or need care."""
    sentences = []
    peers = [entrant for workload in report.workloads for entrant in workload.entrants if entrant.external]
    for entrant in peers:
        failures = [line.result.note for line in lines if line.entrant is entrant and line.result.status == "failed"]
        if entrant.unavailable:
            sentences.append(f"{entrant.name} wasn't timed, because {entrant.unavailable}.")
        if entrant.other_model:
            sentences.append(f"{entrant.name} seems to serve ANOTHER MODEL: its greedy replies are unlike this one's.")
        if failures:
            sentences.append(f"{entrant.name} failed, first because {failures[0]}.")
        if entrant.caveats:
            sentences.append(f"{entrant.name} didn't do all that it was asked to: see the remarks under the tables.")
    return sentences


def caveats(workload: Workload) -> list[str]:
    """A sentence for each thing that a peer did which bears on its figures."""
    return [f"{entrant.name} {caveat}." for entrant in workload.entrants for caveat in entrant.caveats]
