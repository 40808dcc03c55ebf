"""A report as SVG: throughput against length, and the roofline. Each workload gets a panel."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from ...support.text import printable
from ..report import figures
from ..report.figures import Line
from ..report.records import Report, Workload
from . import prose

# Okabe and Ito's colours, which stay apart for colour-blind readers. Variants share their family's.
_COLOURS = {
    "metal": "#CC79A7",
    "cpu": "#0072B2",
    "mlx": "#56B4E9",
    "stock": "#009E73",
    "dense": "#E69F00",
    "numpy": "#777777",
    "llama.cpp": "#D55E00",
}
_BELOW: Any = "outside lower center"  # Matplotlib's type stubs lack it.
_MARKERS = "osD^v<>P"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "kopitiam-mlx",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#E6E6E6",
}
_SHORT = FuncFormatter(lambda value, _: f"{value / 1000:g}k" if value >= 1000 else f"{value:g}")


def plots(report: Report) -> dict[str, str]:
    measured = [(workload, [line for line in figures.lines(workload) if line.time]) for workload in report.workloads]
    timed = [(workload, lines) for workload, lines in measured if lines]
    blocks = [(workload, lines) for workload, lines in timed if workload.kind == "block"]
    wanted = {"throughput.svg": (timed, _throughput), "roofline.svg": (blocks, _roofline)}
    return {name: _svg(report, panels, draw) for name, (panels, draw) in wanted.items() if panels}


def _svg(report: Report, panels: list[tuple[Workload, list[Line]]], draw: Callable[[Any, list[Line]], None]) -> str:
    columns = 1 if len(panels) == 1 else 2 if len(panels) in (2, 4) else 3
    rows = math.ceil(len(panels) / columns)
    width, height = (7.5, 4.4) if columns == 1 else (4.4, 3.2)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
        figure = Figure((width * columns, height * rows + 0.6), layout="constrained")
        legend: dict[str, Any] = {}
        for index, (workload, lines) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1)
            name = textwrap.shorten(printable(prose.title(workload)), int(width * 13), placeholder="...")
            axes.set_title(
                f"{name}\n{printable(prose.subtitle(workload))}", loc="left", fontsize=9 if columns == 1 else 7
            )
            draw(axes, lines)
            legend |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
        figure.legend(legend.values(), legend, loc=_BELOW, ncols=min(len(legend), 5 * columns), frameon=False)
        figure.suptitle(
            printable(prose.heading(report)[0]) + " (partial run)" * report.partial, fontsize=9, color="#555555"
        )
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def _series(lines: list[Line]) -> list[tuple[list[Line], dict[str, Any]]]:
    """Each contender's lines, and how to draw them."""
    grouped: dict[tuple[str, str], list[Line]] = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.row.length):
        grouped[line.entrant.name, line.row.phase].append(line)
    seen: dict[str, int] = defaultdict(int)
    series = []
    for (name, phase), group in grouped.items():
        family = name.partition(":")[0]
        style = {
            "label": printable(name) + ("" if phase == "block" else f", {phase}"),
            "color": _COLOURS.get(family, "#000000"),
            "marker": _MARKERS[seen[family] % len(_MARKERS)],
            "markersize": 4,
            "linestyle": ":" if phase == "generation" else "--" if ":" in name else "-",
            "linewidth": 2.2 if group[0].entrant.ours and ":" not in name else 1.2,
        }
        seen[family] += 1
        series.append((group, style))
    return series


def _log_axes(axes: Any, x_label: str, y_label: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_label, ylabel=y_label)
    for axis, (low, high) in ((axes.xaxis, axes.get_xlim()), (axes.yaxis, axes.get_ylim())):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
        axis.set_major_formatter(_SHORT)
        axis.set_minor_formatter(NullFormatter())


def _throughput(axes: Any, lines: list[Line]) -> None:
    for group, style in _series(lines):
        lengths = [line.row.length for line in group]
        rate, high, low = np.array([line.row.tokens / np.array(line.time) for line in group]).T
        axes.plot(lengths, rate, **style)
        axes.fill_between(lengths, low, high, color=style["color"], alpha=0.15, linewidth=0)
    _log_axes(axes, "sequence length", "tokens/s" + " through one block" * (lines[0].row.phase == "block"))
    lengths = sorted({line.row.length for line in lines})
    ticks = lengths[:1]
    for length in sorted(lengths, key=int.bit_count):  # Powers of two first, and then whichever won't touch.
        if all(abs(math.log(length / tick)) > math.log(lengths[-1] / lengths[0]) / 14 for tick in ticks):
            ticks.append(length)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())


def _roofline(axes: Any, lines: list[Line]) -> None:
    def intensity(line: Line) -> float:
        return (line.operations or 1) / (line.entrant.weight_bytes or 1)

    for group, style in _series(lines):
        axes.plot([intensity(line) for line in group], [line.gflops for line in group], **style)
    span = np.geomspace(min(map(intensity, lines)) / 2, max(100, *map(intensity, lines)) * 2, 200)
    for pair in sorted({(line.entrant.bandwidth_limit or "", line.entrant.arithmetic_limit or "") for line in lines}):
        bandwidth, peak = (max(figures.limit(line.row, name) or 0 for line in lines) / 1e9 for name in pair)
        if bandwidth and peak:
            axes.plot(span, np.minimum(span * bandwidth, peak), color="#222222", linewidth=0.8)
            label = f"{printable(pair[1]).replace('_', ' ')}: {peak:.0f} G/s, {bandwidth:.0f} GB/s"
            axes.annotate(label, (peak / bandwidth, peak), (-4, 1), textcoords="offset points", ha="right", fontsize=7)
    _log_axes(axes, "operations per byte of weights", "GFLOP/s")
    axes.margins(y=0.1)
