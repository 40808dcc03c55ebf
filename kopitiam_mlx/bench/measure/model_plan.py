"""Planning the measurement of whole models and of serving, one file at a time."""

import contextlib
import functools
import gc
import itertools
from collections.abc import Sequence
from pathlib import Path

from ...backends import get_backend
from ...backends.base import dtype_name
from ...errors import InputError, KopitiamError, UnsupportedError
from ...files.model import ModelFile, open_model
from ...models.describing.description import Description, describe
from ...models.running.footprint import Footprint
from ...support import capacity, host
from ...support.progress import Reporter
from .. import contenders
from ..contenders import ggml
from ..contenders.llama_peer import LLAMA_SETUPS
from ..contenders.model_base import TimedWork
from ..contenders.models import MODEL_CONTENDERS, OUR_BACKENDS, family_of, with_cache_types
from ..hardware import limits, machine
from ..report.records import MemoryNeed, Report, Workload
from ..workloads import tasks
from ..workloads.presets import PRESETS
from ..workloads.whole_models import model_contents
from . import footprint, quality, serving_run
from .cache_costs import measure_cache_costs
from .fitting import Fit, contenders_to_drop
from .model_run import ModelRun, RowSizes, work_of
from .planning import BenchRequest, Measurement, on_synthetic_file, progress_between, public_name, public_names
from .sampling import Timer

# How far a file's progress has gone when each stage ends. Scoring its quality is the last.
_LOADED = 0.3
_TIMED = 0.75
_MEMORY_MEASURED = 0.85


class ModelPlan:
    """Turns a request for whole models, or for serving, into one measurement for each file."""

    def __init__(self, request: BenchRequest) -> None:
        self._request = request
        self._names = _contender_names(request)
        self._sizes = RowSizes(request.lengths, request.generated, request.depths, request.parallel)
        self._files = [open_model(model.path) for model in request.models]
        self._timer = Timer(request.precision, request.budget)  # Its bound on retakes is for all the files.
        self._memory_needs: dict[Path, MemoryNeed] = {}
        self._scorer: quality.QualityScorer | None = None
        self._generation_probes: list[str] = []
        if len(self._files) > 1:
            # Files can't take turns, since only one is loaded. A probe shows whether the machine changed between them.
            self._generation_probes.append(limits.GPU_BANDWIDTH if host.current.metal else limits.CPU_BANDWIDTH)

    def measurements(self, cleanup: contextlib.ExitStack) -> list[Measurement]:
        """One for each model, or with no model, one for each preset and type. They must run before `cleanup` ends."""
        request = self._request
        if not self._files:
            presets_and_quants = itertools.product(map(str, request.shapes), request.quants)
            return [self._plan_synthetic(preset, quant) for preset, quant in presets_and_quants]
        descriptions = [describe(file, request.dtype) for file in self._files]
        context = min(request.context, *(description.context for description in descriptions))
        for description in descriptions:
            self._fit(description)  # This refuses a file that can't fit, before another is timed.
            self._memory_needs[_path_of(description.file)] = _memory_need(description, context)
        self._scorer = self._quality_scorer()
        if self._scorer:
            cleanup.enter_context(self._scorer.opened())
        named_files = zip(public_names(request.models), self._files, strict=True)
        return [functools.partial(self._measure, name, file) for name, file in named_files]

    def _plan_synthetic(self, preset: str, quant: str) -> Measurement:
        metadata, tensors = model_contents(PRESETS[preset], quant)
        weight_bytes = sum(tensor.nbytes for tensor in tensors.values())
        capacity.require_memory(weight_bytes, "this run", "choose a smaller --preset")

        def measure_file(path: Path, report: Report, progress: Reporter) -> None:
            self._measure(f"{preset} {quant}", open_model(path), report, progress)

        return on_synthetic_file(PRESETS[preset].architecture, tensors, metadata, measure_file)

    def _fit(self, description: Description) -> Fit:
        if self._request.kind == "serving":
            context = min(serving_run.LONGEST_SEQUENCE, description.context)
            return _fit_model(description, self._names, context, sequences=1)
        probe_bytes = machine.rotation_bytes() if self._generation_probes else 0
        return _fit_model(description, self._names, self._sizes.context, max(self._request.parallel), probe_bytes)

    def _quality_scorer(self) -> quality.QualityScorer | None:
        request = self._request
        backend = next((name for name in self._names if name in OUR_BACKENDS), None)
        if not (backend and request.quality and request.kind == "model"):
            return None
        baseline, name = self._baseline()
        try:
            windows = quality.windows_of(quality.read_text(request.text), [baseline, *self._files])
        except KopitiamError:
            if len(self._files) > 1 or request.text or request.baseline or request.cache_types:
                raise
            return None  # Nobody asked for quality, and the file's speed can still be measured.
        matrices = describe(baseline, request.dtype).matrices
        capacity.require_memory(sum(map(get_backend(backend).held_bytes, matrices)), name, "choose another --baseline")
        return quality.QualityScorer(baseline, name, windows, backend, request.dtype)

    def _baseline(self) -> tuple[ModelFile, str]:
        """The file that quality is measured against, and its public name."""
        request = self._request
        named_files = list(zip(self._files, public_names(request.models), strict=True))
        if request.baseline is None:
            return max(named_files, key=lambda named_file: _bytes_per_parameter(named_file[0]))
        for model, named_file in zip(request.models, named_files, strict=True):
            if Path(model.path).resolve() == Path(request.baseline.path).resolve():
                return named_file
        return open_model(request.baseline.path), public_name(request.baseline.name)

    def _measure(self, name: str, file: ModelFile, report: Report, progress: Reporter) -> None:
        request = self._request
        description = describe(file, request.dtype)
        fit = self._fit(description)
        workload = self._new_workload(name, file, description)
        report.workloads.append(workload)
        report.notes += fit.notes(name)
        timer = self._timer
        path = _path_of(file)
        if request.kind == "serving":
            options = serving_run.ServingOptions(
                self._serving_tasks(), request.text_set, request.peers, request.time_limit
            )
            serving = serving_run.ServingRun(workload, path, description, options, timer)
            serving.run(self._names, fit.dropped, progress)
            report.notes += serving.time_limit.notes()
            return

        run = ModelRun(workload, path, description, timer)
        report.notes += run.load_contenders(self._names, fit.dropped, progress_between(progress, 0, _LOADED))
        run.measure_rows(self._sizes, self._generation_probes, progress_between(progress, _LOADED, _TIMED))
        del run  # The contenders must be freed before the model is loaded again.
        if ours := workload.first_of_ours():
            gc.collect()
            progress("measuring memory", _TIMED)
            first_row = work_of(workload.rows[0], description.vocabulary)
            with_a_decode_step = TimedWork(first_row.prompts, first_row.cached_lengths, generated=2)
            workload.peak_bytes = footprint.peak_bytes(path, family_of(ours.name), request.dtype, with_a_decode_step)
            if self._scorer:
                workload.quality = self._scorer.quality(file, progress_between(progress, _MEMORY_MEASURED, 1))
        if self._scorer and request.cache_types:
            measure_cache_costs(workload, path, description, request.cache_types, self._scorer.windows, progress)

    def _new_workload(self, name: str, file: ModelFile, description: Description) -> Workload:
        hidden, ffn, activation = description.block_shape
        shards = {tensor.file.path for tensor in file.tensors.values()}
        return Workload(
            kind=self._request.kind,
            name=name,
            synthetic=not self._request.models,
            hidden=hidden,
            ffn=ffn,
            types=sorted({matrix.type_name for matrix in description.matrices}),
            activation=activation,
            dtype=dtype_name(description.dtype),
            entrants=[],
            rows=[],
            file_bytes=sum(shard.stat().st_size for shard in shards),
            parameters=file.parameters,
            memory_need=self._memory_needs.get(_path_of(file)),
        )

    def _serving_tasks(self) -> Sequence[str]:
        if self._request.tasks:
            return self._request.tasks
        if self._request.models:
            return tasks.TASKS
        # The text that random weights generate says nothing of how often drafts are right.
        return [task for task in tasks.TASKS if task not in tasks.DRAFTING_TASKS]


def _contender_names(request: BenchRequest) -> list[str]:
    if taken := request.peers.keys() & {*MODEL_CONTENDERS}:
        raise InputError(f"the peer {min(taken)} needs another name, because a contender has that one")
    default = ["auto"] if request.peers else ["auto", "llama.cpp"]
    if host.current.metal and request.kind == "model":
        default.append("mlx-lm")
    names = contenders.select(request.contenders or default, MODEL_CONTENDERS)
    can_serve = names[0] in OUR_BACKENDS and all(name in LLAMA_SETUPS for name in names[1:])
    if request.kind == "serving" and not can_serve:
        raise InputError("with --serving, the contenders are one of our backends and then any of llama.cpp's")
    return with_cache_types(names, request.cache_types)


def _path_of(file: ModelFile) -> Path:
    return file.tensor("token_embd.weight").file.path


def _memory_need(description: Description, context: int) -> MemoryNeed:
    """It is of the default backend. It must be found before the run takes any of the machine's memory."""
    costs = Footprint(description, get_backend("auto"))
    usable = capacity.usable_memory() + costs.off_gpu_bytes
    running = costs.least_step_bytes(context) + costs.cache_layout.cache_bytes(context)
    return MemoryNeed(context, costs.weight_bytes + costs.pool_bytes(usable) + running, usable)


def _bytes_per_parameter(file: ModelFile) -> float:
    return sum(tensor.nbytes for tensor in file.tensors.values()) / file.parameters


def _fit_model(
    description: Description, names: Sequence[str], context: int, sequences: int, other_bytes: int = 0
) -> Fit:
    """Choose the contenders that fit in memory together. Each holds the whole model, and its own KV caches."""
    if context > description.context:
        raise UnsupportedError(
            f"this run needs a context of {context:,}, and {description.name} has {description.context:,}"
        )
    cache_bytes = 2 * sequences * description.cache_layout.cache_bytes(context)
    needs = {}
    for name in names:
        with contextlib.suppress(UnsupportedError):  # A contender that can't run needs nothing.
            needs[name] = _model_bytes(name, description) + cache_bytes
    runnable = list(needs)
    # The last that were named are dropped first, except that mlx-lm and then llama.cpp on the GPU are kept longest.
    drop_order = list(reversed(runnable[1:]))
    drop_order.sort(key=lambda name: (name.endswith(":gpu"), name == "mlx-lm"))
    dropped = contenders_to_drop(runnable, drop_order, lambda kept: other_bytes + sum(needs[name] for name in kept))
    return Fit(dropped=dropped)


def _model_bytes(name: str, description: Description) -> int:
    """The memory that a contender needs beside its KV caches. It raises `UnsupportedError` for one that can't run."""
    if name == "mlx-lm":
        # It holds 4.5 bits for each weight, with its scales and offsets.
        return sum(matrix.shape[0] * matrix.shape[1] * 9 // 16 for matrix in description.matrices)
    if name in LLAMA_SETUPS:
        ggml.device(ggml.GPU if LLAMA_SETUPS[name].gpu else ggml.CPU, ggml.threads())
        return sum(matrix.nbytes for matrix in description.matrices)
    return Footprint(description, get_backend(family_of(name))).least_bytes(capacity.usable_memory())
