"""What a user asks the harness for, and what the plans for blocks and for whole models have in common."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import UnsupportedError
from ...files.blocks import Expert
from ...files.naming import Whereabouts
from ...runner.cache_types import CacheType
from ...support.progress import Reporter
from ...support.text import byte_size
from ..contenders.client import ServerAddress
from ..report.records import Report, WorkloadKind
from ..workloads.synthetic import TensorSource, write_gguf

Measurement = Callable[[Report, Reporter], None]  # It adds one workload to the report.


@dataclass(frozen=True)
class BenchRequest:
    """The options of one run of the harness."""

    kind: WorkloadKind
    lengths: Sequence[int]
    models: Sequence[Whereabouts]
    shapes: Sequence[str | tuple[int, int]]  # of synthetic files, if there is no model: presets, or (hidden, ffn)
    quants: Sequence[str]  # of synthetic files
    dtype: str | None
    contenders: Sequence[str] | None
    precision: float  # as a fraction
    budget: float  # seconds for each row

    # For a block.
    layer: int
    expert: Expert
    activation: str | None
    rotate: bool

    # For a whole model.
    generated: int
    depths: Sequence[int]
    parallel: Sequence[int]
    quality: bool
    baseline: Whereabouts | None
    context: int  # that a file must have room for, in the advice
    text: Path | None
    cache_types: Sequence[CacheType]  # to compare, with `f16` first; empty if they aren't compared

    # For serving.
    tasks: Sequence[str]
    text_set: str
    peers: Mapping[str, ServerAddress]  # running servers, by name
    time_limit: float | None  # seconds for each model


def public_name(model: str) -> str:
    """A model's name without the folders above it, which may identify a person."""
    return model if model.startswith("hf:") else Path(model).name


def public_names(models: Sequence[Whereabouts]) -> list[str]:
    """The models' public names, with a number after those that would otherwise be the same."""
    names = [public_name(model.name) for model in models]
    numbered = []
    for index, name in enumerate(names):
        number = names[:index].count(name) + 1
        numbered.append(f"{name} ({number})" if names.count(name) > 1 else name)
    return numbered


def require_temporary_disk(nbytes: int, what: str) -> None:
    """Refuse a run whose temporary files wouldn't fit on disk."""
    if nbytes > shutil.disk_usage(tempfile.gettempdir()).free:
        raise UnsupportedError(f"{what} needs {byte_size(nbytes)} of disk; set TMPDIR to a folder with room")


def on_synthetic_file(
    architecture: str,
    tensors: Mapping[str, TensorSource],
    metadata: Mapping[str, Any],
    measure_file: Callable[[Path, Report, Reporter], None],
) -> Measurement:
    """A measurement that writes a temporary GGUF file, measures it, and deletes it."""
    require_temporary_disk(sum(tensor.nbytes for tensor in tensors.values()), "the synthetic file")

    def run(report: Report, progress: Reporter) -> None:
        progress("writing a synthetic GGUF file", 0)
        with tempfile.TemporaryDirectory(prefix="kopitiam-") as folder:
            path = write_gguf(Path(folder) / "synthetic.gguf", architecture, tensors, metadata)
            measure_file(path, report, progress)

    return run


def progress_between(progress: Reporter, start: float, end: float) -> Reporter:
    """A reporter for the stage that takes `progress` from one fraction to another."""
    return lambda doing, done: progress(doing, start + done * (end - start))


def progress_of_part(progress: Reporter, index: int, parts: int) -> Reporter:
    """A reporter for one of several equal parts of what `progress` reports on."""
    return progress_between(progress, index / parts, (index + 1) / parts)
