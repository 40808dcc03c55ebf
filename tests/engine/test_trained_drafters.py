"""Drafters in files of their own: which one is used, and that the engine gives it the right states."""

import shutil

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.engine.disk.folder import CacheFolder
from kopitiam_mlx.engine.drafting.blocks import BlockDrafter
from kopitiam_mlx.models.running.footprint import StepSize

from ..helpers.drafter_recipes import FOLDER, GUESSES
from ..helpers.drafting import drafting_pair, error_in_guesses, guessed_logits
from ..helpers.driving import Driver, always_draft
from ..helpers.oracle import oracle
from ..helpers.runners import some_ids
from ..helpers.tiny_models import write_tiny

# Each is a target and its drafter.
DENSE = ("llama", "dflash-qwen35")
RECURRENT = ("qwen35", "dflash-qwen35")
WINDOWED = ("gemma4", "dflash2-gemma4")
BORROWING = ("gemma4", "gemma4-assistant")
LONE_LAYER = ("qwen35", "mtp-qwen35")
SAME_GUESSES = 1e-3  # Prefill and decoding round differently.


def drafter_path(name):
    return FOLDER / f"{name}.gguf"


@pytest.mark.parametrize(
    ("name", "drafter", "cache_type"),
    [(*DENSE, "f16"), (*RECURRENT, "q8_0"), (*WINDOWED, "f16"), (*BORROWING, "q8_0"), (*LONE_LAYER, "f16")],
)
def test_a_drafter_changes_no_reply_of_a_batch_on_the_cpu(monkeypatch, name, drafter, cache_type):
    loaded = km.load(oracle(name).path, dtype="float32", backend="cpu")
    always_draft(monkeypatch, "model", (3, 1, 7, 2))

    def replies(**settings):
        options = {"max_tokens": 30, "ignore_eos": True, "temperature": 1.5}
        with km.Engine(*loaded, defaults=options, cache_type=cache_type, **settings) as engine:
            started = [engine.complete(some_ids(length), seed=length) for length in (1, 9, 90)]
            return [reply.wait() for reply in started]

    found = replies(draft=drafter_path(drafter))
    assert [reply.pieces for reply in found] == [reply.pieces for reply in replies(speculate=False)]
    assert all(reply.usage.drafted for reply in found)


class Watched:
    """A driver, with a record of its drafter's first guess in each step."""

    def __init__(self, monkeypatch, name, drafter, backend_name, **settings):
        always_draft(monkeypatch, "model", (GUESSES,))
        self.paths = oracle(name).path, drafter_path(drafter)
        self.backend_name = backend_name
        self.driver = Driver(self.paths[0], backend_name, speculate=True, draft=self.paths[1], **settings)
        self.first_guesses = []
        own = self.driver.sequences.drafter
        propose = own.propose
        monkeypatch.setattr(own, "propose", lambda requests: propose(list(map(self._watching, requests))))

    def _watching(self, request):
        def sample(logits, guesses_before):
            if not guesses_before and request.guesses == GUESSES:
                self.first_guesses.append((list(request.tokens), logits))
            return request.sample(logits, guesses_before)

        return request._replace(sample=sample)

    def error_in_last_guess(self, reply):
        """Against a drafter that is given the whole sequence at once."""
        text = reply.prompt + reply.tokens
        tokens, logits = [guess for guess in self.first_guesses if guess[0] == text[: len(guess[0])]][-1]
        wanted = guessed_logits(drafting_pair(*self.paths, self.backend_name), tokens, [len(tokens)])
        return error_in_guesses(np.array(logits), wanted[0, 0])


