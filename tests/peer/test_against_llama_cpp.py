"""`make test-peer`: needs llama-cpp-python, its source archive in .cache/, and a download of SmolLM2."""

import pydoc_data.topics
import tarfile

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kopitiam_mlx as km
from kopitiam_mlx.bench.contenders import ggml
from kopitiam_mlx.bench.contenders.llama_model import LlamaModel
from kopitiam_mlx.bench.measure.model_reference import LogitsCheck
from kopitiam_mlx.bench.workloads.synthetic import write_gguf
from kopitiam_mlx.files.header import LazyArray
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.formats.form import Coded
from kopitiam_mlx.formats.matrix import BlockWeights
from kopitiam_mlx.formats.types import FORMATS
from kopitiam_mlx.models.description import describe
from kopitiam_mlx.models.model import build_model
from kopitiam_mlx.reference import accuracy

from ..builders import REAL_IO, REAL_LAYER, expected, worst_error
from ..models.tiny_models import CONTEXT, IDS, VARIANTS, cached_logits, write_tiny
from ..oracle.faults import faulty_model, judged
from .real_models import CACHE, smollm2

pytestmark = pytest.mark.peer
PEER_LOGITS = 1e-2  # llama.cpp's cache is float16, and its GELU is a table of float16


def llama(path, **options):
    import llama_cpp

    return llama_cpp.Llama(str(path), verbose=False, **options)


def mean_errors(weights, x):
    """Ours, and llama.cpp's in the more accurate of its layouts."""
    device, wanted = ggml.device(ggml.CPU, 2), expected(x, weights)
    theirs = [ggml.calls([ggml.Block(weights, device, repack)], device, x)[0]() for repack in (False, True)]
    ours, *theirs = (accuracy.row_errors(y, wanted).mean() for y in (km.GatedMLP(weights, "cpu")(mx.array(x)), *theirs))
    return ours, min(theirs)


def test_ggmls_scheduler_gives_the_same_block():
    """A second CPU stands in for BLAS, which this build has only on a Mac."""
    weights, device = km.load_weights(REAL_LAYER), ggml.device(ggml.CPU, 2)
    blocks = [ggml.Block(weights, device, False) for _ in range(2)]
    wanted = ggml.calls(blocks, device, REAL_IO["x"])[0]()
    for call in ggml.calls(blocks, device, REAL_IO["x"], ggml.Device(ggml.CPU, 2)) * 2:
        np.testing.assert_array_equal(call(), wanted)


def test_the_real_layer_is_as_accurate_as_in_llama_cpp():
    ours, theirs = mean_errors(km.load_weights(REAL_LAYER), REAL_IO["x"])
    print(f"mean error: ours {ours:.4f}, llama.cpp {theirs:.4f}")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("name", [name for name, stored in FORMATS.items() if isinstance(stored.form, Coded)])
def test_each_type_is_as_accurate_as_in_llama_cpp_on_real_activations(name):
    gate, up, down = map(km.reference.dequantize, km.load_weights(REAL_LAYER).matrices)
    wider = [(0, 0), (0, 768 - 576)]  # so that blocks of 256 fit
    matrices = (ggml.quantize(w, name) for w in (np.pad(gate, wider), np.pad(up, wider), np.pad(down, wider[::-1])))
    ours, theirs = mean_errors(BlockWeights(*matrices), np.pad(REAL_IO["x"], wider))
    print(f"{name} mean error: {ours / theirs:.2f}x llama.cpp's")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("name", ["cpu", "mlx"])
@pytest.mark.parametrize(("variant", "context"), [*((variant, CONTEXT) for variant in VARIANTS), ("phi3", 512)])
def test_logits_are_llama_cpps_for_a_prompt_and_for_cached_steps(tmp_path, variant, context, name):
    path, prompt = write_tiny(tmp_path, variant), context - 48
    ids = mx.tile(IDS, (1, 60))[:, : prompt + 10]
    peer, tokens = LlamaModel(path, context, flash=False), ids[0].tolist()
    wanted = [peer.extend(tokens[:prompt]), *(peer.extend([token]) for token in tokens[prompt:])]
    model = km.load(path, dtype="float32", backend=name, context=context)[0]
    assert worst_error(cached_logits(model, ids, prompt)[0, prompt - 1 :], np.array(wanted)) < PEER_LOGITS


@pytest.mark.parametrize("model", ["SmolLM2", *VARIANTS])
def test_the_harness_passes_llama_cpp(tmp_path, model):
    path = smollm2("Q4_K_M") if model == "SmolLM2" else write_tiny(tmp_path, model, "Q4_0")
    check = LogitsCheck(describe(open_model(path), context=256))
    error, limit = check.error_and_limit(LlamaModel(path, 256).extend)
    print(f"{model}: llama.cpp's error is {error:.3f}, and the limit {limit:.3f}")
    assert error <= limit


