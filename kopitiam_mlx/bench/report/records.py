"""A report as plain data, and its JSON form. docs/reports.md describes the format."""

import dataclasses
import json
import math
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...errors import ReportError

FORMAT = "kopitiam-mlx-report"
VERSION = 1
MAX_REPORT_BYTES = 64 << 20
MAX_SAMPLES = 1000
MAGNITUDES = (1e-12, 1e20)  # Every time, size and rate lies between these, so no figure derived from them overflows.

Status = Literal["ok", "wrong", "failed", "skipped"]


@dataclass
class Entrant:
    """A contender, as it was loaded for one workload."""

    name: str
    ours: bool
    description: str
    unavailable: str | None = None
    weight_bytes: int | None = None  # what one call has to read
    copies: int | None = None  # of the weights, that calls rotate through
    load_seconds: float | None = None
    peak_load_bytes: int | None = None
    bandwidth_limit: str | None = None  # keys of a row's `limits`
    arithmetic_limit: str | None = None


@dataclass
class Result:
    contender: str
    status: Status
    note: str | None = None
    error: float | None = None  # None if it wasn't checked, or wasn't finite
    error_limit: float | None = None
    samples: list[float] = field(default_factory=list)
    queued_samples: list[float] = field(default_factory=list)


@dataclass
class Row:
    phase: Literal["block", "prompt", "generation"]
    length: int  # the sequence length; for generation, the tokens already in the cache
    tokens: int  # that one timed call handles
    results: list[Result]
    limits: dict[str, list[float]] = field(default_factory=dict)  # bytes or operations a second


@dataclass
class Workload:
    kind: Literal["block", "model"]
    name: str
    synthetic: bool
    hidden: int
    ffn: int
    types: list[str]
    activation: str
    dtype: str
    entrants: list[Entrant] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)


@dataclass
class Report:
    created: str
    command: str
    machine: dict[str, str]
    versions: dict[str, str]
    settings: dict[str, str]
    notes: list[str] = field(default_factory=list)
    workloads: list[Workload] = field(default_factory=list)
    partial: bool = False


def to_json(report: Report) -> str:
    return json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(report)}, allow_nan=False) + "\n"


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
    if data.get("version") != VERSION:
        raise ReportError(f"{path}: the format's version is {data.get('version')!r}, and this release reads {VERSION}")
    try:
        report = _built(Report, data, "report")
        for workload in report.workloads:
            _check_workload(workload)
    except ValueError as error:
        raise ReportError(f"{path}: the report is damaged: {error}") from None
    return report


def _built(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _built(arguments[0], value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        if missing := [item.name for item in dataclasses.fields(kind) if item.name not in value]:
            raise ValueError(f"{where} has no {missing[0]}")
        return kind(*(_built(item.type, value[item.name], f"{where}.{item.name}") for item in dataclasses.fields(kind)))  # type: ignore[operator]
    if origin is list and isinstance(value, list):
        return [_built(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _built(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if kind in (int, float) and type(value) in (int, float) and 0 <= value < math.inf:
        if value < MAGNITUDES[1] and (kind is float or value == int(value)):
            return kind(value)
    elif (origin is Literal and value in arguments) or (kind in (str, bool) and type(value) is kind):
        return value
    raise ValueError(f"{where} can't be {str(value)[:40]!r}")


def _check_workload(workload: Workload) -> None:
    names = {entrant.name for entrant in workload.entrants}
    for row in workload.rows:
        series = [*row.limits.values(), *(result.samples for result in row.results if result.status == "ok")]
        series += [samples for result in row.results for samples in (result.samples, result.queued_samples) if samples]
        if any(not 0 < len(samples) <= MAX_SAMPLES or min(samples) < MAGNITUDES[0] for samples in series):
            raise ValueError(f"at length {row.length}, samples are missing, too many or not positive")
        if not (row.length and row.tokens and workload.hidden and workload.ffn):
            raise ValueError("a size is zero")
        if strangers := {result.contender for result in row.results} - names:
            raise ValueError(f"{min(strangers)} has a result but isn't among the entrants")