@pytest.mark.parametrize(
    ("name", "drafter", "backend_name"),
    [(*RECURRENT, "cpu"), (*WINDOWED, "mlx"), (*BORROWING, "cpu"), (*BORROWING, "mlx")],
)
def test_guesses_are_right_in_a_batch_and_after_a_prefix_hit(monkeypatch, name, drafter, backend_name):
    watched = Watched(monkeypatch, name, drafter, backend_name)
    first = watched.driver.run(some_ids(100), 12)
    other = watched.driver.add(some_ids(20, 1), 12)
    second = watched.driver.run(first.prompt + first.tokens + some_ids(5, 2), 12)
    assert second.usage.cached_tokens >= 100
    assert watched.error_in_last_guess(second) < SAME_GUESSES
    assert watched.error_in_last_guess(other) < SAME_GUESSES


@pytest.mark.parametrize(("name", "drafter", "backend_name"), [(*DENSE, "mlx"), (*BORROWING, "cpu")])
def test_guesses_are_right_after_a_preemption(monkeypatch, name, drafter, backend_name):
    watched = Watched(monkeypatch, name, drafter, backend_name)
    driver = watched.driver
    reply = driver.add(some_ids(30), 20)
    while reply.usage.tokens < 6:
        driver.step()
    driver.scheduler.recover(driver.scheduler.running, None)
    driver.finish()
    assert watched.error_in_last_guess(reply) < SAME_GUESSES


@pytest.mark.parametrize(
    ("name", "drafter", "backend_name"), [(*DENSE, "mlx"), (*WINDOWED, "cpu"), (*BORROWING, "cpu")]
)
def test_guesses_are_right_after_a_restart(monkeypatch, tmp_path, name, drafter, backend_name):
    prompt = some_ids(60)
    for _ in range(2):
        watched = Watched(monkeypatch, name, drafter, backend_name, folder=CacheFolder(tmp_path / "kept", 1 << 30))
        reply = watched.driver.run(prompt, 10)
        watched.driver.loop.close(RuntimeError())
        prompt = prompt + reply.tokens + [1, 2]
    assert reply.usage.cached_tokens == 69
    assert watched.error_in_last_guess(reply) < SAME_GUESSES


def test_embeddings_are_the_same_beside_a_drafter_that_takes_other_layers():
    def embedding(draft):
        with km.Engine(*km.load(oracle("llama").path, backend="mlx"), draft=draft) as engine:
            return engine.embed([some_ids(9)])

    assert np.allclose(embedding(drafter_path("dflash-qwen35")), embedding(False))


@pytest.fixture
def with_drafters_beside(tmp_path):
    """A model, beside a damaged drafter, one for another model, and its own."""
    (tmp_path / "dflash-damaged.gguf").write_bytes(b"GGUF")
    for drafter in ("dflash-qwen35", "gemma4-assistant"):
        shutil.copy(drafter_path(drafter), tmp_path)
    return shutil.copy(oracle("llama").path, tmp_path / "gemma4-lookalike.gguf")


def drafter_of(path, **settings):
    with km.Engine(*km.load(path, backend="mlx"), **settings) as engine:
        return engine.loop.scheduler.sequences.drafter


def test_a_matching_drafter_beside_the_model_is_used_and_named(with_drafters_beside, capsys):
    assert isinstance(drafter_of(with_drafters_beside), BlockDrafter)
    assert "dflash-qwen35.gguf, which is beside the model" in capsys.readouterr().err


def test_one_that_is_damaged_or_unsupported_is_named_but_another_models_is_not(with_drafters_beside, capsys):
    folder = with_drafters_beside.parent
    (folder / "dflash-qwen35.gguf").unlink()
    write_gguf(folder / "eagle3-llama.gguf", "eagle3", {"fc.weight": np.zeros(4, np.float32)})
    assert drafter_of(with_drafters_beside) is None
    err = capsys.readouterr().err
    assert "dflash-damaged.gguf" in err
    assert "(eagle3), which isn't supported" in err
    assert "gemma4-assistant.gguf" not in err


