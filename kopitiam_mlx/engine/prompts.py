"""From a chat to its prompt's token ids, through whichever of a file's templates suits it."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from ..chat.messages import Chat
from ..chat.syntaxes import syntax_of
from ..chat.templates import CHATML, Prompt, Template
from ..files.model import ModelFile
from ..models.interface import EngineTokenizer
from ..vision.interface import CheckedImage
from .codec import Codec
from .images.prompt import ImageRun, laid_out

_TEMPLATE_KEY = "tokenizer.chat_template"


class ChatPrompt(NamedTuple):
    """A chat as the model is given it."""

    rendered: Prompt
    ids: list[int]
    boundaries: list[int]  # the lengths, in tokens, that later prompts are likely to share
    runs: Sequence[ImageRun] = ()


class Prompter:
    """Renders and tokenizes chats for one model, from any thread. `row_token` holds the places of an image's rows."""

    def __init__(self, tokenizer: EngineTokenizer, row_token: str = "") -> None:
        self._row_id = tokenizer.vocabulary.ids.get(row_token, 0) if row_token else 0
        sources = template_sources(tokenizer.vocabulary.file, tokenizer.chat_template or "")
        self.has_template = sources["default"] is not CHATML
        special_tokens = {"bos_token": tokenizer.bos_token or "", "eos_token": tokenizer.eos_token or ""}
        self.codec = Codec(tokenizer, " ".join(syntax_of(source).all_markers for source in sources.values()))
        control_tokens = self.codec.control_tokens.values()
        self.templates = {name: Template(source, special_tokens, control_tokens) for name, source in sources.items()}

    def prompt(
        self,
        chat: Chat,
        context: int | None = None,
        finds_boundaries: bool = False,
        images: Sequence[CheckedImage] = (),
    ) -> ChatPrompt:
        """The chat's prompt. One that is far too long for the `context` is refused before all of it is tokenized.

        `images` are those that its marks stand for.
        """
        template = self.templates.get(_template_name_for(chat), self.templates["default"])
        rendered = template.prompt(chat, finds_boundaries)
        runs: list[ImageRun] = []
        if images:
            rendered, runs = laid_out(rendered, images)
        if not (rendered.quoted or rendered.boundaries or runs):  # Tokenizing is quicker without positions.
            return ChatPrompt(rendered, self.codec.with_bos(self.codec.encode(rendered.text, context)), [])
        located = self.codec.locate(rendered.text, rendered.quoted, context)
        ids = self.codec.with_bos(located.ids)
        added_at_start = len(ids) - len(located.ids)
        boundaries = [added_at_start + located.tokens_before(offset) for offset in rendered.boundaries if offset]
        runs = [run._replace(start=added_at_start + bisect.bisect_right(located.ends, run.start)) for run in runs]
        return self._with_rows(rendered, ids, boundaries, runs)

    def _with_rows(self, rendered: Prompt, ids: list[int], boundaries: list[int], runs: list[ImageRun]) -> ChatPrompt:
        """Make places for the runs' rows among the text's tokens."""
        placed = []
        added = 0
        for run in runs:
            start = run.start + added
            ids[start:start] = [self._row_id] * run.grid.size
            boundaries = [length + run.grid.size if length > start else length for length in boundaries]
            placed.append(run._replace(start=start))
            added += run.grid.size
        return ChatPrompt(rendered, ids, boundaries, placed)


def template_sources(file: ModelFile, main: str | None = None) -> dict[str, str]:
    """A file's chat templates by name, among which is always "default". `main` replaces the one that has no name."""
    keys = [key for key in file.metadata if key.startswith(f"{_TEMPLATE_KEY}.")]
    sources = {key.rpartition(".")[2]: file.get(key, str) for key in keys}
    main = file.get(_TEMPLATE_KEY, str, "") if main is None else main
    return sources | {"default": main or sources.get("default") or next(iter(sources.values()), "") or CHATML}


def _template_name_for(chat: Chat) -> str:
    if chat.offered:
        return "tool_use"
    return "rag" if chat.chat_template_kwargs.get("documents") else "default"
