"""The block as llama.cpp computes it, through the ggml libraries that `llama-cpp-python` builds."""

import ctypes
import functools
import importlib.util
import itertools
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UnsupportedError, require_extra
from ...formats.matrix import BlockWeights, QuantizedMatrix
from ...formats.types import FORMATS
from ...support import host
from ...support.threads import requested_threads

_F32, _WEIGHTS_USAGE = 0, 1
CPU, GPU, BLAS = 0, 1, 3  # kinds of device. The last is any accelerator beside the CPU: on a Mac, Accelerate.
BLAS_FROM = 32  # tokens; ggml keeps fewer on its own kernels
_BUFFER_FIELD = 8  # The offset of `buffer` in ggml_tensor.
_POINTER = c_void_p


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", _POINTER), ("no_alloc", c_bool))


# Each function's result, then its arguments. All names start with `ggml_`.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (_POINTER, _InitParams),
    **dict.fromkeys(("version", "commit"), (c_char_p,)),
    "free": (None, _POINTER),
    "log_set": (None, _POINTER, _POINTER),
    "new_tensor_2d": (_POINTER, _POINTER, c_int, c_int64, c_int64),
    **dict.fromkeys(("mul_mat", "add", "swiglu_split", "geglu_split"), (_POINTER,) * 4),
    "swiglu_oai": (_POINTER, _POINTER, _POINTER, _POINTER, c_float, c_float),
    "scale": (_POINTER, _POINTER, _POINTER, c_float),
    "new_graph_custom": (_POINTER, _POINTER, c_size_t, c_bool),
    "build_forward_expand": (None, _POINTER, _POINTER),
    "quantize_chunk": (c_size_t, c_int, _POINTER, _POINTER, c_int64, c_int64, c_int64, _POINTER),
    "quantize_requires_imatrix": (c_bool, c_int),
    "threadpool_params_init": (None, _POINTER, c_int),
    "threadpool_new": (_POINTER, _POINTER),
    "gallocr_new": (_POINTER, _POINTER),
    "gallocr_free": (None, _POINTER),
    "gallocr_alloc_graph": (c_bool, _POINTER, _POINTER),
    "set_input": (None, _POINTER),
    "set_output": (None, _POINTER),
    "backend_dev_by_type": (_POINTER, c_int),
    "backend_dev_init": (_POINTER, _POINTER, c_char_p),
    "backend_dev_buffer_type": (_POINTER, _POINTER),
    "backend_dev_backend_reg": (_POINTER, _POINTER),
    "backend_reg_get_proc_address": (_POINTER, _POINTER, c_char_p),
    "backend_cpu_set_threadpool": (None, _POINTER, _POINTER),
    "backend_supports_op": (c_bool, _POINTER, _POINTER),
    "backend_buft_alloc_buffer": (_POINTER, _POINTER, c_size_t),
    "backend_alloc_ctx_tensors_from_buft": (_POINTER, _POINTER, _POINTER),
    "backend_buffer_set_usage": (None, _POINTER, c_int),
    "backend_buffer_free": (None, _POINTER),
    "backend_tensor_set": (None, _POINTER, _POINTER, c_size_t, c_size_t),
    "backend_tensor_get": (None, _POINTER, _POINTER, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _POINTER, _POINTER),
    "backend_sched_new": (_POINTER, _POINTER, _POINTER, c_int, c_size_t, c_bool, c_bool),
    "backend_sched_free": (None, _POINTER),
    "backend_sched_reset": (None, _POINTER),
    "backend_sched_alloc_graph": (c_bool, _POINTER, _POINTER),
    "backend_sched_graph_compute": (c_int, _POINTER, _POINTER),
}
SILENT_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, _POINTER)(lambda *_: None)


