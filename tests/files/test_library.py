"""The models that other programs have put on this machine, and their names."""

import json
import shutil
import struct

import pytest

import kopitiam_mlx as km
from kopitiam_mlx.files import library, ollama_store
from kopitiam_mlx.files.companions import Role, beside
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.support import capacity

from ..helpers import raw_gguf
from ..helpers.builders import random_block
from ..helpers.ollama_blobs import put_in_ollama
from ..helpers.oracle import oracle
from ..helpers.sharded_files import write_shards

VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS")


def put(path, model="llama"):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(oracle(model).path, path)


def bytes_of(model):
    return oracle(model).path.read_bytes()


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / ".cache"))
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(ollama_store, "SERVICE_STORE", str(tmp_path / "service"))
    snapshot = home / ".cache/huggingface/hub/models--acme--Tiny-GGUF/snapshots/abc"
    put(snapshot / "Tiny-Q4_K_M.gguf")
    put(snapshot / "Tiny-Q8_0.gguf", "qwen3")
    put(snapshot / "mmproj-Tiny-F16.gguf")
    put(home / ".cache/llama.cpp/acme_Old-GGUF_old.gguf", "phi3")
    put(home / ".lmstudio/models/studio/Gemma-GGUF/model.gguf", "gemma3")
    put_in_ollama(
        home / ".ollama/models",
        "registry.ollama.ai/library/liquid/latest",
        model=bytes_of("lfm2"),
        projector=bytes_of("llama"),
    )
    put_in_ollama(home / ".ollama/models", "hf.co/acme/Other/Q4_0", model=bytes_of("qwen2"))
    return home


def listing(cli, *words):
    status, out, _ = cli("list", *words, "--json")
    assert status == 0
    return {model["name"]: model for model in json.loads(out)}


def test_each_programs_models_are_listed(home, cli):
    assert {name: model["origin"] for name, model in listing(cli).items()} == {
        "acme/Tiny-Q4_K_M": "huggingface",
        "acme/Tiny-Q8_0": "huggingface",
        "acme_Old-GGUF_old": "llama.cpp",
        "studio/Gemma-GGUF/model": "lmstudio",
        "liquid:latest": "ollama",
        "hf.co/acme/Other:Q4_0": "ollama",
    }


def test_a_model_that_was_quantized_with_an_importance_matrix_is_listed(tmp_path, cli):
    put(tmp_path / "Tiny-IQ2_XS-imatrix.gguf")
    put(tmp_path / "Tiny-F16.imatrix.gguf")
    assert list(listing(cli, tmp_path)) == ["Tiny-IQ2_XS-imatrix"]


def test_listing_and_opening_change_nothing_in_their_folders(home, cli):
    def state():
        return {path: path.stat().st_mtime_ns for path in home.rglob("*")}

    before = state()
    for name in listing(cli):
        open_model(name)
    assert state() == before


