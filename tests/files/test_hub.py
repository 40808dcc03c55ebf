"""`hf:` names, through the real client and a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.files import hub
from kopitiam_mlx.files.companions import Role
from kopitiam_mlx.support.text import byte_size

from ..helpers.builders import python, random_block, write_block
from ..helpers.sharded_files import write_shards

OPEN_EACH = """
import sys, kopitiam_mlx as km
for name in sys.argv[1:]:
    try:
        print("/".join(km.load_weights(name).type_names))
    except km.KopitiamError as error:
        print(error)
"""


class StandInHub(BaseHTTPRequestHandler):
    """It serves the files of `server.repo` as owner/repo, and misbehaves as the server's other attributes say."""

    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["Range"]))
        hub.is_responsive.wait()
        path = self.path.partition("?")[0]
        file = hub.repo / path.removeprefix("/owner/repo/resolve/main/").lstrip("/")
        self.body = b""
        if file.is_file():
            self.body = file.read_bytes()
        elif path.startswith("/api/models/owner/repo/tree"):
            names = [str(each.relative_to(hub.repo)) for each in hub.repo.rglob("*.gguf")]
            self.body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]).encode()
        tag = hashlib.sha256(self.body).hexdigest()
        status = 200 if self.body else 404
        if self.headers["Range"]:
            status = 206
            self.body = self.body[int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) :]
        self.send_response(status)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def stand_in(tmp_path):
    repo = tmp_path / "repo"
    (repo / "Q8_0").mkdir(parents=True)
    for shard in write_shards(repo / "Q8_0", random_block()):
        shard.rename(shard.with_name(shard.name.replace("m-", "m-Q8_0-")))
    for name in ("m.Q4_K.gguf", "m.Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "a-F16.gguf", "b-F16.gguf"):
        write_block(repo / name)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandInHub) as server:
        server.repo = repo
        server.commit = "a" * 40
        server.requests = []
        server.is_responsive = threading.Event()
        server.is_responsive.set()
        server.cache = tmp_path / "home" / "hub"
        server.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_responsive.set()
        server.shutdown()


@pytest.fixture
def open_each(stand_in):
    def run(*names, **variables):
        return python("-c", OPEN_EACH, *names, env=os.environ | stand_in.variables | variables).stdout.splitlines()

    return run


@pytest.fixture
def pull(stand_in):
    def run(*words):
        command = [sys.executable, "-m", "kopitiam_mlx", "pull", *words]
        return subprocess.run(command, env=os.environ | stand_in.variables, capture_output=True, text=True)

    return run


def test_files_and_quantizations_are_fetched_with_their_shards_and_then_work_offline(open_each):
    names = [
        "hf:owner/repo/m.Q4_K.gguf",
        "hf:owner/repo:q4_k_m",
        "hf:owner/repo:Q8_0",
        "hf:owner/repo",
        "hf:owner/repo/Q8_0/m-Q8_0-00002-of-00003.gguf",
    ]
    assert open_each(*names) == ["Q8_0/Q8_0/Q8_0"] * 5
    assert open_each(*names, HF_HUB_OFFLINE="1") == ["Q8_0/Q8_0/Q8_0"] * 5


def test_what_cannot_be_fetched_is_explained_in_one_line(open_each):
    causes = {
        "hf:owner/repo:Q2_K": "GGUF files are: Q8_0/m-Q8_0-00001-of-00003.gguf",
        "hf:owner/repo/gone.gguf": "can't be fetched",
        "hf:owner/gone:Q8_0": "can't be fetched",
        "hf:owner": "write hf:owner/repo/file.gguf",
    }
    for line, cause in zip(open_each(*causes), causes.values(), strict=True):
        assert cause in line


def test_a_cached_model_opens_without_the_hub_even_after_another_commit(stand_in, open_each):
    open_each("hf:owner/repo:Q8_0", "hf:owner/repo")
    stand_in.commit = "b" * 40
    open_each("hf:owner/repo/a-F16.gguf")
    stand_in.requests.clear()
    names = ["hf:owner/repo:Q8_0", "hf:owner/repo", "hf:owner/repo/m.Q4_K_M.gguf", "owner/repo:Q8_0", "owner/repo"]
    assert open_each(*names) == ["Q8_0/Q8_0/Q8_0"] * 5
    assert stand_in.requests == []


def test_when_the_hub_hangs_a_cached_file_that_would_do_is_opened(stand_in, open_each):
    open_each("hf:owner/repo:Q8_0")
    stand_in.is_responsive.clear()
    assert open_each("hf:owner/repo") == ["Q8_0/Q8_0/Q8_0"]


def test_pull_brings_the_companions_that_can_run_and_no_other_model(stand_in, pull):
    for name in ("dspark-m.Q4_K_M.gguf", "mtp-m.Q8_0.gguf", "m-MTP.Q4_K.gguf"):
        write_block(stand_in.repo / name)
    done = pull("owner/repo:Q4_K_M")
    assert "owner/repo/m.Q4_K_M is ready" in done.stdout
    fetched = {path.name for path in stand_in.cache.rglob("*.gguf")}
    assert fetched == {"m.Q4_K_M.gguf", "mmproj-Q4_K_M.gguf", "mtp-m.Q8_0.gguf"}


LOAD_THREE_TIMES = """
import contextlib, sys, kopitiam_mlx as km
from kopitiam_mlx.models import load_for_engine
for name, mmproj in (("a-F16", False), ("a-F16", True), ("b-F16", True)):
    print("loading", name, mmproj, file=sys.stderr)
    with contextlib.suppress(km.KopitiamError):  # These files hold only a block.
        load_for_engine(f"hf:owner/repo/{name}.gguf", mmproj=mmproj)
"""


