"""A report as SVG: throughput, the roofline, and quality against speed."""

import contextlib
import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from ...support.text import byte_size, printable
from ..report import figures, files
from ..report.figures import Line, row_label
from ..report.files import File
from ..report.records import Report, Workload
from . import prose, tables

# Okabe and Ito's colours, which stay apart for colour-blind readers. Variants share their family's.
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


def plots(report: Report, form: str = "svg") -> dict[str, bytes]:
    measured = [(workload, [line for line in figures.lines(workload) if line.time]) for workload in report.workloads]
    timed, drawn = [(workload, lines) for workload, lines in measured if lines], {}
    with _styled():
        if blocks := [(workload, lines) for workload, lines in timed if workload.kind == "block"]:
            drawn = {"throughput": _panels(blocks, _throughput), "roofline": _panels(blocks, _roofline)}
        elif timed:
            drawn["throughput"] = _bars(timed)
        if len(found := [file for file in files.files(report) if file.costs]) > 1:
            drawn["files"] = _choices(found)
        return {f"{name}.{form}": _saved(figure, report, form) for name, figure in drawn.items()}


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
        yield


def _saved(figure: Figure, report: Report, form: str) -> bytes:
    figure.suptitle(printable(prose.machine(report)) + " (partial run)" * report.partial, fontsize=9, color="#555555")
    data = io.BytesIO()
    figure.savefig(data, format=form, metadata={"Date": None, "Creator": None})
    return data.getvalue()


def _name(workload: Workload, width: float) -> str:
    return textwrap.shorten(printable(prose.title(workload)), int(width * 13), placeholder="...")


def _panels(panels: list[tuple[Workload, list[Line]]], draw: Callable[[Any, list[Line]], None]) -> Figure:
    columns = 1 if len(panels) == 1 else 2 if len(panels) in (2, 4) else 3
    rows = math.ceil(len(panels) / columns)
    width, height = (7.5, 4.4) if columns == 1 else (4.4, 3.2)
    figure, legend = Figure((width * columns, height * rows + 0.6), layout="constrained"), dict[str, Any]()
    for index, (workload, lines) in enumerate(panels):
        axes, subtitle = figure.add_subplot(rows, columns, index + 1), printable(prose.subtitle(workload))
        axes.set_title(f"{_name(workload, width)}\n{subtitle}", loc="left", fontsize=9 if columns == 1 else 7)
        draw(axes, lines)
        legend |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(legend.values(), legend, loc=_BELOW, ncols=min(len(legend), 4 * columns), frameon=False)
    return figure


def _bars(panels: list[tuple[Workload, list[Line]]]) -> Figure:
    """For each row, ours and each peer's best set-up. Files share one scale for prompts, and one for generation."""
    workloads, groups = [workload for workload, _ in panels], []
    names = {id(row): name for w, name in zip(workloads, tables.short_names(workloads), strict=True) for row in w.rows}
    for phase in ("prompt", "generation"):
        best: dict[tuple[int, str], Line] = {}
        for line in (line for _, lines in panels for line in lines if line.row.phase == phase):
            key = id(line.row), line.entrant.name if line.entrant.ours else line.entrant.name.partition(":")[0]
            best[key] = min(best.get(key, line), line, key=lambda each: each.time or ())
        groups += [list(best.values())] * bool(best)
    heights = [len(lines) + len({id(line.row) for line in lines}) / 2 + 1 for lines in groups]
    figure = Figure((7.5, 0.19 * sum(heights) + 0.65 * len(groups) + 0.7), layout="constrained")
    legend: dict[str, Any] = {}
    for axes, lines in zip(
        figure.subplots(len(groups), squeeze=False, height_ratios=heights).flat, groups, strict=True
    ):
        places, place = defaultdict(list), 0.0
        for index, line in enumerate(lines):
            place += 1 if not index or line.row is lines[index - 1].row else 1.5
            rate, high, low = line.row.tokens / np.array(line.time)
            family = line.entrant.name.partition(":")[0]
            bar = axes.barh(
                place,
                rate,
                0.9,
                xerr=[[rate - low], [high - rate]],
                color=_COLOURS.get(family, "#000000"),
                ecolor="#333333",
            )
            axes.annotate(
                tables.number(rate), (high, place), (3, 0), textcoords="offset points", va="center", fontsize=8
            )
            legend[printable(tables.label(line.entrant) if line.entrant.ours else f"{family}, at its best")] = bar
            label = f"{names[id(line.row)][-30:]}: " * (len(workloads) > 1) + row_label(line.row)
            places[id(line.row), printable(label) + " (machine busy)" * line.row.busy].append(place)
        axes.set_yticks([np.mean(own) for own in places.values()], [label for _, label in places])
        axes.set(xlabel="tokens/s", axisbelow=True, ylim=(place + 0.8, 0.2))
        several = f"{len(workloads)} files" + " with random weights" * workloads[0].synthetic
        axes.set_title(several if len(workloads) > 1 else _name(workloads[0], 5), loc="left", fontsize=9)
        axes.grid(False, axis="y")
        axes.margins(x=0.1)
    figure.legend(legend.values(), legend, loc=_BELOW, ncols=min(len(legend), 3), frameon=False)
    return figure


