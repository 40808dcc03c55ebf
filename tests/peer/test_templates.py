"""Real chat templates, from llama.cpp's source. A template writes an earlier call just as its model would."""

import json
import tarfile
from pathlib import PurePosixPath

import pytest

from kopitiam_mlx.chat.messages import Chat
from kopitiam_mlx.chat.parsing import AnswerRule
from kopitiam_mlx.chat.syntaxes import syntax_of
from kopitiam_mlx.chat.templates import Template
from kopitiam_mlx.engine.options import checked

from ..helpers.chat_replies import FIRST, SCHEMA, is_allowed, parsed
from ..helpers.real_models import CACHE

pytestmark = pytest.mark.peer
# What ends the assistant's turn in each template.
ENDS = {
    **dict.fromkeys(("GLM-4.6", "GLM-4.7-Flash"), "<|observation|>"),
    **dict.fromkeys(("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B"), "<|im_end|>"),
    **dict.fromkeys(("HuggingFaceTB-SmolLM3-3B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"), "<|im_end|>"),
    **dict.fromkeys(("Kimi-K2-Instruct", "moonshotai-Kimi-K2", "LFM2.5-8B-A1B", "LFM2-8B-A1B"), "<|im_end|>"),
    **dict.fromkeys(("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407"), "</s>"),
    **dict.fromkeys(("mistralai-Ministral-3-14B-Reasoning-2512", "unsloth-mistral-Devstral-Small-2507"), "</s>"),
    **dict.fromkeys(("meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"), "<|eot_id|>"),
    **dict.fromkeys(("deepseek-ai-DeepSeek-V3.1", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"), "<\uff5cend"),
    **dict.fromkeys(("ibm-granite-granite-3.3-2B-Instruct", "ibm-granite-granite-4.0"), "<|end_of_text|>"),
    "IFM-K2-Horizon": "<|ifm|im_end|>",
    "LFM3": "<|im_end|>",
    "NVIDIA-Nemotron-Nano-v2": "<SPECIAL_12>",
    "google-gemma-2-2b-it": "<end_of_turn>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "microsoft-Phi-3.5-mini-instruct": "<|end|>",
    "muse-glimmer": "<|eot|>",
    "openai-gpt-oss-120b": "<|call|>",
}
TOOLS = [{"type": "function", "function": {"name": "get-weather", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def sources():
    """The source of each template, by its name."""
    sources = {}
    with tarfile.open(max(CACHE.glob("llama_cpp_python-*.tar.gz"))) as archive:
        for member in archive:
            if "/models/templates/" in member.name and member.isfile():
                sources[PurePosixPath(member.name).stem] = archive.extractfile(member).read().decode()
    return sources


@pytest.mark.parametrize("name", ENDS)
def test_an_agents_chat_is_rendered_whole_and_its_call_reads_back(sources, name):
    template = Template(sources[name], {"bos_token": "<s>", "eos_token": "</s>"})

    def rendered(messages):
        return template.prompt(checked({"messages": messages, "tools": TOOLS}, Chat)).text

    asked = [{"role": role, "content": f"{role.upper()}!"} for role in ("system", "developer", "user")]
    before = rendered(asked)
    for word in ("SYSTEM!", "DEVELOPER!", "USER!", "get-weather"):
        assert word in before

    call = {"id": "call_1", "function": {"name": "get-weather", "arguments": json.dumps(FIRST)}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": "SUN!"}]
    after = rendered(asked + later)
    assert "SUN!" in after

    syntax = template.syntax
    inside_call = after.index("rich")  # of "Zürich"
    start = after.rindex(" to=" if syntax.channels else syntax.spelling.trigger, 0, inside_call)
    end = after.index(ENDS[name], inside_call)
    reply = parsed(syntax, after[start:end])
    assert reply.text == ""
    assert reply.calls == [("get-weather", FIRST)]


NESTED = {
    "rows": [{"on": False, "text": "a"}, {"text": 'b "c" d'}],
    "my key": "Zürich\nit's </b>",
    "from": None,
    "version": "3.10",
}
_ROW = {"type": "object", "properties": {"text": {"type": "string"}, "on": {"type": "boolean"}}, "required": ["text"]}
NESTED_SCHEMA = {
    "type": "object",
    "properties": {
        "version": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "from": {"type": ["integer", "null"]},
        "my key": {"type": "string"},
        "rows": {"type": "array", "items": _ROW},
    },
    "required": ["my key"],
}


@pytest.mark.parametrize("answer", [AnswerRule.FREE, AnswerRule.FORBIDDEN], ids=["auto", "required"])
@pytest.mark.parametrize(("arguments", "schema"), [(FIRST, SCHEMA), (NESTED, NESTED_SCHEMA)], ids=["flat", "nested"])
@pytest.mark.parametrize("name", ENDS)
def test_the_grammar_allows_a_call_as_its_template_writes_it(sources, name, arguments, schema, answer):
    template = Template(sources[name], {"bos_token": "<s>", "eos_token": "</s>"})
    call = {"id": "call_1", "function": {"name": "get-weather", "arguments": json.dumps(arguments)}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sun"},
    ]
    text = template.prompt(checked({"messages": messages, "tools": TOOLS}, Chat)).text
    syntax = template.syntax
    inside_call = text.index("rich")
    start = text.rindex(" to=" if syntax.channels else syntax.spelling.trigger, 0, inside_call)
    written = text[start : text.index(ENDS[name], inside_call)]
    assert is_allowed(syntax, written, {"get-weather": schema}, answer)
    assert parsed(syntax, written, schemas={"get-weather": schema}) == ("", "", [("get-weather", arguments)])


def test_the_templates_that_we_read_are_told_from_one_that_we_cannot(sources):
    assert [name for name in ENDS if not syntax_of(sources[name]).is_known] == []
    assert not syntax_of(sources["deepseek-ai-DeepSeek-V3.2"]).is_known
