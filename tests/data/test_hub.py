"""Model files by name: content digests of directories."""

import shutil

import pytest

from revise_vqatd.data import hub
from revise_vqatd.errors import UserError


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "config.json").write_text("{}")
    (directory / "model.safetensors").write_bytes(b"weights")
    return directory


def compute_latest_digest(directory):
    return hub.compute_content_digest(str(directory), hub.latest_revision(str(directory)))


def test_content_digest_is_equal_for_a_copy_and_differs_for_other_weights(model_directory, tmp_path):
    copy = shutil.copytree(model_directory, tmp_path / "copy", copy_function=shutil.copyfile)
    assert compute_latest_digest(copy) == compute_latest_digest(model_directory)
    (copy / "model.safetensors").write_bytes(b"other weights")
    assert compute_latest_digest(copy) != compute_latest_digest(model_directory)


def test_each_file_is_hashed_once(model_directory, monkeypatch):
    expected = compute_latest_digest(model_directory)
    monkeypatch.setattr(hub.storage, "open_input", lambda file: pytest.fail(f"{file.uri} was read again"))
    assert compute_latest_digest(model_directory) == expected


def test_content_digest_of_an_outdated_revision_is_refused(model_directory):
    revision = hub.latest_revision(str(model_directory))
    (model_directory / "model.safetensors").write_bytes(b"other weights")
    with pytest.raises(UserError, match="have changed"):
        hub.compute_content_digest(str(model_directory), revision)


def test_content_digest_of_a_repository_is_its_revision():
    assert hub.compute_content_digest("owner/model", "abc123") == "abc123"
