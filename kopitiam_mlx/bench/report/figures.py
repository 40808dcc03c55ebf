"""The figures that follow from a report's samples. Every rendering draws on these."""

import itertools
import math
from dataclasses import dataclass

from . import statistics
from .records import Entrant, Report, Result, Row, Workload
from .statistics import Estimate

STEP = 1.15  # Time that grows this much faster than the length is a step in the curve.


@dataclass(frozen=True)
class Line:
    """One contender at one length. A figure is None where it doesn't apply."""

    row: Row
    entrant: Entrant
    result: Result
    time: Estimate | None = None
    queued: Estimate | None = None
    operations: int | None = None
    speedup: Estimate | None = None
    baseline: str | None = None  # the fastest correct peer
    share: float | None = None
    bound_by: str | None = None  # "memory" or "arithmetic"
    drift: float = 0.0

    def per_second(self, amount: float | None) -> float | None:
        return amount / self.time.value if amount and self.time else None

    @property
    def tokens_per_second(self) -> float | None:
        return self.per_second(self.row.tokens)

    @property
    def gflops(self) -> float | None:
        return self.per_second((self.operations or 0) / 1e9)

    @property
    def gigabytes_per_second(self) -> float | None:
        passes = self.row.tokens if self.row.phase == "generation" else 1
        return self.per_second((self.entrant.weight_bytes or 0) * passes / 1e9)

    @property
    def is_unsettled(self) -> bool:
        """Whether it has a peer, but no ratio to it that can be trusted."""
        return bool(self.baseline) and self.speedup is None


_TASKS = {"edit": "editing code", "quote": "quoting a document", "json": "rewriting JSON", "prose": "free prose"}
_DRAFTS = {"none": "", "ours": ", ours drafting", "both": ", both drafting"}


def row_label(row: Row) -> str:
    if row.phase == "block":
        return str(row.length)
    what = f"prompt of {row.length:,}" if row.phase == "prompt" else "generation"
    before = row.depth if row.phase == "prompt" else row.length * (row.task != "clients")
    label = _TASKS.get(row.task or "") or what + f" after {before:,}" * bool(before)
    return label + f", {row.parallel} at once" * (row.parallel > 1) + _DRAFTS[row.drafts]


def limit(row: Row, name: str | None) -> float | None:
    """What the machine could do during this row: the top of the interval, since a probe errs on the slow side."""
    return statistics.median(row.limits[name]).high if name in row.limits else None


def lines(workload: Workload) -> list[Line]:
    entrants = {entrant.name: entrant for entrant in workload.entrants}
    found = []
    for row in workload.rows:
        peers = [result for result in row.results if result.status == "ok" and not entrants[result.contender].ours]
        best = min(peers, key=lambda result: statistics.median(result.samples).value, default=None)
        found += [_line(workload, row, entrants[result.contender], result, best) for result in row.results]
    return found


def _line(workload: Workload, row: Row, entrant: Entrant, result: Result, best: Result | None) -> Line:
    if result.status != "ok":
        return Line(row, entrant, result)
    time = statistics.median(result.samples)
    operations = 6 * workload.hidden * workload.ffn * row.tokens if workload.kind == "block" else None
    needs = {
        "memory": (entrant.weight_bytes, entrant.bandwidth_limit),
        "arithmetic": (operations, entrant.arithmetic_limit),
    }
    floors = {bound: amount / rate for bound, (amount, name) in needs.items() if amount and (rate := limit(row, name))}
    bound_by = max(floors, key=floors.__getitem__, default=None)
    speedup = None
    if best:
        speedup = Estimate(1, 1, 1) if best is result else statistics.ratio(best.samples, result.samples)
        speedup = None if row.busy or speedup.spread > statistics.UNSETTLED else speedup
    return Line(
        row,
        entrant,
        result,
        time=time,
        queued=statistics.median(result.queued_samples) if result.queued_samples else None,
        operations=operations,
        speedup=speedup,
        baseline=best.contender if best else None,
        share=floors[bound_by] / time.value if bound_by else None,
        bound_by=bound_by,
        drift=statistics.drift(result.samples),
    )


def steps(found: list[Line]) -> list[tuple[Line, Line]]:
    """Neighbouring lengths between which one contender's time jumps."""
    timed = sorted(
        (line for line in found if line.row.phase == "block"), key=lambda line: (line.entrant.name, line.row.length)
    )
    return [
        (short, long)
        for short, long in itertools.pairwise(timed)
        if short.entrant is long.entrant
        and not (short.row.busy or long.row.busy)
        and short.time
        and long.time
        and long.time.low / short.time.high > STEP * long.row.length / short.row.length
    ]


def faults(report: Report) -> list[str]:
    """The contenders that gave a wrong result or failed."""
    results = (result for workload in report.workloads for row in workload.rows for result in row.results)
    return sorted({result.contender for result in results if result.status in ("wrong", "failed")})


def geometric_mean(values: list[float]) -> float:
    return math.exp(sum(map(math.log, values)) / len(values))
