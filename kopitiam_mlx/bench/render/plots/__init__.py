"""A report as SVG: throughput, the roofline, and quality against size. It needs matplotlib."""

import io

from matplotlib.figure import Figure

from ....support.text import printable
from ...report import figures, files
from ...report.records import Report
from .. import prose
from . import bars, choices, curves, style
from .style import TimedWorkload


def plots(report: Report) -> dict[str, bytes]:
    """Each plot that applies to the report, by its file's name."""
    timed = []
    for workload in report.workloads:
        if lines := [line for line in figures.lines(workload) if line.time]:
            timed.append(TimedWorkload(workload, lines))
    blocks = [each for each in timed if each.workload.kind == "block"]
    scored = [file for file in files.files(report) if file.workload.quality]

    with style.applied():
        drawn = {}
        if blocks:
            drawn["throughput.svg"] = curves.throughput(blocks)
            drawn["roofline.svg"] = curves.roofline(blocks)
        elif timed:
            drawn["throughput.svg"] = bars.throughput(timed)
        if len(scored) > 1:
            drawn["files.svg"] = choices.quality_against_size(scored)
        return {name: _as_svg(figure, report) for name, figure in drawn.items()}


def _as_svg(figure: Figure, report: Report) -> bytes:
    heading = printable(prose.machine(report))
    if report.partial:
        heading += " (partial run)"
    if any(row.busy for workload in report.workloads for row in workload.rows):
        heading += " (machine busy)"
    figure.suptitle(heading, fontsize=9, color="#555555")
    data = io.BytesIO()
    figure.savefig(data, format="svg", metadata={"Date": None, "Creator": None})
    return data.getvalue()
