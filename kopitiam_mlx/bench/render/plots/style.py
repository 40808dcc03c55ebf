"""What the plots have in common."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from ....support.text import printable
from ...report.figures import Line
from ...report.records import Workload
from .. import prose

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = {
    "metal": "#CC79A7",
    "cpu": "#0072B2",
    "mlx": "#56B4E9",
    "stock": "#009E73",
    "dense": "#E69F00",
    "numpy": "#777777",
    "llama.cpp": "#D55E00",
    "mlx-lm": "#009E73",
}
_SETTINGS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kopitiam-mlx",  # With a fixed salt, the same report always gives the same bytes.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#E6E6E6",
}
_BELOW: Any = "outside lower center"  # Matplotlib's type stubs lack this location.
_TITLE_CHARACTERS_PER_INCH = 13
_LONGEST_FILES_TITLE = 70  # characters

LegendEntries = dict[str, Any]  # by label, anything that matplotlib has drawn


class TimedWorkload(NamedTuple):
    """A workload, and those of its lines that have a time."""

    workload: Workload
    lines: list[Line]


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Figures must be both drawn and saved within this context."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
        yield


def family(contender: str) -> str:
    """A contender's name without its variant."""
    return contender.partition(":")[0]


def colour(contender: str) -> str:
    """A contender's colour, which its variants share."""
    return _COLOURS.get(family(contender), "#000000")


def short_title(workload: Workload, inches: float) -> str:
    """A workload's title, shortened to about this width."""
    return textwrap.shorten(
        printable(prose.title(workload)), int(inches * _TITLE_CHARACTERS_PER_INCH), placeholder="..."
    )


def files_title(workloads: list[Workload]) -> str:
    """A title for several files, which names their model."""
    return textwrap.shorten(printable(prose.files_title(workloads)), _LONGEST_FILES_TITLE, placeholder="...")


def add_legend(figure: Figure, entries: LegendEntries, most_columns: int) -> None:
    """Put one legend below all of a figure's panels."""
    figure.legend(entries.values(), entries.keys(), loc=_BELOW, ncols=min(len(entries), most_columns), frameon=False)
