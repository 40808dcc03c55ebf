"""The figures that follow from a report's samples. Every rendering draws on these."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from . import statistics
from .records import Entrant, Report, Result, Row, Workload
from .statistics import Estimate

STEP = 1.15  # Time that grows this much faster than the length is a step in the curve.


@dataclass(frozen=True)
class Line:
    """The figures of one contender in one row, which is a line of a table. One that doesn't apply is None."""

    row: Row
    entrant: Entrant
    result: Result
    time: Estimate | None = None  # seconds a call
    queued: Estimate | None = None  # the same, when several calls are evaluated together
    operations: int | None = None  # in one call
    speedup: Estimate | None = None
    baseline: str | None = None  # the fastest correct peer
    fraction_of_limit: float | None = None  # the least time that the machine allows, over the time taken
    bound_by: str | None = None  # "memory" or "arithmetic"
    drift: float = 0.0

    @property
    def token_rate(self) -> Estimate | None:
        """Tokens a second, with their interval."""
        if self.time is None:
            return None
        tokens = self.row.tokens
        return Estimate(tokens / self.time.value, low=tokens / self.time.high, high=tokens / self.time.low)

    def _per_second(self, amount: float | None) -> float | None:
        return amount / self.time.value if amount and self.time else None

    @property
    def tokens_per_second(self) -> float | None:
        return self._per_second(self.row.tokens)

    @property
    def gflops(self) -> float | None:
        return self._per_second((self.operations or 0) / 1e9)

    @property
    def gigabytes_per_second(self) -> float | None:
        passes = self.row.tokens if self.row.phase == "generation" else 1
        return self._per_second((self.entrant.weight_bytes or 0) * passes / 1e9)

    @property
    def first_token_seconds(self) -> float | None:
        """How long a server's client waited for a reply's first token."""
        samples = self.result.first_token_samples
        return statistics.median(samples).value if samples and self.time else None

    @property
    def decoding_rate(self) -> float | None:
        """The tokens a second of one of a server's replies, after its first."""
        samples = self.result.decoding_samples
        return 1 / statistics.median(samples).value if samples and self.time else None

    @property
    def is_unsettled(self) -> bool:
        """Whether it has a peer, but no ratio to it that can be trusted."""
        return bool(self.baseline) and self.speedup is None


_TASK_LABELS = {
    "agent": "an agent's session",
    "edit": "editing code",
    "quote": "quoting a document",
    "json": "rewriting JSON",
    "prose": "free prose",
}
_DRAFT_LABELS = {"none": "", "ours": ", ours drafting", "both": ", both drafting"}


def row_label(row: Row) -> str:
    """A short name for a row's work, such as "8" for a block, or "generation after 512, 4 at once"."""
    if row.phase == "block":
        return str(row.length)
    label = _TASK_LABELS.get(row.task or "") or _phase_label(row)
    if row.parallel > 1:
        label += f", {row.parallel} at once"
    return label + _DRAFT_LABELS[row.drafts]


def _phase_label(row: Row) -> str:
    if row.phase == "prompt":
        label = f"prompt of {row.length:,}"
        cached = row.depth
    else:
        label = "generation"
        cached = 0 if row.task == "clients" else row.length  # The clients' prompts differ in length.
    return f"{label} after {cached:,}" if cached else label


def limit(row: Row, name: str | None) -> float | None:
    """The rate that a probe found during a row. It is the top of the interval, since a probe errs on the slow side."""
    return statistics.median(row.limits[name]).high if name in row.limits else None


def lines(workload: Workload) -> list[Line]:
    """The figures of every result in a workload, row by row."""
    entrants = {entrant.name: entrant for entrant in workload.entrants}
    found = []
    for row in workload.rows:
        peers = [result for result in row.results if result.status == "ok" and not entrants[result.contender].ours]
        best_peer = min(peers, key=lambda result: statistics.median(result.samples).value, default=None)
        found += [_line(workload, row, entrants[result.contender], result, best_peer) for result in row.results]
    return found


def _line(workload: Workload, row: Row, entrant: Entrant, result: Result, best_peer: Result | None) -> Line:
    if result.status != "ok":
        return Line(row, entrant, result)
    time = statistics.median(result.samples)
    # Each weight of the three matrices takes a multiplication and an addition.
    operations = 6 * workload.hidden * workload.ffn * row.tokens if workload.kind == "block" else None
    least_seconds = _least_seconds(row, entrant, operations)
    bound_by = max(least_seconds, key=lambda bound: least_seconds[bound], default=None)
    return Line(
        row,
        entrant,
        result,
        time=time,
        queued=statistics.median(result.queued_samples) if result.queued_samples else None,
        operations=operations,
        speedup=_speedup(row, result, best_peer),
        baseline=best_peer.contender if best_peer else None,
        fraction_of_limit=least_seconds[bound_by] / time.value if bound_by else None,
        bound_by=bound_by,
        drift=statistics.drift(result.samples),
    )


def _least_seconds(row: Row, entrant: Entrant, operations: int | None) -> dict[str, float]:
    """The least time that each of the machine's limits allows a call, where that limit was probed."""
    least = {}
    bandwidth = limit(row, entrant.bandwidth_limit)
    if entrant.weight_bytes and bandwidth:
        least["memory"] = entrant.weight_bytes / bandwidth
    arithmetic = limit(row, entrant.arithmetic_limit)
    if operations and arithmetic:
        least["arithmetic"] = operations / arithmetic
    return least


def _speedup(row: Row, result: Result, best_peer: Result | None) -> Estimate | None:
    if best_peer is None or row.busy:
        return None
    if result is best_peer:
        return Estimate(1, 1, 1)
    speedup = statistics.ratio(best_peer.samples, result.samples)
    return None if speedup.spread > statistics.UNSETTLED else speedup


def best_setups(timed: list[Line]) -> list[Line]:
    """Of one row's timed lines, keep each of our backends, and only the fastest set-up of each peer."""
    best: dict[str, Line] = {}
    for line in timed:
        name = line.entrant.name if line.entrant.ours else line.entrant.name.partition(":")[0]
        best[name] = min(best.get(name, line), line, key=lambda each: each.time or ())
    return list(best.values())


class TimeJump(NamedTuple):
    """A step in a contender's curve of time against length."""

    contender: str
    shorter: int
    longer: int
    time_ratio: float


def time_jumps(found: list[Line]) -> list[TimeJump]:
    """The neighbouring lengths of a block between which a contender's time grows clearly faster than the length."""
    block_lines = [line for line in found if line.row.phase == "block"]
    block_lines.sort(key=lambda line: (line.entrant.name, line.row.length))
    jumps = []
    for short, long in itertools.pairwise(block_lines):
        is_comparable = short.entrant is long.entrant and not (short.row.busy or long.row.busy)
        if not (is_comparable and short.time and long.time):
            continue
        if long.time.low / short.time.high > STEP * long.row.length / short.row.length:
            time_ratio = long.time.value / short.time.value
            jumps.append(TimeJump(long.entrant.name, short.row.length, long.row.length, time_ratio))
    return jumps


def faults(report: Report) -> list[str]:
    """The contenders that gave a wrong result or failed, other than servers that the harness didn't start."""
    found = set()
    for workload in report.workloads:
        results = [result for row in workload.rows for result in row.results]
        faulty = {result.contender for result in results if result.status in ("wrong", "failed")}
        found |= faulty - {entrant.name for entrant in workload.entrants if entrant.external}
    return sorted(found)
