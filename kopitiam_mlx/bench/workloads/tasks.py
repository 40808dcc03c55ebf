"""The work that users give a server, and the text that quality is measured on. All of it was written for this project.

The first set of texts was used while tuning, and the second never was.
"""

from pathlib import Path
from typing import NamedTuple

TEXTS = Path(__file__).with_name("texts")
TEXT_SETS = ("first", "second")
REUSING_TASKS = ("edit", "quote", "json")  # Their replies repeat much of their prompts.
DRAFTING_TASKS = (*REUSING_TASKS, "prose", "agent")  # These are timed with and without speculation.
# Under a time limit, the earlier ones have the first claim.
TASKS = ("prompt", "prose", "clients", "agent", "edit", "deep", "quote", "json", "long-prompt")
DEFAULT_TIME_LIMIT = 300  # seconds for each model, if no task is named

# The lengths of prompts and of replies, in tokens.
SHORT_PROMPT = 512
LONG_PROMPT = 8000
SHORT_REPLY = 32
PROSE_REPLY = 128
LONGEST_REUSING_REPLY = 256

Messages = list[dict[str, str]]


class _Reuse(NamedTuple):
    text_name: str
    instruction: str
    reply_opening: str


_REUSES = {
    "first": {
        "edit": _Reuse("code", "Rename the variable total to subtotal, and give the whole code again.", "```python\n"),
        "quote": _Reuse("document", "Quote this text in full, word for word.", '"The ferry'),
        "json": _Reuse("json", 'Give this JSON again, with "open" set to false.', "```json\n"),
    },
    "second": {
        "edit": _Reuse("code", "Rename calls to history, and give the whole code again.", "```javascript\n"),
        "quote": _Reuse("document", "Copy out these rules exactly as they are written.", "Members of"),
        "json": _Reuse("json", 'Rewrite this JSON with the key "sky" called "weather".', "```json\n"),
    },
}
_TOPICS = {
    "first": ("a lighthouse keeper", "why the sea is salty", "learning to cook", "a city at night"),
    "second": ("a lost dog", "how glaciers move", "the history of paper", "moving to a new country"),
}
_FORMS = ("a long story about", "a detailed essay on", "a long letter to a friend about", "a magazine article on")


class TaskPrompt(NamedTuple):
    """What a user asks for. Opening the reply for a small model keeps it on the task."""

    question: str
    reply_opening: str = ""

    @property
    def messages(self) -> Messages:
        messages = [{"role": "user", "content": self.question}]
        if self.reply_opening:
            messages.append({"role": "assistant", "content": self.reply_opening})
        return messages


def reusing_prompt(text_set: str, task: str) -> TaskPrompt:
    """The prompt of one of `REUSING_TASKS`: a text, and what to do with it."""
    reuse = _REUSES[text_set][task]
    text = (TEXTS / f"{text_set}-{reuse.text_name}.txt").read_text("utf-8")
    return TaskPrompt(f"{text}\n{reuse.instruction}", reuse.reply_opening)


def writing_prompts(text_set: str) -> list[TaskPrompt]:
    """Sixteen requests for free prose, one for each form and topic. The first four differ in both."""
    prompts = []
    for shift in range(len(_FORMS)):
        for index, topic in enumerate(_TOPICS[text_set]):
            form = _FORMS[(index + shift) % len(_FORMS)]
            prompts.append(TaskPrompt(f"Write {form} {topic}."))
    return prompts


def filler_length(task: str, context: int) -> int:
    """The length of the prompt of `prompt`, `long-prompt` or `deep`, in a model with this context."""
    return min(SHORT_PROMPT if task == "prompt" else LONG_PROMPT, context - SHORT_REPLY - 2)


def quality_text() -> str:
    """The default text for measuring quality: all the bundled texts, joined."""
    return "\n".join(path.read_text("utf-8") for path in sorted(TEXTS.glob("*.txt"), reverse=True))
