"""All that depends on mlx-lm's private names or habits. Its version is capped for the sake of this file."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm import tokenizer_utils


class _Headless:
    """Stands in for a model and for its `model`, so that mlx-lm's `__call__` runs only what follows the layers."""

    def __init__(self, real: Any, hidden: mx.array) -> None:
        self._real, self._hidden = real, hidden

    def __getattr__(self, name: str) -> Any:
        return _Headless(self._real.model, self._hidden) if name == "model" else getattr(self._real, name)

    def __call__(self, *_: Any, **__: Any) -> mx.array:
        return self._hidden


@functools.cache
def adapted(model_class: Any) -> Any:
    """The class, with its calls handed to `runner`."""

    class Model(model_class):
        runner: Any

        def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> Any:
            logits, caller = self.runner.call(self, inputs, cache, input_embeddings), sys._getframe(1)
            # mlx-lm's generation drops a prompt's logits, or indexes them, and relies on laziness to skip the rest.
            if self.runner.is_lazy or caller.f_globals.get("__name__") != "mlx_lm.generate":
                return logits[:, :, :]
            # An error in a batch would end every request in it.
            return logits.refusing_non_finite() if "generate_step" in caller.f_code.co_qualname else logits

        def as_defined(self, inputs: mx.array, cache: Any) -> mx.array:
            return super().__call__(inputs, cache)

        def head(self, hidden: mx.array) -> mx.array:
            return model_class.__call__(_Headless(self, hidden), None)

        def windowed_cache(self) -> list[Any] | None:
            """mlx-lm's own choice, in which a window that is full can't be trimmed."""
            return super().make_cache() if hasattr(model_class, "make_cache") else None

        @property
        def make_cache(self) -> Any:
            raise AttributeError("make_cache")  # Then mlx-lm makes plain caches, which drafts can trim.

        @property
        def layers(self) -> list[Any]:
            """mlx-lm makes a cache for each of these."""
            return [*super().layers, *self.runner.extra_layers]

    return Model


def tool_parser_name(tokenizer: Any) -> str | None:
    return tokenizer_utils._infer_tool_parser(tokenizer)


def server_bases() -> tuple[Any, Any]:
    """mlx-lm's generator and handler, with public hooks. They are imported only by the command that needs them."""
    from mlx_lm import server

    class Generator(server.ResponseGenerator):
        on_prompt: Callable[[list[int], Any], None]

        def _run_generate(self) -> None:
            try:
                super()._run_generate()
            finally:
                # Otherwise MLX frees this thread's state after `join` returns, and aborts if Python is exiting by then.
                mx.clear_streams()

        def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
            tokenized = super()._tokenize(tokenizer, request, args)
            self.on_prompt(tokenized[0], args)
            return tokenized

    class Handler(server.APIHandler):
        on_status: Callable[[int], None]

        def _set_completion_headers(self, status_code: int = 200) -> None:
            self.on_status(status_code)
            self.start_json(status_code)

        def start_json(self, status: int) -> None:
            super()._set_completion_headers(status)

    return Generator, Handler
