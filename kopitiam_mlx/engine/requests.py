"""Turning a request into jobs: templates, tokens and grammars. This runs in the caller's thread."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..chat.grammars import ReplyGrammar
from ..chat.messages import Chat, Signature
from ..chat.notation import Syntax
from ..chat.parsing import AnswerRule, Parser
from ..chat.templates import Prompt
from ..errors import InputError
from ..models.interface import EngineTokenizer, Model
from ..runner.drawing import RowDrawer
from .constraints import Constraint, GrammarCompiler
from .decoding import Decoder, ReasoningBudget
from .guiding import CallGuide
from .images.intake import ImageIntake, Vision, vision_of
from .images.prompt import PromptImages
from .job import Job, Sharing
from .observers import Pooler, PromptScorer
from .options import Options
from .prompts import ChatPrompt, Prompter
from .reply import Reply
from .sampling import sampler_for
from .scheduler import Scheduler
from .stopping import LineLimits

_POOLS_LAST = 3  # in a file's `pooling_type`
_SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"


class Request(NamedTuple):
    """A prompt and its options. Every interface translates what it is asked into one of these."""

    prompt: str | list[int] | Chat
    options: Options
    choices: int = 1
    earlier_tokens: Sequence[int] = ()  # They go before a chat's own, as an earlier prompt and its reply.
    line_limits: LineLimits | None = None


class ModelTraits(NamedTuple):
    """What a job has to know of the model and the runner that it is for."""

    context: int
    short_range: int | None  # LongRoPE's
    is_async: bool
    needs_checkpoints: bool
    vision: Vision = Vision()
    draw_rows: RowDrawer | None = None  # the backend's


def traits_of(model: Model, scheduler: Scheduler) -> ModelTraits:
    """The traits of a model that this scheduler runs."""
    return ModelTraits(
        context=scheduler.budget.context,
        short_range=model.description.short_range,
        is_async=scheduler.sequences.runner.is_async,
        needs_checkpoints=scheduler.sequences.needs_checkpoints,
        vision=vision_of(model, scheduler.sequences.runner),
        draw_rows=model.runtime.backend.draw_rows,
    )


class EmbeddingJob(NamedTuple):
    """A job that embeds one text."""

    job: Job
    pooler: Pooler  # It has the vector once the job's reply is done.


class _TokenizedPrompt(NamedTuple):
    ids: list[int]
    boundaries: Sequence[int] = ()
    grammar: str | None = None  # of the whole reply
    new_parser: Callable[[], Parser | None] = lambda: None
    reasoning_budget: ReasoningBudget | None = None
    call_grammar: ReplyGrammar | None = None  # if the reply may call a tool
    banned: Sequence[int] = ()
    images: PromptImages | None = None


class Preparer:
    """Turns requests into jobs for one model, from any thread."""

    def __init__(self, tokenizer: EngineTokenizer, traits: ModelTraits) -> None:
        self.file = tokenizer.vocabulary.file
        self.traits = traits
        self.images = ImageIntake(traits.vision)
        projector = traits.vision.projector
        self.prompter = Prompter(tokenizer, projector.row_token if projector else "")
        self.codec = self.prompter.codec
        self._compiler = GrammarCompiler(self.codec)
        ids = range(len(self.codec.vocabulary.tokens))
        self._suppressed = [token for token in self.file.get(_SUPPRESSED_KEY, list, []) if token in ids]

    def count(self, chat: Chat) -> int:
        """The tokens that the chat's prompt would have."""
        return len(self.chat_prompt(chat).ids)

    def chat_prompt(self, chat: Chat) -> ChatPrompt:
        """The prompt that the chat would have, however long."""
        marked = self.images.marked(chat)
        return self.prompter.prompt(marked.chat, images=marked.images)

    def jobs(self, request: Request) -> list[Job]:
        """A job for each of the request's choices."""
        options = request.options
        if isinstance(request.prompt, Chat):
            prompt = self._from_chat(request.prompt, options)
        else:
            prompt = _TokenizedPrompt(self._ids(request.prompt))
        if request.earlier_tokens:
            prompt = self._after(list(request.earlier_tokens), prompt)
        constraint: Constraint | None = None
        if prompt.grammar or options.grammar or options.json_schema is not None:
            constraint = self._compiler.constraint(options, prompt.grammar, options.strict_schema)
        # The choices of a request that isn't cached still share their prompt, in a scope of their own.
        scope = options.cache_salt if options.cache_prompt else object()
        sharing = Sharing(scope, options.cache_prompt and not options.prompt_logprobs, prompt.boundaries)

        banned = [*self._suppressed, *prompt.banned]

        def job(choice: int) -> Job:
            reply = Reply(prompt.ids, self.codec, options.stops, prompt.new_parser(), request.line_limits)
            vocabulary = len(self.codec.vocabulary.tokens)
            sampler = sampler_for(
                options, vocabulary, self.codec.endings, self.traits.is_async, choice, banned, self.traits.draw_rows
            )
            own_constraint = constraint.copy() if constraint else None
            guide = CallGuide(reply, prompt.call_grammar, self._compiler) if prompt.call_grammar else None
            return Job(
                reply,
                Decoder(reply, sampler, self.codec.endings, own_constraint, prompt.reasoning_budget, guide),
                context=self.traits.context,
                max_tokens=options.max_tokens,
                sharing=sharing,
                observer=PromptScorer(reply, sampler) if options.prompt_logprobs else None,
                speculates=options.speculate,
                short_range=self.traits.short_range,
                images=prompt.images,
            )

        return list(map(job, range(request.choices)))

    def _from_chat(self, chat: Chat, options: Options) -> _TokenizedPrompt:
        marked = self.images.marked(chat, options.cache_salt if options.cache_prompt else secrets.token_hex())
        traits = self.traits
        prompt, ids, boundaries, runs = self.prompter.prompt(
            marked.chat, traits.context, traits.needs_checkpoints, marked.images
        )
        tools = _callable_tools(chat, prompt.syntax)
        answer = _answer_rule(chat, options)
        grammar = ReplyGrammar(prompt.syntax, tools, chat.parallel_tool_calls, answer)
        grammar.check_strict_tools()
        forbids_calls = bool(chat.tools) and chat.tool_choice == "none"
        schemas = {tool.name: tool.parameters or {} for tool in tools}
        most_calls = None if chat.parallel_tool_calls else 1
        reasoning_budget = None
        if options.reasoning_budget >= 0:
            reasoning_budget = ReasoningBudget(options.reasoning_budget, self.codec.encode(prompt.syntax.reasoning.end))
        return _TokenizedPrompt(
            ids=ids,
            boundaries=boundaries,
            grammar=_reply_grammar(grammar, prompt, forbids_calls),
            new_parser=functools.partial(Parser, prompt.syntax, schemas, most_calls, prompt.opening, answer),
            reasoning_budget=reasoning_budget,
            call_grammar=grammar if tools else None,
            banned=self._opening_tags(prompt.syntax) if forbids_calls else (),
            images=self.images.placed(marked, runs),
        )

    def _after(self, earlier: list[int], prompt: _TokenizedPrompt) -> _TokenizedPrompt:
        """The prompt, less its BOS, after earlier tokens."""
        if prompt.images:
            raise InputError("a prompt with images can't follow earlier tokens; send the whole chat as messages")
        self.codec.check(earlier)
        return prompt._replace(ids=self.codec.with_bos(earlier) + prompt.ids[len(self.codec.first) :], boundaries=())

    def _opening_tags(self, syntax: Syntax) -> list[int]:
        """The tokens that are by themselves the opening tag of a call."""
        ids = self.codec.vocabulary.ids
        return [ids[form.start] for form in syntax.forms if not form.is_bare and form.start in ids]

    def embedding(self, text: str | list[int]) -> EmbeddingJob:
        """The job that embeds this text."""
        pooler = Pooler(takes_last=self.file.get(f"{self.file.architecture}.pooling_type", int, 0) == _POOLS_LAST)
        job = Job(
            Reply(self._ids(text)),
            decoder=None,
            context=self.traits.context + 1,  # It needs no room for a reply.
            max_tokens=0,
            sharing=Sharing(scope=object(), is_stored=False),
            observer=pooler,
            short_range=self.traits.short_range,
        )
        return EmbeddingJob(job, pooler)

    def _ids(self, prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            if not prompt:
                raise InputError("the prompt is empty")
            return self.codec.with_bos(self.codec.encode(prompt, self.traits.context)) + self.codec.last
        self.codec.check(prompt)
        return prompt


def _callable_tools(chat: Chat, syntax: Syntax) -> list[Signature]:
    tools = [] if chat.tool_choice == "none" else chat.demanded or chat.offered
    if tools and not syntax.is_known:
        raise InputError(
            "this model's chat template writes tool calls in a syntax that isn't supported, so its calls couldn't be "
            'read. Leave out the tools, or set tool_choice to "none"'
        )
    return tools


def _answer_rule(chat: Chat, options: Options) -> AnswerRule:
    if chat.demanded:
        return AnswerRule.FORBIDDEN
    has_format = bool(options.grammar) or options.json_schema is not None
    return AnswerRule.FORMATTED if has_format else AnswerRule.FREE


def _reply_grammar(grammar: ReplyGrammar, prompt: Prompt, forbids_calls: bool) -> str | None:
    """The grammar with which the reply starts. None if it starts unconstrained."""
    # Where a header makes a message a call, there is no tag to ban, so the grammar has to lead to the answer's header.
    needs_answer_header = forbids_calls and prompt.syntax.channels is not None
    if grammar.answer is AnswerRule.FREE and not needs_answer_header:
        return None
    reasoning = prompt.syntax.reasoning
    if reasoning.answer in prompt.opening:  # The prompt has opened the answer already.
        reasoning = reasoning._replace(answer="")
    return grammar.of_reply(reasoning, prompt.reasoning_state)