def test_a_models_own_draft_layer_comes_before_a_lone_one_beside_it(tmp_path, capsys):
    shutil.copy(drafter_path("mtp-qwen35"), tmp_path)
    assert drafter_of(shutil.copy(oracle("qwen35").path, tmp_path))
    assert "beside the model" not in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--no-draft", "--no-speculate"])
def test_it_can_be_turned_off(with_drafters_beside, cli, flag):
    status, _, err = cli("generate", with_drafters_beside, "hi", "-n", 1, "--backend", "mlx", flag)
    assert status == 0
    assert "drafting" not in err


def test_it_is_left_out_if_it_would_shorten_the_context(with_drafters_beside, capsys):
    with km.Engine(*km.load(with_drafters_beside, backend="mlx"), draft=False, memory=1 << 30) as engine:
        budget = engine.budget
        unused = budget.cache_bytes - engine.loop.scheduler.sequences.bytes_for(engine.context)
        just_enough = (budget.total - unused - budget.pool_bytes) * 32 // 31 + 1024
    assert drafter_of(with_drafters_beside, memory=just_enough) is None
    assert "memory is short" in capsys.readouterr().err


def test_a_drafter_is_counted_in_the_budget_without_the_matrices_that_it_shares():
    loaded = km.load(oracle("qwen35").path, backend="mlx")
    with km.Engine(*loaded, draft=drafter_path("dflash-qwen35")) as engine:
        added = engine.budget.weight_bytes - loaded[0].runtime.footprint.weight_bytes
    assert 0.8 < added / drafter_path("dflash-qwen35").stat().st_size < 1


def test_the_hidden_states_of_a_long_chunk_are_counted_in_its_step():
    def step_bytes(draft):
        with km.Engine(*km.load(oracle("llama").path, backend="mlx"), draft=draft) as engine:
            return engine.budget.extra_step_bytes(StepSize(tokens=1000, logit_rows=0, context=1000))

    two_layers_of_64_floats = 2 * 64 * 4
    assert step_bytes(drafter_path("dflash-qwen35")) - step_bytes(False) >= 1000 * two_layers_of_64_floats


@pytest.mark.parametrize(
    ("name", "drafter", "problem"),
    [
        ("llama", "dflash2-gemma4", "it reads the output of layer 3, and the model has 2"),
        ("llama", "gemma4-assistant", "architecture is gemma4, not llama"),
        ("gemma4.experts", "gemma4-assistant", "key heads is 2 of 32, not 1 of 32"),
        ("qwen35moe", "mtp-qwen35", "architecture is qwen35, not qwen35moe"),
    ],
)
def test_a_drafter_for_another_model_is_refused_by_name(name, drafter, problem):
    with pytest.raises(km.InputError, match=f"{drafter}.gguf doesn't match .*{name}.gguf: .*{problem}"):
        drafter_of(oracle(name).path, draft=drafter_path(drafter))


def test_a_drafter_for_another_vocabulary_is_refused(tmp_path):
    with pytest.raises(km.InputError, match="number of tokens is 320, not 300"):
        drafter_of(write_tiny(tmp_path, "llama"), draft=drafter_path("dflash-qwen3"))


@pytest.mark.parametrize("drafter", ["dflash2-gemma4", "gemma4-assistant", "mtp-qwen35"])
def test_a_drafter_is_refused_as_the_model(drafter):
    with pytest.raises(km.UnsupportedError, match=r"not a whole model.*--draft"):
        km.load(drafter_path(drafter))


@pytest.mark.parametrize(("architecture", "kind"), [("dflash", "dspark"), ("eagle3", "eagle3")])
def test_a_kind_that_we_do_not_run_is_refused_by_name(tmp_path, architecture, kind):
    path = write_gguf(tmp_path / "other.gguf", architecture, {"markov_w1.weight": np.zeros(4, np.float32)})
    with pytest.raises(km.UnsupportedError, match=rf"\({kind}\), which isn't supported"):
        drafter_of(oracle("llama").path, draft=path)
