"""Files with `prism.hadamard`. Their logits are among the oracle's tests."""

import numpy as np
import pytest

import kopitiam_mlx as km
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.graph.nodes import ancestors
from kopitiam_mlx.graph.tracing import trace
from kopitiam_mlx.models.describing.description import describe
from kopitiam_mlx.models.draft_layer import draft_layer_of

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS, oracle
from ..helpers.rewriting import contents_of
from ..helpers.tiny_models import IDS, reference_logits, write_tiny

ROTATED = oracle("llama.rotated").path


def rotate(contents, names, block):
    """Fold a rotation with random signs into these matrices."""
    indices = np.arange(block)
    hadamard = (-1.0) ** np.bitwise_count(indices[:, None] & indices) * block**-0.5
    signs = {}
    for name in names:
        weights = contents.tensors[name]
        width = weights.shape[1]
        signs[width] = np.random.default_rng(width).choice([-1, 1], width)
        blocks = (weights * signs[width]).reshape(-1, block) @ hadamard
        contents.tensors[name] = blocks.reshape(weights.shape).astype(np.float32)
    settings = {
        "version": 1,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "block_size": block,
        "weight_names": names,
        "sign_widths": list(signs),
        "sign_values": np.concatenate(list(signs.values())).tolist(),
    }
    contents.metadata |= {f"prism.hadamard.{key}": value for key, value in settings.items()}
    return contents


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_blocks_of_a_real_size_give_the_plain_models_logits(tmp_path, backend_name):
    plain = write_tiny(tmp_path, "llama", head_size=512)
    path = rotate(contents_of(plain), ["blk.0.attn_output.weight"], block=1024).write(tmp_path / "rotated.gguf")
    model = km.load(path, dtype="float32", backend=backend_name)[0]
    assert worst_error(model(IDS)[0], reference_logits(plain)[0]) < ORACLE_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_an_embedding_is_the_hidden_state_from_before_the_heads_rotation(tmp_path, backend_name):
    plain = oracle("llama").path
    rotated = rotate(contents_of(plain), ["output.weight"], block=32).write(tmp_path / "rotated.gguf")
    embeddings = []
    for path in (rotated, plain):
        with km.Engine(km.load(path, dtype="float32", backend=backend_name)) as engine:
            embeddings.append(np.array(engine.embed(["once upon a time"])))
    assert worst_error(*embeddings) < ORACLE_LOGITS


def test_products_of_one_input_share_its_rotation():
    model = km.load(ROTATED, backend="mlx")[0]
    graph = trace(model.as_traced, is_recurrent=[False, False])
    rotations = [node for node in ancestors([graph.logits]) if node.operation == "hadamard"]
    assert len(rotations) == 2 + 4 * model.description.depth  # the two ends, and each branch's input and output


def test_a_draft_layer_has_its_own_rotations_and_not_the_first_layers(tmp_path):
    names = ["blk.0.ffn_up.weight", "blk.3.ffn_down.weight"]
    path = rotate(contents_of(oracle("qwen35").path), names, block=32).write(tmp_path / "rotated.gguf")
    draft = draft_layer_of(km.load(path, backend="mlx")[0], open_model(path))
    assert draft.description.rotation.names == {"blk.0.ffn_down.weight"}


def test_a_lone_block_is_refused_by_name(cli):
    with pytest.raises(km.UnsupportedError, match=r"prism\.hadamard"):
        km.GatedMLP.from_gguf(ROTATED)
    status, _, errors = cli("verify", ROTATED)
    assert status != 0
    assert "prism.hadamard" in errors


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 3, "must be 1 or 2"),
        ("transform", "fourier", "'fourier'"),
        ("block_size", 24, "power of two"),
        ("block_size", 128, "don't suit the blocks"),
        ("sign_values", [1, -1], "a 1 or a -1 for each column"),
        ("weight_names", ["blk.0.attn_norm.weight"], "for such a tensor"),
        ("weight_names", ["blk.9.attn_q.weight"], "no tensor blk.9"),
        ("weight_names", [1], "can't be a list of int"),
        ("twice", True, "prism.hadamard.twice"),
    ],
)
def test_a_rotation_that_we_cannot_follow_is_refused(tmp_path, key, value, message):
    contents = contents_of(ROTATED)
    contents.metadata[f"prism.hadamard.{key}"] = value
    with pytest.raises(km.KopitiamError, match=message):
        describe(open_model(contents.write(tmp_path / "changed.gguf")))


def test_rotated_experts_are_refused_by_name(tmp_path):
    contents = rotate(contents_of(oracle("qwen3moe").path), ["blk.0.attn_q.weight"], block=32)
    contents.metadata["prism.hadamard.weight_names"] = ["blk.0.ffn_down_exps.weight"]
    with pytest.raises(km.UnsupportedError, match=r"ffn_down_exps\.weight is rotated"):
        describe(open_model(contents.write(tmp_path / "experts.gguf")))
