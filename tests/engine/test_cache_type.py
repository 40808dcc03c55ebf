"""An engine whose KV cache has 8 bits."""

import mlx.core as mx
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.runner.cache_types import CacheType

from ..helpers.driving import always_draft
from ..helpers.runners import some_ids
from ..helpers.tiny_models import write_tiny

both_backends = pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def path(tmp_path):
    return write_tiny(tmp_path, "llama", head_size=128, settings={"context_length": 1 << 20})


@both_backends
@pytest.mark.parametrize("has_draft_model", [False, True])
def test_it_gives_the_longer_context_that_a_plain_engine_foretells(path, backend_name, has_draft_model):
    loaded = km.load(path, backend=backend_name)
    options = {"memory": "64M", "draft": loaded if has_draft_model else None}
    with km.Engine(*loaded, **options) as plain, km.Engine(*loaded, cache_type="q8_0", **options) as quantized:
        assert quantized.context == plain.context_with_q8_0
        assert quantized.context == quantized.context_with_q8_0
        assert quantized.context > (1.8 if backend_name == "cpu" else 1.0) * plain.context


@both_backends
def test_a_draft_model_has_it_too_and_changes_no_token(path, backend_name, monkeypatch):
    always_draft(monkeypatch, wanted="model")
    loaded = km.load(path, dtype="float32", backend=backend_name, context=256)
    with km.Engine(*loaded, cache_type="q8_0", speculate=False) as engine:
        wanted = engine.complete(some_ids(20), **GREEDY).wait().tokens
    with km.Engine(*loaded, cache_type="q8_0", draft=loaded) as engine:
        reply = engine.complete(some_ids(20), **GREEDY).wait()
        assert engine.loop.scheduler.sequences.drafter.runner.cache_layout.cache_type is CacheType.Q8_0
    assert reply.usage.drafted
    assert reply.tokens == wanted


def test_a_model_that_cannot_be_lowered_says_that_it_keeps_its_dtype(path):
    model, tokenizer = km.load(path, backend="cpu")
    model.layers[0].mlp = mx.arctan
    with pytest.warns(RuntimeWarning) as caught:
        engine = km.Engine(model, tokenizer, cache_type="q8_0", memory="64M")
    with engine:
        assert "can't use q8_0" in str(caught[-1].message)
        assert engine.context_with_q8_0 == engine.context
        assert len(engine.complete([1, 2], **GREEDY).wait().tokens) == GREEDY["max_tokens"]


@pytest.mark.parametrize("name", ["q4_0", "", 8])
def test_an_unknown_type_is_refused_before_the_model_is_read(name):
    with pytest.raises(km.InputError, match="cache_type must be f16 or q8_0"):
        km.Engine("missing.gguf", cache_type=name)


def test_the_commands_pass_it_on(cli, path, monkeypatch):
    types = []
    close = km.Engine.close

    def noting_close(engine, **options):
        types.append(engine.loop.scheduler.sequences.runner.cache_layout.cache_type)
        close(engine, **options)

    monkeypatch.setattr(km.Engine, "close", noting_close)
    assert cli("generate", path, "hi", "-n2", "--backend=cpu", "--cache-type=q8_0")[0] == 0
    assert set(types) == {CacheType.Q8_0}
