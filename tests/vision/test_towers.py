"""Every tower against image rows that none of our code produced."""

import itertools

import gguf
import numpy as np
import pytest

from kopitiam_mlx.errors import ModelFileError
from kopitiam_mlx.formats.matrix import QuantizedMatrix
from kopitiam_mlx.vision import encoding

from ..helpers.builders import worst_error
from ..helpers.oracle import ORACLE_LOGITS
from ..helpers.vision_oracle import changed_mmproj, encoded, finished, projector_of, vision_oracle
from ..helpers.vision_recipes import VISION_RECIPES

INT8_INPUTS = 2e-2  # For Q8_0 weights, the CPU rounds a product's input to 8 bits, as llama.cpp does.


def rows_of(name, projector):
    return np.concatenate([encoded(projector, picture) for picture in vision_oracle(name).pictures])


def oracle_error(name, projector):
    return worst_error(rows_of(name, projector), vision_oracle(name).rows)


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("name", VISION_RECIPES)
def test_rows_are_transformers(name, backend_name):
    assert oracle_error(name, projector_of(name, backend_name)) < ORACLE_LOGITS


def test_rows_are_transformers_on_metal(kernels_win):
    assert oracle_error("qwen3vlmoe", projector_of("qwen3vlmoe", "metal")) < ORACLE_LOGITS


def test_rows_are_the_same_when_the_patches_are_prepared_in_several_slices(monkeypatch):
    monkeypatch.setattr(encoding, "_PREPARED_PATCHES", 7)
    assert oracle_error("qwen3vl", projector_of("qwen3vl")) < ORACLE_LOGITS


def test_hidden_states_far_past_float16s_range_change_nothing(backend, tmp_path):
    def magnified(tensors):
        """Every reader of the hidden state starts with a norm, so the scale of all that is added to it is free."""
        added = ("patch_embd", "position_embd", "attn_out", "ffn_down")
        return {name: values * 2**20 if name.split(".")[-2] in added else values for name, values in tensors.items()}

    mmproj = changed_mmproj("gemma3", tmp_path / "large.gguf", magnified)
    assert oracle_error("gemma3", projector_of("gemma3", backend, mmproj=mmproj)) < ORACLE_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
@pytest.mark.parametrize("type_name", ["BF16", "Q8_0"])
def test_a_file_of_another_type_gives_the_rows_of_its_values(type_name, backend_name, tmp_path):
    kind = gguf.GGMLQuantizationType[type_name]

    def rows_with(convert, file_name):
        def change(tensors):
            matrices = {name: values for name, values in tensors.items() if values.ndim == 2 and values.shape[1] == 64}
            return tensors | {name: convert(name, gguf.quantize(values, kind)) for name, values in matrices.items()}

        mmproj = changed_mmproj("qwen3vl", tmp_path / file_name, change)
        return rows_of("qwen3vl", projector_of("qwen3vl", backend_name, mmproj=mmproj))

    found = rows_with(lambda name, raw: QuantizedMatrix.from_bytes(name, type_name, raw), "typed.gguf")
    wanted = rows_with(lambda name, raw: gguf.dequantize(raw, kind), "plain.gguf")
    assert worst_error(found, wanted) < (INT8_INPUTS if (type_name, backend_name) == ("Q8_0", "cpu") else ORACLE_LOGITS)


def test_an_older_file_whose_up_and_down_have_each_others_names_gives_the_same_rows(tmp_path):
    def swapped(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    mmproj = changed_mmproj("idefics3", tmp_path / "old.gguf", lambda old: {swapped(name): old[name] for name in old})
    assert oracle_error("idefics3", projector_of("idefics3", mmproj=mmproj)) < ORACLE_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_encodings_can_be_interleaved_and_abandoned_from_the_first_load_on(backend_name):
    oracle = vision_oracle("qwen3vl")
    projector = projector_of("qwen3vl", backend_name)
    tiles = [projector.decode(projector.check(picture)) for picture in oracle.pictures]
    next(projector.encode(tiles[0]))
    results = {}

    def keeping_result(index):
        results[index] = yield from projector.encode(tiles[index])

    turns = list(itertools.zip_longest(keeping_result(0), keeping_result(1)))
    assert len(turns) > 20
    assert worst_error(np.concatenate([results[0], results[1]]), oracle.rows) < ORACLE_LOGITS


@pytest.mark.parametrize("backend_name", ["cpu", "mlx"])
def test_damaged_weights_are_named_and_give_no_rows(backend_name, tmp_path):
    def damaged(tensors):
        tensors["v.blk.0.attn_k.weight"][3, 3] = np.nan
        return tensors

    projector = projector_of("gemma3", backend_name, mmproj=changed_mmproj("gemma3", tmp_path / "nan.gguf", damaged))
    tiles = projector.decode(projector.check(vision_oracle("gemma3").pictures[0]))
    with pytest.raises(ModelFileError, match=r"nan\.gguf: an image's rows aren't finite"):
        finished(projector.encode(tiles))
