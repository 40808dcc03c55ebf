"""Which mmproj file a model gets."""

import shutil

import pytest

import kopitiam_mlx as km
from kopitiam_mlx.backends import get_backend
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.models.projectors import chosen_projector

from ..helpers.seeing import message, picture
from ..helpers.vision_oracle import vision_oracle

ORACLE = vision_oracle("qwen3vl")
MISMATCHED = vision_oracle("gemma3").mmproj


def projector_for(path, **options):
    return km.load(path, backend="mlx", **options)[0].runtime.projector


def choice_for(path, mmproj=True):
    return chosen_projector(open_model(path), get_backend("mlx"), mmproj, image_tokens=None)


@pytest.fixture
def model(tmp_path):
    return shutil.copy(ORACLE.path, tmp_path / "m.gguf")


@pytest.fixture
def unsupported(tmp_path):
    path = tmp_path / "mmproj-m.gguf"
    path.write_bytes(ORACLE.mmproj.read_bytes().replace(b"qwen3vl_merger", b"some_new_tower"))
    return path


def test_the_matching_file_beside_a_model_is_found_whatever_else_is_there(model, tmp_path):
    shutil.copy(MISMATCHED, tmp_path / "mmproj-m.gguf")
    (tmp_path / "mmproj-damaged.gguf").write_bytes(b"GGUF")
    shutil.copy(ORACLE.mmproj, tmp_path / "mmproj-z.gguf")
    assert projector_for(model).name.endswith("mmproj-z.gguf")


def test_false_takes_none():
    assert projector_for(ORACLE.path, mmproj=False) is None


def test_a_named_file_that_does_not_match_is_refused_by_name(model):
    with pytest.raises(km.ModelFileError, match=r"mmproj-gemma3\.gguf.*doesn't match"):
        projector_for(model, mmproj=MISMATCHED)


def test_a_named_file_of_another_kind_leaves_the_model_to_run_on_text(model, unsupported):
    with pytest.warns(RuntimeWarning, match="some_new_tower"):
        assert projector_for(model, mmproj=unsupported) is None


def test_one_beside_the_model_is_named_to_whoever_sends_an_image_without_its_folder(model, unsupported):
    with km.Engine(model) as engine, pytest.raises(km.InputError, match=r": mmproj-m\.gguf: .*some_new_tower"):
        engine.chat([message(picture(0))])


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"GGUF", ""), (MISMATCHED.read_bytes(), "this gemma3 projector doesn't match m.gguf")],
    ids=["damaged", "mismatched"],
)
def test_so_is_one_that_is_damaged_or_does_not_match(model, tmp_path, content, problem):
    (tmp_path / "mmproj-m.gguf").write_bytes(content)
    assert choice_for(model).refusal.startswith(f"mmproj-m.gguf: {problem}")


@pytest.mark.parametrize(
    ("mmproj_name", "is_taken"),
    [("mmproj-Qwen3.5-35B-A3B-F16", False), ("mmproj-qwen3.5-2b-f16", True), ("mmproj-BF16", True)],
)
def test_one_of_the_same_shape_is_passed_over_if_it_is_named_for_another_size(tmp_path, mmproj_name, is_taken):
    shutil.copy(ORACLE.mmproj, tmp_path / f"{mmproj_name}.gguf")
    model = shutil.copy(ORACLE.path, tmp_path / "Qwen3.5-2B-Q4_K_M.gguf")
    assert (choice_for(model).projector is not None) == is_taken


def test_the_user_may_still_name_it(tmp_path):
    mmproj = shutil.copy(ORACLE.mmproj, tmp_path / "mmproj-35B.gguf")
    assert choice_for(shutil.copy(ORACLE.path, tmp_path / "m-2B.gguf"), mmproj).projector
