"""The engine: one thread that owns a model, and answers requests from any other."""

import atexit
import operator
import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import mlx.core as mx
import numpy as np

from ..chat.messages import Chat
from ..errors import InputError, UnsupportedError
from ..models.draft_layer import draft_layer_of
from ..models.stepping import stepper_for
from .budget import budget_for, wired
from .job import Job
from .options import ALIASES, Options, checked, file_defaults, options_from
from .reply import Reply
from .requests import Preparer, Request
from .sampling import on_host
from .scheduler import Scheduler

PARALLEL = 32


class ClosedError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("the engine is shutting down")


class Engine:
    """Replies from a model and tokenizer of `km.load`, several at a time. It is a context manager.

    `defaults` are options for every request, in place of those that the file recommends. `memory` is the bytes that
    weights and caches may take together, and `cache_memory` the most of it for the prefix cache. `draft` is a smaller
    model and its tokenizer, to guess tokens with.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        defaults: dict[str, Any] | None = None,
        parallel: int = PARALLEL,
        memory: int | None = None,
        cache_memory: int | None = None,
        speculate: bool = True,
        draft: tuple[Any, Any] | None = None,
    ) -> None:
        if parallel < 1:
            raise InputError("parallel must be at least 1")
        if draft:
            _check_draft(tokenizer, draft[1])
        file = tokenizer.detokenizer.vocabulary.file
        stepper = stepper_for(model, (draft[0] if draft else draft_layer_of(model, file)) if speculate else None)
        stepper.prepare()
        if not stepper.is_lazy:
            on_host.prepared()
        self.parallel, self.budget = parallel, budget_for(model, stepper, memory, cache_memory)
        self.preparer = Preparer(tokenizer, stepper, self.budget.context)
        self.defaults = file_defaults(file) if defaults is None else _known(defaults)
        self._scheduler = Scheduler(stepper, self.budget, parallel, speculate)
        self._has_work, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="kopitiam-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply: the model's context, or what fits in memory."""
        return self.budget.context

    def complete(self, prompt: str | Sequence[int], **options: Any) -> Reply:
        """Continue a text, or token ids."""
        given = prompt if isinstance(prompt, str) else checked(np.asarray(prompt).tolist(), list[int])
        return self.submit(Request(given, options_from(self.defaults, _known(options))))[0]

    def chat(self, messages: list[dict[str, Any]], **options: Any) -> Reply:
        """Answer messages in OpenAI's shapes. The options include `tools`, `tool_choice` and `think`."""
        return self.submit(self.chat_request(messages, **options))[0]

    def chat_request(self, messages: list[dict[str, Any]], **options: Any) -> Request:
        chat = checked({"messages": messages, **_known(options, Chat.__struct_fields__)}, Chat)
        return Request(chat, options_from(self.defaults, options))

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """A unit vector for each text."""
        jobs = list(map(self.preparer.embedding, [texts] if isinstance(texts, str) else texts))
        try:
            for reply in self.start(jobs):
                reply.wait()
        finally:
            for job in jobs:
                job.reply.cancel()
        return np.array([job.vector() for job in jobs])

    def submit(self, request: Request) -> list[Reply]:
        return self.start(self.preparer.jobs(request))

    def start(self, jobs: Sequence[Job]) -> list[Reply]:
        with self._has_work:
            if self._is_closed:
                raise ClosedError
            self._scheduler.waiting.extend(jobs)
            self._has_work.notify()
        return [job.reply for job in jobs]

    def close(self, wait: bool = True) -> None:
        """Replies that haven't ended fail."""
        with self._has_work:
            self._is_closed = True
            self._has_work.notify()
        if wait:
            self._thread.join()
            atexit.unregister(self.close)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def _waited_for_work(self) -> bool:
        with self._has_work:
            self._has_work.wait_for(lambda: self._is_closed or self._scheduler.waiting)
        return not self._is_closed

    def _run(self) -> None:
        scheduler = self._scheduler
        try:
            while self._waited_for_work():
                try:
                    with wired():
                        while not self._is_closed and scheduler.step():
                            pass
                    mx.clear_cache()
                except Exception as error:  # No job was to blame. Later ones may still work.
                    scheduler.fail_all(error)
        finally:
            self._is_closed = True
            scheduler.fail_all(ClosedError())
            scheduler.prefixes.shrink_to(0)
            # Otherwise MLX frees this thread's state after `join` returns, and aborts if Python is exiting by then.
            mx.clear_streams()


def _check_draft(*tokenizers: Any) -> None:
    """Models of one family may differ in their padding and in a few special tokens."""
    ours, theirs = (tokenizer.detokenizer.vocabulary for tokenizer in tokenizers)
    if sum(map(operator.eq, ours.tokens, theirs.tokens)) < 0.99 * max(len(ours.tokens), len(theirs.tokens)):
        raise InputError(f"the draft model {theirs.file.name} has another vocabulary than {ours.file.name}")


def _known(options: dict[str, Any], more: Sequence[str] = ()) -> dict[str, Any]:
    if unknown := options.keys() - {*Options.__struct_fields__, *ALIASES, *more}:
        raise InputError(f"there is no option {min(unknown)!r}")
    return options
