"""Finding the files that go with a model."""

from kopitiam_mlx.files.companions import Role, beside


def found(root, names, role):
    """What is found for the first of these files."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [path.relative_to(root).as_posix() for path in beside(root / names[0], role)]


def test_the_name_that_is_most_like_the_models_comes_first(tmp_path):
    names = ["Big-9B-Q4_K_M.gguf", "mmproj-Another-F16.gguf", "mmproj-Big-9B-F16.gguf", "mtp-Big-9B.gguf", "mmproj.txt"]
    assert found(tmp_path, names, Role.PROJECTOR) == ["mmproj-Big-9B-F16.gguf", "mmproj-Another-F16.gguf"]


def test_only_a_folder_that_is_named_for_the_role_is_entered(tmp_path):
    names = ["m.gguf", "MTP/m.gguf", "MTP/dflash/m.gguf", "photos/mtp-m.gguf"]
    assert found(tmp_path, names, Role.DRAFTER) == ["MTP/m.gguf"]


def test_a_model_is_not_its_own_companion(tmp_path):
    assert found(tmp_path, ["m-mtp-00002-of-00002.gguf", "m-mtp-00001-of-00002.gguf"], Role.DRAFTER) == []


def test_a_whole_snapshot_is_searched_but_nothing_above_a_plain_folder(tmp_path):
    names = ["Q8_0/m.gguf", "m-DFlash2.gguf"]
    assert found(tmp_path / "models--a--b/snapshots/0123", names, Role.DRAFTER) == ["m-DFlash2.gguf"]
    assert found(tmp_path / "plain", names, Role.DRAFTER) == []