@functools.cache
def library() -> Any:
    require_extra("llama_cpp", "llama-cpp", "llama.cpp")
    package = importlib.util.find_spec("llama_cpp")
    assert package and package.origin
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib")  # as that package has it
    try:
        # Looking a symbol up in libggml.dylib or libggml.so also searches the libraries that it links to.
        shared = ctypes.CDLL(str(min(Path(folder).glob("libggml.[ds]*"))))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(shared, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(shared, name, function)
    except (OSError, AttributeError, ValueError) as error:
        raise UnsupportedError("the installed llama-cpp-python lacks the ggml library that is needed") from error
    shared.log_set(ctypes.cast(SILENT_LOG, _POINTER), None)
    return shared


def build() -> str:
    """Its version, and what it was compiled to use."""
    ggml = library()
    registry = ggml.backend_dev_backend_reg(ggml.backend_dev_by_type(CPU))
    entry = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_get_features")
    words = ctypes.CFUNCTYPE(POINTER(c_char_p), _POINTER)(entry)(registry)  # names and values, by turns
    features = itertools.takewhile(bool, (words[index] for index in itertools.count(0, 2)))
    others = [name for name, kind in (("GPU", GPU), ("BLAS", BLAS)) if ggml.backend_dev_by_type(kind)]
    listed = " ".join([*map(bytes.decode, features), *others])
    return f"ggml {ggml.version().decode()} ({ggml.commit().decode()}): {listed}"


def threads() -> int:
    """The user's count, or else the one that llama.cpp would choose."""
    return requested_threads() or host.current.fastest_cores()


def quantize(values: np.ndarray, type_name: str) -> QuantizedMatrix:
    """`[rows, columns]` through ggml's own quantizer."""
    ggml, stored, (rows, columns) = library(), FORMATS[type_name], values.shape
    values, raw = np.ascontiguousarray(values, np.float32), np.empty((rows, stored.row_bytes(columns)), np.uint8)
    importance = np.ones(columns, np.float32)
    weighting = importance.ctypes.data if ggml.quantize_requires_imatrix(stored.type_id) else None
    ggml.quantize_chunk(stored.type_id, values.ctypes.data, raw.ctypes.data, 0, rows, columns, weighting)
    return QuantizedMatrix.from_bytes(type_name, type_name, raw)


class Device:
    """One of ggml's backends, set up as llama.cpp sets it up."""

    def __init__(self, kind: int, threads: int) -> None:
        ggml = library()
        device = ggml.backend_dev_by_type(kind)
        if not device:
            raise UnsupportedError(f"this build of llama.cpp has no {'GPU' if kind == GPU else 'BLAS'} backend")
        self.backend = ggml.backend_dev_init(device, None)
        self.plain = ggml.backend_dev_buffer_type(device)
        self.repacking: list[int] = []
        registry = ggml.backend_dev_backend_reg(device)
        if entry := ggml.backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads"):
            ctypes.CFUNCTYPE(None, _POINTER, c_int)(entry)(self.backend, threads)
        if kind == CPU:
            parameters = ctypes.create_string_buffer(4096)  # Room for ggml_threadpool_params.
            ggml.threadpool_params_init(parameters, threads)
            ggml.backend_cpu_set_threadpool(self.backend, ggml.threadpool_new(parameters))
            entry = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
            listed = ctypes.CFUNCTYPE(POINTER(_POINTER), _POINTER)(entry)(device)
            self.repacking = list(itertools.takewhile(bool, listed))

    def buffer_type(self, matrix: QuantizedMatrix) -> int:
        """The first repacked layout that can multiply this matrix, or else the plain one."""
        ggml, arena = library(), _Arena()
        for candidate in self.repacking:
            weight = arena.tensor(matrix.format.type_id, matrix.shape)
            operation = ggml.mul_mat(arena.context, weight, arena.tensor(_F32, (512, matrix.shape[1])))
            empty = arena.own(ggml.backend_buft_alloc_buffer(candidate, 0), ggml.backend_buffer_free)
            _POINTER.from_address(weight + _BUFFER_FIELD).value = empty
            if ggml.backend_supports_op(self.backend, operation):
                return candidate
        return self.plain


device = functools.cache(Device)


class _Arena:
    """A ggml context. It frees what it owns when it is collected."""

    def __init__(self) -> None:
        self.context = self.own(library().init(_InitParams(1 << 15, None, True)), library().free)

    def own(self, pointer: int, free: Callable[[int], None]) -> int:
        if not pointer:
            raise UnsupportedError("llama.cpp ran out of memory")
        weakref.finalize(self, free, pointer).atexit = False
        return pointer

    def tensor(self, type_id: int, shape: tuple[int, ...]) -> int:
        return library().new_tensor_2d(self.context, type_id, shape[1], shape[0])


class Block:
    def __init__(self, weights: BlockWeights, on: Device, repack: bool) -> None:
        self._weights, self._device = weights, on
        self._arenas: list[_Arena] = []
        self._stored = {
            matrix: (
                self._store(
                    matrix.raw(), matrix.format.type_id, matrix.shape, on.buffer_type(matrix) if repack else on.plain
                ),
                None if matrix.bias is None else self._store(matrix.bias, _F32, (1, matrix.shape[0]), on.plain),
            )
            for matrix in weights.matrices
        }

    def _store(self, data: np.ndarray, type_id: int, shape: tuple[int, int], buffer_type: int) -> int:
        ggml, arena = library(), _Arena()
        self._arenas.append(arena)
        tensor = arena.tensor(type_id, shape)
        buffer = arena.own(
            ggml.backend_alloc_ctx_tensors_from_buft(arena.context, buffer_type), ggml.backend_buffer_free
        )
        ggml.backend_buffer_set_usage(buffer, _WEIGHTS_USAGE)
        ggml.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        return tensor

    def graph(self, arena: _Arena, x: int) -> int:
        ggml = library()

        def project(matrix: QuantizedMatrix, x: int) -> int:
            weight, bias = self._stored[matrix]
            y = ggml.mul_mat(arena.context, weight, x)
            y = y if matrix.scale == 1 else ggml.scale(arena.context, y, matrix.scale)
            return y if bias is None else ggml.add(arena.context, y, bias)

        gate, up, down = self._weights.matrices
        gated, *constants = {
            "silu": (ggml.swiglu_split,),
            "gelu": (ggml.geglu_split,),
            "swiglu_oai": (ggml.swiglu_oai, 1.702, 7.0),
        }[self._weights.activation]
        return project(down, gated(arena.context, project(gate, x), project(up, x), *constants))


def calls(blocks: list[Block], on: Device, x: np.ndarray, blas: Device | None = None) -> list[Callable[[], np.ndarray]]:
    """For each block, a function that computes it on float32 `[tokens, hidden]`. Like layers, they share scratch."""
    ggml, owner = library(), _Arena()
    if blas:  # ggml's scheduler gives it the products, as it does in llama.cpp. It holds one graph at a time.
        backends = (_POINTER * 2)(blas.backend, on.backend)
        runner = owner.own(ggml.backend_sched_new(backends, None, 2, 64, False, True), ggml.backend_sched_free)
        allocate, compute = functools.partial(ggml.backend_sched_alloc_graph, runner), ggml.backend_sched_graph_compute
    else:
        allocator = owner.own(ggml.gallocr_new(on.plain), ggml.gallocr_free)
        allocate = functools.partial(ggml.gallocr_alloc_graph, allocator)
        runner, compute = on.backend, ggml.backend_graph_compute
    result = np.empty_like(x)
    x_address, result_address = x.ctypes.data, result.ctypes.data

    def prepare(block: Block) -> Callable[[], np.ndarray]:
        arena = _Arena()
        source = arena.tensor(_F32, x.shape)
        target = block.graph(arena, source)
        ggml.set_input(source)
        ggml.set_output(target)
        graph = ggml.new_graph_custom(arena.context, 32, False)
        ggml.build_forward_expand(graph, target)
        if not allocate(graph):
            raise UnsupportedError("llama.cpp ran out of memory")

        def call(alive: object = (owner, arena, block)) -> np.ndarray:
            ggml.backend_tensor_set(source, x_address, 0, x.nbytes)
            if compute(runner, graph):
                raise UnsupportedError("llama.cpp couldn't compute the block")
            ggml.backend_tensor_get(target, result_address, 0, x.nbytes)
            return result

        return call

    def scheduled(block: Block) -> np.ndarray:
        """This adds tens of microseconds to a call that expands every weight."""
        ggml.backend_sched_reset(runner)
        return prepare(block)()

    return [functools.partial(scheduled, block) if blas else prepare(block) for block in blocks]
