"""The engine: one thread that owns a model, and answers requests from any other."""

import atexit
import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, Self, Unpack

import mlx.core as mx
import numpy as np

from ..chat.messages import Chat
from ..errors import InputError
from ..models.interface import EngineTokenizer, Model
from ..models.running.layer_runner import LayerRunner
from ..runner.cache_types import CacheType, cache_type_named
from ..support.sizes import Size, optional_bytes
from .arguments import ModelSource, cache_folder, known_options, loaded_model, plain_messages, text_or_ids
from .assembly import LoopSettings, decode_loop_for
from .budget import Budget
from .buffer_pool import limited_buffer_pool
from .drafting.choosing import draft_model_for
from .job import Job, Status
from .keywords import ChatOptions, ReplyOptions
from .loop import DecodeLoop
from .metrics import Metrics
from .options import OPTION_NAMES, checked, file_defaults, options_from
from .reply import Reply
from .requests import Preparer, Request, traits_of
from .shared_memory import MemoryShare
from .worker import Worker

PARALLEL = 32
TokenIds = Sequence[int] | np.ndarray | mx.array


class Engine:
    """Gives replies from one model, several at a time. Use it in a `with` block, or call `close`.

    It takes the model and the tokenizer that `km.load` gives, or a path to load.

    - `defaults` are options for every request, in place of those that the file recommends.
    - `parallel` is the most replies that run at once.
    - `memory` is the budget for weights and caches together, in bytes or as a text such as "12G".
    - `cache_memory` is the most of that for the prefix cache.
    - `cache_dir` is a folder in which the prefix cache is kept on disk too, up to `cache_disk` bytes. It holds prompts.
    - `draft` is for speculation: a smaller model with the same vocabulary, or the path of a drafter that was trained
      for the model. By default it is a matching drafter beside the model's file, or its own. False means none.
    - `cache_type` is "f16", which stores keys and values in the model's dtype, or "q8_0", which stores them in 8 bits.
    - `share` is for the server, whose engines share one budget.
    """

    def __init__(
        self,
        model: Model | ModelSource,
        tokenizer: EngineTokenizer | None = None,
        *,
        defaults: ReplyOptions | None = None,
        parallel: int = PARALLEL,
        memory: Size | None = None,
        cache_memory: Size | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_disk: Size | None = None,
        speculate: bool = True,
        draft: ModelSource | Literal[False] | None = None,
        cache_type: str | None = None,
        share: MemoryShare | None = None,
    ) -> None:
        if not isinstance(parallel, int) or parallel < 1:
            raise InputError(f"parallel must be a whole number, at least 1, not {parallel!r}")
        self.parallel = parallel
        self._settings = LoopSettings(
            parallel=parallel,
            memory=optional_bytes(memory, "memory"),
            cache_memory=optional_bytes(cache_memory, "cache_memory"),
            speculate=speculate,
            cache_folder=cache_folder(cache_dir, cache_disk),
            cache_type=cache_type_named(cache_type),
            share=share,
        )
        loaded = loaded_model(model if tokenizer is None else (model, tokenizer), "the model", memory=memory)
        file = loaded.tokenizer.vocabulary.file
        self.defaults = file_defaults(file) if defaults is None else known_options(defaults, OPTION_NAMES)
        options_from(self.defaults)  # A wrong default is refused now, and not in every request.
        self.metrics = Metrics()

        self._model = loaded.model
        self._draft_model = draft_model_for(loaded, draft, self._settings)
        loop = self._new_loop()
        self.preparer = Preparer(loaded.tokenizer, traits_of(self._model, loop.scheduler))

        self._limits = contextlib.ExitStack()
        if pool_bytes := loop.scheduler.budget.pool_bytes:
            self._limits.enter_context(limited_buffer_pool(pool_bytes))
        self._worker = Worker(loop)
        atexit.register(self.close)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[ChatOptions]) -> Reply:
        """Start an answer to messages in OpenAI's shapes. A part may also be `{"type": "image", "image": path}`."""
        return self.submit(self.chat_request(messages, **options))[0]

    def complete(self, prompt: str | TokenIds, **options: Unpack[ReplyOptions]) -> Reply:
        """Start a continuation of a text or of token ids. No chat template is applied."""
        given = known_options(options, OPTION_NAMES)
        return self.submit(Request(text_or_ids(prompt, "the prompt"), options_from(self.defaults, given)))[0]

    def embed(self, texts: str | Iterable[str | TokenIds]) -> np.ndarray:
        """A unit vector for each text, `[texts, hidden]`."""
        listed = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else texts
        self._follow_changes_to_model()
        embeddings = [self.preparer.embedding(text_or_ids(text, "each text")) for text in listed]
        try:
            for reply in self.start([embedding.job for embedding in embeddings]):
                reply.wait()
        finally:
            for embedding in embeddings:
                embedding.job.reply.cancel()
        return np.array([embedding.pooler.vector() for embedding in embeddings])

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its reply: the model's context, or what fits in memory."""
        return self.budget.context

    @property
    def has_vision(self) -> bool:
        """Whether a chat may have images."""
        return self.preparer.images.vision.projector is not None

    @property
    def context_with_q8_0(self) -> int:
        """What `context` would be in the same budget with `cache_type="q8_0"`."""
        if isinstance(self.loop.scheduler.sequences.runner, LayerRunner):  # It has no such cache.
            return self.context
        return self.budget.context_with(CacheType.Q8_0)

    def wait_until_asleep(self) -> None:
        """Wait until every reply has ended, and the engine has done its idle work, such as ranking Metal's kernels."""
        self._worker.wait_until_asleep()

    def close(self, wait: bool = True) -> None:
        """Stop the engine. Replies that haven't ended fail, and with a `cache_dir` their caches are saved."""
        self._worker.close(wait)
        if wait:
            atexit.unregister(self.close)
            self._limits.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    # The server and the commands use the rest. A chat becomes a request, which becomes a job for each of its choices.

    def chat_request(self, messages: Sequence[Mapping[str, Any]], **options: Unpack[ChatOptions]) -> Request:
        """The request that `chat` would submit."""
        given = known_options(options, {*OPTION_NAMES, *Chat.__struct_fields__})
        chat = checked({"messages": plain_messages(messages), **given}, Chat)
        return Request(chat, options_from(self.defaults, given))

    def submit(self, request: Request) -> list[Reply]:
        """Start a reply for each of the request's choices."""
        self._follow_changes_to_model()
        return self.start(self.preparer.jobs(request))

    def start(self, jobs: Sequence[Job]) -> list[Reply]:
        """Queue jobs that the `preparer` has made."""
        self._worker.add(jobs)
        return [job.reply for job in jobs]

    @property
    def loop(self) -> DecodeLoop:
        return self._worker.loop

    @property
    def budget(self) -> Budget:
        return self.loop.scheduler.budget

    @property
    def running_count(self) -> int:
        return sum(job.status is Status.RUNNING for job in self.loop.scheduler.running.copy())

    @property
    def is_asleep(self) -> bool:
        return self._worker.is_asleep

    @property
    def waiting_count(self) -> int:
        return len(self.loop.scheduler.waiting)

    def _new_loop(self) -> DecodeLoop:
        loop = decode_loop_for(self._model, self._draft_model, self._settings, self.metrics)
        self._model_version = self._model.runtime.version(self._model)
        return loop

    def _follow_changes_to_model(self) -> None:
        """A module that was swapped takes effect at the first request that finds no other running."""
        if self.running_count or self.waiting_count or self._model.runtime.version(self._model) == self._model_version:
            return

        def renewed() -> DecodeLoop:
            loop = self._new_loop()
            self.preparer.traits = traits_of(self._model, loop.scheduler)
            self.preparer.images.vision = self.preparer.traits.vision
            return loop

        self._worker.replace_loop(renewed)
