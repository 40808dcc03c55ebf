"""The work that users give a server, and the text that quality is measured on. All of it was written for this project.

The first set of texts was used while tuning, and the second never was.
"""

from pathlib import Path
from typing import NamedTuple

TEXTS = Path(__file__).with_name("texts")
SETS = ("first", "second")
REUSING, WRITING = ("edit", "quote", "json"), ("prose",)
TASKS = (*REUSING, *WRITING, "clients", "deep", "prompt", "long-prompt")
# By set and task: what is asked about which text, and how the reply is begun, which keeps a small model on the task.
_REUSES = {
    ("first", "edit"): ("code", "Rename the variable total to subtotal, and give the whole code again.", "```python\n"),
    ("first", "quote"): ("document", "Quote this text in full, word for word.", '"The ferry'),
    ("first", "json"): ("json", 'Give this JSON again, with "open" set to false.', "```json\n"),
    ("second", "edit"): ("code", "Rename calls to history, and give the whole code again.", "```javascript\n"),
    ("second", "quote"): ("document", "Copy out these rules exactly as they are written.", "Members of"),
    ("second", "json"): ("json", 'Rewrite this JSON with the key "sky" called "weather".', "```json\n"),
}
_TOPICS = {
    "first": ("a lighthouse keeper", "why the sea is salty", "learning to cook", "a city at night"),
    "second": ("a lost dog", "how glaciers move", "the history of paper", "moving to a new country"),
}
_FORMS = ("a long story about", "a detailed essay on", "a long letter to a friend about", "a magazine article on")


class Asked(NamedTuple):
    question: str
    opening: str = ""

    @property
    def messages(self) -> list[dict[str, str]]:
        begun = [{"role": "assistant", "content": self.opening}] * bool(self.opening)
        return [{"role": "user", "content": self.question}, *begun]


def reusing(texts: str, task: str) -> Asked:
    name, request, opening = _REUSES[texts, task]
    return Asked(f"{(TEXTS / f'{texts}-{name}.txt').read_text('utf-8')}\n{request}", opening)


def writing(texts: str) -> list[Asked]:
    """Sixteen, of which the first four differ in both form and topic."""
    topics = _TOPICS[texts]
    return [Asked(f"Write {_FORMS[(n + n // 4) % 4]} {topics[n % 4]}.") for n in range(16)]


def quality_text() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(TEXTS.glob("*.txt"), reverse=True))
