"""Whole models side by side, for choosing a file."""

from typing import NamedTuple

from . import figures
from .records import Interval, Report, Workload
from .statistics import Estimate, median

STEADY_BANDWIDTH = 1.2  # Memory's speed may differ by this factor between files before the report says so.


class File(NamedTuple):
    """One model's figures. Its speeds are in tokens a second, on our first backend, in the first row of each phase."""

    workload: Workload
    prompt: Estimate | None
    generation: Estimate | None
    is_busy: bool

    @property
    def bits_per_weight(self) -> float | None:
        if not (self.workload.file_bytes and self.workload.parameters):
            return None
        return 8 * self.workload.file_bytes / self.workload.parameters

    @property
    def nbytes(self) -> int:
        return self.workload.file_bytes or 0

    @property
    def divergence(self) -> Interval:
        """A scored file's KL divergence, which for the baseline is zero."""
        assert self.workload.quality
        return self.workload.quality.divergence or Interval(0, 0, 0)


def files(report: Report) -> list[File]:
    """The figures of each whole model in a report. A report of version 1 lacks their sizes, and gives none."""
    return [_file(workload) for workload in report.workloads if workload.kind == "model" and workload.file_bytes]


def _file(workload: Workload) -> File:
    ours = workload.first_of_ours()
    lines = [line for line in figures.lines(workload) if line.entrant is ours]
    prompt = next((line for line in lines if line.row.phase == "prompt"), None)
    generation = next((line for line in lines if line.row.phase == "generation"), None)
    return File(
        workload,
        prompt=prompt.token_rate if prompt else None,
        generation=generation.token_rate if generation else None,
        is_busy=any(line.row.busy for line in (prompt, generation) if line),
    )


def unsteady_bandwidth(found: list[File]) -> tuple[float, float] | None:
    """The least and most bytes a second that memory gave while the files generated, if those are too far apart."""
    rates = []
    for file in found:
        first_probed = next((row.limits for row in file.workload.rows if row.limits), {})
        rates += [median(samples).value for samples in first_probed.values()]
    if rates and max(rates) > STEADY_BANDWIDTH * min(rates):
        return min(rates), max(rates)
    return None
