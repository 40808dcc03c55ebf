"""A ctypes binding of the ggml library that `llama-cpp-python` builds, which that package doesn't bind itself."""

import ctypes
import functools
import importlib.util
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ...errors import UnsupportedError
from ..report.records import NOT_INSTALLED


class InitParams(ctypes.Structure):
    """ggml's `ggml_init_params`."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# Each function's result type, and then its arguments' types. In the library, every name starts with `ggml_`.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, InitParams),
    **dict.fromkeys(("version", "commit"), (c_char_p,)),
    "free": (None, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    **dict.fromkeys(("mul_mat", "add", "swiglu_split", "geglu_split"), (c_void_p,) * 4),
    "swiglu_oai": (c_void_p, c_void_p, c_void_p, c_void_p, c_float, c_float),
    "scale": (c_void_p, c_void_p, c_void_p, c_float),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "quantize_requires_imatrix": (c_bool, c_int),
    "threadpool_params_init": (None, c_void_p, c_int),
    "threadpool_new": (c_void_p, c_void_p),
    "gallocr_new": (c_void_p, c_void_p),
    "gallocr_free": (None, c_void_p),
    "gallocr_alloc_graph": (c_bool, c_void_p, c_void_p),
    "set_input": (None, c_void_p),
    "set_output": (None, c_void_p),
    "backend_dev_by_type": (c_void_p, c_int),
    "backend_dev_init": (c_void_p, c_void_p, c_char_p),
    "backend_dev_buffer_type": (c_void_p, c_void_p),
    "backend_dev_backend_reg": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_buft_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_set_usage": (None, c_void_p, c_int),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_sched_new": (c_void_p, c_void_p, c_void_p, c_int, c_size_t, c_bool, c_bool),
    "backend_sched_free": (None, c_void_p),
    "backend_sched_reset": (None, c_void_p),
    "backend_sched_alloc_graph": (c_bool, c_void_p, c_void_p),
    "backend_sched_graph_compute": (c_int, c_void_p, c_void_p),
}
SILENT_LOG = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


@functools.cache
def library() -> ctypes.CDLL:
    """Load ggml, with its log silenced. Its functions are attributes of the result, without their prefix."""
    package = importlib.util.find_spec("llama_cpp")
    if not (package and package.origin):
        raise UnsupportedError(f"llama.cpp {NOT_INSTALLED}")
    # This is where llama-cpp-python looks for its own libraries.
    folder = os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib")
    try:
        # Looking a symbol up in libggml.dylib or libggml.so also searches the libraries that it links to.
        shared = ctypes.CDLL(str(min(Path(folder).glob("libggml.[ds]*"))))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(shared, f"ggml_{name}")
            function.restype = result
            function.argtypes = arguments
            setattr(shared, name, function)
    except (OSError, AttributeError, ValueError) as error:
        raise UnsupportedError("the installed llama-cpp-python lacks the ggml library that is needed") from error
    shared.log_set(ctypes.cast(SILENT_LOG, c_void_p), None)
    return shared
