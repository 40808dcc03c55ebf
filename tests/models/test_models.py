"""Loading whole models, and running them with mlx-lm's own functions and caches."""

import copy
import io

import mlx.core as mx
import mlx_lm
import mlx_lm.models.llama
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache, trim_prompt_cache

import kopitiam_mlx as km
from kopitiam_mlx.backends.cpu.lowering.section import Section
from kopitiam_mlx.support import capacity

from ..helpers.builders import worst_error, write_block
from ..helpers.tiny_models import IDS, VARIANTS, VOCABULARY, cached_logits, reference_logits, write_tiny

FLOAT32_LOGITS = 1e-4  # float32 rounding through a few layers


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return km.load(write_tiny(tmp_path_factory.mktemp("llama"), "llama"), dtype="float32")


@pytest.fixture(scope="module")
def lazy_llama(tmp_path_factory):
    return km.load(write_tiny(tmp_path_factory.mktemp("lazy"), "llama"), dtype="float32", backend="mlx")[0]


def tokens(model, tokenizer, prompt, count=12, **options):
    return [response.token for response in mlx_lm.stream_generate(model, tokenizer, prompt, count, **options)]


@pytest.mark.parametrize("name", ["cpu", "mlx"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_right_for_a_prompt_and_for_cached_steps(tmp_path, variant, name):
    path = write_tiny(tmp_path, variant)
    model = km.load(path, dtype=mx.float32, backend=name)[0]
    wanted = reference_logits(path)
    assert worst_error(model(IDS), wanted) < FLOAT32_LOGITS
    assert worst_error(cached_logits(model), wanted) < FLOAT32_LOGITS


@pytest.mark.parametrize("variant", ["llama3", "qwen3moe"])
def test_a_model_runs_on_metal(tmp_path, kernels_win, variant):
    path = write_tiny(tmp_path, variant, "Q8_0")
    model = km.load(path, dtype="float32")[0]
    assert worst_error(cached_logits(model, IDS[:, :10], 5), reference_logits(path, IDS[:, :10])) < FLOAT32_LOGITS


@pytest.mark.parametrize("variant", ["llama", "qwen2", "gemma3"])
def test_quantized_weights_and_the_default_dtype(tmp_path, variant):
    path = write_tiny(tmp_path, variant, "Q4_0")
    model = km.load(path)[0]
    cache = make_prompt_cache(model)
    assert worst_error(cached_logits(model, cache=cache), reference_logits(path)) < 0.15
    assert cache[0].keys.dtype == (mx.float16 if variant == "llama" else mx.bfloat16)
    assert all(type(layer.mlp) is km.GatedMLP for layer in model.layers)
    assert (model.lm_head is model.model.embed_tokens.rows) == (variant == "gemma3")


def test_a_prompt_of_several_chunks_with_a_window(tmp_path):
    path = write_tiny(tmp_path, "gemma3", settings={"attention.sliding_window": 100})
    ids = mx.tile(IDS, (1, 14))
    model = km.load(path, dtype="float32", backend="cpu")[0]
    assert worst_error(cached_logits(model, ids, 550), reference_logits(path, ids)) < FLOAT32_LOGITS


def test_a_head_size_that_the_cpu_program_cannot_take_still_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(VARIANTS, "llama", VARIANTS["llama"]._replace(head_size=20, settings={}))
    path = write_tiny(tmp_path, "llama")
    with pytest.warns(RuntimeWarning, match="a head size that 8 doesn't divide"):
        model = km.load(path, dtype="float32", backend="cpu")[0]
    assert worst_error(cached_logits(model), reference_logits(path)) < FLOAT32_LOGITS


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen3moe"])
def test_a_ragged_batch_generates_what_each_prompt_does_alone(tmp_path, variant):
    model, tokenizer = km.load(write_tiny(tmp_path, variant), dtype="float32")
    prompts = [IDS[0, start:stop].tolist() for start, stop in ((0, 25), (25, 27), (27, 40))]
    lengths = [12, 4, 9]
    alone = [
        mlx_lm.generate(model, tokenizer, prompt, max_tokens=n) for prompt, n in zip(prompts, lengths, strict=True)
    ]
    together = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=lengths).texts
    assert [text.strip() for text in together] == [text.strip() for text in alone]


def test_a_draft_model_changes_nothing(llama, tmp_path):
    prompt = IDS[0].tolist()
    for draft in (llama[0], km.load(write_tiny(tmp_path, "qwen2"))[0]):
        assert tokens(*llama, prompt, draft_model=draft) == tokens(*llama, prompt)


def test_prompt_caches_can_be_copied_and_saved(llama, tmp_path):
    model, _ = llama
    cache = make_prompt_cache(model)
    model(IDS[:, :20], cache=cache)
    save_prompt_cache(str(tmp_path / "cache.safetensors"), cache)
    copied = copy.deepcopy(cache)
    model(IDS[:, 5:15], cache=cache)  # This must not reach the copy.
    for kept in (copied, load_prompt_cache(str(tmp_path / "cache.safetensors"))):
        assert tokens(*llama, IDS[0, 20:], prompt_cache=kept) == tokens(*llama, IDS[0])


def test_a_copied_cache_survives_a_trim_and_a_whole_block_of_rows(llama):
    model, _ = llama
    cache = make_prompt_cache(model)
    ids = mx.tile(IDS, (1, 7))
    model(ids[:, :256], cache=cache)  # These fill the cache's first block exactly.
    copied = copy.deepcopy(cache)
    wanted = model(ids)[:, 256:]
    trim_prompt_cache(cache, 256)
    model(ids[:, 3:259], cache=cache)
    assert worst_error(model(ids[:, 256:], cache=copied), wanted) < FLOAT32_LOGITS


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["cpu", "cpu", "mlx", "copy", "trim"]), st.integers(0, 99)), max_size=14))
def test_caches_never_disturb_their_copies(llama, lazy_llama, actions):
    models = {"cpu": llama[0], "mlx": lazy_llama}
    first = make_prompt_cache(llama[0])
    llama[0](IDS[:, :5], cache=first)
    held = [(first, IDS[0, :5].tolist())]
    for action, number in actions:
        index = number % len(held) if number > 60 else 0  # Most actions go to the first cache.
        cache, ids = held[index]
        if action == "copy":
            held.append((copy.deepcopy(cache), list(ids)))
        elif action == "trim":
            trimmed = trim_prompt_cache(cache, 1)
            del ids[len(ids) - trimmed :]
        else:
            mx.eval(models[action](mx.array([[number]]), cache=cache))
            ids.append(number)
    for cache, ids in held:
        wanted = llama[0](mx.array([[*ids, 7]]))[:, -1:]
        assert worst_error(llama[0](mx.array([[7]]), cache=cache), wanted) < FLOAT32_LOGITS


