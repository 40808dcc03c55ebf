"""Planning the measurement of one block of each file."""

import functools
import itertools
from pathlib import Path

import numpy as np

from ...backends.base import FLOAT_DTYPES, dtype_name
from ...errors import UnsupportedError
from ...files.blocks import Blocks
from ...files.model import open_model
from ...files.naming import Whereabouts
from ...formats.matrix import BlockWeights, InMemory, QuantizedMatrix
from ...formats.types import FORMATS
from ...support import host
from ...support.progress import Reporter
from .. import contenders
from ..contenders import Unavailable
from ..contenders.base import Contender
from ..report.records import Report, Workload
from ..workloads.presets import PRESETS
from ..workloads.synthetic import RandomTensor, block_tensors
from . import block_run, fitting
from .fitting import Fit
from .planning import BenchRequest, Measurement, on_synthetic_file, public_names
from .sampling import Timer


class BlockPlan:
    """Turns a request for blocks into measurements, each of which is known to fit in memory."""

    def __init__(self, request: BenchRequest) -> None:
        self._request = request
        self._names = contenders.select(request.contenders, list(contenders.CONTENDERS))
        self._timer = Timer(request.precision, request.budget)
        default_dtype = "float16" if host.current.gpu_is_default() else "float32"
        self._dtype = FLOAT_DTYPES[request.dtype or default_dtype]

    def measurements(self) -> list[Measurement]:
        """One for each model, or with no model, one for each synthetic shape and type."""
        request = self._request
        if request.models:
            return list(map(self._plan_model, request.models, public_names(request.models)))
        shapes_and_quants = itertools.product(request.shapes, request.quants)
        return [self._plan_synthetic(shape, quant) for shape, quant in shapes_and_quants]

    def _plan_model(self, model: Whereabouts, public_name: str) -> Measurement:
        name = f"{public_name}, layer {self._request.layer}"
        if self._request.expert is not None:
            name += f", expert {self._request.expert}"
        weights = self._weights_in(model.path)
        return functools.partial(self._measure, name, weights, self._fit(weights))

    def _plan_synthetic(self, shape: str | tuple[int, int], quant: str) -> Measurement:
        if isinstance(shape, str):
            hidden = PRESETS[shape].hidden
            ffn = PRESETS[shape].ffn
            name = f"{shape} {quant}"
        else:
            hidden, ffn = shape
            name = f"{hidden}x{ffn} {quant}"
        tensors = block_tensors(hidden, ffn, quant)
        gate, up, down = itertools.starmap(_matrix_without_data, tensors.items())
        fit = self._fit(BlockWeights(gate, up, down))

        def measure_file(path: Path, report: Report, progress: Reporter) -> None:
            self._measure(name, self._weights_in(path), fit, report, progress)

        return on_synthetic_file("llama", tensors, {}, measure_file)

    def _weights_in(self, model: str | Path) -> BlockWeights:
        blocks = Blocks(open_model(model), self._request.activation)
        return blocks.weights(self._request.layer, self._request.expert)

    def _contenders_for(self, weights: BlockWeights) -> dict[str, Contender | Unavailable]:
        return {name: contenders.create(name, weights, self._dtype) for name in self._names}

    def _fit(self, weights: BlockWeights) -> Fit:
        usable = {}
        reasons = []
        for name, contender in self._contenders_for(weights).items():
            if isinstance(contender, Unavailable):
                reasons.append(f"{name}: {contender.reason}")
            else:
                usable[name] = contender
        if not usable:
            raise UnsupportedError(f"no contender can run: {'; '.join(reasons)}")
        return fitting.fit_block(weights, usable, self._request.rotate, max(self._request.lengths))

    def _measure(self, name: str, weights: BlockWeights, fit: Fit, report: Report, progress: Reporter) -> None:
        request = self._request
        workload = Workload(
            kind="block",
            name=name,
            synthetic=not request.models,
            hidden=weights.hidden,
            ffn=weights.ffn,
            types=weights.type_names,
            activation=weights.activation,
            dtype=dtype_name(self._dtype),
            entrants=[],
            rows=[],
        )
        report.workloads.append(workload)
        report.notes += fit.notes(name)
        entering = self._contenders_for(weights) | dict.fromkeys(fit.dropped, Unavailable(fitting.DROPPED))
        run = block_run.BlockRun(workload, weights, self._dtype, self._timer)
        run.load_contenders(entering, fit.rotation, progress)
        run.measure_rows(request.lengths, progress)


def _matrix_without_data(name: str, tensor: RandomTensor) -> QuantizedMatrix:
    """A shape and a type are enough to know the memory that a run needs, before its file is written."""
    rows, columns = tensor.shape
    return QuantizedMatrix(name, FORMATS[tensor.type_name], (rows, columns), InMemory(np.empty(0, np.uint8)))
