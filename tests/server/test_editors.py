"""What editors use: filling in the middle, llama-server's own completions, and prefill's progress."""

import contextlib
import re

import pytest

from ..helpers.scripted_models import write_scripted
from ..helpers.servers import CHAT, HELLO, events_in, last_prompt, llama_server, our_server

CODE = ["if a:", "\n", "  b", "\n ", " c", "\n\t", "d", "!"]
WRITTEN = "".join(CODE)
PRE, SUF, MID, REPO, FILE = TOKENS = (
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|repo_name|>",
    "<|file_sep|>",
)
CURSOR = {"input_prefix": "before\n", "prompt": "typed", "input_suffix": "\nafter"}
SNIPPETS = [{"text": "old", "filename": "a.py"}, {"text": "new"}]
# llama.vim sends these.
EDITOR = {"samplers": ["top_k", "top_p", "infill"], "top_k": 40, "t_max_prompt_ms": 500, "t_max_predict_ms": 600_000}


def write_coder(folder, tokens=TOKENS, **metadata):
    return write_scripted(folder, CODE, control=tokens, metadata={"llama.context_length": 4096} | metadata)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield our_server(stack, write_coder(tmp_path_factory.mktemp("coder")))


@pytest.fixture(scope="module", params=["ours", pytest.param("llama-server", marks=pytest.mark.peer)])
def coder(request, tmp_path_factory):
    """A test that asks for this holds llama-server to the same facts."""
    if request.param == "ours":
        yield request.getfixturevalue("ours")
        return
    with contextlib.ExitStack() as stack:
        yield llama_server(stack, write_coder(tmp_path_factory.mktemp("peer")))


def ask(server, path, **body):
    response = server.http.post(path, json={"temperature": 0} | body)
    assert response.status_code == 200, response.text
    return list(events_in(response.iter_lines())) if body.get("stream") else response.json()


def test_infill_lays_out_the_snippets_and_the_text_around_the_cursor(coder):
    result = ask(coder, "/infill", **CURSOR, **EDITOR, input_extra=SNIPPETS)
    files = f"{REPO}myproject\n{FILE}a.py\nold{FILE}tmp\nnew{FILE}filename\n"
    assert result["prompt"] == f"{files}{PRE}before\ntyped{SUF}\nafter{MID}"
    assert result["content"] == WRITTEN


@pytest.mark.parametrize("server", ["ours", pytest.param("llama-server", marks=pytest.mark.peer)])
def test_a_file_may_name_its_tokens_and_have_none_for_a_repository(server, stack, tmp_path):
    ids = {f"tokenizer.ggml.{role}_token_id": 259 + index for index, role in enumerate(["prefix", "suffix", "middle"])}
    path = write_coder(tmp_path, ["<P>", "<S>", "<M>"], **ids)
    clients = (our_server if server == "ours" else llama_server)(stack, path)
    result = ask(clients, "/infill", **CURSOR, input_extra=SNIPPETS[:1])
    assert result["prompt"] == "\n\n--- snippet ---\n\nold<P>before\ntyped<S>\nafter<M>"


def test_only_the_text_nearest_to_the_cursor_is_kept(coder):
    result = ask(coder, "/infill", input_prefix="x" * 9000 + "1", input_suffix="2" + "y" * 9000, n_predict=1)
    assert result["prompt"].endswith(f"{PRE}{'x' * 1535}1{SUF}2{'y' * 509}{MID}")


def test_the_oldest_snippets_give_way_to_the_reply(ours):
    result = ask(ours, "/infill", **CURSOR, input_extra=[{"text": "q" * 9000}, *SNIPPETS])
    assert f"qq{FILE}a.py\nold" in result["prompt"]
    assert result["content"] == WRITTEN


def test_a_marker_in_the_users_file_stays_text(coder):
    plain, quoting = (ask(coder, "/infill", input_prefix=text, input_suffix="") for text in ("", MID))
    assert quoting["tokens_evaluated"] - plain["tokens_evaluated"] == len(MID)


