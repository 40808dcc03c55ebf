"""Generating replies, keeping the cache from one turn of a chat to the next."""

import itertools
from collections.abc import Iterator
from typing import Any

import mlx_lm
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from ..errors import InputError, UnsupportedError
from .prompts import reply_room


class Replier:
    def __init__(
        self, model: Any, tokenizer: Any, max_tokens: int, repetition_penalty: float, top_k: int, **sampling: float
    ) -> None:
        self.model, self.tokenizer, self.max_tokens = model, tokenizer, max_tokens
        self._sampler = make_sampler(top_k=top_k if top_k < len(tokenizer) else 0, **sampling)
        self._processors = make_logits_processors(
            repetition_penalty=None if repetition_penalty == 1 else repetition_penalty
        )
        self._cache = make_prompt_cache(model)
        self._cached: list[int] = []

    def encode_text(self, text: str) -> list[int]:
        bos = self.tokenizer.bos_token
        return self.tokenizer.encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self.tokenizer.has_chat_template:
            raise UnsupportedError("this file has no chat template; use `generate` to continue plain text")
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except Exception as error:  # A template is a program from the file, and can raise anything.
            raise InputError(f"the file's chat template failed on this chat: {error}") from error

    def reply(self, prompt: list[int]) -> Iterator[Any]:
        """mlx-lm's responses. Only the part of the prompt that isn't in the cache is run."""
        room = reply_room(len(prompt), self.model.description.context, self.max_tokens)
        matches = (cached == new for cached, new in zip(self._cached, prompt[:-1], strict=False))
        kept = sum(itertools.takewhile(bool, matches))
        if kept and can_trim_prompt_cache(self._cache):
            trim_prompt_cache(self._cache, self._cache[0].offset - kept)
        else:
            self._cache, kept = make_prompt_cache(self.model), 0
        self._cached = []  # If the prompt is interrupted, what the cache holds is unknown.
        options = {"sampler": self._sampler, "logits_processors": self._processors, "prompt_cache": self._cache}
        for response in mlx_lm.stream_generate(self.model, self.tokenizer, prompt[kept:], room, **options):
            self._cached = self._cached or list(prompt)
            self._cached.append(response.token)
            yield response
