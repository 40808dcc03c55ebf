"""Files in the layouts of Ollama's converter."""

import json

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.files.header import read_header
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models import load_for_engine
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.text.tokenizer import build_tokenizer

from ..helpers.builders import worst_error
from ..helpers.ollama_blobs import LAYOUTS, TOWERS, blob_contents, put_in_ollama, seeing_blob_contents
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.oracle_recipes import RECIPES, VOCABULARY
from ..helpers.rewriting import contents_of
from ..helpers.seeing import message
from ..helpers.vision_oracle import encoded, vision_oracle
from ..helpers.vision_recipes import VISION_RECIPES


@pytest.fixture
def blob(tmp_path):
    return tmp_path / "blob"


@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_are_transformers(blob, name):
    _, ids, wanted = oracle(name.split()[0])
    model = load_for_engine(blob_contents(name).write(blob), dtype="float32", backend="mlx")[0]
    assert worst_error(model(ids)[0], wanted["logits"]) < ORACLE_LOGITS


@pytest.mark.parametrize("name", RECIPES)
def test_a_file_from_llama_cpp_is_left_as_it_is(name):
    file = open_model(oracle(name).path)
    (data_file,) = {tensor.file for tensor in file.tensors.values()}
    header = read_header(data_file)
    assert file.metadata == header.metadata
    assert file.tensors == header.tensors


@pytest.mark.parametrize("name", TOWERS)
def test_an_embedded_tower_gives_transformers_rows(blob, name):
    path = seeing_blob_contents(name).write(blob)
    model = load_for_engine(path, backend="mlx", image_tokens=VISION_RECIPES[name].image_tokens)[0]
    rows = [encoded(model.runtime.projector, picture) for picture in vision_oracle(name).pictures]
    assert worst_error(np.concatenate(rows), vision_oracle(name).rows) < ORACLE_LOGITS


def test_a_blob_replies_to_an_image_as_the_two_files_do(blob):
    seeing = vision_oracle("qwen3vl")
    replies = []
    for path, mmproj in ((seeing_blob_contents("qwen3vl").write(blob), True), (seeing.path, seeing.mmproj)):
        with km.Engine(load_for_engine(path, dtype="float32", backend="cpu", mmproj=mmproj)) as engine:
            reply = engine.chat([message("look", seeing.pictures[0])], max_tokens=6, temperature=0)
            replies.append([piece.token for piece in reply])
    assert replies[0] == replies[1]


def test_a_tower_that_we_lack_leaves_the_model_to_run_on_text(blob):
    model = load_for_engine(blob_contents("mistral3").write(blob), backend="mlx")[0]
    assert "embedded in mistral3 isn't supported" in model.runtime.projector_refusal


def test_a_block_is_found_under_ollamas_name_for_the_architecture(blob):
    weights = km.load_weights(blob_contents("gpt-oss").write(blob), expert=1)
    assert weights.activation == "swiglu_oai"
    assert np.array_equal(weights.up.raw(), km.load_weights(oracle("gpt-oss").path, expert=1).up.raw())


def test_experts_that_are_not_normalized_stay_so(blob):
    contents = blob_contents("qwen3moe")
    contents.settings["norm_top_k_prob"] = False
    assert describe(open_model(contents.write(blob))).definition.config["norm_topk_prob"] is False


def test_llama4_may_have_no_norms_of_q_and_k(blob):
    contents = blob_contents("llama4")
    contents.settings["use_qk_norm"] = False
    assert describe(open_model(contents.write(blob))).parts["model.layers.0.self_attn.q_norm"] is None


def test_qwen3vl_has_mrope_although_its_file_gives_no_sections(blob):
    contents = blob_contents("qwen3vl")
    del contents.settings["rope.mrope_section"]
    assert describe(open_model(contents.write(blob))).has_mrope


