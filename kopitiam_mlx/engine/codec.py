"""Text to tokens and back, from any thread."""

import bisect
import copy
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gguf import TokenType

from ..errors import ContextError, InputError
from ..models.interface import EngineTokenizer
from ..models.text.vocabulary import SILENT, Vocabulary

if TYPE_CHECKING:
    import tokenizers

_SAMPLE_CHARACTERS = 1 << 16  # A very long text is counted in samples of this length before it is encoded.
_CHARACTERS_PER_TOKEN = 32  # far more than any text averages
_TOKENS_PER_CUT = 8  # Cutting a text may add up to this many.


class Located(NamedTuple):
    """A text's tokens, and the position in the text at which each ends."""

    ids: list[int]
    ends: list[int]

    def start_of(self, index: int) -> int:
        """The position at which the token with this index starts."""
        return self.ends[index - 1] if index else 0

    def part(self, first: int, stop: int) -> "Located":
        """The tokens from one index up to another."""
        return Located(self.ids[first:stop], self.ends[first:stop])

    def extend(self, other: "Located") -> None:
        """Append the tokens that come next in the text."""
        self.ids.extend(other.ids)
        self.ends.extend(other.ends)

    def tokens_before(self, offset: int) -> int:
        """How many of the tokens stay the same, whatever follows this offset into the text."""
        # The token that ends at the offset might have merged with other text, so it isn't counted.
        return bisect.bisect_left(self.ends, offset)


