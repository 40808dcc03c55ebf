"""From a request to a report."""

import contextlib
import datetime
import gc

import mlx.core as mx
import threadpoolctl

from ...backends.metal import choice
from ...errors import require_extra
from ...support.progress import Reporter
from ...support.text import byte_size
from ...support.threads import thread_count
from ..contenders import ggml
from ..hardware import machine
from ..report.records import Report
from .block_plan import BlockPlan
from .planning import BenchRequest, Measurement, progress_of_part


def measure(request: BenchRequest, command: str, progress: Reporter) -> Report:
    """Run the harness. After Ctrl-C, the report holds the rows that were finished.

    The whole run is planned first, so that whatever can be refused is refused before anything is timed.
    """
    with contextlib.ExitStack() as cleanup:
        measurements = _plan(request, cleanup)
        report = _empty_report(request, command)
        try:
            _run(measurements, report, progress)
        except KeyboardInterrupt:
            report.partial = True
    if _llama_cpp_ran(report):
        report.settings |= {"llama.cpp build": ggml.build(), "llama.cpp threads": str(ggml.threads())}
    return report


def _plan(request: BenchRequest, cleanup: contextlib.ExitStack) -> list[Measurement]:
    if request.kind == "block":
        return BlockPlan(request).measurements()
    require_extra("mlx_lm", "llm", "measuring a whole model")
    from .model_plan import ModelPlan  # It imports mlx-lm, which a block doesn't need.

    return ModelPlan(request).measurements(cleanup)


def _empty_report(request: BenchRequest, command: str) -> Report:
    rotates = request.rotate and request.kind == "block"
    return Report(
        created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        command=command,
        machine=machine.describe(),
        versions=machine.versions(),
        settings={
            "threads": str(thread_count()),
            "precision": f"{request.precision:.1%}",
            "budget": f"{request.budget:g} s",
            "rotation": byte_size(machine.rotation_bytes()) if rotates else "off",
        },
        notes=machine.notes(),
        workloads=[],
        partial=False,
    )


def _run(measurements: list[Measurement], report: Report, progress: Reporter) -> None:
    # Time the Metal candidates that a user ends up with, not those of a first run.
    with choice.ranked_at_first_use(), threadpoolctl.threadpool_limits(thread_count(), "blas"):
        for index, measurement in enumerate(measurements):
            measurement(report, progress_of_part(progress, index, len(measurements)))
            gc.collect()
            mx.clear_cache()


def _llama_cpp_ran(report: Report) -> bool:
    entrants = (entrant for workload in report.workloads for entrant in workload.entrants)
    return any(entrant.name.startswith("llama.cpp") and not entrant.unavailable for entrant in entrants)
