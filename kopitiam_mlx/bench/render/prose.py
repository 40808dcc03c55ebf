"""The words that the terminal and Markdown share."""

from collections import defaultdict

from ...support.text import counted
from ..report import figures, files, statistics
from ..report.figures import Line, row_label
from ..report.files import File
from ..report.records import Report, Workload
from .tables import number, short_names, times

MOST_LISTED = 4  # lengths of a block; any more are summed up in bands
_BANDS = {"1 token": range(1, 2), "2 to 16 tokens": range(2, 17), "over 16 tokens": range(17, 2**62)}
_LIMIT_NAMES = {
    "bandwidth": "memory {} GB/s",
    "int8": "int8 {} GOP/s",
    "float32": "float32 {} GFLOP/s",
    "float16": "float16 {} GFLOP/s",
}
NO_LLAMA_CPP = "To compare with llama.cpp, run pip install '.[llama-cpp]' in the checkout (make bench EXTRA=llama-cpp)."
BUSY = "The machine was busy with other work, which slows some contenders far more than others, so no speed-up is given"


def machine(report: Report) -> str:
    known = report.machine
    parts = [known.get(key) for key in ("gpu", "cpu", "instructions")]
    parts += [
        f"{report.settings.get('threads')} of {known.get('cores')} cores",
        known.get("memory"),
        known.get("system"),
    ]
    return ", ".join(dict.fromkeys(filter(None, parts)))


def software(report: Report) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in sorted(report.versions.items()))
    build = report.settings.get("llama.cpp build")
    return [f"Software: {versions}.", *[f"llama.cpp was built as {build}."] * bool(build), *report.notes]


def title(workload: Workload) -> str:
    return workload.name + " (synthetic file, random weights)" * workload.synthetic


def subtitle(workload: Workload) -> str:
    shape = f"{workload.hidden} -> {workload.ffn} -> {workload.hidden}"
    what = {"block": "One block", "model": "Whole model, blocks of", "serving": "Served, blocks of"}[workload.kind]
    return f"{what} {shape}, {'/'.join(workload.types)}, {workload.activation}, {workload.dtype}"


def summary(report: Report, lines: list[list[Line]]) -> list[str]:
    """What ran, how fast, against what, and whether it was right. A line that starts with spaces is a list's item."""
    everything, workloads = [line for found in lines for line in found], report.workloads
    what = {"block": "one feed-forward block of", "model": "the whole of", "serving": "the server with"}
    named = title(workloads[0]) if len(workloads) == 1 else counted(len(workloads), "file")
    parts = ["PARTIAL: the run was interrupted, and these are the rows that it finished."] * report.partial
    parts.append(f"Timed {what[workloads[0].kind] if workloads else ''} {named}, on {machine(report)}.")
    lead = next((line.entrant.name for line in everything if line.entrant.ours and line.time), None)
    ours = [line for line in everything if line.entrant.name == lead and line.time]
    if ours and (len(workloads) == 1 or any(line.baseline for line in ours)):
        against = ", against the fastest other program (95% interval)" * any(line.baseline for line in ours)
        means = ", in geometric mean over the files" * (len(workloads) > 1)
        parts.append(f"Our {lead} backend{against}{means}:")
        groups = _groups(ours)
        parts += [f"  {name}: {_verdict(group)}" for name, group in groups.items()]
    if any(line.row.busy for line in everything):
        parts.append(f"{BUSY}{'' if all(line.row.busy for line in everything) else ' for some rows'}.")
    if faults := figures.faults(report):
        parts.append(f"These were wrong or failed, so their speed doesn't count: {', '.join(faults)}.")
    elif any(line.result.error is not None for line in everything):
        is_served = workloads[0].kind == "serving"
        parts.append(
            "Speculation changed no token." if is_served else "Every check against the float64 reference passed."
        )
    entrants = (entrant for workload in workloads for entrant in workload.entrants)
    is_missing = any(e.name == "llama.cpp" and "extra" in (e.unavailable or "") for e in entrants)
    return parts + [NO_LLAMA_CPP] * is_missing


def _groups(lines: list[Line]) -> dict[str, list[Line]]:
    groups, is_banded = defaultdict(list), len({line.row.length for line in lines}) > MOST_LISTED
    for line in lines:
        name = row_label(line.row)
        if line.row.phase == "block":
            band = next(band for band, lengths in _BANDS.items() if line.row.length in lengths)
            name = band if is_banded else counted(line.row.length, "token")
        groups[name].append(line)
    return groups