def test_another_writer_ends_the_cpus_claim_on_a_cache(llama, lazy_llama):
    model, _ = llama
    cache = make_prompt_cache(model)
    model(IDS[:, :5], cache=cache)
    mx.eval(lazy_llama(IDS[:, 5:6], cache=cache))
    copied = copy.deepcopy(cache)
    trim_prompt_cache(cache, 1)
    model(IDS[:, 20:21], cache=cache)
    assert worst_error(model(IDS[:, 6:], cache=copied), model(IDS)[:, 6:]) < FLOAT32_LOGITS


def test_a_refused_call_leaves_the_cache_as_it_was(tmp_path):
    model = km.load(write_tiny(tmp_path, "llama"), dtype="float32", backend="cpu")[0]
    cache = make_prompt_cache(model)
    model(IDS[:, :20], cache=cache)
    for ids, cause in ((IDS[:, :3] + VOCABULARY, "vocabulary"), (mx.tile(IDS, (2, 1)), "batch of 2")):
        with pytest.raises(km.InputError, match=cause):
            model(ids, cache=cache)
    assert worst_error(model(IDS[:, 20:], cache=cache), model(IDS)[:, 20:]) < FLOAT32_LOGITS


def test_a_rotating_cache_works(llama):
    assert tokens(*llama, IDS[0], max_kv_size=100) == tokens(*llama, IDS[0])


def test_the_engines_prefill_computes_no_logits(tmp_path, monkeypatch):
    rows = []
    apply = Section.apply

    def counting_rows(head, hidden, *arguments, **options):
        rows.append(len(hidden))
        return apply(head, hidden, *arguments, **options)

    monkeypatch.setattr(Section, "apply", counting_rows)
    with km.Engine(*km.load(write_tiny(tmp_path, "llama"), backend="cpu"), speculate=False) as engine:
        engine.complete(IDS[0].tolist(), max_tokens=3, ignore_eos=True).wait()
    assert sum(rows) == 3


