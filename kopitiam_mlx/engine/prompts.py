"""From a chat to its prompt's token ids, through whichever of a file's templates suits it."""

from typing import NamedTuple

from ..chat.messages import Chat
from ..chat.syntaxes import syntax_of
from ..chat.templates import CHATML, Prompt, Template
from ..files.model import ModelFile
from ..models.interface import EngineTokenizer
from .codec import Codec

_TEMPLATE_KEY = "tokenizer.chat_template"


class ChatPrompt(NamedTuple):
    """A chat as the model is given it."""

    rendered: Prompt
    ids: list[int]
    boundaries: list[int]  # the lengths, in tokens, that later prompts are likely to share


class Prompter:
    """Renders and tokenizes chats for one model, from any thread."""

    def __init__(self, tokenizer: EngineTokenizer) -> None:
        sources = _named_templates(tokenizer.vocabulary.file)
        default = tokenizer.chat_template or sources.get("default") or next(iter(sources.values()), None)
        self.has_template = bool(default)
        sources["default"] = default or CHATML
        special_tokens = {"bos_token": tokenizer.bos_token or "", "eos_token": tokenizer.eos_token or ""}
        self.codec = Codec(tokenizer, " ".join(syntax_of(source).all_markers for source in sources.values()))
        control_tokens = self.codec.control_tokens.values()
        self.templates = {name: Template(source, special_tokens, control_tokens) for name, source in sources.items()}

    def prompt(self, chat: Chat, context: int | None = None, finds_boundaries: bool = False) -> ChatPrompt:
        """The chat's prompt. One that is far too long for the `context` is refused before all of it is tokenized."""
        template = self.templates.get(_template_name_for(chat), self.templates["default"])
        rendered = template.prompt(chat, finds_boundaries)
        if not rendered.quoted and not rendered.boundaries:  # Tokenizing is quicker without positions.
            return ChatPrompt(rendered, self.codec.with_bos(self.codec.encode(rendered.text, context)), [])
        located = self.codec.locate(rendered.text, rendered.quoted, context)
        ids = self.codec.with_bos(located.ids)
        added_at_start = len(ids) - len(located.ids)
        boundaries = [added_at_start + located.tokens_before(offset) for offset in rendered.boundaries if offset]
        return ChatPrompt(rendered, ids, boundaries)


def _named_templates(file: ModelFile) -> dict[str, str]:
    keys = [key for key in file.metadata if key.startswith(f"{_TEMPLATE_KEY}.")]
    return {key.rpartition(".")[2]: file.get(key, str) for key in keys}


def _template_name_for(chat: Chat) -> str:
    if chat.offered:
        return "tool_use"
    return "rag" if chat.chat_template_kwargs.get("documents") else "default"
