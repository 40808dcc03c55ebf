"""A whole model in llama.cpp, through `llama-cpp-python`'s binding of its C interface."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from . import ggml


class LlamaModel:
    """llama.cpp's defaults, but for the context's length and the options given. It uses BLAS by itself."""

    def __init__(self, path: Path, context: int, *, gpu: bool = False, repack: bool = True, flash: bool = True) -> None:
        ggml.device(ggml.GPU if gpu else ggml.CPU, ggml.threads())  # Raises if it is unavailable.
        import llama_cpp

        self._api = api = llama_cpp
        api.llama_log_set(ctypes.cast(ggml.SILENT_LOG, api.llama_log_callback), None)
        api.llama_backend_init()
        loading, running = api.llama_model_default_params(), api.llama_context_default_params()
        loading.n_gpu_layers, loading.use_extra_bufts = 999 * gpu, repack
        running.n_ctx = running.n_batch = context
        running.n_threads = running.n_threads_batch = ggml.threads()
        running.op_offload = running.offload_kqv = gpu
        if not flash:
            running.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        model = api.llama_model_load_from_file(os.fsencode(path), loading)
        if not model:
            raise UnsupportedError("llama.cpp can't load this file")
        weakref.finalize(self, api.llama_model_free, model).atexit = False
        self._context = api.llama_init_from_model(model, running)
        if not self._context:
            raise UnsupportedError("llama.cpp can't make a context this long")
        weakref.finalize(self, api.llama_free, self._context).atexit = False
        self._is_recurrent = api.llama_model_is_hybrid(model)
        self._marked: Any = None
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def keep(self, tokens: int) -> None:
        """Forget all but the first tokens. A recurrent model must have been marked at that length."""
        api, state = self._api, self._marked
        if tokens and state:
            api.llama_state_seq_set_data_ext(
                self._context, state, len(state), 0, api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
            )
        if not api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, tokens, -1):
            raise UnsupportedError("llama.cpp couldn't go back in this model's sequence")

    def mark(self) -> None:
        """Save any recurrent state, as llama.cpp's server does after a prompt."""
        api, partial = self._api, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        if self._is_recurrent:
            self._marked = (ctypes.c_uint8 * api.llama_state_seq_get_size_ext(self._context, 0, partial))()
            api.llama_state_seq_get_data_ext(self._context, self._marked, len(self._marked), 0, partial)

    def extend(self, ids: Sequence[int]) -> np.ndarray:
        """The logits after the last of these tokens."""
        api, tokens = self._api, (self._api.llama_token * len(ids))(*ids)
        if api.llama_decode(self._context, api.llama_batch_get_one(tokens, len(ids))):
            raise UnsupportedError("llama.cpp couldn't run the model")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocabulary,)).copy()
