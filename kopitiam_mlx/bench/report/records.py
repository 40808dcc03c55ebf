"""A report as plain data, and its JSON form. docs/reports.md describes the format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from ...errors import ReportError

FORMAT = "kopitiam-mlx-report"
VERSION = 2  # Version 1 lacks only fields that have defaults.
MAX_REPORT_BYTES = 64 << 20
MAX_SAMPLES = 1000

Status = Literal["ok", "wrong", "failed", "skipped"]
# Every time, size and rate lies within these bounds, so no figure derived from them overflows.
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Size = Annotated[int, msgspec.Meta(gt=0, lt=2**62)]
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
    weight_bytes: Count | None = None  # what one call has to read
    copies: Count | None = None  # of the weights, that calls rotate through
    load_seconds: Amount | None = None
    peak_load_bytes: Count | None = None
    bandwidth_limit: str | None = None  # keys of a row's `limits`
    arithmetic_limit: str | None = None


@dataclass
class Result:
    contender: str
    status: Status
    note: str | None = None
    error: Amount | None = None  # None if it wasn't checked, or wasn't finite
    error_limit: Amount | None = None
    samples: Samples = field(default_factory=list)
    queued_samples: Samples = field(default_factory=list)
    drafted: Count | None = None  # tokens, in all its calls
    accepted: Count | None = None


@dataclass
class Row:
    phase: Literal["block", "prompt", "generation"]
    length: Count  # the sequence length; for generation, the tokens already in the cache
    tokens: Size  # that one timed call handles
    results: list[Result]
    limits: dict[str, Samples] = field(default_factory=dict)  # bytes or operations a second
    depth: Count = 0  # tokens in the cache before a prompt
    parallel: Size = 1  # sequences at once
    task: str | None = None  # of a server
    drafts: Literal["none", "ours", "both"] = "none"  # who speculates
    busy: bool = False  # whether other processes disturbed it


@dataclass
class Interval:
    value: Amount
    low: Amount
    high: Amount


@dataclass
class Quality:
    tokens: Size  # that were scored
    baseline: str
    perplexity: Interval
    divergence: Interval | None = None  # None for the baseline itself
    agreement: Interval | None = None


@dataclass
class Workload:
    kind: Literal["block", "model", "serving"]
    name: str
    synthetic: bool
    hidden: Size
    ffn: Size
    types: list[str]
    activation: str
    dtype: str
    entrants: list[Entrant]
    rows: list[Row]
    file_bytes: Size | None = None
    parameters: Size | None = None
    peak_bytes: Size | None = None
    quality: Quality | None = None


@dataclass
class Report:
    created: str
    command: str
    machine: dict[str, str]
    versions: dict[str, str]
    settings: dict[str, str]
    notes: list[str]
    workloads: list[Workload]
    partial: bool


def to_json(report: Report) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **msgspec.to_builtins(report)}, allow_nan=False) + "\n"


def read_report(given: str) -> Report:
    """`given` is a report.json, or the folder that holds one."""
    path = Path(given) / "report.json" if Path(given).is_dir() else Path(given)
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_REPORT_BYTES + 1)
        if len(content) > MAX_REPORT_BYTES:
            raise ReportError(f"{path}: too large to be a report, at over {MAX_REPORT_BYTES >> 20} MiB")
        data = json.loads(content)
    except OSError as error:
        raise ReportError(f"{path}: can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path}: not valid JSON, so it is damaged or not a report.json: {error}") from error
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


def _check_workload(workload: Workload) -> None:
    names = {entrant.name for entrant in workload.entrants}
    for row in workload.rows:
        if not all([*row.limits.values(), *(result.samples for result in row.results if result.status == "ok")]):
            raise ValueError(f"at length {row.length}, samples are missing")
        if row.phase != "generation" and not row.length:
            raise ValueError("a length is zero")
        if strangers := {result.contender for result in row.results} - names:
            raise ValueError(f"{min(strangers)} has a result but isn't among the entrants")
