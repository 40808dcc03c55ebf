"""A model's layers on the CPU kernels, with no MLX operation between the embedding and the final norm.

On a CPU each trip to MLX costs about as much as a small layer's arithmetic, and its attention is far slower than
ours. The cache stays mlx-lm's: kernels only read it, and it takes the new keys and values after the last layer.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import BatchKVCache, KVCache

from ..backends.base import dtype_name
from ..backends.cpu.kernels import attention, token_steps
from ..backends.cpu.linear import MAX_TOKENS, block_waves, product_waves, tiling
from ..backends.cpu.panels import STEP
from ..backends.cpu.rows import chunks
from ..backends.cpu.runtime.bridge import to_numpy
from ..backends.cpu.runtime.memory import scratch
from ..backends.cpu.runtime.programs import KernelCall, Program, Wave, lock
from ..errors import InputError
from ..support.arithmetic import ceil_div
from .description import Description, Layer

NO_WINDOW = 2**30
_STORED_AS = {"float32": np.float32, "float16": np.float16, "bfloat16": np.uint16}


class Decoder:
    def __init__(self, description: Description, modules: Any) -> None:
        self.description = description
        self._embedding = modules.embed_tokens.rows
        self._plan = functools.lru_cache(16)(functools.partial(_Plan, description, modules))

    def takes(self, caches: Any) -> bool:
        model = self.description
        fits = model.hidden % STEP == 0 and model.heads * model.head_size % STEP == 0 and model.head_size % 8 == 0
        return fits and all(type(cache) in (KVCache, BatchKVCache) for cache in caches or ())

    def __call__(self, inputs: mx.array, caches: list[Any]) -> mx.array:
        """ids `[batch, length]` to the normed float32 `[batch, length, hidden]`."""
        if inputs.ndim != 2 or not inputs.size or not mx.issubdtype(inputs.dtype, mx.integer):
            raise InputError(
                f"a model takes token ids as [batch, length], not {dtype_name(inputs.dtype)} {list(inputs.shape)}"
            )
        if len(caches) != len(self.description.layers):
            raise InputError(f"the cache has {len(caches)} layers, but the model has {len(self.description.layers)}")
        ids = to_numpy(inputs)
        hidden = np.empty((*ids.shape, self.description.hidden), np.float32)
        for part in chunks(ids.shape[1], max(MAX_TOKENS // len(ids), 1)):
            with lock:
                hidden[:, part] = self._advance(ids[:, part], caches)
        return mx.array(hidden)

    def _advance(self, ids: np.ndarray, caches: list[Any]) -> np.ndarray:
        model, plan = self.description, self._plan(*ids.shape)
        embedded = self._embedding.rows_at(ids.ravel())
        plan.run(embedded * model.hidden**0.5 if model.architecture.scales_embedding else embedded, caches)
        for cache, (keys, values) in zip(caches, plan.new, strict=True):
            cache.update_and_fetch(mx.array(keys).view(model.dtype), mx.array(values).view(model.dtype))
        return plan.normed[: ids.size].reshape(*ids.shape, -1)


class _Plan:
    """The programs and the memory for one shape of input."""

    def __init__(self, model: Description, modules: Any, batch: int, length: int) -> None:
        self.model, self.batch, self.length, self.tokens = model, batch, length, batch * length
        first = modules.layers[0].self_attn.o_proj.panels
        self.heads = attention.Heads(
            first.layout.isa, model.head_size, model.heads, model.key_heads, dtype_name(model.dtype)
        )
        room = self.tokens + first.layout.isa.float_tile  # for padding to whole tiles
        self.residual, self.normed, self.change = (
            scratch(name, (room, model.hidden)) for name in ("residual", "normed", "change")
        )
        self.qkv = scratch("qkv", (room, (model.heads + 2 * model.key_heads) * model.head_size + STEP))
        self.attended = scratch("attended", (room, model.heads * model.head_size))
        shape = len(model.layers), 2, batch, model.key_heads, length, model.head_size
        self.new = scratch("new keys and values", shape, _STORED_AS[self.heads.dtype])
        self.states = np.zeros((len(model.layers), attention.STATE_WORDS), np.int64)
        self.paddings = np.zeros(batch, np.int64)
        self.rotations = {layer.rope: np.empty((self.tokens, 2, model.head_size), np.float32) for layer in model.layers}

        self.actions: list[Callable[[], None]] = []
        steps: list[Wave] = []
        last_change: list[KernelCall] = []
        for index, (layer, module) in enumerate(zip(model.layers, modules.layers, strict=True)):
            steps.append(
                Wave(
                    self.tokens, [*last_change, self._norm(self.residual, layer.norms["before_attention"], self.normed)]
                )
            )
            steps += self._attention(index, layer, module.self_attn)
            before_block = self._norm(self.residual, layer.norms["before_block"], self.normed)
            steps.append(Wave(self.tokens, [*self._add_change(layer.norms.get("after_attention")), before_block]))
            if layer.routing:
                self.actions += [Program(steps).run, functools.partial(self._route, module.mlp, layer.routing.chosen)]
                steps = []
            else:
                matrices = [module.mlp[f"{name}_proj"].panels for name in ("gate", "up", "down")]
                tile, padded = tiling(self.tokens, matrices)
                steps += block_waves(self.normed[:padded], tile, matrices, layer.block.activation, self.change)
            last_change = self._add_change(layer.norms.get("after_block"))
        steps.append(Wave(self.tokens, [*last_change, self._norm(self.residual, model.final_norm, self.normed)]))
        self.actions.append(Program(steps).run)

    def run(self, embedded: np.ndarray, caches: list[Any]) -> None:
        states = [cache.state for cache in caches]
        mx.eval(states)
        past = states[0][-1]
        self.paddings[:] = to_numpy(caches[0].left_padding) if isinstance(caches[0], BatchKVCache) else 0
        positions = ((past - self.paddings)[:, None] + np.arange(self.length)).ravel()
        for rope, factors in self.rotations.items():
            rope.fill(factors, positions)
        # These views must be gone before the cache is updated, or MLX would copy it to leave them intact.
        views = [[self._cache_memory(array, past) for array in state[:2]] for state in states] if past else []
        self.states[:] = [(past, keys.shape[2], keys.ctypes.data, values.ctypes.data) for keys, values in views] or 0
        self.residual[: self.tokens] = embedded
        for action in self.actions:
            action()

    def _cache_memory(self, array: Any, past: int) -> np.ndarray:
        shape = array.shape
        if (*shape[:2], shape[3]) != (self.batch, self.heads.keys, self.heads.size) or shape[2] < past:
            raise InputError(f"the cache holds {list(shape)}, which isn't from this model at a batch of {self.batch}")
        if array.dtype != self.model.dtype or not memoryview(array).c_contiguous:
            array = mx.contiguous(array.astype(self.model.dtype))
        return np.frombuffer(array, self.new.dtype).reshape(shape)

    def _norm(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> KernelCall:
        arguments = {"x": x, "weight": weight, "out": out, "width": self.model.hidden, "epsilon": self.model.epsilon}
        return KernelCall(token_steps.normalize, None, arguments)

    def _add_change(self, norm: np.ndarray | None) -> list[KernelCall]:
        add = KernelCall(token_steps.add, None, {"x": self.change, "out": self.residual, "width": self.model.hidden})
        return [add] if norm is None else [self._norm(self.change, norm, self.change), add]

    def _products(self, x: np.ndarray, linears: list[Any], out: np.ndarray) -> list[Wave]:
        """The results side by side. Each one's padding is overwritten by the next."""
        matrices = [linear.panels for linear in linears]
        tile, padded = tiling(self.tokens, matrices)
        starts = np.cumsum([0, *(matrix.rows for matrix in matrices[:-1])])
        return product_waves(x[:padded], tile, matrices, [out[:, start:] for start in starts])

    def _attention(self, index: int, layer: Layer, module: Any) -> list[Wave]:
        *inputs, output = (module[name] for name in layer.projections)
        heads, pairs = self.heads, self.length * self.heads.group
        lanes = heads.isa.lanes * (1 if pairs <= heads.isa.lanes else 2)
        shared = {"length": self.length, "new_keys": self.new[index, 0], "new_values": self.new[index, 1]}
        placing = {
            "qkv": self.qkv,
            "stride": self.qkv.strides[0],
            "rotations": self.rotations[layer.rope],
            "query_norm": layer.norms.get("query", 0),
            "key_norm": layer.norms.get("key", 0),
            "epsilon": self.model.epsilon,
        }
        attending = {
            "queries": self.qkv,
            "query_stride": self.qkv.strides[0],
            "state": self.states[index],
            "paddings": self.paddings,
            "window": min(layer.window or NO_WINDOW, NO_WINDOW),
            "scale": self.model.attention_scale,
            "out": self.attended,
        }
        spec = heads, layer.rope.partners, "query" in layer.norms
        return [
            *self._products(self.normed, inputs, self.qkv),
            Wave(self.tokens, [KernelCall(token_steps.place_heads, spec, shared | placing)]),
            Wave(
                self.batch * heads.keys * ceil_div(pairs, lanes),
                [KernelCall(attention.attend, (heads, lanes), shared | attending)],
            ),
            *self._products(self.attended, [output], self.change),
        ]

    def _route(self, block: Any, chosen: int) -> None:
        x = self.normed[: self.tokens]
        logits = block.gate.function.run(x)
        experts = np.argpartition(logits, -chosen, axis=1)[:, -chosen:]
        shares = np.take_along_axis(logits, experts, axis=1)
        shares = np.exp(shares - shares.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        self.change[: self.tokens] = np.einsum("tk,tkh->th", shares, block.switch_mlp.operation.run(x, experts))
