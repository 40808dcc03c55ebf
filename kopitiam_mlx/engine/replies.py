"""Generating replies, keeping the cache from one turn of a chat to the next."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlx_lm.sample_utils import make_logits_processors, make_sampler

from ..errors import InputError, UnsupportedError
from ..models.sequences import new_sequence
from .prompts import reply_room
from .tokens import generate_tokens


class Piece(NamedTuple):
    """One token of a reply, the text that it completes, and the figures so far."""

    token: int
    text: str
    is_cut: bool  # whether the reply ends here, at its limit
    prompt_tokens: int  # that had to be run
    prompt_seconds: float
    tokens: int
    seconds: float


class Replier:
    def __init__(
        self, model: Any, tokenizer: Any, max_tokens: int, repetition_penalty: float, top_k: int, **sampling: float
    ) -> None:
        self.model, self.tokenizer, self.max_tokens = model, tokenizer, max_tokens
        self._sampler = make_sampler(top_k=top_k if top_k < len(tokenizer) else 0, **sampling)
        self._processors = make_logits_processors(
            repetition_penalty=None if repetition_penalty == 1 else repetition_penalty
        )
        self._sequence = new_sequence(model)
        self._seen: list[int] = []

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

    def reply(self, prompt: list[int]) -> Iterator[Piece]:
        """Only the part of the prompt that isn't in the cache is run."""
        room, sequence = reply_room(len(prompt), self.model.description.context, self.max_tokens), self._sequence
        self.model.runner.check_ids(prompt)
        matches = (seen == new for seen, new in zip(self._seen, prompt[:-1], strict=False))
        sequence.go_back_to(min(sum(itertools.takewhile(bool, matches)), sequence.length))
        self._seen, new, detokenizer = list(prompt), len(prompt) - sequence.length, self.tokenizer.detokenizer
        start = first = time.perf_counter()
        with contextlib.closing(generate_tokens(sequence, prompt, room, self._sampler, self._processors)) as tokens:
            for count, token in enumerate(tokens, 1):
                first = time.perf_counter() if count == 1 else first
                self._seen.append(token)
                if not (ends := token in self.tokenizer.eos_token_ids):
                    detokenizer.add_token(token)
                if is_last := ends or count == room:
                    detokenizer.finalize()
                figures = new, first - start, count, time.perf_counter() - first
                yield Piece(token, detokenizer.last_segment, is_last and not ends, *figures)
                if is_last:
                    return
