"""What changed between two reports."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from . import statistics
from .figures import row_label
from .records import Report, Result, Row, Workload
from .statistics import Estimate


@dataclass(frozen=True)
class Change:
    workload: str
    row: str
    contender: str
    ours: bool
    ratio: Estimate | None  # new time over old
    verdict: str

    @property
    def is_regression(self) -> bool:
        return self.ours and self.verdict in ("slower", "wrong", "failed", "skipped", "unavailable")


@dataclass(frozen=True)
class Comparison:
    differences: list[str]  # in the machine, the software or the work
    changes: list[Change]


def _work(workload: Workload) -> tuple[object, ...]:
    return workload.kind, workload.hidden, workload.ffn, tuple(workload.types), workload.activation, workload.dtype


def _results(report: Report) -> dict[tuple[object, ...], tuple[Workload, Row, Result | None]]:
    """A contender that couldn't run has None in each row."""
    found: dict[tuple[object, ...], tuple[Workload, Row, Result | None]] = {}
    names = Counter(_work(workload) for workload in report.workloads)
    for workload in report.workloads:
        # A block's speed follows from its shape and types. A model has more to it, so its name must match too.
        work = _work(workload), workload.name if workload.kind != "block" or names[_work(workload)] > 1 else None
        absent = dict.fromkeys(entrant.name for entrant in workload.entrants if entrant.unavailable)
        for row in workload.rows:
            what = row.phase, row.length, row.depth, row.parallel, row.task, row.drafts
            for name, result in (absent | {result.contender: result for result in row.results}).items():
                found.setdefault((work, what, name), (workload, row, result))
    return found


def compare(old: Report, new: Report, threshold: float) -> Comparison:
    differences = [f"The {name} report is partial." for name, report in (("old", old), ("new", new)) if report.partial]
    parts = {"machine differs": "machine", "software differs": "versions", "settings differ": "settings"}
    for words, part in parts.items():
        before, after = getattr(old, part), getattr(new, part)
        keys = [key for key in before | after if before.get(key) != after.get(key)]
        if keys:
            differences.append(
                f"The {words}: {'; '.join(f'{key} {before.get(key)} -> {after.get(key)}' for key in keys)}."
            )
    earlier, later = _results(old), _results(new)
    only_old, only_new = (
        sum(bool(a[key][2]) for key in a.keys() - b.keys()) for a, b in ((earlier, later), (later, earlier))
    )
    if any(row.busy for _, row, _ in (*earlier.values(), *later.values())):
        differences.append("The machine was busy during some rows, which aren't compared.")
    if only_old or only_new:
        differences.append(
            "The work differs in shape, type, length or contenders. "
            f"Not compared: {only_old} old and {only_new} new results."
        )
    changes, pairs = [], defaultdict(list)
    for key, (workload, row, result) in later.items():
        (_, old_row, old_result), name = earlier.get(key, (workload, row, None)), str(key[-1])
        ours = next(entrant.ours for entrant in workload.entrants if entrant.name == name)
        ratio, verdict = None, str(result.status) if result else "unavailable"
        if not (old_result and old_result.status == "ok") or (verdict in ("skipped", "unavailable") and not ours):
            continue
        if result and result.status == "ok" and (row.busy or old_row.busy):
            verdict = "unsure"
        elif result and result.status == "ok":
            pairs[workload.name, name, ours].append((result.samples, old_result.samples))
            ratio = statistics.ratio(result.samples, old_result.samples)
            verdict = _verdict(ratio, threshold, clear_by=threshold)
        changes.append(Change(workload.name, row_label(row), name, ours, ratio, verdict))
    # Among many lengths one will stray by chance, so each must be clear of the threshold. Their mean is far steadier.
    for (name, contender, ours), samples in pairs.items():
        ratio = statistics.mean_ratio(samples)
        changes.append(Change(name, "all", contender, ours, ratio, _verdict(ratio, threshold, clear_by=0)))
    return Comparison(differences, changes)


def _verdict(ratio: Estimate, threshold: float, clear_by: float) -> str:
    if ratio.value > 1 + threshold:
        return "slower" if ratio.low > 1 + clear_by else "unsure"
    if ratio.value < 1 / (1 + threshold):
        return "faster" if ratio.high < 1 / (1 + clear_by) else "unsure"
    return "same"
