"""The plot for choosing a file: quality against size. It needs no timing."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ....support.text import byte_size, printable
from ...report.advice import NEGLIGIBLE_DIVERGENCE, advice, has_negligible_loss
from ...report.files import File
from .. import tables
from . import style

_NEGLIGIBLE_COLOUR = style.colour("cpu")
_LOSSY_COLOUR = "#888888"
_LONGEST_NAME = 30  # characters
_LABEL_OFFSET = 10  # points


def quality_against_size(scored: list[File]) -> Figure:
    """Draw files that all have a quality, and label those that the advice picks."""
    figure = Figure((7.5, 4.6), layout="constrained")
    axes = figure.add_subplot()
    by_quality = sorted(scored, key=lambda file: file.divergence.value)
    names = tables.short_names([file.workload for file in by_quality])
    for rank, (file, name) in enumerate(zip(by_quality, names, strict=True)):
        _draw_point(axes, file)
        # Neighbours in quality take opposite sides, so that their labels can't meet.
        _label_point(axes, file, _label(file, name, scored), on_left=rank % 2 == 0)
    _set_up_axes(axes, scored)
    band = axes.axhspan(axes.get_ylim()[1], NEGLIGIBLE_DIVERGENCE, color=_NEGLIGIBLE_COLOUR, alpha=0.08, linewidth=0)
    style.add_legend(figure, {f"negligible loss: KL of at most {NEGLIGIBLE_DIVERGENCE}": band}, most_columns=1)
    return figure


def _draw_point(axes: Axes, file: File) -> None:
    divergence = file.divergence
    errors = [[abs(divergence.value - divergence.low)], [abs(divergence.high - divergence.value)]]
    colour = _NEGLIGIBLE_COLOUR if has_negligible_loss(file) else _LOSSY_COLOUR
    axes.errorbar(file.nbytes, divergence.value, yerr=errors, color=colour, linewidth=1, marker="o", capsize=2)


def _label(file: File, name: str, scored: list[File]) -> str:
    text = printable(name)[-_LONGEST_NAME:]
    if file.generation and not file.is_busy:
        text += f", {tables.number(file.generation.value)} tok/s"
    picked = advice(scored)
    if picked and file is picked.smallest:
        text += "\nsmallest with a negligible loss"
    if picked and file is picked.best_fitting:
        text += "\nbest that fits"
    return text


def _label_point(axes: Axes, file: File, text: str, on_left: bool) -> None:
    axes.annotate(
        text,
        (file.nbytes, file.divergence.value),
        xytext=(-_LABEL_OFFSET if on_left else _LABEL_OFFSET, 0),
        textcoords="offset points",
        ha="right" if on_left else "left",
        va="center",
        fontsize=8,
    )


def _set_up_axes(axes: Axes, scored: list[File]) -> None:
    # Divergences span orders of magnitude, and the baseline's is zero. So the axis is linear only below the least.
    divergences = [NEGLIGIBLE_DIVERGENCE, *(file.divergence.value for file in scored)]
    linear_below = 10 ** math.floor(math.log10(max(min(filter(None, divergences)), 1e-9)))
    axes.set_yscale("symlog", linthresh=linear_below, linscale=0.5)
    axes.set_ylim(2 * max(divergences), -linear_below / 2)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}" if value >= 0 else ""))
    axes.set_xlim(0, 1.3 * max(file.nbytes for file in scored))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: byte_size(value) if value else "0"))
    baseline = next(printable(file.workload.quality.baseline) for file in scored if file.workload.quality)
    axes.set(xlabel="size of the file", ylabel="KL divergence (up is closer)", axisbelow=True)
    model = style.files_title([file.workload for file in scored])
    axes.set_title(
        f"{model}\nQuality against size. The baseline is {baseline[-2 * _LONGEST_NAME :]}", loc="left", fontsize=9
    )