class Codec:
    """What the engine needs of a tokenizer. A reply shows a control token only if it is a part of the `markers`."""

    def __init__(self, tokenizer: EngineTokenizer, markers: str) -> None:
        self.vocabulary = tokenizer.vocabulary
        self.endings = frozenset(tokenizer.eos_token_ids)
        self.control_tokens = _control_tokens(self.vocabulary)
        self._backend = tokenizer.backend_tokenizer
        self._markers = markers
        # The BOS and the EOS that the model wants around a text, each as a list of one token or of none.
        probe = self._backend.encode("\0")
        self.first: list[int] = probe.ids[:1] if probe.special_tokens_mask[0] else []
        self.last: list[int] = probe.ids[-1:] if probe.special_tokens_mask[-1] else []
        self.shown = functools.cache(self.bytes_shown)

    def bytes_shown(self, token: int) -> bytes:
        """What the token adds to a reply's text. `shown` is the same, with a cache."""
        kind = self.vocabulary.kinds[token]
        is_marker = kind == TokenType.CONTROL and self.vocabulary.tokens[token] in self._markers
        if token in self.endings or (kind in SILENT and not is_marker):
            return b""
        return self.vocabulary.bytes_of(token)

    def encode(self, text: str, context: int | None = None, parse_special: bool = True) -> list[int]:
        """The text's ids, with no BOS or EOS added. One far too long for the `context` is refused early."""
        self._refuse_if_far_too_long(text, context)
        backend = self._backend if parse_special else self._literal_backend
        try:
            # Unlike `encode`, this lets other threads run.
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        except (TypeError, UnicodeError):
            raise InputError("the text isn't valid Unicode") from None

    def head(self, text: str, count: int, parse_special: bool = False) -> list[int]:
        """At most this many ids from the text's start. A long text isn't encoded whole."""
        if count <= 0:
            return []
        return self.encode(text[: count * _CHARACTERS_PER_TOKEN], parse_special=parse_special)[:count]

    def tail(self, text: str, count: int) -> list[int]:
        """The same from its end."""
        if count <= 0:
            return []
        return self.encode(text[-count * _CHARACTERS_PER_TOKEN :], parse_special=False)[-count:]

    def locate(self, text: str, quoted: Sequence[int], context: int | None = None) -> Located:
        """The tokens that `encode` gives, except that a control token over a `quoted` position is taken as text."""
        self._refuse_if_far_too_long(text, context)
        whole = _located(self._backend, text)
        if not quoted:
            return whole

        # A real control token parts the text, so only a stretch between two of them has to be encoded again.
        result = Located([], [])
        first = 0
        for stop in [*self._real_control_tokens(whole, quoted), len(whole.ids)]:
            stretch = whole.part(first, stop)
            if not self.control_tokens.keys().isdisjoint(stretch.ids):
                stretch = self._as_text(text, whole.start_of(first), whole.start_of(stop))
            result.extend(stretch)
            result.extend(whole.part(stop, stop + 1))
            first = stop + 1
        return result

    def _real_control_tokens(self, tokens: Located, quoted: Sequence[int]) -> list[int]:
        """The indices of the control tokens that cover no quoted position."""
        indices = [index for index, token in enumerate(tokens.ids) if token in self.control_tokens]
        return [index for index in indices if not _has_any_between(quoted, tokens.start_of(index), tokens.ends[index])]

    def _as_text(self, text: str, start: int, end: int) -> Located:
        """The tokens of a stretch of the text, none of which is a control token."""
        stretch = _located(self._text_backend, text[start:end])
        result = Located([], [])
        for token, token_end in zip(stretch.ids, stretch.ends, strict=True):
            # Merging can arrive at a control token too, if the vocabulary has both of its halves.
            ids = self._characters_of(token) if token in self.control_tokens else [token]
            result.extend(Located(ids, [start + token_end] * len(ids)))
        return result

    def _characters_of(self, token: int) -> list[int]:
        model = self._backend.model
        return [piece.id for character in self.control_tokens[token] for piece in model.tokenize(character)]

    def _refuse_if_far_too_long(self, text: str, context: int | None) -> None:
        if not context or len(text) <= max(context, 2 * _SAMPLE_CHARACTERS):
            return
        least_tokens = 0
        for start in range(0, len(text), _SAMPLE_CHARACTERS):
            end = min(start + _SAMPLE_CHARACTERS, len(text))
            least_tokens += len(self.encode(text[start:end])) - _TOKENS_PER_CUT
            if least_tokens > context:
                raise ContextError(least_tokens * len(text) // end, context, is_estimate=True)

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids with exactly one BOS, if the model wants one. A chat template may have written it already."""
        return ids if ids[:1] == self.first else self.first + ids

    def decode(self, ids: list[int]) -> str:
        """The ids' text, with control tokens spelled out."""
        self.check(ids)
        return self._backend.decode(ids, skip_special_tokens=False)

    def check(self, ids: list[int]) -> None:
        """Refuse ids that are outside the vocabulary."""
        size = len(self.vocabulary.tokens)
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InputError(f"token ids run from {min(ids)} to {max(ids)}, but the vocabulary has only {size:,}")

    @functools.cached_property
    def _literal_backend(self) -> "tokenizers.Tokenizer":
        """It takes the spelling of a control token for plain text."""
        backend = copy.deepcopy(self._backend)
        backend.encode_special_tokens = True
        return backend

    @functools.cached_property
    def _text_backend(self) -> "tokenizers.Tokenizer":
        """It knows none of the `control_tokens`. It shares the merges, which would take a second to copy."""
        backend = type(self._backend)(self._backend.model)
        backend.normalizer = self._backend.normalizer
        backend.pre_tokenizer = self._backend.pre_tokenizer
        added = self._backend.get_added_tokens_decoder()
        backend.add_tokens([token for index, token in added.items() if index not in self.control_tokens])
        return backend


def _control_tokens(vocabulary: Vocabulary) -> dict[int, str]:
    """The spellings, by id, of the tokens that only a template may write."""
    # gpt-oss's headers are control tokens in the file, though the vocabulary calls them user-defined.
    stored_kinds = vocabulary.get_list("token_type", int, vocabulary.kinds)
    control = {}
    for index, (kind, stored_kind) in enumerate(zip(vocabulary.kinds, stored_kinds, strict=True)):
        if kind in (TokenType.NORMAL, TokenType.UNUSED):
            continue
        if kind in SILENT or stored_kind == TokenType.CONTROL:
            control[index] = vocabulary.tokens[index]
    return control


def _located(backend: "tokenizers.Tokenizer", text: str) -> Located:
    try:
        encoded = backend.encode_batch([text], add_special_tokens=False)[0]
    except (TypeError, UnicodeError):
        raise InputError("the text isn't valid Unicode") from None
    return Located(encoded.ids, [end for _, end in encoded.offsets])


def _has_any_between(positions: Sequence[int], start: int, end: int) -> bool:
    return bisect.bisect_left(positions, start) < bisect.bisect_left(positions, end)
