"""Our templates for Ollama's models, beside the real ones of their families."""

import pytest

from kopitiam_mlx.models.text.ollama_templates import FORMATS

from ..helpers.agent_sessions import rendered, said, template_of
from ..helpers.real_templates import real_source

pytestmark = pytest.mark.peer
REAL = {
    "chatml": "Qwen-Qwen2.5-7B-Instruct",
    "gemma": "google-gemma-2-2b-it",
    "gemma4": "google-gemma-4-31B-it",
    "glm": "GLM-4.7-Flash",
    "harmony": "openai-gpt-oss-120b",
    "llama3": "meta-llama-Llama-3.1-8B-Instruct",
    "mistral": "Mistral-Small-3.2-24B-Instruct-2506",
}
WITH_DEFAULT_SYSTEM = ("chatml", "llama3", "mistral")  # Their real templates make up a system prompt.
LLAMA31_DATES = "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n"  # Llama 3 itself has none.
TURNS = [said("user", " Hi "), said("assistant", "Hello\n"), said("user", "Bye")]


@pytest.mark.parametrize("think", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_a_chat_is_written_as_the_real_template_writes_it(name, think):
    ours = template_of(FORMATS[name].source)
    real = template_of(real_source(REAL[name]))
    chats = [[said("system", "Be brief."), *TURNS]] + ([] if name in WITH_DEFAULT_SYSTEM else [TURNS])
    for chat in chats:
        wanted = rendered(real, chat, tools=[], think=think).replace(LLAMA31_DATES, "")
        assert rendered(ours, chat, tools=[], think=think) == wanted


@pytest.mark.parametrize("name", FORMATS)
def test_a_reply_has_the_real_templates_markers_of_reasoning(name):
    assert template_of(FORMATS[name].source).syntax.reasoning == template_of(real_source(REAL[name])).syntax.reasoning
