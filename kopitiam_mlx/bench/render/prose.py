"""The words that the terminal and Markdown share."""

from collections import defaultdict

from ...support.text import counted
from ..report import figures, files, statistics
from ..report.figures import Line, row_label
from ..report.files import File
from ..report.records import LEFT_OUT, UNCHECKED, Report, Workload
from . import servers
from .tables import NAME_SEPARATORS, number, ratio_text, shared_name

LIST_ITEM = "  "  # A line of the summary that starts with this is an item of a list.
MOST_LISTED_LENGTHS = 4  # The summary groups any more lengths of a block into bands.
MOST_NAMED_FILES = 3
_BANDS = {"1 token": range(1, 2), "2 to 16 tokens": range(2, 17), "over 16 tokens": range(17, 2**62)}
_LIMIT_FORMATS = {
    "bandwidth": "memory {} GB/s",
    "int8": "int8 {} GOP/s",
    "float32": "float32 {} GFLOP/s",
    "float16": "float16 {} GFLOP/s",
}
_SUBTITLE_OPENINGS = {"block": "One block", "model": "Whole model, blocks of", "serving": "Served, blocks of"}
_WHAT_WAS_TIMED = {"block": "one feed-forward block of", "model": "the whole of", "serving": "the server with"}
NO_LLAMA_CPP = "To compare with llama.cpp, run pip install '.[llama-cpp]' in the checkout (make bench EXTRA=llama-cpp)."
BUSY = "The machine was busy with other work, which slows some contenders far more than others, so no speed-up is given"


def machine(report: Report) -> str:
    """The machine that a report was measured on, in one phrase."""
    known = report.machine
    parts = [
        known.get("gpu"),
        known.get("cpu"),
        known.get("instructions"),
        f"{report.settings.get('threads')} of {known.get('cores')} cores",
        known.get("memory"),
        known.get("system"),
    ]
    return ", ".join(dict.fromkeys(filter(None, parts)))  # On a Mac, the GPU and the CPU have the same name.


def software(report: Report) -> list[str]:
    """Sentences on the versions and on llama.cpp's build, and then the report's notes."""
    versions = ", ".join(f"{name} {version}" for name, version in sorted(report.versions.items()))
    sentences = [f"Software: {versions}."]
    if build := report.settings.get("llama.cpp build"):
        sentences.append(f"llama.cpp was built as {build}.")
    return sentences + report.notes


def title(workload: Workload) -> str:
    """A workload's name, which says so if its weights are random."""
    return f"{workload.name} (synthetic file, random weights)" if workload.synthetic else workload.name


def files_title(workloads: list[Workload]) -> str:
    """Several files by the name of their model, or by their own names if those have nothing in common."""
    if model := shared_name(workloads).strip(NAME_SEPARATORS):
        named = f"{counted(len(workloads), 'file')} of {model}"
    else:
        named = ", ".join(workload.name for workload in workloads[:MOST_NAMED_FILES])
        if len(workloads) > MOST_NAMED_FILES:
            named += f" and {len(workloads) - MOST_NAMED_FILES} more"
    return f"{named} (random weights)" if workloads[0].synthetic else named


def subtitle(workload: Workload) -> str:
    """The shape and types of a workload's block."""
    shape = f"{workload.hidden} -> {workload.ffn} -> {workload.hidden}"
    types = "/".join(workload.types)
    return f"{_SUBTITLE_OPENINGS[workload.kind]} {shape}, {types}, {workload.activation}, {workload.dtype}"


# The summary, which opens a saved report and ends one on a terminal.


def summary(report: Report, lines: list[Line]) -> list[str]:
    """What ran, how fast, against what, and whether it was right. `lines` are those of all the workloads."""
    sentences = []
    if report.partial:
        sentences.append("PARTIAL: the run was interrupted, and these are the rows that it finished.")
    sentences.append(_what_ran(report))
    sentences += _our_speeds(lines, has_several_files=len(report.workloads) > 1)
    if any(line.row.busy for line in lines):
        sentences.append(f"{BUSY}." if all(line.row.busy for line in lines) else f"{BUSY} for some rows.")
    if correctness := _correctness(report, lines):
        sentences.append(correctness)
    sentences += servers.warnings(report, lines)
    sentences += [note for note in report.notes if note.endswith(UNCHECKED) or note.startswith(LEFT_OUT)]
    if lacks_llama_cpp(report):
        sentences.append(NO_LLAMA_CPP)
    return sentences