def test_loading_leaves_no_graph_behind_mlxs_random_key(tmp_path):
    km.load(write_tiny(tmp_path, "llama"))
    graph = io.StringIO()
    mx.export_to_dot(graph, *mx.random.state)
    assert "RandomBits" not in graph.getvalue()


def test_a_module_that_no_tensor_fills_is_named(tmp_path, monkeypatch):
    initialise = mlx_lm.models.llama.TransformerBlock.__init__

    def with_renamed_norm(block, *arguments, **options):
        initialise(block, *arguments, **options)
        block.attention_norm = block.pop("input_layernorm")

    monkeypatch.setattr(mlx_lm.models.llama.TransformerBlock, "__init__", with_renamed_norm)
    with pytest.raises(km.UnsupportedError, match=r"no tensor fills model\.layers\.0\.attention_norm\.weight"):
        km.load(write_tiny(tmp_path, "llama"))


def test_expert_weights_norm_is_honoured_either_way(tmp_path):
    def logits(settings):
        return km.load(write_tiny(tmp_path, "qwen3moe", settings=settings), dtype="float32")[0](IDS)

    by_default = logits({})
    assert mx.array_equal(logits({"expert_weights_norm": True}), by_default)
    assert worst_error(logits({"expert_weights_norm": False}), by_default) > 0.05


def test_a_draft_model_changes_nothing_past_a_window(tmp_path, backend):
    model, tokenizer = km.load(write_tiny(tmp_path, "gemma3"), dtype="float32", backend=backend)
    draft = km.load(write_tiny(tmp_path, "qwen2"), backend="cpu")[0]
    prompt = IDS[0, :9].tolist()
    count = 4 if backend == "metal" else 20  # The simulator is slow.
    plain = tokens(model, tokenizer, prompt, count)
    assert tokens(model, tokenizer, prompt, count, draft_model=draft) == plain


@pytest.mark.parametrize("variant", VARIANTS)
def test_mlx_lms_caches_can_be_trimmed_by_any_amount(tmp_path, variant):
    model = km.load(write_tiny(tmp_path, variant), dtype="float32", backend="mlx")[0]
    cache = make_prompt_cache(model)
    wanted = model(IDS, cache=cache)
    assert trim_prompt_cache(cache, 37) == 37
    assert worst_error(model(IDS[:, 3:], cache=cache), wanted[:, 3:]) < FLOAT32_LOGITS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}}, "tensor blk.0.attn_sinks.weight"),
        ({"settings": {"rope.scaling.yarn_log_multiplier": 0.1}}, "llama.rope.scaling.yarn_log_multiplier"),
        ({"settings": {"rope.dimension_sections": [4, 4]}}, "llama.rope.dimension_sections"),
        ({"settings": {"rope.scaling.type": "novel"}}, "'novel'"),
        ({"settings": {"final_logit_softcapping": 30.0}}, "softcapping"),
        ({"settings": {"attention.causal": False}}, "isn't causal"),
        ({"settings": {"expert_count": 8}}, "no llama.expert_used_count"),
        ({"settings": {"attention.head_count_kv": 3}}, "don't fit together"),
        ({"settings": {"attention.head_count": 0}}, "must be positive"),
        ({"settings": {"rope.dimension_count": 64}}, "RoPE turns 64"),
        ({"settings": {"block_count": 2**31}}, "no tensor blk.2"),
        ({"settings": {"embedding_length": 128}}, r"token_embd.weight is \[300, 64\]"),
        ({"metadata": {"tokenizer.ggml.pre": "novel"}}, "tokenizer.ggml.pre is 'novel'"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "'t5'"),
    ],
)
def test_what_would_be_ignored_or_is_inconsistent_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(km.KopitiamError, match=message):
        km.load(write_tiny(tmp_path, "llama", **changes))


def test_other_architectures_options_and_sizes_are_refused(tmp_path, monkeypatch):
    with pytest.raises(km.UnsupportedError, match=r"'jamba'.*qwen2, qwen2moe"):
        km.load(write_block(tmp_path / "m.gguf", architecture="jamba"))
    path = write_tiny(tmp_path, "llama")
    with pytest.raises(km.InputError, match="dtype"):
        km.load(path, dtype=mx.int8)
    with pytest.raises(km.InputError, match="context"):
        km.load(path, context=10**6)
    monkeypatch.setattr(capacity, "usable_memory", lambda: 1000)
    with pytest.raises(km.UnsupportedError, match="of memory"):
        km.load(path)