def test_an_editor_can_fill_the_cache_beforehand(coder):
    snippets = [{"text": "w" * 200}]
    ask(coder, "/infill", input_prefix="", input_suffix="", input_extra=snippets, n_predict=0, samplers=[])
    assert ask(coder, "/infill", **CURSOR, input_extra=snippets)["timings"]["cache_n"] > 200


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, WRITTEN, "eos"),
        ({"n_predict": 2}, "if a:\n", "limit"),
        ({"stop": ["b\n"]}, "if a:\n  ", "word"),
        ({"n_indent": 2}, "if a:\n  b\n  c\n\t", "limit"),
        ({"n_indent": 1}, WRITTEN, "eos"),
    ],
)
def test_a_completion_says_why_it_ended(coder, fields, content, stop_type):
    result = ask(coder, "/completion", prompt="hello", **fields)
    assert (result["content"], result["stop_type"], result["truncated"]) == (content, stop_type, False)


def test_a_completion_that_is_late_ends_with_its_line(ours):
    assert ask(ours, "/completion", prompt="hello", t_max_predict_ms=1e-6)["content"] == "if a:\n"


def test_only_the_wanted_fields_are_given(coder):
    fields = ["content", "timings/predicted_n", "tokens_cached", "content/nothing"]
    result = ask(coder, "/completion", prompt="hello", n_predict=1, response_fields=fields)
    assert result == {"content": "if a:", "timings/predicted_n": 1, "tokens_cached": 5}


def test_tokens_and_their_probabilities_are_given_on_request(coder):
    result = ask(coder, "/completion", prompt="hello", n_predict=3, n_probs=2, return_tokens=True)
    entries = result["completion_probabilities"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [(text, 2) for text in CODE[:3]]
    assert result["tokens"] == [entry["id"] for entry in entries]


def test_several_prompts_give_a_list(coder):
    results = ask(coder, "/completion", prompt=["a", "bc"])
    assert [(result["index"], result["prompt"]) for result in results] == [(0, "a"), (1, "bc")]


def test_a_stream_ends_with_the_result(coder):
    *parts, last = ask(coder, "/completion", prompt="hello", stream=True)
    assert "".join(part["content"] for part in parts) == WRITTEN
    assert not any(part["stop"] for part in parts)
    assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", len(CODE) + 1)


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", CHAT])
def test_progress_is_reported_before_the_text(coder, path):
    events = ask(coder, path, prompt="p" * 50, messages=HELLO, stream=True, return_progress=True, cache_prompt=False)
    first_text = next(index for index, event in enumerate(events) if re.search("'(content|text)': '[^']", str(event)))
    reports = [event["prompt_progress"] for event in events[:first_text] if "prompt_progress" in event]
    assert reports[-1].keys() == {"total", "cache", "processed", "time_ms"}
    assert reports[-1]["processed"] == reports[-1]["total"] == events[-1]["timings"]["prompt_n"]
    assert not any("prompt_progress" in event for event in events[first_text:])


def test_the_template_is_applied_without_a_reply(coder):
    wanted = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert ask(coder, "/apply-template", messages=HELLO) == {"prompt": wanted}


@pytest.mark.parametrize("path", ["/v1/completions", "/api/generate"])
def test_a_suffix_asks_for_the_middle(ours, monkeypatch, path):
    prompt = last_prompt(ours, monkeypatch)
    ask(ours, path, prompt="before", suffix="after", stream=False)
    assert prompt() == f"{PRE}before{SUF}after{MID}"


def test_ollamas_clients_are_told_that_it_can_insert(ours):
    assert "insert" in ask(ours, "/api/show")["capabilities"]


@pytest.mark.parametrize("path", ["/infill", "/v1/completions"])
def test_a_model_without_the_tokens_says_so(counting, path):
    response = counting.http.post(path, json=CURSOR | {"suffix": "after"})
    assert response.status_code == 400
    assert "no fill-in-the-middle tokens" in response.json()["error"]["message"]