def test_a_line_says_whether_a_model_runs_and_fits(home, cli, monkeypatch):
    line = listing(cli)["liquid:latest"]
    assert line["architecture"] == "lfm2"
    assert line["bytes"] == oracle("lfm2").path.stat().st_size
    assert line["fits"] is True
    monkeypatch.setattr(capacity, "usable_memory", lambda: line["memory_bytes"] // 2)
    assert listing(cli)["liquid:latest"]["fits"] is False
    assert "too large" in cli("list")[1]


def test_a_file_that_cannot_run_is_listed_with_its_reason_and_spoils_nothing(home, cli):
    folder = home / ".lmstudio/models/a/b"
    folder.mkdir(parents=True)
    (folder / "b-\x1b[31m.gguf").write_text("<html>")
    write_shards(folder, random_block())[0].unlink()
    manifests = home / ".ollama/models/manifests/registry.ollama.ai/library/liquid"
    (manifests / "broken").write_text("{")
    (manifests / "outside").write_text(
        json.dumps({"layers": [{"mediaType": ollama_store.MODEL_LAYER, "digest": "../x"}]})
    )
    status, out, _ = cli("list")
    assert status == 0
    assert "a/b-\\x1b[31m: this is an HTML page" in out
    assert "a/b/m: the shard m-00001-of-00003.gguf is missing" in out
    assert len(listing(cli)) == 8


def test_lm_studios_folder_may_have_been_moved(home, tmp_path):
    put(tmp_path / "disk/maker/Big-GGUF/Big-Q2_K.gguf")
    (tmp_path / "studio").mkdir()
    (tmp_path / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(tmp_path / "disk")}))
    (home / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\n")
    assert "maker/Big-Q2_K" in [model.name for model in library.local_models()]


def test_two_files_with_one_name_can_each_be_named(home):
    put(home / ".lmstudio/models/acme/Tiny-GGUF/Tiny-Q8_0.gguf", "phi3")
    assert open_model("acme/Tiny-Q8_0").architecture == "qwen3"
    assert open_model("acme/Tiny-Q8_0@2").architecture == "phi3"


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("acme/Tiny-Q8_0", "qwen3"),
        ("q8", "qwen3"),
        ("liquid", "lfm2"),
        ("GEMMA", "gemma3"),
        ("acme/Tiny-GGUF", "llama"),
    ],
)
def test_a_name_or_an_unambiguous_part_opens_its_model(home, name, architecture):
    assert open_model(name).architecture == architecture


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("tiny", "could be any of acme/Tiny-Q4_K_M, acme/Tiny-Q8_0"),
        ("mistral", "`kopitiam-mlx list` has those"),
        ("acme/Unknown-GGUF:Q4_0", "write hf:acme/Unknown-GGUF:Q4_0"),
        ("Tiny-Q8_0.gguf", "No such file"),
        ("./liquid", "No such file"),
        ("~/.cache/huggingface/hub/models--acme--Tiny-GGUF", "give the path of one: snapshots/abc/Tiny-Q4_K_M.gguf"),
    ],
)
def test_any_other_name_gets_advice(home, name, advice):
    with pytest.raises(km.ModelFileError) as refusal:
        open_model(name)
    assert advice in str(refusal.value)


def test_a_folder_with_one_model_means_that_model(home):
    assert open_model(home / ".lmstudio/models/studio").architecture == "gemma3"


@pytest.mark.parametrize("words", [["inspect"], ["verify"], ["generate", "--max-tokens=1", "-p", "hi"]], ids=str)
def test_commands_take_a_part_of_a_name_and_say_what_they_took_it_for(home, cli, words):
    status, _, err = cli(*words, "q8")
    assert status == 0
    assert "q8 is taken to mean acme/Tiny-Q8_0" in err


def test_ollamas_manifest_names_a_blobs_projector(home):
    (projector,) = beside(open_model("liquid").path, Role.PROJECTOR)
    assert projector.read_bytes() == oracle("llama").path.read_bytes()
    assert beside(open_model("Other").path, Role.PROJECTOR) == []


def large_vocabulary(tmp_path, last_length):
    strings = raw_gguf.string("abc") * 149_999 + struct.pack("<Q", last_length) + b"z"
    tokens = raw_gguf.key("tokens", raw_gguf.ARRAY, raw_gguf.array(raw_gguf.STRING, 150_000, strings))
    path = tmp_path / "large.gguf"
    path.write_bytes(raw_gguf.gguf_bytes([tokens, raw_gguf.key("after", raw_gguf.STRING, raw_gguf.string("it"))]))
    return path


def test_a_large_vocabulary_is_skipped_exactly(tmp_path):
    file = open_model(large_vocabulary(tmp_path, last_length=1))
    assert file.get("after", str) == "it"
    assert file.get("tokens", list)[-2:] == ["abc", "z"]


@pytest.mark.parametrize("length", [1000, 2**40, 2**63 - 1, 2**64 - 8])
def test_a_string_that_reaches_past_the_file_is_refused_in_a_large_vocabulary(tmp_path, length):
    with pytest.raises(km.ModelFileError, match="cut off"):
        open_model(large_vocabulary(tmp_path, length))
