"""Folders that can't be looked into. No permission stops root, so a name that is too long stands in for one."""

from kopitiam_mlx.files import hub_cache, library, ollama_store

TOO_LONG = "x" * 300


def test_a_cache_that_cant_be_read_has_no_repositories(tmp_path):
    assert not list(hub_cache.repos_in(tmp_path / TOO_LONG))


def test_nor_has_it_snapshots(tmp_path):
    assert not hub_cache.snapshots_of("owner/repo", tmp_path / TOO_LONG)


def test_such_a_folder_of_ollamas_has_no_manifests(tmp_path):
    assert not list(ollama_store.manifests_in(tmp_path / TOO_LONG))


def test_a_link_that_cant_be_followed_hides_no_other_model(tmp_path):
    (tmp_path / "shut.gguf").symlink_to(TOO_LONG)
    (tmp_path / "open.gguf").touch()
    assert [model.name for model in library.models_in(tmp_path)] == ["open"]


def test_list_refuses_such_a_folder_by_name(tmp_path, cli):
    _, _, err = cli("list", tmp_path / TOO_LONG)
    assert f"{TOO_LONG} is not a folder that can be read" in err
