"""Chat templates for Ollama's models that have none in Jinja.

Ollama formats their chats with a Go template from the manifest, or with code of its own, and we can run neither. So
a model gets our template for its family's format if that format is certain, and otherwise one that refuses to chat.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from ...files import ollama_store
from ...files.model import ModelFile

_KEY = "tokenizer.chat_template"
_PROBLEM = "this file from Ollama has no Jinja template"
_ADVICE = "use a GGUF file of this model from Hugging Face, which has one"
_UNKNOWN_FORMAT = f"{_PROBLEM}, and its format is unknown; send a raw prompt (--raw), or {_ADVICE}"
_NO_TOOLS = f"{_PROBLEM}, so it can chat but not use tools; {_ADVICE}"
_HAS_TURNS = re.compile(r"\.(Messages|System|Response)\b")  # A base model's Go template has only `.Prompt`.
_EMPTY_THOUGHT = "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"


class ChatFormat(NamedTuple):
    """One family's way to write a system prompt and the turns of a chat."""

    token: str  # Its vocabulary has this.
    go_sign: str  # Only its Go templates have this text.
    source: str
    takes_tools: bool = False  # It is true if the family has no way of its own to describe tools, so ours will do.


def _turns(system: str | None, user: str, assistant: str, prompt: str) -> str:
    """A template from the text of each role's turn, where TEXT is its content. Only the first may be the system's."""
    branches = "{% if m.role == 'user' %}" + user + "{% elif m.role == 'assistant' %}" + assistant
    if system is not None:
        branches += "{% elif m.role == 'system' and loop.first %}" + system
    branches += "{% else %}{{ raise_exception('It has no place for a message from ' ~ m.role) }}{% endif %}"
    loop = "{% for m in messages %}" + branches.replace("TEXT", "m.content") + "{% endfor %}"
    return loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


# A comment in a template holds the signs by which `chat/syntaxes.py` knows how its replies are written.
FORMATS = {
    "chatml": ChatFormat(
        "<|im_start|>",
        "<|im_start|>assistant\n",
        _turns(
            system="<|im_start|>system\n{{ TEXT }}<|im_end|>\n",
            user="<|im_start|>user\n{{ TEXT }}<|im_end|>\n",
            assistant="<|im_start|>assistant\n{{ TEXT }}<|im_end|>\n",
            prompt="<|im_start|>assistant\n",
        ),
    ),
    "gemma": ChatFormat(
        "<start_of_turn>",
        "<start_of_turn>model",
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}"
        "{{ raise_exception('The user and the model must take turns') }}{% endif %}{% endfor %}"
        + _turns(
            system=None,
            user="<start_of_turn>user\n{{ TEXT | trim }}<end_of_turn>\n",
            assistant="<start_of_turn>model\n{{ TEXT | trim }}<end_of_turn>\n",
            prompt="<start_of_turn>model\n",
        ),
        takes_tools=True,
    ),
    "gemma4": ChatFormat(
        "<|turn>",
        "<|turn>model",
        "{# <|tool_call> <|channel>thought #}{{ bos_token }}"
        "{% if enable_thinking and messages[0].role != 'system' %}<|turn>system\n<|think|>\n<turn|>\n{% endif %}"
        + _turns(
            system="<|turn>system\n{% if enable_thinking %}<|think|>\n{% endif %}{{ TEXT | trim }}<turn|>\n",
            user="<|turn>user\n{{ TEXT | trim }}<turn|>\n",
            assistant="<|turn>model\n{{ TEXT | trim }}<turn|>\n",
            prompt=f"<|turn>model\n{_EMPTY_THOUGHT}",
        ),
    ),
    "glm": ChatFormat(
        "<arg_key>",
        "<|assistant|><think>",
        "{# <arg_key> #}[gMASK]<sop>"
        + _turns(
            system="<|system|>{{ TEXT }}",
            user="<|user|>{{ TEXT }}",
            assistant="<|assistant|></think>{{ TEXT | trim }}",
            prompt="<|assistant|>{{ '<think>' if enable_thinking else '</think>' }}",
        ),
    ),
    "harmony": ChatFormat(
        "<|constrain|>",
        "<|channel|>",
        "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n"
        "Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
        + _turns(
            system="<|start|>developer<|message|># Instructions\n\n{{ TEXT }}\n\n<|end|>",
            user="<|start|>user<|message|>{{ TEXT }}<|end|>",
            assistant="<|start|>assistant<|channel|>final<|message|>{{ TEXT }}<|end|>",
            prompt="<|start|>assistant",
        ),
    ),
    "llama3": ChatFormat(
        "<|start_header_id|>",
        "<|start_header_id|>",
        "{{ bos_token }}"
        + _turns(
            system="<|start_header_id|>system<|end_header_id|>\n\n{{ TEXT | trim }}<|eot_id|>",
            user="<|start_header_id|>user<|end_header_id|>\n\n{{ TEXT | trim }}<|eot_id|>",
            assistant="<|start_header_id|>assistant<|end_header_id|>\n\n{{ TEXT | trim }}<|eot_id|>",
            prompt="<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ),
    "mistral": ChatFormat(
        "[SYSTEM_PROMPT]",
        "[SYSTEM_PROMPT]",
        "{# [TOOL_CALLS] [ARGS] #}{{ bos_token }}"
        + _turns(
            system="[SYSTEM_PROMPT]{{ TEXT }}[/SYSTEM_PROMPT]",
            user="[INST]{{ TEXT }}[/INST]",
            assistant="{{ TEXT }}{{ eos_token }}",
            prompt="",
        ),
    ),
}


def with_chat_template(file: ModelFile) -> ModelFile:
    """The file with templates of ours, if it is one of Ollama's chat models and has none."""
    if any(key.startswith(_KEY) for key in file.metadata) or not _is_ollamas(file):
        return file
    go_template = ollama_store.go_template_of(file.path)
    formats = [each for each in FORMATS.values() if file.has_token(each.token)]
    signed = [each for each in formats if each.go_sign in go_template]
    if signed or _HAS_TURNS.search(go_template):
        formats = signed  # A fine-tune may have another format than the one that its vocabulary was made for.
    elif go_template and not ollama_store.has_renderer(file.path):
        return file
    templates = _templates_of(formats[0], file) if len(formats) == 1 else {_KEY: _refusing(_UNKNOWN_FORMAT)}
    return replace(file, metadata=file.metadata | templates)


def _templates_of(found: ChatFormat, file: ModelFile) -> dict[str, str]:
    templates = {_KEY: found.source}
    if file.get("gemma4.embedding_length_per_layer_input", int, 0):  # E2B and E4B answer at once without being led to.
        templates[_KEY] = found.source.replace(_EMPTY_THOUGHT, "")
    if not found.takes_tools:
        templates[f"{_KEY}.tool_use"] = _refusing(_NO_TOOLS)
    return templates


def _is_ollamas(file: ModelFile) -> bool:
    if not file.tensors:
        return False
    return ollama_store.is_blob(file.path) or bool(file.towers) or "tokenizer.ggml.eos_token_ids" in file.metadata


def _refusing(reason: str) -> str:
    return f"{{{{ raise_exception({reason!r}) }}}}"
