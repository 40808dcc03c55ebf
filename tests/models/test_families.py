"""What the families with recurrent layers, shared caches or attention of their own must do beyond plain logits."""

import copy
import random
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

import kopitiam_mlx as km
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.bench.measure.model_reference import ReferenceBackend
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.formats.synthetic import random_matrix
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.describing.parts import Experts
from kopitiam_mlx.models.loading import build_model
from kopitiam_mlx.reference import accuracy

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.oracle_recipes import RECIPES
from ..helpers.tiny_models import write_tiny

RECURRENT = ["qwen35", "nemotron_h", "lfm2", "granitehybrid"]
UNUSUAL = [*RECURRENT, "gemma4", "gemma2", "gpt-oss", "deepseek2", "llama4", "mistral3", "phi3.window"]
both_backends = pytest.mark.parametrize("backend_name", ["cpu", "mlx"])


def loaded(name, backend_name):
    """The model, its tokenizer, the oracle's ids, and their logits."""
    path, ids, wanted = oracle(name)
    return *km.load(path, dtype="float32", backend=backend_name), ids, wanted["logits"]


@both_backends
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_batch_of_uneven_prompts_gives_each_its_own_logits(name, backend_name):
    model, _, ids, _ = loaded(name, backend_name)
    batch = BatchGenerator(model, max_tokens=3, prefill_step_size=16)
    prompts = [ids[0, :length].tolist() for length in (40, 3, 21)]
    replies = {uid: list(prompt) for uid, prompt in zip(batch.insert(prompts), prompts, strict=True)}
    while responses := batch.next_generated():
        for response in responses:
            alone = model(mx.array([replies[response.uid]]))[0, -1]
            np.testing.assert_allclose(response.logprobs, alone - mx.logsumexp(alone), atol=1e-3)
            replies[response.uid].append(response.token)
    assert list(map(len, replies.values())) == [43, 6, 24]


@both_backends
@pytest.mark.parametrize("name", UNUSUAL)
def test_caches_can_be_copied_and_saved(tmp_path, name, backend_name):
    model, _, ids, wanted = loaded(name, backend_name)
    cache = make_prompt_cache(model)
    model(ids[:, :20], cache=cache)
    save_prompt_cache(str(tmp_path / "cache.safetensors"), cache)
    copied = copy.deepcopy(cache)
    mx.eval(model(ids[:, 5:15], cache=cache))  # This must not reach the copy.
    for kept in (copied, load_prompt_cache(str(tmp_path / "cache.safetensors"))):
        assert worst_error(model(ids[:, 20:], cache=kept)[0], wanted[20:]) < ORACLE_LOGITS


@pytest.mark.parametrize("name", RECURRENT)
def test_a_prompt_of_several_chunks_agrees_with_mlx_lms_layers(name):
    ours, _, ids, _ = loaded(name, "cpu")
    theirs, *_ = loaded(name, "mlx")
    ids = mx.tile(ids, (1, 6))
    assert np.median(abs(ours(ids) - theirs(ids)).max(axis=-1)) < 10 * ORACLE_LOGITS


def test_a_recurrent_model_cannot_have_a_draft_model():
    model, tokenizer, ids, _ = loaded("lfm2", "cpu")
    with pytest.raises(ValueError, match="trimmable"):
        mlx_lm.generate(model, tokenizer, ids[0].tolist(), draft_model=model)


@pytest.mark.parametrize(
    ("name", "layer", "expert"), [("gpt-oss", 1, 2), ("qwen35moe", 0, "shared"), ("gemma4.experts", 0, 3)]
)
def test_their_blocks_match_the_reference(backend, name, layer, expert):
    block = km.GatedMLP.from_gguf(oracle(name).path, layer, backend, expert=expert)
    x = mx.array(np.random.default_rng(0).normal(0, 2, (9, 64)), mx.float32)
    wanted = km.reference.swiglu_mlp(x, *block.weights.matrices, activation=block.weights.activation)
    assert worst_error(block(x), wanted) < 1e-5


