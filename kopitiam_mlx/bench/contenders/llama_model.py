"""A whole model in llama.cpp, through `llama-cpp-python`'s binding of its C interface."""

import ctypes
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from . import ggml


class _Weights:
    def __init__(self, api: Any, path: Path, gpu: bool, repack: bool) -> None:
        api.llama_log_set(ctypes.cast(ggml.SILENT_LOG, api.llama_log_callback), None)
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.n_gpu_layers, loading.use_extra_bufts = 999 * gpu, repack
        self.model = api.llama_model_load_from_file(os.fsencode(path), loading)
        if not self.model:
            raise UnsupportedError("llama.cpp can't load this file")
        weakref.finalize(self, api.llama_model_free, self.model).atexit = False


_loaded = weakref.WeakValueDictionary[tuple[Path, bool, bool], _Weights]()


class LlamaModel:
    """llama.cpp's defaults, but for the context's size and the options given. It uses BLAS by itself."""

    def __init__(
        self,
        path: Path,
        context: int,
        sequences: int = 1,
        *,
        gpu: bool = False,
        repack: bool = True,
        flash: bool = True,
    ) -> None:
        """`context` is each sequence's."""
        ggml.device(ggml.GPU if gpu else ggml.CPU, ggml.threads())  # Raises if it is unavailable.
        import llama_cpp

        self._api = api = llama_cpp
        weights = _loaded.get((path, gpu, repack)) or _Weights(api, path, gpu, repack)
        _loaded[path, gpu, repack], running = weights, api.llama_context_default_params()
        running.n_ctx = running.n_batch = sequences * context
        running.n_seq_max, running.n_threads, running.n_threads_batch = sequences, ggml.threads(), ggml.threads()
        running.op_offload = running.offload_kqv = gpu
        if not flash:
            running.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = context_ = api.llama_init_from_model(weights.model, running)
        if not self._context:
            raise UnsupportedError("llama.cpp can't make a context this long")
        self._batch = batch = api.llama_batch_init(sequences * context, 0, 1)
        weakref.finalize(
            self, lambda _: (api.llama_batch_free(batch), api.llama_free(context_)), weights
        ).atexit = False
        self.is_recurrent, self.lengths = api.llama_model_is_hybrid(weights.model), [0] * sequences
        self._marked: dict[int, Any] = {}
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights.model))

    def keep(self, tokens: int, sequence: int = 0) -> None:
        """Forget all but the first tokens. A recurrent model must have been marked at that length."""
        api, state = self._api, self._marked.get(sequence)
        if tokens and state:
            partial = api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
            api.llama_state_seq_set_data_ext(self._context, state, len(state), sequence, partial)
        if not api.llama_memory_seq_rm(api.llama_get_memory(self._context), sequence, tokens, -1):
            raise UnsupportedError("llama.cpp couldn't go back in this model's sequence")
        self.lengths[sequence] = tokens

    def mark(self, sequence: int = 0) -> None:
        """Save any recurrent state, as llama.cpp's server does after a prompt."""
        if self.is_recurrent:
            self._marked[sequence] = self.state(sequence, self._api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)

    def state(self, sequence: int, flags: int = 0) -> Any:
        state = (ctypes.c_uint8 * self._api.llama_state_seq_get_size_ext(self._context, sequence, flags))()
        self._api.llama_state_seq_get_data_ext(self._context, state, len(state), sequence, flags)
        return state

    def restore(self, sequence: int, state: Any, length: int) -> None:
        if not self._api.llama_state_seq_set_data_ext(self._context, state, len(state), sequence, 0):
            raise UnsupportedError("llama.cpp couldn't take a saved sequence")
        self.lengths[sequence] = length

    def decode(self, pieces: Mapping[int, Sequence[int]], wanted: int = 1) -> float:
        """Each sequence's next tokens, with logits for the last ones. Returns the seconds of llama.cpp's call alone."""
        batch, row = self._batch, 0
        for sequence, ids in pieces.items():
            for index, token in enumerate(ids):
                batch.token[row], batch.pos[row] = token, self.lengths[sequence] + index
                batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, sequence, index >= len(ids) - wanted
                row += 1
            self.lengths[sequence] += len(ids)
        batch.n_tokens, start = row, time.perf_counter()
        if self._api.llama_decode(self._context, batch):
            raise UnsupportedError("llama.cpp couldn't run the model")
        self._api.llama_synchronize(self._context)
        return time.perf_counter() - start

    def extend(self, ids: Sequence[int]) -> np.ndarray:
        """The logits after the last of these tokens."""
        self.decode({0: ids})
        return np.ctypeslib.as_array(self._api.llama_get_logits_ith(self._context, -1), (self._vocabulary,)).copy()
