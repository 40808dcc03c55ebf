"""Holding a reply to a grammar, with llguidance."""

import json
import threading
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from ..chat.grammars import ANSWER, guided
from ..errors import InputError
from .codec import Codec
from .options import MOST_GRAMMAR_CHARACTERS, Options

_SPECIAL = b"\xff"  # llguidance's sign for a token that no text spells
_LEAD = "\x02"  # Text is tokenized after this, so that SentencePiece puts no space before it.


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int, source: str) -> None:
        self._matcher, self._vocabulary, self._source = matcher, vocabulary, source
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self._source)

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)

    def take(self, token: int) -> bool:
        """Whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"{self._source} can't be used: {self._matcher.get_error().strip()[:300]}")


class _Tokens:
    """What llguidance asks of a tokenizer. Markers are plain text to it, however the vocabulary spells them."""

    bos_token_id = None

    def __init__(self, codec: Codec) -> None:
        self._codec, self._lead, self.eos_token_id = codec, codec.encode(_LEAD), min(codec.endings, default=0)
        shown = map(codec.shown.__wrapped__, range(len(codec.vocabulary.tokens)))
        self.tokens = [piece or _SPECIAL + b"<[%d]>" % token for token, piece in enumerate(shown)]

    def __call__(self, text: str | bytes) -> list[int]:
        text = text.decode() if isinstance(text, bytes) else text
        for parse_special in (True, False):
            ids = self._codec.encode(_LEAD + text, parse_special=parse_special)[len(self._lead) :]
            if b"".join(map(self._codec.shown, ids)) == text.encode():
                return ids
        return [self.tokens.index(bytes([byte])) for byte in text.encode()]


class Compiler:
    def __init__(self, codec: Codec) -> None:
        self._codec, self._lock = codec, threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None

    def constraint(self, options: Options, around: str | None) -> Constraint:
        """`around` is the grammar of the whole reply, if that is more than the answer that the options describe."""
        grammars: list[dict[str, Any]] = [{"lark_grammar": around}] if around else []
        source = "grammar" if options.grammar else "tools" if options.json_schema is None else "the JSON schema"
        try:
            if options.grammar:
                grammars.append({"name": ANSWER, "lark_grammar": any_to_lark(options.grammar)})
            elif options.json_schema is not None:
                grammars.append({"name": ANSWER, "json_schema": guided(options.json_schema)})
            text = json.dumps({"grammars": grammars})
        except Exception as error:  # The reader of GBNF raises plain exceptions.
            raise InputError(f"{source} can't be read: {str(error)[:300]}") from None
        if len(text) > 8 * MOST_GRAMMAR_CHARACTERS:
            raise InputError(f"{source} is over the limit of {8 * MOST_GRAMMAR_CHARACTERS:,} characters")
        limits, tokenizer = llguidance.LLParserLimits(verbose_errors=False), self._prepared()
        matcher = llguidance.LLMatcher(tokenizer, text, log_level=0, limits=limits)
        constraint = Constraint(matcher, tokenizer.vocab_size, source)
        constraint.allowed()  # Some faults show only now.
        return constraint

    def _prepared(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                tokens = llguidance.TokenizerWrapper(_Tokens(self._codec))
                self._tokenizer = llguidance.LLTokenizer(tokens, eos_token=sorted(self._codec.endings) or None)
            return self._tokenizer
