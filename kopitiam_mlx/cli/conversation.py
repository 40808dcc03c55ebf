"""A chat's messages and settings, and asking the model for the next reply."""

import bisect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..engine.engine import Engine
from ..engine.job import Job
from ..errors import ContextError, InputError
from ..support.text import counted
from . import streaming, texts
from .images import ImageFile
from .streaming import note
from .texts import PlainMessage

KEPT_FOR_REPLY = 0.25  # Old turns are left out until this fraction of the context is free.
Turn = list[PlainMessage]  # a user's message, and all that follows it until the next


class Conversation:
    """The turns so far, after any system prompt. Those that no longer fit the context are kept, but aren't sent."""

    def __init__(self, engine: Engine, system: str | None, settings: dict[str, Any]) -> None:
        """`settings` are options of `Engine.chat`."""
        self.engine = engine
        self.settings = settings
        self.opening = texts.opening(system)
        self._images: list[ImageFile] = []
        self._files: list[str] = []
        self.reset()

    def reset(self) -> None:
        """Forget the turns. The system prompt and the settings stay."""
        self.turns: list[Turn] = []
        self._first_sent = 0
        self._replies = 0
        self._drop_attachments()

    @property
    def messages(self) -> list[PlainMessage]:
        return self._messages_of(self.turns)

    def replace(self, messages: Sequence[PlainMessage]) -> None:
        """Go on from these messages, with their system prompt or with none."""
        self.reset()
        self.opening = []
        for message in messages:
            if not self.turns and message["role"] in ("system", "developer"):
                self.opening.append(message)
            elif not self.turns or message["role"] == "user":
                self.turns.append([message])
            else:
                self.turns[-1].append(message)

    def attach_images(self, paths: Sequence[Path]) -> None:
        """Keep these images for the next message."""
        images = list(map(ImageFile.read, paths))
        for image in images:
            image.check(self.engine)
        self._images += images
        for image in images:
            note(f"attached {image.path.name}")

    def attach_text(self, path: Path) -> None:
        """Keep this file's text for the next message."""
        text = texts.read_text(path, path)
        if "\0" in text:
            raise InputError(f"{path} isn't text in UTF-8")
        self._files.append(texts.checked_text(f"--- {path.name} ---\n{text}\n--- end of {path.name} ---"))
        note(f"attached {path.name}: {counted(len(text), 'character')}")

    def answer(self, text: str) -> None:
        """Send a message, with any attachments, and stream the reply."""
        earlier_turns = self.turns
        try:
            self._reply_to(earlier_turns, texts.message("user", "\n\n".join([*self._files, text]), self._images))
        except InputError:
            if self._drop_attachments():  # One that is refused mustn't spoil the next message too.
                note("dropped the attachments")
            raise
        finally:
            if self.turns is not earlier_turns:
                self._drop_attachments()

    def retry(self) -> None:
        """Stream another reply to the last message, in place of the one that it has."""
        if not self.turns or self.turns[-1][0]["role"] != "user":
            raise InputError("there is no message to answer again")
        self._reply_to(self.turns[:-1], self.turns[-1][0])

    def undo(self) -> None:
        """Drop what is attached to the next message, or else the last turn."""
        if self._drop_attachments():
            note("dropped the attachments")
            return
        if not self.turns:
            raise InputError("there is nothing to undo")
        self.turns.pop()
        self._replies = len(self.turns)
        self._first_sent = 0  # Older turns may fit again.
        note(f"dropped the last turn, which leaves {counted(len(self.turns), 'turn')}")

    def _drop_attachments(self) -> bool:
        had_any = bool(self._images or self._files)
        self._images = []
        self._files = []
        return had_any

    def _reply_to(self, earlier_turns: list[Turn], question: PlainMessage) -> None:
        """The conversation changes if the reply ends, or is interrupted after it has said something."""
        first_sent, job = self._fitted([*earlier_turns, [question]])
        if first_sent > self._first_sent:
            note(f"the context is full: dropped the oldest {counted(first_sent - self._first_sent, 'turn')}")
        (reply,) = self.engine.start([job])

        def keep() -> None:
            self.turns = [*earlier_turns, [question, reply.message]]
            self._first_sent = first_sent
            self._replies += 1

        try:
            streaming.stream(reply, self.engine.context)
        except KeyboardInterrupt:
            if reply.text or reply.reasoning:
                keep()
            raise
        keep()

    def _fitted(self, turns: list[Turn]) -> tuple[int, Job]:
        """The first turn that can be sent and leave space for a reply, and the job that starts from it."""
        context = self.engine.context
        max_tokens = self.settings.get("max_tokens", -1)
        longest_prompt = context - min(max_tokens if max_tokens > 0 else context, int(context * KEPT_FOR_REPLY))

        def job_if_it_fits(first: int) -> Job | None:
            try:
                job = self._job(turns[first:])
            except ContextError:
                return None
            return job if job.prompt_length <= longest_prompt else None

        if job := job_if_it_fits(self._first_sent):
            return self._first_sent, job
        last = len(turns) - 1
        first = bisect.bisect_left(range(last), True, self._first_sent, key=lambda first: bool(job_if_it_fits(first)))
        return first, self._job(turns[first:])

    def _job(self, turns: Sequence[Turn]) -> Job:
        settings = self.settings.copy()
        if settings.get("seed", -1) >= 0:  # Each reply has its own seed, so that they don't all draw alike.
            settings["seed"] = (settings["seed"] + self._replies) % 2**64
        return self.engine.preparer.jobs(self.engine.chat_request(self._messages_of(turns), **settings))[0]

    def _messages_of(self, turns: Sequence[Turn]) -> list[PlainMessage]:
        return [*self.opening, *(message for turn in turns for message in turn)]
