"""`launch`, with a small program in each agent's place. It finds the server as that agent would."""

import json
import os
import socket
import sys
from urllib.parse import urlsplit

import pexpect
import pytest

from kopitiam_mlx.cli import main

from ..helpers.builders import ROOT
from ..helpers.scripted_models import write_scripted
from ..helpers.servers import COUNTING

SETTINGS = {
    "claude": """
assert json.load(open(sys.argv[2]))["env"].items() <= os.environ.items()
assert not os.environ["ANTHROPIC_API_KEY"]
url, key = os.environ["ANTHROPIC_BASE_URL"] + "/v1", os.environ["ANTHROPIC_AUTH_TOKEN"]
context = int(os.environ["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
""",
    "codex": """
config = tomllib.loads("\\n".join(sys.argv[2::2]))
provider = config["model_providers"][config["model_provider"]]
url, key, context = provider["base_url"], os.environ[provider["env_key"]], config["model_context_window"]
""",
    "opencode": """
config = json.loads(os.environ["OPENCODE_CONFIG_CONTENT"])
name, model = config["model"].split("/")
provider = config["provider"][name]
url, key = provider["options"]["baseURL"], provider["options"]["apiKey"]
context = provider["models"][model]["limit"]["context"]
""",
}
ONE_TURN = """
def ask(key):
    body = json.dumps({"messages": [{"role": "user", "content": "hello"}], "temperature": 0}).encode()
    try:
        answer = request.urlopen(request.Request(url + "/chat/completions", body, {"x-api-key": key}))
    except error.HTTPError as refusal:
        return refusal.status
    return json.load(answer)["choices"][0]["message"]["content"]
assert key not in str(sys.argv)
print(json.dumps({"url": url, "context": context, "reply": ask(key), "guess": ask("any")}))
print("from the agent", file=sys.stderr)
sys.exit(7)
"""
INTERRUPTED_TURN = """
signal.signal(signal.SIGINT, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("waiting", flush=True)
signal.sigwait([signal.SIGINT])
print("then", request.urlopen(url + "/health").status, flush=True)
time.sleep(60)
"""


@pytest.fixture
def model(tmp_path):
    return str(write_scripted(tmp_path, COUNTING, name="my [model]"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A function that puts a Python program on the path, under an agent's name."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")

    def write(agent, code):
        imports = "import json, os, signal, sys, time, tomllib\nfrom urllib import error, request\n"
        (tmp_path / agent).write_text(f"#!{sys.executable} -S\n{imports}{code}")
        (tmp_path / agent).chmod(0o755)

    return write


@pytest.mark.parametrize("agent", SETTINGS)
def test_an_agent_has_a_private_server_for_as_long_as_it_runs(agent, install, model, capfd, tmp_path):
    install(agent, SETTINGS[agent] + ONE_TURN)
    assert main(["launch", agent, model, "--backend", "cpu", "--context", "1024"]) == 7
    screen = capfd.readouterr()
    told = json.loads(screen.out)
    assert (told["reply"], told["context"], told["guess"]) == ("One, two, three.", 1024, 401)
    assert screen.err.endswith("may fill the context.\nfrom the agent\n")
    assert "/v1/chat/completions 200" in (tmp_path / "choices" / f"launch-{agent}.log").read_text()
    address = urlsplit(told["url"])
    assert address.hostname == "127.0.0.1"
    socket.create_server((address.hostname, address.port)).close()  # The port is free again.


@pytest.mark.parametrize(
    ("words", "for_agent", "context"),
    [
        (["M"], [], None),
        (["-c", "9", "M", "run", "--model", "x"], ["run", "--model", "x"], 9),
        (["M", "exec", "--context", "9", "--json", "-c", "a=1"], ["exec", "--json", "-c", "a=1"], 9),
        (["M", "--", "--context", "9"], ["--context", "9"], None),
        (["M", "--context=9", "--", "--memory", "--", "x"], ["--memory", "--", "x"], 9),
    ],
)
def test_further_arguments_go_to_the_agent(install, monkeypatch, words, for_agent, context):
    sessions = []
    install("codex", "")
    monkeypatch.setattr("kopitiam_mlx.cli.agent_session.run_session", lambda *given: sessions.append(given))
    main(["launch", "codex", *words])
    ((_, passed, arguments),) = sessions
    assert (passed, arguments.model, arguments.context) == (for_agent, "M", context)


def test_ctrl_c_is_the_agents_alone_and_a_request_to_end_is_passed_on(install, model):
    install("opencode", SETTINGS["opencode"] + INTERRUPTED_TURN)
    words = ["-m", "kopitiam_mlx", "launch", "opencode", model, "--backend", "cpu"]
    with pexpect.spawn(sys.executable, words, cwd=ROOT, timeout=120) as terminal:
        terminal.expect("waiting")
        terminal.sendintr()
        terminal.expect("then 200")
        terminal.kill(15)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 128 + 15


def test_a_missing_agent_is_reported_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["launch", "codex", "no such model"]) == 2
    assert "npm install -g @openai/codex" in capsys.readouterr().err
