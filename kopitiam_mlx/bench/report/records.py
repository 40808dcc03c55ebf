"""A report as plain data, and its JSON form. docs/reports.md describes the format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ...errors import ReportError

FORMAT = "kopitiam-mlx-report"
VERSION = 4  # Earlier versions lack only fields that have defaults.
MAX_REPORT_BYTES = 64 << 20
MAX_SAMPLES = 1000
UNCHECKED = "because the reference ran out of time."  # the end of a note that belongs in the summary too
LEFT_OUT = "Tasks were left out"  # A note that starts so belongs in the summary too.
NOT_INSTALLED = "needs the 'llama-cpp' extra"  # An earlier version's reason holds these words too.

ResultStatus = Literal["ok", "wrong", "failed", "skipped"]
WorkloadKind = Literal["block", "model", "serving"]
# Every time, size and rate lies within these bounds, so no figure derived from them overflows.
NonNegative = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
Amount = Annotated[float, msgspec.Meta(ge=0, lt=1e20)]
Sample = Annotated[float, msgspec.Meta(ge=1e-12, lt=1e20)]
Samples = Annotated[list[Sample], msgspec.Meta(max_length=MAX_SAMPLES)]


@dataclass
class Entrant:
    """A contender, as it was loaded for one workload."""

    name: str
    ours: bool
    description: str
    unavailable: str | None = None
    weight_bytes: NonNegative | None = None  # what one call has to read
    copies: NonNegative | None = None  # how many copies of the weights its calls rotate through
    load_seconds: Amount | None = None
    peak_load_bytes: NonNegative | None = None
    bandwidth_limit: str | None = None  # keys of a row's `limits`
    arithmetic_limit: str | None = None
    external: bool = False  # whether it is a server that was named with --peer
    other_model: bool = False  # whether such a server's greedy reply was unlike this model's
    caveats: list[str] = field(default_factory=list)  # what it did that bears on its figures

    @property
    def is_not_installed(self) -> bool:
        return NOT_INSTALLED in (self.unavailable or "")


@dataclass
class TurnWait:
    """One request of an agent's session, and the seconds until its first token in each sample."""

    name: str
    prompt_tokens: Positive
    samples: Samples = field(default_factory=list)


@dataclass
class Result:
    """How one contender did in one row. A sample is the seconds of a call."""

    contender: str
    status: ResultStatus
    note: str | None = None
    error: Amount | None = None  # None if it wasn't checked, or wasn't finite
    error_limit: Amount | None = None
    samples: Samples = field(default_factory=list)
    queued_samples: Samples = field(default_factory=list)
    drafted: NonNegative | None = None  # tokens, summed over all its calls
    accepted: NonNegative | None = None
    # These are a server's, as its client saw them.
    first_token_samples: Samples = field(default_factory=list)  # seconds until a reply's first token
    decoding_samples: Samples = field(default_factory=list)  # seconds for each later token of a reply
    turns: list[TurnWait] = field(default_factory=list)
    prefilled_again: NonNegative | None = None  # tokens in a session, at the median; None if the server doesn't say


@dataclass
class Row:
    """One piece of work, such as a block at one length, and every contender's result on it."""

    phase: Literal["block", "prompt", "generation"]
    length: NonNegative  # the sequence length; for generation, the tokens already in the cache
    tokens: Positive  # that one timed call handles
    results: list[Result]
    limits: dict[str, Samples] = field(default_factory=dict)  # each probe's bytes or operations a second
    depth: NonNegative = 0  # tokens in the cache before a prompt
    parallel: Positive = 1  # sequences at once
    task: str | None = None  # with --serving
    drafts: Literal["none", "ours", "both"] = "none"  # who speculates
    busy: bool = False  # whether other processes disturbed it


@dataclass
class Interval:
    """A value and its 95% confidence interval."""

    value: Amount
    low: Amount
    high: Amount