@pytest.mark.parametrize("name", ["gpt-oss", "deepseek2", "qwen35moe", "lfm2moe", "glm4"])
def test_verify_and_the_harness_take_their_blocks(cli, name):
    path = oracle(name).path
    status, out, _ = cli("verify", path)
    assert status == 0
    assert "matched the reference" in out
    expert = {"gpt-oss": ["--expert", "1"], "qwen35moe": ["--expert", "shared"]}.get(name, [])
    assert cli("bench", path, *expert, "--seq", "2", "--budget", "0.01", "--no-rotate")[0] == 0


def test_an_ungated_block_is_still_refused_by_name():
    with pytest.raises(km.UnsupportedError, match="squared ReLU"):
        km.load_weights(oracle("nemotron_h").path, 1)


def with_setting(file, key, value):
    """The file with one setting changed, or without it if `value` is None."""
    metadata = file.metadata | {key: value}
    if value is None:
        del metadata[key]
    return replace(file, metadata=metadata)


def without_tensor(file, missing):
    return replace(file, tensors={name: tensor for name, tensor in file.tensors.items() if name != missing})


@pytest.mark.parametrize("name", RECIPES)
def test_any_setting_may_be_wrong_and_any_tensor_missing(name):
    """The result is a clear refusal, or a model that runs."""
    file = open_model(oracle(name).path)
    rng = random.Random(0)
    keys = [key for key in file.metadata if key.startswith(f"{file.architecture}.")]
    damaged = []
    for key in keys:
        wrong_values = rng.sample([0, 1, 3, -1, 2**40, "text"], 2)
        damaged += [with_setting(file, key, value) for value in (None, *wrong_values)]
    damaged += [without_tensor(file, missing) for missing in rng.sample(sorted(file.tensors), 8)]
    refused = 0
    for variant in damaged:
        try:
            assert build_model(describe(variant), "mlx")(mx.array([[1, 2]])).shape[:2] == (1, 2)
        except km.KopitiamError:
            refused += 1
    assert refused > len(keys)


@pytest.mark.parametrize("name", ["qwen35", "gemma4", "gpt-oss"])
def test_the_commands_run_them(cli, name):
    path = oracle(name).path
    model, tokenizer = km.load(path)
    status, out, _ = cli("generate", path, "-p", "once", "-n", "9")
    assert status == 0
    assert out.strip() == mlx_lm.generate(model, tokenizer, "once", max_tokens=9).strip()


@pytest.mark.parametrize(
    ("settings", "magnitude", "stretch"),
    [
        ({"yarn_attn_factor": 0.5}, 0.5 * (1 + 0.1 * np.log(4)), 1),
        ({"yarn_attn_factor": 1.5, "yarn_ext_factor": 0.0}, 1.5, 4),
    ],
)
def test_yarns_factors_are_honoured(tmp_path, settings, magnitude, stretch):
    path = write_tiny(tmp_path, "qwen3", settings={f"rope.scaling.{key}": value for key, value in settings.items()})
    rope = describe(open_model(path)).parts["model.layers.0.self_attn.rope"]
    assert rope.magnitude == pytest.approx(magnitude)
    assert rope.periods[0] == pytest.approx(stretch)


@pytest.mark.parametrize(("name", "type_name"), [("gpt-oss", "MXFP4"), ("gpt-oss", "Q4_0"), ("nemotron_h_moe", "Q8_0")])
def test_quantized_experts_with_biases_or_without_a_gate(backend, name, type_name):
    description = describe(open_model(oracle(name).path))
    experts = next(part for part in description.parts.values() if isinstance(part, Experts))
    stacks = [replace(random_matrix(type_name, s.shape, i), bias=s.bias) for i, s in enumerate(experts.stacks)]
    ours = get_backend(backend).experts(stacks, experts.count, experts.activation)
    exact = ReferenceBackend().experts(stacks, experts.count, experts.activation)
    rng = np.random.default_rng(0)
    for tokens in (1, 40):
        x = mx.array(rng.normal(0, 4, (1, tokens, stacks[0].shape[1])), mx.float32)
        chosen = mx.array(rng.integers(experts.count, size=(1, tokens, 2)))
        assert worst_error(ours(x, chosen), exact(x, chosen)) < (accuracy.INT8_LIMIT if backend == "cpu" else 1e-5)
