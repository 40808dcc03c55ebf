"""Opening an mmproj file for a model, and laying images out for it."""

import tracemalloc

import pytest
from PIL import Image

from kopitiam_mlx.errors import InputError, ModelFileError, UnsupportedError
from kopitiam_mlx.files.model import open_model
from kopitiam_mlx.vision.interface import Grid

from ..helpers.oracle import oracle
from ..helpers.vision_oracle import changed_mmproj, encoded, image_bytes, projector_of, vision_oracle
from ..helpers.vision_recipes import VISION_RECIPES

SIZES = [(1, 1), (1, 3000), (3000, 1), (17, 16), (97, 403), (640, 480)]
FAMILIES = ["idefics3", "qwen35", "gemma3", "gemma4", "gemma4.unified"]


def blank(size):
    return image_bytes(Image.new("RGB", size, "teal"))


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"clip.projector_type": "pixtral"}, UnsupportedError, "the projector 'pixtral' is not supported"),
        ({"clip.has_vision_encoder": False, "clip.projector_type": "ultravox"}, UnsupportedError, "'ultravox'.*audio"),
        ({"clip.vision.patch_size": 0}, ModelFileError, "patch_size is 0"),
        ({"clip.vision.block_count": 1}, UnsupportedError, r"the tensor v\.blk\.1\."),
        ({"clip.vision.block_count": 2**31}, ModelFileError, r"no tensor v\.blk\.2\."),
        ({"clip.vision.embedding_length": 96}, ModelFileError, r"mm\.model\.fc\.weight is \[32, 192\]"),
        ({"clip.vision.attention.head_count": 4}, UnsupportedError, "4 heads in a width of 48"),
        ({"clip.vision.image_size": 20}, UnsupportedError, "tiles of 20 pixels"),
        ({"clip.vision.image_mean": [0.5]}, ModelFileError, "image_mean should be three numbers"),
    ],
)
def test_a_file_that_cant_be_run_is_refused_by_name(metadata, error, message, tmp_path):
    with pytest.raises(error, match=rf"bad\.gguf: .*{message}"):
        projector_of("idefics3", mmproj=changed_mmproj("idefics3", tmp_path / "bad.gguf", metadata=metadata))


def test_a_model_given_as_its_own_mmproj_is_refused():
    with pytest.raises(ModelFileError, match="not an mmproj file: its architecture is 'llama'"):
        projector_of("idefics3", mmproj=vision_oracle("idefics3").path)


@pytest.mark.parametrize(
    ("model", "other", "message"),
    [
        ("gemma4", "gemma3", "it is for gemma3, and the model is gemma4"),
        ("qwen35", "qwen3vl", "it has 2 deepstack features, and the model takes 0"),
    ],
)
def test_another_models_projector_is_refused(model, other, message):
    with pytest.raises(ModelFileError, match=message):
        projector_of(model, mmproj=vision_oracle(other).mmproj)


def test_the_projector_of_a_wider_model_is_refused():
    with pytest.raises(ModelFileError, match="its rows are 32 wide, and the model's are 64"):
        projector_of("gemma3", model=oracle("gemma3").path)


def test_a_model_of_the_same_shape_without_the_markers_is_refused(tmp_path):
    twin = tmp_path / "twin.gguf"
    twin.write_bytes(vision_oracle("idefics3").path.read_bytes().replace(b"<fake_token", b"<some_token"))
    with pytest.raises(ModelFileError, match="vocabulary has no <fake_token_around_image>"):
        projector_of("idefics3", model=twin)


def test_only_gemmas_without_per_layer_embeddings_are_two_way():
    assert {name for name in VISION_RECIPES if projector_of(name).is_two_way} == {"gemma3", "gemma4", "gemma4.unified"}


@pytest.mark.parametrize("bound", [9, 13, 20])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_picture_of_any_shape_has_rows_within_the_bound(name, bound):
    projector = projector_of(name, image_tokens=bound)
    for size in SIZES:
        data = blank(size)
        assert 1 <= len(encoded(projector, data)) == projector.check(data).row_count <= bound


def test_a_bound_that_leaves_no_room_for_tiles_leaves_the_overview():
    layout = projector_of("idefics3", image_tokens=4).check(blank((640, 480))).layout
    assert layout == ("<fake_token_around_image><global-img>", Grid(2, 2), "<fake_token_around_image>")


@pytest.mark.parametrize(("bound", "message"), [(8, "needs 9 for an image"), (-1, "positive"), (9.5, "whole")])
def test_a_bound_that_cant_be_kept_is_refused(bound, message):
    with pytest.raises(InputError, match=message):
        projector_of("gemma3", image_tokens=bound)


def test_an_images_digest_is_the_same_for_each_opening():
    assert len({projector_of("gemma4").check(blank((9, 9))).digest for _ in range(2)}) == 1


def test_an_images_digest_changes_with_its_bytes_its_bound_and_its_projector():
    images = [
        projector_of("gemma4").check(blank((9, 9))),
        projector_of("gemma4").check(blank((8, 8))),
        projector_of("gemma4", image_tokens=9).check(blank((9, 9))),
        projector_of("gemma4.per-layer").check(blank((9, 9))),
    ]
    assert len({image.digest for image in images}) == len(images)


@pytest.mark.parametrize("name", ["idefics3", "qwen3vl"])
def test_the_weights_are_counted_at_about_the_size_of_their_tensors(name):
    stored = sum(tensor.nbytes for tensor in open_model(vision_oracle(name).mmproj).tensors.values())
    assert projector_of(name).weight_bytes == pytest.approx(stored, rel=0.1)


def test_encoding_takes_no_more_memory_than_was_counted(tmp_path):
    mmproj = changed_mmproj("qwen3vl", tmp_path / "any.gguf", metadata={"clip.vision.image_max_pixels": 1 << 20})
    projector = projector_of("qwen3vl", mmproj=mmproj, image_tokens=1024)
    encoded(projector, blank((8, 8)))
    data = blank((256, 256))
    tracemalloc.start()
    encoded(projector, data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < projector.working_bytes(projector.check(data)) < 3 * peak
