"""The plot of whole models and of serving: for each row, a bar for each backend of ours and for each peer."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import BarContainer
from matplotlib.figure import Figure

from ....support.text import printable
from ...report.figures import Line, best_setups, row_label
from ...report.records import Row
from .. import tables
from . import style
from .style import TimedWorkload

_GROUP_GAP = 0.5  # between the bars of two rows, where a bar takes 1
_LONGEST_FILE_NAME = 30  # characters


class _BarGroup(NamedTuple):
    label: str
    lines: list[Line]  # of one row


def throughput(timed: list[TimedWorkload]) -> Figure:
    """Tokens a second, with a panel for prompts and one for generation. All the files share each panel's scale."""
    panels = [_bar_groups(timed, phase) for phase in ("prompt", "generation")]
    panels = [groups for groups in panels if groups]
    heights = [sum(len(group.lines) + _GROUP_GAP for group in groups) + 1 for groups in panels]
    figure = Figure((7.5, 0.19 * sum(heights) + 0.65 * len(panels) + 0.7), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False, height_ratios=heights).flat
    legend: style.LegendEntries = {}
    for axes, groups in zip(all_axes, panels, strict=True):
        legend |= _draw_panel(axes, groups, _title(timed))
    style.add_legend(figure, legend, most_columns=3)
    return figure


def _title(timed: list[TimedWorkload]) -> str:
    if len(timed) == 1:
        return style.short_title(timed[0].workload, inches=5)
    return style.files_title([each.workload for each in timed])


def _bar_groups(timed: list[TimedWorkload], phase: str) -> list[_BarGroup]:
    names = tables.short_names([each.workload for each in timed])
    groups = []
    for (workload, lines), name in zip(timed, names, strict=True):
        for row in workload.rows:
            row_lines = [line for line in lines if line.row is row]
            if row.phase == phase and row_lines:
                label = _group_label(row, file_name=name if len(timed) > 1 else None)
                groups.append(_BarGroup(label, best_setups(row_lines)))
    return groups


def _group_label(row: Row, file_name: str | None) -> str:
    label = row_label(row)
    if file_name is not None:
        label = f"{file_name[-_LONGEST_FILE_NAME:]}: {label}"
    if row.busy:
        label += " (machine busy)"
    return printable(label)


def _draw_panel(axes: Axes, groups: list[_BarGroup], title: str) -> style.LegendEntries:
    legend: style.LegendEntries = {}
    centres = []
    position = -_GROUP_GAP
    for group in groups:
        position += _GROUP_GAP
        positions = []
        for line in group.lines:
            position += 1
            positions.append(position)
            legend[_legend_label(line)] = _draw_bar(axes, line, position)
        centres.append(np.mean(positions))
    axes.set_yticks(centres, [group.label for group in groups])
    axes.set(xlabel="tokens/s", axisbelow=True, ylim=(position + 0.8, 0.2))
    axes.set_title(title, loc="left", fontsize=9)
    axes.grid(False, axis="y")
    axes.margins(x=0.1)
    return legend


def _draw_bar(axes: Axes, line: Line, position: float) -> BarContainer:
    assert line.token_rate
    rate, low, high = line.token_rate
    errors = [[rate - low], [high - rate]]
    bar = axes.barh(position, rate, height=0.9, xerr=errors, color=style.colour(line.entrant.name), ecolor="#333333")
    text = tables.number(rate)
    axes.annotate(text, (high, position), xytext=(3, 0), textcoords="offset points", va="center", fontsize=8)
    return bar


def _legend_label(line: Line) -> str:
    if line.entrant.ours or line.entrant.external:  # The harness tries no set-ups of either.
        return printable(tables.label(line.entrant))
    return printable(f"{style.family(line.entrant.name)}, at its best")
