"""The types of what `km.load` gives. Both objects are mlx-lm's, whose classes have no annotations of their own."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import mlx.core as mx

if TYPE_CHECKING:
    import tokenizers

    from .describing.description import Description
    from .for_mlx_lm.streaming import Detokenizer
    from .running.runtime import Runtime
    from .text.vocabulary import Vocabulary


class Model(Protocol):
    """One of mlx-lm's models, which is an `mlx.nn.Module`, on our weights."""

    description: "Description"
    runtime: "Runtime"

    def __call__(self, inputs: mx.array, cache: Any = None, input_embeddings: mx.array | None = None) -> mx.array:
        """From token ids, `[batch, length]`, to logits. `cache` is from mlx-lm's `make_prompt_cache`."""

    @property
    def layers(self) -> list[Any]:
        """mlx-lm's modules, one for each layer."""

    @property
    def state(self) -> dict[str, Any]:
        """All that the module holds."""

    def parameters(self) -> dict[str, Any]:
        """Its plain arrays, such as the norms' weights. The quantized matrices aren't among them."""

    def eval(self) -> object:
        """Leave training mode, as in `mlx.nn.Module`."""

    def __getitem__(self, name: str) -> Any:
        """The child module of this name."""

    def head(self, hidden: mx.array) -> mx.array:
        """From final hidden states to logits."""

    def as_traced(self, inputs: mx.array, cache: Any) -> mx.array:
        """The call that a trace records."""


class EngineTokenizer(Protocol):
    """All that the engine needs of a tokenizer."""

    @property
    def vocabulary(self) -> "Vocabulary":
        """The file's tokens."""

    @property
    def backend_tokenizer(self) -> "tokenizers.Tokenizer":
        """The `tokenizers` library's object, which does the encoding."""

    @property
    def chat_template(self) -> str | None:
        """The source of the default template, in Jinja."""

    @property
    def bos_token(self) -> str | None:
        """The spelling of the token that starts a text."""

    @property
    def eos_token(self) -> str | None:
        """The spelling of the token that ends a text."""

    @property
    def eos_token_ids(self) -> Collection[int]:
        """The tokens that end a reply."""


class Tokenizer(EngineTokenizer, Protocol):
    """mlx-lm's `TokenizerWrapper`, for a file's vocabulary."""

    chat_template: str | None
    bos_token: str | None
    eos_token: str | None

    @property
    def detokenizer(self) -> "Detokenizer":
        """A new detokenizer, which turns a stream of tokens into text."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text. `add_special_tokens` adds BOS or EOS if the model wants them."""

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of some ids."""

    def apply_chat_template(self, conversation: Sequence[Any], **options: Any) -> Any:
        """As in transformers: ids, or with `tokenize=False` a text."""
