"""Whole models side by side, for choosing a file."""

from typing import NamedTuple

from . import figures
from .records import Report, Workload
from .statistics import Estimate, median

STEADY = 1.2  # Memory's speed may differ by this much between files.


class File(NamedTuple):
    workload: Workload
    prompt: Estimate | None  # tokens a second on our first backend, in the first row of each phase
    generation: Estimate | None
    is_busy: bool

    @property
    def bits(self) -> float | None:
        size, parameters = self.workload.file_bytes, self.workload.parameters
        return 8 * size / parameters if size and parameters else None

    @property
    def costs(self) -> tuple[float, float, float] | None:
        """Its size, its time for a token and its divergence. Less is better in each."""
        size, quality = self.workload.file_bytes, self.workload.quality
        if not (size and quality and self.generation) or self.is_busy:
            return None
        return size, 1 / self.generation.value, quality.divergence.value if quality.divergence else 0.0


def files(report: Report) -> list[File]:
    found = []
    for workload in (workload for workload in report.workloads if workload.kind == "model" and workload.file_bytes):
        ours = next((entrant for entrant in workload.entrants if entrant.ours and not entrant.unavailable), None)
        lines, rates, is_busy = [line for line in figures.lines(workload) if line.entrant is ours], [], False
        for phase in ("prompt", "generation"):
            line = next((line for line in lines if line.row.phase == phase), None)
            time, is_busy = line and line.time, is_busy or bool(line and line.row.busy)
            rates.append(
                Estimate(*(line.row.tokens / end for end in (time.value, time.high, time.low)))
                if line and time
                else None
            )
        found.append(File(workload, rates[0], rates[1], is_busy))
    return found


def unbeaten(found: list[File]) -> list[File]:
    """Those that no other beats in size, speed of generation and quality at once."""
    known = [(file, costs) for file in found if (costs := file.costs)]
    return [
        file
        for file, own in known
        if not any(other != own and all(a <= b for a, b in zip(other, own, strict=True)) for _, other in known)
    ]


def unsteady_bandwidth(found: list[File]) -> tuple[float, float] | None:
    """The least and most bytes a second that memory gave while they generated, if those are too far apart."""
    firsts = (next((row for row in file.workload.rows if row.limits), None) for file in found)
    rates = [median(samples).value for row in firsts if row for samples in row.limits.values()]
    return (min(rates), max(rates)) if rates and max(rates) > STEADY * min(rates) else None
