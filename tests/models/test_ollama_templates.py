"""Ollama's models that have no Jinja template."""

import pytest
from gguf import TokenType

import kopitiam_mlx as km
from kopitiam_mlx.chat.messages import Chat
from kopitiam_mlx.engine.options import checked
from kopitiam_mlx.engine.prompts import Prompter
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.text.ollama_templates import FORMATS
from kopitiam_mlx.models.text.tokenizer import build_tokenizer

from ..helpers.agent_sessions import TOOLS, said
from ..helpers.ollama_blobs import blob_contents, put_in_ollama

LLAMA3 = "<|start_header_id|>"
CHATML = "<|im_start|>"
GO_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


@pytest.fixture
def stored(tmp_path):
    """A function that puts a model with these control tokens in a store, and gives its path."""

    def store(*tokens, template=None, config=None, metadata=None):
        contents = blob_contents("llama")
        for index, token in enumerate(tokens, start=300):
            contents.metadata["tokenizer.ggml.tokens"][index] = token
            contents.metadata["tokenizer.ggml.token_type"][index] = TokenType.CONTROL.value
        contents.metadata |= metadata or {}
        layers = {"model": contents.write(tmp_path / "model").read_bytes()}
        if template:
            layers["template"] = template.encode()
        return put_in_ollama(tmp_path / "store", "registry.ollama.ai/library/tiny/latest", config, **layers)

    return store


def prompter_of(path):
    return Prompter(build_tokenizer(open_model(path)))


def text_of(path, **fields):
    return prompter_of(path).prompt(checked({"messages": [said("user", "Hi")], **fields}, Chat)).rendered.text


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_known_by_the_vocabulary(stored, name):
    messages = [said("system", "Be brief."), said("user", "Hi"), said("assistant", "Hello"), said("user", "Bye")]
    assert FORMATS[name].go_sign in text_of(stored(FORMATS[name].token), messages=messages)


def test_the_go_template_overrules_the_vocabulary(stored):
    assert text_of(stored(LLAMA3, CHATML, template=GO_CHATML)) == f"{CHATML}user\nHi<|im_end|>\n{CHATML}assistant\n"


def test_a_jinja_template_overrules_the_go_template(stored):
    assert text_of(stored(CHATML, template=GO_CHATML, metadata={"tokenizer.chat_template": "own"})) == "own"


@pytest.mark.parametrize(
    ("tokens", "template"),
    [((), None), ((LLAMA3, CHATML), None), ((LLAMA3,), "{{ .System }} USER: {{ .Prompt }} ASSISTANT:")],
    ids=["no sign", "two signs", "another format"],
)
def test_a_chat_in_an_unknown_format_is_refused(stored, tokens, template):
    with pytest.raises(km.KopitiamError, match="its format is unknown"):
        text_of(stored(*tokens, template=template))


def test_a_model_in_an_unknown_format_takes_a_raw_prompt(cli, stored):
    assert cli("generate", stored(), "once", "--raw", "--max-tokens", "2")[0] == 0


def test_a_base_model_gets_no_template(stored):
    assert not prompter_of(stored(LLAMA3, template="{{ .Prompt }}")).has_template


def test_a_model_that_ollama_formats_in_code_is_no_base_model(stored):
    assert "<|turn>model" in text_of(stored("<|turn>", template="{{ .Prompt }}", config={"renderer": "gemma4"}))


def test_tools_are_refused_where_the_family_has_its_own_way_to_describe_them(stored):
    with pytest.raises(km.KopitiamError, match="not use tools"):
        text_of(stored("<|constrain|>"), tools=TOOLS)


def test_tools_are_described_where_the_family_has_no_such_way(stored):
    assert "get-weather" in text_of(stored("<start_of_turn>"), tools=TOOLS)