def _verdict(group: list[Line]) -> str:
    rate = [f"{number(group[0].tokens_per_second)} tokens/s"] * (len(group) == 1)
    compared = [line for line in group if line.baseline]
    peers = " or ".join(sorted({str(line.baseline).partition(":")[0] for line in compared}))
    if not compared or any(line.row.busy for line in compared):
        return ", ".join(rate) or ("no speed-up is given" if compared else "no peer ran")
    pairs = [
        (next(r.samples for r in line.row.results if r.contender == line.baseline), line.result.samples)
        for line in compared
    ]
    if (ratio := statistics.mean_ratio(pairs)).spread > statistics.UNSETTLED:
        return ", ".join([*rate, f"unsettled against {peers}: try a longer --budget"])
    return ", ".join([*rate, f"{times(ratio.value)} {peers} ({times(ratio.low)[:-1]} to {times(ratio.high)[:-1]})"])


def about_choices(found: list[File]) -> list[str]:
    parts, names = [], dict(zip(map(id, found), short_names([file.workload for file in found]), strict=True))
    if len(found) > 1 and (best := files.unbeaten(found)):
        listed = ", ".join(names[id(file)] for file in best)
        parts.append(f"No other file beats these in size, speed of generation and quality at once: {listed}.")
    if ends := files.unsteady_bandwidth(found):
        parts.append(
            f"This machine's memory ran at {ends[0] / 1e9:.0f} GB/s for one file and {ends[1] / 1e9:.0f} for another, "
            "so their speeds of generation may differ by more than their intervals say. Run it again."
        )
    if quality := next((file.workload.quality for file in found if file.workload.quality), None):
        words = f"Quality is from {quality.tokens:,} scored tokens. Lower perplexity (perpl.) is better."
        if any(file.workload.quality and file.workload.quality.divergence for file in found):
            words += (
                f" KL is the divergence from {quality.baseline}, and lower is better; same top is how often both "
                "find the same token likeliest."
            )
        parts.append(words)
    return [*parts, "Bits are for each weight, memory is a whole process's, and ± is a 95% interval."]


def remarks(workload: Workload, lines: list[Line]) -> list[str]:
    found, rates = [], defaultdict(list)
    for row in workload.rows:
        for name in row.limits:
            rates[name].append((figures.limit(row, name) or 0) / 1e9)
    limits = []
    for name, values in rates.items():
        device, _, kind = name.partition("_")
        span = "-".join(dict.fromkeys(f"{value:.0f}" for value in (min(values), max(values))))
        limits.append(f"{device.upper()} {_LIMIT_NAMES.get(kind, '{}').format(span)}")
    if limits:
        found.append(f"Measured limits: {', '.join(limits)}.")
    for short, long in figures.steps(lines):
        assert short.time and long.time
        jump = long.time.value / short.time.value
        found.append(
            f"Step: {long.entrant.name} takes {jump:.1f}x as long at {long.row.length} as at {short.row.length}."
        )
    if drifted := [f"{line.entrant.name} at {row_label(line.row)}" for line in lines if line.drift]:
        found.append(f"Speed drifted during the run for {'; '.join(drifted)}.")
    if over := [f"{line.entrant.name} at {row_label(line.row)}" for line in lines if round(line.share or 0, 2) > 1]:
        found.append(
            f"Fault in the method: over 100% of the limit for {', '.join(over)}. "
            "The weights stayed in cache, or the limit's probe ran slow."
        )
    return found


def legend(report: Report, lines: list[Line]) -> str:
    kinds = {workload.kind for workload in report.workloads}
    meanings = {
        "tok/s is for one block, not for a model.": "block" in kinds,
        "Times are medians, and ± is a 95% interval.": True,
        "Speed-up is over the fastest correct peer.": any(line.baseline for line in lines),
        "Of limit is the share of what memory or compute allows, whichever binds.": any(n.bound_by for n in lines),
        "Queued is the time a call when several are evaluated together.": any(line.queued for line in lines),
        "Accepted is the share of drafted tokens that were right.": any(line.result.drafted for line in lines),
        "Check says that the program computed what it should, and nothing of a file's quality.": any(
            line.result.error is not None for line in lines
        ),
    }
    return " ".join(words for words, applies in meanings.items() if applies)