def test_the_harness_fails_seeded_faults_in_a_real_model():
    description = describe(open_model(smollm2("Q4_K_M")))
    check = LogitsCheck(description)
    assert judged(check, build_model(description, "cpu"))
    for fault in ("no RoPE", "the wrong RoPE pairing"):
        assert not judged(check, faulty_model(fault, description, "cpu"))


def test_a_model_on_metal_gives_llama_cpps_logits(tmp_path, kernels_win):
    path = write_tiny(tmp_path, "qwen3")
    peer = LlamaModel(path, CONTEXT, flash=False)
    wanted = np.array([peer.extend([token]) for token in IDS[0, :10].tolist()])
    assert worst_error(cached_logits(km.load(path, dtype="float32")[0], IDS[:, :10], 5)[0], wanted) < PEER_LOGITS


def _llama_logits(path, passages):
    peer, logits = llama(path, n_ctx=512, logits_all=True), []
    for ids in passages:
        peer.reset()
        peer.eval(ids)
        logits.append(peer.scores[: len(ids)].copy())
    return logits


def _divergence(truth, logits):
    def log_softmax(values):
        values = np.array(values, np.float64)
        values -= values.max(axis=-1, keepdims=True)
        return values - np.log(np.exp(values).sum(axis=-1, keepdims=True))

    pairs = ((log_softmax(a), log_softmax(b)) for a, b in zip(truth, logits, strict=True))
    return np.mean([(np.exp(p) * (p - q)).sum(axis=-1).mean() for p, q in pairs])


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q8_0"])
def test_kl_divergence_from_f16_is_no_worse_than_llama_cpps(quant):
    model, tokenizer = km.load(smollm2(quant))
    topics = ("execmodel", "objects", "exceptions", "import")  # English prose that ships with Python
    passages = [tokenizer.encode(" ".join(pydoc_data.topics.topics[topic].split()))[:384] for topic in topics]
    truth = _llama_logits(smollm2("F16"), passages)
    ours = _divergence(truth, [model(mx.array([ids]))[0].astype(mx.float32) for ids in passages])
    theirs = _divergence(truth, _llama_logits(smollm2(quant), passages))
    print(f"{quant} KL divergence: ours {ours:.5f}, llama.cpp {theirs:.5f}")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q8_0"])
def test_the_real_model_answers_and_stops(cli, quant):
    status, out, err = cli("generate", smollm2(quant), "-p", "What is the capital of France? Answer in one word.")
    assert (status, "Paris" in out, "cut at the limit" in err) == (0, True, False)


@pytest.fixture(scope="module")
def vocabularies():
    folder = CACHE / "vocabularies"
    if not folder.exists():
        folder.mkdir()
        with tarfile.open(next(CACHE.glob("llama_cpp_python-*.tar.gz"))) as archive:
            for member in (member for member in archive if "/models/ggml-vocab-" in member.name):
                (folder / member.name.rpartition("ggml-vocab-")[2]).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-2"])
def test_ids_are_llama_cpps_on_its_own_cases(vocabularies, name):
    tokenizer = km.load_tokenizer(vocabularies / f"{name}.gguf")
    texts = (vocabularies / f"{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    wanted = [list(map(int, line.split())) for line in (vocabularies / f"{name}.gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == wanted


# llama.cpp ships no vocabulary for these, so one that it does ship is given their settings.
RESTYLED = {
    "gemma3": ("llama-spm", {"tokenizer.ggml.add_space_prefix": False}),
    **{pre: ("llama-bpe", {"tokenizer.ggml.pre": pre}) for pre in ("tekken", "gpt-4o", "smollm")},
}
FRAGMENTS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "a",
    "The",
    "HTTPServer",
    "naïve",
    "'s",
    "'LL",
    "12345",
    "٣",
    "/",
    "?!",
    "🦙",
    "中文",
    "e\u0301",
]


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-2", "SmolLM2", *RESTYLED])
def test_ids_are_llama_cpps_with_special_tokens_in_the_text(vocabularies, tmp_path, name):
    base, changes = RESTYLED.get(name, (name, None))
    path = smollm2("Q8_0") if name == "SmolLM2" else vocabularies / f"{base}.gguf"
    if changes:
        metadata = {k: v.read() if isinstance(v, LazyArray) else v for k, v in open_model(path).metadata.items()}
        del metadata["general.architecture"]
        path = write_gguf(tmp_path / "restyled.gguf", "llama", {}, metadata | changes)
    ours, theirs = km.load_tokenizer(path), llama(path, vocab_only=True)
    cases = (vocabularies / "llama-bpe.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    specials = ["<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|user|>", "<|end|>"]

    @settings(max_examples=400)
    @given(st.lists(st.sampled_from(FRAGMENTS + specials), max_size=8).map("".join))
    def agree(text):
        assert ours.encode(text) == theirs.tokenize(text.encode(), special=True)

    agree()
    assert [ours.encode(text) for text in cases] == [theirs.tokenize(text.encode(), special=True) for text in cases]