def _what_ran(report: Report) -> str:
    workloads = report.workloads
    if not workloads:
        return f"Timed nothing, on {machine(report)}."
    named = title(workloads[0]) if len(workloads) == 1 else files_title(workloads)
    return f"Timed {_WHAT_WAS_TIMED[workloads[0].kind]} {named}, on {machine(report)}."


def _our_speeds(lines: list[Line], has_several_files: bool) -> list[str]:
    """A heading and a list, for the first of our backends that was timed."""
    backend = next((line.entrant.name for line in lines if line.entrant.ours and line.time), None)
    ours = [line for line in lines if line.entrant.name == backend and line.time]
    has_peer = any(line.baseline for line in ours)
    if not ours or (has_several_files and not has_peer):
        return []
    heading = f"Our {backend} backend"
    if has_peer:
        heading += ", against the fastest other program (95% interval)"
    if has_several_files:
        heading += ", in geometric mean over the files"
    items = [f"{LIST_ITEM}{name}: {_speed_of(group)}" for name, group in _grouped_by_work(ours).items()]
    return [f"{heading}:", *items]


def _grouped_by_work(lines: list[Line]) -> dict[str, list[Line]]:
    is_banded = len({line.row.length for line in lines}) > MOST_LISTED_LENGTHS
    groups = defaultdict(list)
    for line in lines:
        if line.row.phase != "block":
            name = row_label(line.row)
        elif is_banded:
            name = next(band for band, lengths in _BANDS.items() if line.row.length in lengths)
        else:
            name = counted(line.row.length, "token")
        groups[name].append(line)
    return groups


def _speed_of(group: list[Line]) -> str:
    """The rate of a group that is a single line, and the mean speed-up of any group, where each can be given."""
    parts = []
    if len(group) == 1:
        parts.append(_rate_or_time(group[0]))
    compared = [line for line in group if line.baseline]
    if compared and not any(line.row.busy for line in compared):
        parts.append(_mean_speedup(compared))
    if parts:
        return ", ".join(parts)
    return "no speed-up is given" if compared else "no peer ran"


def _rate_or_time(line: Line) -> str:
    if line.time and line.result.turns:
        return f"{number(line.time.value)} s"
    return f"{number(line.tokens_per_second)} tokens/s"


def _mean_speedup(lines: list[Line]) -> str:
    peers = " or ".join(sorted({str(line.baseline).partition(":")[0] for line in lines}))
    pairs = []
    for line in lines:
        peer = next(result for result in line.row.results if result.contender == line.baseline)
        pairs.append((peer.samples, line.result.samples))
    ratio = statistics.mean_ratio(pairs)
    if ratio.spread > statistics.UNSETTLED:
        return f"unsettled against {peers}: try a longer --budget"
    return f"{ratio_text(ratio.value)}x {peers} ({ratio_text(ratio.low)} to {ratio_text(ratio.high)})"


def _was_checked(lines: list[Line]) -> bool:
    return any(line.result.error is not None for line in lines)


def _correctness(report: Report, lines: list[Line]) -> str | None:
    if faults := figures.faults(report):
        return f"These were wrong or failed, so their speed doesn't count: {', '.join(faults)}."
    if not _was_checked(lines):
        return None
    if report.workloads[0].kind == "serving":
        return "Speculation changed no token."
    return "Every check against the float64 reference passed."


def lacks_llama_cpp(report: Report) -> bool:
    """Whether llama.cpp would have run if it were installed."""
    return any(entrant.is_not_installed for workload in report.workloads for entrant in workload.entrants)


# What follows the tables.