def test_only_a_models_first_download_brings_its_mmproj_file_and_names_its_size(stand_in):
    said = python("-c", LOAD_THREE_TIMES, env=os.environ | stand_in.variables).stderr
    earlier, _, last = said.partition("loading b-F16")
    size = byte_size((stand_in.repo / "mmproj-Q4_K_M.gguf").stat().st_size)
    assert "mmproj" not in earlier
    assert f"fetching mmproj-Q4_K_M.gguf ({size})" in last
    assert list(stand_in.cache.rglob("mmproj-Q4_K_M.gguf"))


def leave_partial_download(stand_in, name, start):
    tag = hashlib.sha256((stand_in.repo / name).read_bytes()).hexdigest()
    blobs = stand_in.cache / "models--owner--repo" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{tag}.kopitiam.incomplete").write_bytes(start)


def test_pull_resumes_a_download(stand_in, pull):
    content = (stand_in.repo / "a-F16.gguf").read_bytes()
    leave_partial_download(stand_in, "a-F16.gguf", content[:1000])
    assert pull("hf:owner/repo/a-F16.gguf", "--no-mmproj").returncode == 0
    assert [span for method, path, span in stand_in.requests if method == "GET" and ".gguf" in path] == ["bytes=1000-"]
    (fetched,) = stand_in.cache.rglob("*.gguf")
    assert fetched.read_bytes() == content


def test_a_damaged_download_is_removed_and_never_used(stand_in, pull):
    leave_partial_download(stand_in, "a-F16.gguf", bytes(1000))
    assert "damaged on its way" in pull("hf:owner/repo/a-F16.gguf").stderr
    assert not [path for path in stand_in.cache.rglob("*") if path.is_file()]


SHARDS = ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf", "Q4_K_M/m-Q4_K_M-00002-of-00002.gguf"]
COMPANIONS = [
    *(f"{name}-Q4_K_M.gguf" for name in ("mmproj-m", "mtp-m", "eagle3-m", "dflash-m", "dspark-m")),
    "imatrix.gguf",
]


@pytest.fixture
def fetch_from(monkeypatch):
    """Fetches from a repository that has the given files, through a client that downloads nothing."""

    def fetch(files, quant=None, role=Role.MODEL):
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: files)
        monkeypatch.setattr(hub, "download", lambda repo, file: file)
        return hub.fetch(f"hf:a/b:{quant}" if quant else "hf:a/b", role)

    return fetch


@pytest.mark.parametrize(
    ("quant", "files", "chosen", "is_said"),
    [
        ("Q4_K_M", [*SHARDS, "m-Q4_K_M.gguf"], SHARDS[0], True),
        ("Q4_K_M", [SHARDS[1], "m-Q4_K_M.gguf"], "m-Q4_K_M.gguf", False),
        ("Q4_K_XL", ["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], "m-UD-Q4_K_XL.gguf", False),
        ("Q4_K_M", [*COMPANIONS, "z-MTP-Q4_K_M.gguf"], "z-MTP-Q4_K_M.gguf", False),
        ("Q4_K_M", [*COMPANIONS, "z-mtp-Q4_K_M.gguf"], "z-mtp-Q4_K_M.gguf", False),
        ("Q8_0", ["m-DFlash2-Q8_0.gguf", "MTP/m-Q8_0.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf", False),
        ("Q8_0", ["my-assistant-Q8_0.gguf"], "my-assistant-Q8_0.gguf", False),
        ("Q4_K_M", ["a-imatrix-Q4_K_M.gguf", "m-Q4_K_M.gguf"], "m-Q4_K_M.gguf", False),
        ("Q4_K_M", ["imatrix.gguf", "m-Q4_K_M-imatrix.gguf"], "m-Q4_K_M-imatrix.gguf", False),
        ("F16", ["m-BF16.gguf", "m-f16.gguf"], "m-f16.gguf", False),
        ("Q4_0", ["m-Q4_0-pure.gguf", "m-Q4_0_4_4.gguf"], "m-Q4_0-pure.gguf", False),
        (None, [*COMPANIONS, "m-F16.gguf", "m-Q8_0.gguf", "z-Q4_K_M.gguf"], "z-Q4_K_M.gguf", True),
        (None, ["m-F16.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf", True),
        (None, ["README.md", "mmproj.gguf", "only.gguf"], "only.gguf", True),
    ],
)
def test_a_file_is_chosen_and_any_guess_is_said(fetch_from, capsys, quant, files, chosen, is_said):
    assert fetch_from(files, quant) == chosen
    assert (chosen in capsys.readouterr().err) == is_said


def test_a_companion_is_never_the_model(fetch_from):
    with pytest.raises(km.ModelFileError, match="no such model"):
        fetch_from(COMPANIONS)


def test_a_drafter_is_not_taken_for_a_quantization_that_the_model_lacks(fetch_from):
    with pytest.raises(km.ModelFileError, match="no such model"):
        fetch_from(["m-DFlash-Q8_0.gguf", "m-Q4_K_M.gguf"], "Q8_0")


@pytest.mark.parametrize(
    ("files", "chosen"), [(["m-Q8_0.gguf", "mtp-m-Q8_0.gguf"], "mtp-m-Q8_0.gguf"), (["m-Q8_0.gguf"], "m-Q8_0.gguf")]
)
def test_as_a_draft_a_repository_means_its_drafter_or_else_its_model(fetch_from, files, chosen):
    assert fetch_from(files, "Q8_0", Role.DRAFTER) == chosen
