"""Markdown that is laid out as it streams.

rich's own `Markdown` lays out a whole text, which can't be redrawn once it is taller than the screen, and costs more
with each token. Here a line is laid out for good when it ends, so only the open one is ever redrawn. A model's line
breaks are kept, as verse and addresses need.
"""

import re
from typing import TYPE_CHECKING, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...support.text import printable
from .inline import styled

if TYPE_CHECKING:
    from .code import Highlighter

_LONGEST_OPEN_PROSE = 600  # characters. The start of a longer line is laid out for good before the line ends.
_LONGEST_CODE = 2000
_LEAST_COLUMN_WIDTH = 8
_TAB = 4
_HEADING_STYLES = {"# ": "bold underline"}  # The other levels are bold.
_FENCE = re.compile(r" *(?:(?:[-*+]|\d{1,9}[.)]) +)?(?P<marker>`{3,}(?!.*`)|~{3,}) *(?P<language>[\w+#-]*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")
_LEAD = re.compile(
    r"(?P<quotes>(?: {0,3}> ?)*)(?P<indent> *)(?:(?P<bullet>[-*+] )|(?P<number>\d{1,9}[.)] )|(?P<heading>#{1,6} ))?"
)
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_ALIGNMENT = re.compile(r":?-+:?")


class _Fence(NamedTuple):
    marker: str
    highlighter: "Highlighter"

    def is_closed_by(self, line: str) -> bool:
        return line.strip().startswith(self.marker) and not line.strip().strip(self.marker[0])


class _Prose(NamedTuple):
    """A line of prose, or what is left of it, before it is wrapped."""

    first_margin: str  # such as a bullet
    margin: str  # of the later rows
    style: str
    text: Text

    def followed_by(self, source: str) -> "_Prose":
        return self._replace(text=self.text + styled(source))


class MarkdownStream:
    """Turns a text that comes in pieces into rows. Only a row of code may be wider than the console."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open = ""  # the source of the line that hasn't ended
        self._begun: _Prose | None = None  # the last row so far, if the start of that line has been laid out
        self._fence: _Fence | None = None
        self._table: list[str] = []  # Its lines wait for the last, since any of them may widen a column.

    def feed(self, text: str) -> list[Text]:
        """Take more text, and return the rows that are final because of it."""
        *lines, self._open = (self._open + printable(text, keep="\n\t")).expandtabs(_TAB).split("\n")
        rows = [row for line in lines for row in self._rows_of_whole(line)]
        if len(self._open) > (_LONGEST_CODE if self._fence else _LONGEST_OPEN_PROSE):
            rows += self._rows_of_long_start()
        return rows

    def preview(self, height: int) -> list[Text]:
        """At most the last `height` of the rows that aren't final, as they look so far."""
        width = self._console.width
        rows = [row for line in self._table[-height:] for row in Text(line).wrap(self._console, width)]
        if self._fence:
            rows += self._fence.highlighter.coloured(self._open, is_whole=False).wrap(self._console, width)
        else:
            rows += self._wrapped(self._prose(self._open))
        return rows[-height:]

    def finish(self) -> list[Text]:
        """The rest of the rows."""
        rows = self.feed("\n") if self._open or self._begun else []
        return rows + self._rows_of_table()

    def _rows_of_whole(self, line: str) -> list[Text]:
        if self._fence and self._fence.is_closed_by(line):
            self._fence = None
            return [Text(line, "dim")]
        if self._fence:
            return [self._fence.highlighter.coloured(line, is_whole=True)]
        if not self._begun and line.lstrip().startswith("|"):
            self._table.append(line)
            return []

        rows = self._rows_of_table()
        if not self._begun and (opening := _FENCE.match(line)):
            from .code import Highlighter

            self._fence = _Fence(opening["marker"], Highlighter(opening["language"]))
            return [*rows, Text(line, "dim")]
        if not self._begun and _RULE.fullmatch(line):
            return [*rows, Text("─" * self._console.width, "dim")]
        rows += self._wrapped(self._prose(line))
        self._begun = None
        return rows

    def _rows_of_long_start(self) -> list[Text]:
        if self._fence:
            start = self._open[:-1]
            self._open = self._open[-1]  # An empty rest would become a blank row.
            return [self._fence.highlighter.coloured(start, is_whole=True)]
        cut = _place_to_cut(self._open)
        prose = self._prose(self._open[:cut])
        self._open = self._open[cut:]
        *rows, _ = self._wrapped(prose)
        last_row = self._without_margins(prose)[-1]
        self._begun = prose._replace(first_margin=prose.margin if rows else prose.first_margin, text=last_row)
        return self._rows_of_table() + rows

    def _prose(self, source: str) -> _Prose:
        return self._begun.followed_by(source) if self._begun else _parsed(source, self._console.width)

    def _without_margins(self, prose: _Prose) -> list[Text]:
        return list(prose.text.wrap(self._console, self._console.width - len(prose.margin)))

    def _wrapped(self, prose: _Prose) -> list[Text]:
        rows: list[Text] = []
        for text in self._without_margins(prose):
            row = Text.assemble(prose.margin if rows else prose.first_margin, text, style=prose.style)
            row.rstrip()
            rows.append(row)
        return rows

    def _rows_of_table(self) -> list[Text]:
        lines = self._table
        self._table = []
        table = _table_of(lines, self._console.width)
        if table is None:
            return [row for line in lines for row in self._wrapped(_parsed(line, self._console.width))]
        rendered = self._console.render_lines(table, pad=False)
        return [Text.assemble(*((segment.text, segment.style or "") for segment in row)) for row in rendered]


def _parsed(line: str, width: int) -> _Prose:
    lead = _LEAD.match(line)
    assert lead
    start = "▌ " * lead["quotes"].count(">") + lead["indent"]
    marker = "• " if lead["bullet"] else lead["number"] or ""
    if len(start + marker) > width // 2:
        return _Prose("", "", "", styled(line))
    style = _HEADING_STYLES.get(lead["heading"], "bold") if lead["heading"] else ""
    return _Prose(start + marker, start + " " * len(marker), style, styled(line[lead.end() :]))


def _place_to_cut(source: str) -> int:
    """The last space in the second half that is outside any bold text or code span, or else the end."""
    for space in reversed(list(re.compile(" ").finditer(source, len(source) // 2))):
        if not any(source.count(marker, 0, space.start()) % 2 for marker in ("**", "`")):
            return space.start()
    return len(source)


def _table_of(lines: list[str], width: int) -> Table | None:
    """None if the lines aren't a table, or if it has too many columns to be read in this width."""
    rows = [_cells(line) for line in lines]
    if len(rows) < 2 or not all(map(_ALIGNMENT.fullmatch, rows[1])) or len(rows[0]) != len(rows[1]):
        return None
    headings, alignments, *body = rows
    if len(headings) * _LEAST_COLUMN_WIDTH > width or any(len(row) > len(headings) for row in body):
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for heading, alignment in zip(headings, alignments, strict=True):
        is_right = alignment.endswith(":") and not alignment.startswith(":")
        table.add_column(styled(heading), justify="right" if is_right else "left", overflow="fold")
    for row in body:
        table.add_row(*map(styled, row))
    return table


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in _CELL_BORDER.split(line.strip().removeprefix("|").removesuffix("|"))]