def _choices(found: list[File]) -> Figure:
    figure, best = Figure((7.5, 5), layout="constrained"), files.unbeaten(found)
    axes, largest = figure.add_subplot(), max(file.workload.file_bytes or 1 for file in found)
    found = sorted(found, key=lambda file: (file.costs or ())[2:])
    for rank, (file, name) in enumerate(zip(found, tables.short_names([f.workload for f in found]), strict=True)):
        assert file.costs and file.generation and file.workload.quality
        (size, _, divergence), (speed, slow, fast), own = file.costs, file.generation, file.workload.quality.divergence
        colour = _COLOURS["cpu"] if any(file is other for other in best) else "#AAAAAA"
        spread = np.abs([[divergence - own.low], [own.high - divergence]]) if own else None
        axes.errorbar(speed, divergence, spread, [[speed - slow], [fast - speed]], color=colour, linewidth=1)
        axes.scatter(speed, divergence, 500 * size / largest, colour, alpha=0.7, linewidths=0)
        text = f"{textwrap.shorten(printable(name), 40)}, {byte_size(size)}"
        # Neighbours in quality take opposite sides, so that their labels can't meet.
        end, shift, side = (slow, -14, "right") if rank % 2 else (fast, 14, "left")
        axes.annotate(text, (end, divergence), (shift, 0), textcoords="offset points", ha=side, va="center", fontsize=8)
    baseline = next(printable(file.workload.quality.baseline) for file in found if file.workload.quality)
    least = min((file.costs[2] for file in found if file.costs and file.costs[2]), default=1)
    axes.set_yscale("symlog", linthresh=10 ** math.floor(math.log10(least)), linscale=0.5)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}" if value >= 0 else ""))
    axes.set(xlabel="generation, tokens/s (right is faster)", ylabel="KL divergence (up is closer)", axisbelow=True)
    axes.set_title(
        f"Quality against speed, with area for size. The baseline is {baseline[:40]}",
        loc="left",
        fontsize=9,
    )
    axes.margins(0.35, 0.12)
    axes.invert_yaxis()
    keys = {"no other file beats it in all three": _COLOURS["cpu"], "beaten in size, speed and quality": "#AAAAAA"}
    figure.legend(
        [axes.scatter([], [], 60, colour) for colour in keys.values()], keys, loc=_BELOW, ncols=2, frameon=False
    )
    return figure


def _series(lines: list[Line]) -> list[tuple[list[Line], dict[str, Any]]]:
    """Each contender's lines, and how to draw them."""
    grouped: dict[str, list[Line]] = defaultdict(list)
    for line in sorted(lines, key=lambda line: line.row.length):
        grouped[line.entrant.name].append(line)
    seen: dict[str, int] = defaultdict(int)
    series = []
    for name, group in grouped.items():
        family = name.partition(":")[0]
        style = {
            "label": printable(tables.label(group[0].entrant)),
            "color": _COLOURS.get(family, "#000000"),
            "marker": _MARKERS[seen[family] % len(_MARKERS)],
            "markersize": 4,
            "linestyle": "--" if ":" in name else "-",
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
    _log_axes(axes, "sequence length", "tokens/s through one block")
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