def about_choices(found: list[File]) -> list[str]:
    """The paragraphs that follow the table of files."""
    paragraphs = []
    if extremes := files.unsteady_bandwidth(found):
        least, most = extremes
        paragraphs.append(
            f"This machine's memory ran at {least / 1e9:.0f} GB/s for one file and {most / 1e9:.0f} for another, "
            "so their speeds of generation may differ by more than their intervals say. Run it again."
        )
    if qualities := [file.workload.quality for file in found if file.workload.quality]:
        paragraph = f"Quality is from {qualities[0].tokens:,} scored tokens. Lower perplexity (perpl.) is better."
        if any(quality.perplexity_ratio for quality in qualities):
            paragraph += " With an x, it is the ratio to the baseline's on the same tokens."
        if any(quality.divergence for quality in qualities):
            paragraph += (
                f" KL is the divergence from {qualities[0].baseline}, and lower is better; same top is how often both "
                "find the same token likeliest."
            )
        paragraphs.append(paragraph)
    paragraphs.append("Bits are for each weight, memory is a whole process's, and ± is a 95% interval.")
    return paragraphs


ABOUT_CACHE_COSTS = (
    "KL is the divergence from the same contender with its f16 cache, and lower is better; same top is how often both "
    "find the same token likeliest."
)


def remarks(workload: Workload, lines: list[Line]) -> list[str]:
    """The sentences that follow a workload's tables: the machine's limits, and anything odd in the timings."""
    sentences = servers.caveats(workload)
    if few := [
        row_label(line.row) for line in lines if line.time and len(line.result.samples) < statistics.LEAST_SAMPLES
    ]:
        sentences.append(
            f"The time limit left under {statistics.LEAST_SAMPLES} samples, whose intervals hold less than 95%, "
            f"for {'; '.join(dict.fromkeys(few))}."
        )
    if limits := _measured_limits(workload):
        sentences.append(f"Measured limits: {', '.join(limits)}.")
    for jump in figures.time_jumps(lines):
        sentences.append(
            f"Step: {jump.contender} takes {jump.time_ratio:.1f}x as long at {jump.longer} as at {jump.shorter}."
        )
    if drifted := [_where(line) for line in lines if line.drift]:
        sentences.append(f"Speed drifted during the run for {'; '.join(drifted)}.")
    if impossible := [_where(line) for line in lines if round(line.fraction_of_limit or 0, 2) > 1]:
        sentences.append(
            f"Fault in the method: over 100% of the limit for {', '.join(impossible)}. "
            "The weights stayed in cache, or the limit's probe ran slow."
        )
    return sentences


def _where(line: Line) -> str:
    return f"{line.entrant.name} at {row_label(line.row)}"


def _measured_limits(workload: Workload) -> list[str]:
    """Each probe's range over the rows, such as "CPU memory 40-44 GB/s"."""
    rates_by_probe = defaultdict(list)
    for row in workload.rows:
        for name in row.limits:
            rates_by_probe[name].append((figures.limit(row, name) or 0) / 1e9)
    limits = []
    for name, rates in rates_by_probe.items():
        device, _, kind = name.partition("_")
        least = f"{min(rates):.0f}"
        most = f"{max(rates):.0f}"
        span = least if least == most else f"{least}-{most}"
        limits.append(f"{device.upper()} {_LIMIT_FORMATS.get(kind, '{}').format(span)}")
    return limits


def legend(report: Report, lines: list[Line]) -> str:
    """What the columns mean, for those that the report shows. `lines` are those of all the workloads."""
    sentences = []
    if any(workload.kind == "block" for workload in report.workloads):
        sentences.append("tok/s is for one block, not for a model.")
    sentences.append("Times are medians, and ± is a 95% interval.")
    if any(line.baseline for line in lines):
        sentences.append("Speed-up is over the fastest correct peer.")
    if any(line.bound_by for line in lines):
        sentences.append("Of limit is the share of what memory or compute allows, whichever binds.")
    if any(line.queued for line in lines):
        sentences.append("Queued is the time a call when several are evaluated together.")
    if any(line.result.drafted for line in lines):
        sentences.append("Accepted is the share of drafted tokens that were right.")
    if _was_checked(lines):
        sentences.append("Check says that the program computed what it should, and nothing of a file's quality.")
    return " ".join(sentences)
