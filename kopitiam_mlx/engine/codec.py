"""Text to tokens and back, from any thread."""

import copy
import functools
from typing import Any

from gguf import TokenType

from ..errors import ContextError, InputError
from ..models.text.vocabulary import SILENT, Vocabulary

_SLICE = 1 << 16  # characters
_SLICE_SLACK = 8  # tokens that a cut between slices may add


class Codec:
    def __init__(self, tokenizer: Any, markers: str) -> None:
        """A control token is shown in a reply only if it is a part of the `markers`."""
        self.vocabulary: Vocabulary = tokenizer.detokenizer.vocabulary
        self.endings = frozenset(tokenizer.eos_token_ids)
        self._backend, self._markers = tokenizer.backend_tokenizer, markers
        around = self._backend.encode("\0")
        marked = list(zip(around.ids, around.special_tokens_mask, strict=True))
        self.first, self.last = ([token] * is_added for token, is_added in (marked[0], marked[-1]))
        self.shown = functools.cache(self._shown)

    def _shown(self, token: int) -> bytes:
        kind, piece = self.vocabulary.kinds[token], self.vocabulary.tokens[token]
        is_silent = kind in SILENT and not (kind == TokenType.CONTROL and piece in self._markers)
        return b"" if is_silent or token in self.endings else self.vocabulary.bytes_of(token)

    def encode(self, text: str, context: int | None = None, parse_special: bool = True) -> list[int]:
        """With nothing added. Text that is far too long for the context is refused before most of it is read."""
        if context and len(text) > max(context, 2 * _SLICE):
            count = 0
            for start in range(0, len(text), _SLICE):
                count += len(self.encode(text[start : start + _SLICE])) - _SLICE_SLACK
                if count > context:
                    raise ContextError(count * len(text) // min(start + _SLICE, len(text)), context, is_estimate=True)
        backend = self._backend if parse_special else self._literal_backend
        try:
            # Unlike `encode`, this lets other threads run.
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except (TypeError, UnicodeError):
            raise InputError("the text isn't valid Unicode") from None

    def started(self, ids: list[int]) -> list[int]:
        """With one BOS, if the model wants it."""
        return ids if ids[:1] == self.first else self.first + ids

    def tokens_before(self, ids: list[int], text: str, places: list[int]) -> list[int]:
        """For each place in the text of these ids, how many of them are the same whatever follows it."""
        encoded = self._backend.encode_batch([text], add_special_tokens=False)[0]
        counts = (encoded.char_to_token(place - 1) or 0 for place in places if place)
        return [count + len(ids) - len(encoded) for count in counts]

    def decode(self, ids: list[int]) -> str:
        self.check(ids)
        return self._backend.decode(ids, skip_special_tokens=False)

    def check(self, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < len(self.vocabulary.tokens):
            size = len(self.vocabulary.tokens)
            raise InputError(f"token ids run from {min(ids)} to {max(ids)}, but the vocabulary has only {size:,}")

    @functools.cached_property
    def _literal_backend(self) -> Any:
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend
