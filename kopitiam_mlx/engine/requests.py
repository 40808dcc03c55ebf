"""Turning a request into jobs: templates, tokens and grammars. This runs in the caller's thread."""

import functools
from typing import Any, NamedTuple

from ..chat.grammars import ReplyGrammar
from ..chat.messages import Chat
from ..chat.parsing import Parser
from ..chat.templates import CHATML, Prompt, Template
from ..errors import InputError
from ..models.stepping.base import Stepper
from .codec import Codec
from .constraints import Compiler, Constraint
from .job import Embedding, Job
from .options import Options
from .reply import Reply
from .sampling import sampler_for
from .sampling.base import Sampler

_TEMPLATE_KEY = "tokenizer.chat_template"
_POOLS_LAST = 3  # in a file's `pooling_type`


class Request(NamedTuple):
    """What every interface translates to."""

    prompt: str | list[int] | Chat
    options: Options
    choices: int = 1


class Preparer:
    def __init__(self, tokenizer: Any, stepper: Stepper[Any], context: int) -> None:
        self.file, self._stepper, self._context = tokenizer.detokenizer.vocabulary.file, stepper, context
        named = (key for key in self.file.metadata if key.startswith(f"{_TEMPLATE_KEY}."))
        sources = {key.rpartition(".")[2]: self.file.get(key, str) for key in named}
        default = tokenizer.chat_template or sources.get("default") or next(iter(sources.values()), None)
        self.has_template = bool(default)
        tokens = {"bos_token": tokenizer.bos_token or "", "eos_token": tokenizer.eos_token or ""}
        self.templates = {
            name: Template(text, tokens) for name, text in {**sources, "default": default or CHATML}.items()
        }
        self.codec = Codec(tokenizer, " ".join(template.syntax.all_markers for template in self.templates.values()))
        self._compiler = Compiler(self.codec)

    def rendered(self, chat: Chat, finds_boundaries: bool = False) -> Prompt:
        name = "tool_use" if chat.offered else "rag" if chat.chat_template_kwargs.get("documents") else "default"
        return self.templates.get(name, self.templates["default"]).prompt(chat, finds_boundaries)

    def count(self, chat: Chat) -> int:
        return len(self.codec.started(self.codec.encode(self.rendered(chat).text)))

    def jobs(self, request: Request) -> list[Job]:
        (given, options, choices), codec = request, self.codec
        parser, around, boundaries, reasoning_end = lambda: None, None, [], []
        if isinstance(given, Chat):
            prompt = self.rendered(given, finds_boundaries=bool(self._stepper.mark_bytes(1)))
            ids, around = codec.started(codec.encode(prompt.text, self._context)), _grammar(given, prompt, options)
            boundaries = codec.tokens_before(ids, prompt.text, prompt.boundaries) if prompt.boundaries else []
            schemas = {tool.name: tool.parameters or {} for tool in given.offered}
            parser = functools.partial(
                Parser, prompt.syntax, schemas, None if given.parallel_tool_calls else 1, prompt.opening
            )  # type: ignore[assignment]
            reasoning_end = codec.encode(prompt.syntax.reasoning.end) if options.reasoning_budget >= 0 else []
        else:
            ids = self._ids(given)
        constraint: Constraint | None = None
        if around or options.grammar or options.json_schema is not None:
            constraint = self._compiler.constraint(options, around)
        jobs = []
        for choice in range(choices):
            job = Job(
                Reply(ids, codec, options.stops, parser()), options, self._sampler(options, choice), self._context
            )
            job.endings, job.boundaries, job.reasoning_end = codec.endings, boundaries, reasoning_end
            job.constraint = constraint and constraint.copy()
            jobs.append(job)
        return jobs

    def embedding(self, text: str | list[int]) -> Embedding:
        pools_last = self.file.get(f"{self.file.architecture}.pooling_type", int, 0) == _POOLS_LAST
        return Embedding(Reply(self._ids(text)), self._sampler(Options()), self._context + 1, pools_last)

    def _ids(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            if not prompt:
                raise InputError("the prompt is empty")
            return self.codec.started(self.codec.encode(prompt, self._context)) + self.codec.last
        self.codec.check(prompt)
        return prompt

    def _sampler(self, options: Options, choice: int = 0) -> Sampler:
        return sampler_for(
            options, len(self.codec.vocabulary.tokens), self.codec.endings, self._stepper.is_lazy, choice
        )


def _grammar(chat: Chat, prompt: Prompt, options: Options) -> str | None:
    """Of the whole reply, if anything constrains it."""
    is_formatted, demanded = bool(options.grammar) or options.json_schema is not None, chat.demanded
    grammar = ReplyGrammar(prompt.syntax.spelling, demanded or chat.offered, chat.parallel_tool_calls)
    if demanded or is_formatted:
        reasoning = prompt.syntax.reasoning
        if reasoning.answer in prompt.opening:
            reasoning = reasoning._replace(answer="")
        return grammar.exact(reasoning, prompt.thinks, has_answer=not demanded)
    return grammar.free() if any(tool.strict for tool in chat.offered) else None
