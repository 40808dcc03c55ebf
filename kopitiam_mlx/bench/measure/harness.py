"""From a request to a report."""

import contextlib
import datetime
import functools
import gc
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx
import numpy as np
import threadpoolctl

from ...backends.base import FLOAT_DTYPES, dtype_name
from ...backends.metal import choice
from ...errors import UnsupportedError, require_extra
from ...files.blocks import Blocks, Expert
from ...files.model import open_model
from ...formats.matrix import BlockWeights, InMemory, QuantizedMatrix
from ...formats.types import FORMATS
from ...support import host
from ...support.progress import Reporter
from ...support.text import byte_size
from ...support.threads import thread_count
from .. import contenders
from ..contenders import ggml
from ..hardware import machine
from ..report.records import Report, Workload
from ..workloads import synthetic
from ..workloads.presets import PRESETS
from . import block_run, fitting
from .sampling import Sampler


@dataclass(frozen=True)
class Request:
    lengths: Sequence[int]
    models: Sequence[str] = ()
    layer: int = 0
    expert: Expert = None
    activation: str | None = None
    shapes: Sequence[str | tuple[int, int]] = ()  # presets by name, or (hidden, ffn); used when there is no model
    quants: Sequence[str] = ()
    kind: Literal["block", "model", "serving"] = "block"
    generated: int = 32
    depths: Sequence[int] = ()
    parallel: Sequence[int] = (1,)
    tasks: Sequence[str] = ()
    texts: str = "first"
    quality: bool = True
    baseline: str | None = None
    text: Path | None = None
    dtype: str | None = None
    contenders: Sequence[str] | None = None
    precision: float = 0.02
    budget: float = 3.0
    rotate: bool = True


Measurement = Callable[[Report, Reporter], None]


def public_name(model: str) -> str:
    """A model's name without the folders above it."""
    return model if model.startswith("hf:") else Path(model).name


def public_names(models: Sequence[str]) -> list[str]:
    """Files of the same name are numbered."""
    names = list(map(public_name, models))
    return [name + f" ({names[: at + 1].count(name)})" * (names.count(name) > 1) for at, name in enumerate(names)]


def measure(request: Request, command: str, progress: Reporter) -> Report:
    """Everything that can be refused is refused first. After Ctrl-C, the report holds the rows that were finished."""
    with contextlib.ExitStack() as stack:
        if request.kind == "block":
            return _measure(request, list(_block_measurements(request)), command, progress)
        require_extra("mlx_lm", "llm", "measuring a whole model")
        from .whole_models import model_measurements

        return _measure(request, model_measurements(request, stack), command, progress)


def _measure(request: Request, measurements: list[Measurement], command: str, progress: Reporter) -> Report:
    settings = {
        "threads": str(thread_count()),
        "precision": f"{request.precision:.1%}",
        "budget": f"{request.budget:g} s",
        "rotation": byte_size(machine.rotation_bytes()) if request.rotate and request.kind == "block" else "off",
    }
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    report = Report(created, command, machine.describe(), machine.versions(), settings, machine.notes(), [], False)
    choice.chooser.budget = math.inf  # Time the choices that a user ends up with, not the ones of a first run.
    try:
        with threadpoolctl.threadpool_limits(thread_count(), "blas"):
            for index, measurement in enumerate(measurements):
                measurement(report, lambda doing, done: progress(doing, (index + done) / len(measurements)))  # noqa: B023
                gc.collect()
                mx.clear_cache()
    except KeyboardInterrupt:
        report.partial = True
    entrants = (entrant for workload in report.workloads for entrant in workload.entrants)
    if any(entrant.name.startswith("llama.cpp") and not entrant.unavailable for entrant in entrants):
        report.settings |= {"llama.cpp build": ggml.build(), "llama.cpp threads": str(ggml.threads())}
    return report


def on_synthetic_file(
    architecture: str,
    tensors: Mapping[str, synthetic.Tensor],
    metadata: dict[str, Any],
    measurement: Callable[..., None],
) -> Measurement:
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size > shutil.disk_usage(tempfile.gettempdir()).free:
        raise UnsupportedError(f"the synthetic file needs {byte_size(size)} of disk; set TMPDIR to a folder with room")

    def run(report: Report, progress: Reporter) -> None:
        progress("writing a synthetic GGUF file", 0)
        with tempfile.TemporaryDirectory(prefix="kopitiam-") as folder:
            measurement(
                synthetic.write_gguf(Path(folder) / "synthetic.gguf", architecture, tensors, metadata), report, progress
            )

    return run


def new_workload(
    kind: Any, name: str, request: Request, block: tuple[int, int, str], types: list[str], dtype: mx.Dtype
) -> Workload:
    hidden, ffn, activation = block
    return Workload(kind, name, not request.models, hidden, ffn, types, activation, dtype_name(dtype), [], [])


def _block_measurements(request: Request) -> Iterator[Measurement]:
    names = contenders.select(request.contenders, list(contenders.CONTENDERS))
    dtype = FLOAT_DTYPES[request.dtype or ("float16" if host.current.gpu_is_default() else "float32")]

    def fitted(weights: BlockWeights) -> fitting.Fit:
        found = block_run.available(names, weights, dtype)
        usable = {name: entry for name, entry in found.items() if not isinstance(entry, str)}
        if not usable:
            raise UnsupportedError(
                "no contender can run: " + "; ".join(f"{name}: {why}" for name, why in found.items())
            )
        return fitting.fit_block(weights, usable, request.rotate, max(request.lengths))

    def read(path: str | Path) -> BlockWeights:
        return Blocks(open_model(path), request.activation).weights(request.layer, request.expert)

    def run(name: str, weights: BlockWeights, fit: fitting.Fit, report: Report, progress: Reporter) -> None:
        shape = weights.hidden, weights.ffn, weights.activation
        report.workloads.append(workload := new_workload("block", name, request, shape, weights.type_names, dtype))
        measuring = block_run.BlockRun(workload, weights, dtype, Sampler(request.precision, request.budget))
        report.notes += fit.notes(name)
        found = block_run.available(names, weights, dtype) | dict.fromkeys(fit.dropped, fitting.DROPPED)
        measuring.run(found, request.lengths, fit.rotation, progress)

    for model, name in zip(request.models, public_names(request.models), strict=True):
        weights, expert = read(model), "" if request.expert is None else f", expert {request.expert}"
        yield functools.partial(run, f"{name}, layer {request.layer}{expert}", weights, fitted(weights))
    unwritten = InMemory(np.empty(0, np.uint8))  # Shapes and types are enough to know what a run needs.
    for shape in () if request.models else request.shapes:
        hidden, ffn = (PRESETS[shape].hidden, PRESETS[shape].ffn) if isinstance(shape, str) else shape
        for quant in request.quants:
            tensors = synthetic.block_tensors(hidden, ffn, quant)
            gate, up, down = (QuantizedMatrix(n, FORMATS[t.type_name], t.shape, unwritten) for n, t in tensors.items())  # type: ignore[arg-type]
            fit = fitted(BlockWeights(gate, up, down))
            name = f"{shape if isinstance(shape, str) else f'{hidden}x{ffn}'} {quant}"
            yield on_synthetic_file(
                "llama", tensors, {}, lambda path, *rest, name=name, fit=fit: run(name, read(path), fit, *rest)
            )