@dataclass
class Quality:
    """How well a model predicts a text, and how closely it follows a baseline model."""

    tokens: Positive  # that were scored
    baseline: str
    perplexity: Interval
    divergence: Interval | None = None  # KL divergence; None for the baseline itself
    agreement: Interval | None = None  # how often both models find the same token likeliest
    perplexity_ratio: Interval | None = None  # over the baseline's, on the same tokens


@dataclass
class CacheCost:
    """One type of KV cache in one contender. Its baseline is the same contender with the `f16` cache."""

    contender: str
    cache_type: str
    bytes_per_token: NonNegative | None = None  # None for a peer
    quality: Quality | None = None
    unavailable: str | None = None


@dataclass
class MemoryNeed:
    """The memory that a model needs for one sequence of this length, and how much the machine had for it."""

    context: Positive
    nbytes: Positive
    usable_bytes: NonNegative

    @property
    def fits(self) -> bool:
        return self.nbytes <= self.usable_bytes


@dataclass
class Workload:
    """Everything that was measured on one file."""

    kind: WorkloadKind
    name: str
    synthetic: bool
    hidden: Positive
    ffn: Positive
    types: list[str]
    activation: str
    dtype: str
    entrants: list[Entrant]
    rows: list[Row]
    file_bytes: Positive | None = None
    parameters: Positive | None = None
    peak_bytes: Positive | None = None
    quality: Quality | None = None
    cache_costs: list[CacheCost] = field(default_factory=list)
    memory_need: MemoryNeed | None = None

    def first_of_ours(self) -> Entrant | None:
        """The first of our backends that could run."""
        return next((entrant for entrant in self.entrants if entrant.ours and not entrant.unavailable), None)


@dataclass
class Report:
    """One run of the harness. It holds raw samples, from which every figure is derived when it is rendered."""

    created: str
    command: str
    machine: dict[str, str]
    versions: dict[str, str]
    settings: dict[str, str]
    notes: list[str]
    workloads: list[Workload]
    partial: bool


def to_json(report: Report) -> str:
    """The text of a report.json."""
    return json.dumps({"format": FORMAT, "version": VERSION, **msgspec.to_builtins(report)}, allow_nan=False) + "\n"


def read_report(given: str) -> Report:
    """Read and validate a saved report. `given` is a report.json, or the folder that holds one."""
    path = Path(given) / "report.json" if Path(given).is_dir() else Path(given)
    data = _read_json(path)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ReportError(f"{path}: not a kopitiam-mlx report")
    if data.get("version") not in range(1, VERSION + 1):
        found = repr(data.get("version"))[:40]
        raise ReportError(f"{path}: the format's version is {found}, and this release reads 1 to {VERSION}")
    try:
        report = msgspec.convert(data, Report)
        for workload in report.workloads:
            _check_workload(workload)
    except (ValueError, msgspec.ValidationError) as error:
        raise ReportError(f"{path}: the report is damaged: {error}") from None
    return report


def _read_json(path: Path) -> object:
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_REPORT_BYTES + 1)
        if len(content) > MAX_REPORT_BYTES:
            raise ReportError(f"{path}: too large to be a report, at over {MAX_REPORT_BYTES >> 20} MiB")
        return json.loads(content)
    except OSError as error:
        raise ReportError(f"{path}: can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path}: not valid JSON, so it is damaged or not a report.json: {error}") from error


def _check_workload(workload: Workload) -> None:
    """Check what rendering relies on, and the fields' types can't express."""
    names = {entrant.name for entrant in workload.entrants}
    for row in workload.rows:
        timed_samples = [result.samples for result in row.results if result.status == "ok"]
        if not all(timed_samples) or not all(row.limits.values()):
            raise ValueError(f"at length {row.length}, samples are missing")
        if row.phase != "generation" and not row.length:
            raise ValueError("a length is zero")
        if unknown := {result.contender for result in row.results} - names:
            raise ValueError(f"{min(unknown)} has a result but isn't among the entrants")