@pytest.mark.parametrize(
    ("name", "written", "wanted"),
    [
        ("gpt-oss", "default", "gpt-4o"),
        ("mistral3", "default", "tekken"),
        ("llama4", "default", "llama4"),
        ("lfm2", "default", "lfm2"),
        ("qwen3next lately", "qwen35", "qwen2"),
        ("llama", "default", "default"),
        ("mistral3", "gpt-2", "gpt-2"),
    ],
)
def test_a_splitting_that_the_converter_did_not_know_is_the_architectures(blob, name, written, wanted):
    contents = blob_contents(name)
    contents.metadata["tokenizer.ggml.pre"] = written
    assert open_model(contents.write(blob)).metadata["tokenizer.ggml.pre"] == wanted


def test_llama3s_splitting_is_known_by_its_vocabulary(blob):
    contents = blob_contents("llama")
    del contents.metadata["tokenizer.ggml.pre"]
    contents.metadata["tokenizer.ggml.tokens"][-1] = "<|start_header_id|>"
    assert open_model(contents.write(blob)).metadata["tokenizer.ggml.pre"] == "llama-bpe"


def test_each_listed_ending_ends_a_reply(blob):
    contents = blob_contents("deepseek2.glm")
    contents.metadata["tokenizer.ggml.eos_token_ids"] = [7, 9, VOCABULARY]
    assert build_tokenizer(open_model(contents.write(blob))).eos_token_ids == {7, 9, VOCABULARY - 1}


def gemma_tokenizer(blob, name, tokens):
    contents = blob_contents(name)
    contents.metadata["tokenizer.ggml.model"] = "llama"
    contents.metadata["tokenizer.ggml.tokens"][300 : 300 + len(tokens)] = tokens
    return build_tokenizer(open_model(contents.write(blob)))


def test_gemma3s_text_gets_no_space_before_it_and_its_markers_are_whole(blob):
    tokenizer = gemma_tokenizer(blob, "gemma3", ["\u2581", "<start_of_image>"])
    ids = tokenizer.backend_tokenizer.encode("a<start_of_image>", add_special_tokens=False).ids
    assert ids == [tokenizer.vocabulary.ids["a"], 301]


def test_gemma4s_tokenizer_is_its_own_kind(blob):
    assert gemma_tokenizer(blob, "gemma4.experts", []).vocabulary.model == "gemma4"


def interleaved_experts():
    contents = blob_contents("gpt-oss")
    gate, up = (contents.tensors.pop(f"blk.0.ffn_{role}_exps.weight") for role in ("gate", "up"))
    contents.tensors["blk.0.ffn_gate_up_exps.weight"] = np.stack([gate, up], axis=2).reshape(len(up), -1, up.shape[-1])
    return contents


def yarn_without_its_context():
    contents = blob_contents("qwen3moe")
    contents.settings |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    return contents


def unusual_mscale():
    contents = blob_contents("mistral3")
    contents.settings["rope.scaling.mscale"] = 0.7
    return contents


def embedding_gemma():
    contents = blob_contents("gemma3")
    contents.tensors["dense.0.weight"] = np.zeros((32, 32), np.float32)
    return contents


def olmo3():
    contents = contents_of(oracle("olmo2").path)
    contents.architecture = "olmo3"
    contents.settings["attention.sliding_window"] = 12
    return contents


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (interleaved_experts, "pull the model again"),
        (yarn_without_its_context, "without its original context length"),
        (unusual_mscale, "rope.scaling.mscale"),
        (embedding_gemma, "'gemma-embedding' can't run"),
        (olmo3, "sliding_window"),
    ],
)
def test_the_list_says_why_a_blob_cannot_run(cli, tmp_path, blob, make, reason):
    store = tmp_path / "store"
    put_in_ollama(store, "registry.ollama.ai/library/tiny/latest", model=make().write(blob).read_bytes())
    (line,) = json.loads(cli("list", store, "--json")[1])
    assert not line["runs"]
    assert reason in line["reason"]
