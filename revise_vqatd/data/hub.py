"""Model files by name: a folder, an S3 prefix, or a repository on the Hugging Face hub."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from revise_vqatd.data import storage
from revise_vqatd.data.stores import FileError
from revise_vqatd.errors import UserError

SETTINGS = ("*.json", "*.txt", "*.model", "*.jinja")
WEIGHTS = ("*.safetensors",)
"""No other kind of file is fetched, so nothing can be unpickled or run."""
CARD, TRAINED = "revise_vqatd.json", "trained.safetensors"
"""The files that make a folder a model of ours."""
FIRST_STAGE = "first_stage"
"""The one subfolder that belongs to a model: BLIP-2's word embeddings and their tokenizer."""
HASHING_THREADS = 4
CHUNK_BYTES = 8 << 20


def cache_folder() -> Path:
    """For what can be fetched or made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "revise-vqatd")


def locate(name: str) -> str:
    """An absolute path or URI for a folder, or else the name of a repository."""
    if storage.is_remote(name) or Path(name).expanduser().exists() or name.startswith((".", "/", "~")):
        return storage.resolve(name)
    return name


def is_folder(name: str) -> bool:
    return storage.is_remote(name) or Path(name).is_absolute()


def latest_revision(name: str) -> str:
    """A repository's commit, or a digest of the names and versions of a folder's files."""
    if not is_folder(name):
        return _download(name, None, ("config.json", CARD)).name
    if not (files := _model_files(name, SETTINGS + WEIGHTS)):
        raise UserError(f"no model at {name}: the folder is missing or holds no model files")
    return hashlib.sha1(repr(sorted((path, file.version) for path, file in files.items())).encode()).hexdigest()


def compute_content_digest(name: str, revision: str) -> str:
    """A repository's `revision`, or a digest of a directory's model files that is equal for a moved or copied one."""
    if not is_folder(name):
        return revision
    file_digests = sorted(compute_file_digests(name, revision).items())
    return hashlib.sha256(json.dumps(file_digests).encode()).hexdigest()


def compute_file_digests(directory: str, revision: str) -> dict[str, str]:
    """The SHA-256 of each model file, by relative path. `revision` must be the latest, and is hashed only once."""
    _require_revision(directory, revision)
    files = _model_files(directory, SETTINGS + WEIGHTS)
    # A local file can be replaced with its size and mtime preserved, but never with its ctime preserved.
    ctimes = [] if storage.is_remote(directory) else [Path(file.uri).stat().st_ctime_ns for file in files.values()]
    cache_key = (directory, revision, *ctimes)
    if (digests := read_cached_digests(cache_key)) is None:
        with ThreadPoolExecutor(HASHING_THREADS) as executor:
            digests = dict(zip(files, executor.map(_hash_file, files.values()), strict=True))
        _require_revision(directory, revision)
        write_cached_digests(cache_key, digests)
    return digests


def read_cached_digests(cache_key: tuple[object, ...]) -> dict[str, str] | None:
    with suppress(FileNotFoundError, FileError, ValueError):
        return json.loads(storage.read_bytes(_get_digest_cache_file(cache_key)))
    return None


def write_cached_digests(cache_key: tuple[object, ...], digests: dict[str, str]) -> None:
    with suppress(FileError):  # A read-only cache only costs time.
        storage.write_bytes(_get_digest_cache_file(cache_key), json.dumps(digests).encode())


def fetch(name: str, revision: str, patterns: tuple[str, ...] = SETTINGS + WEIGHTS) -> Path:
    """A local folder that holds those of the model's files that match `patterns`."""
    if not is_folder(name):
        return _download(name, revision, patterns)
    _require_revision(name, revision)
    if not storage.is_remote(name):
        return Path(name)
    folder = cache_folder() / "models" / revision
    for path, file in _model_files(name, patterns).items():
        if not (folder / path).exists():
            storage.write_bytes(str(folder / path), storage.read_bytes(file.uri))
    return folder


def fetch_trained(name: str, revision: str) -> Path:
    if not (file := fetch(name, revision) / TRAINED).exists():
        raise UserError(f"{name} lacks {TRAINED}")
    return file


def read_json(name: str, path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"no model at {name}: {path.name} is missing or is not JSON") from error


def _get_digest_cache_file(cache_key: tuple[object, ...]) -> Path:
    return cache_folder() / "digests" / f"{hashlib.sha256(repr(cache_key).encode()).hexdigest()}.json"


def _require_revision(name: str, revision: str) -> None:
    if latest_revision(name) != revision:
        raise UserError(f"the files of the model at {name} have changed since the job began")


def _hash_file(file: storage.File) -> str:
    digest = hashlib.sha256()
    with storage.open_input(file) as stream:
        while chunk := stream.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _model_files(folder: str, patterns: tuple[str, ...]) -> dict[str, storage.File]:
    homes = (folder, storage.join(folder, FIRST_STAGE))
    files = (file for home in homes for file in storage.list_files(home, recursive=False, hidden=False))
    return {
        file.uri.removeprefix(folder).lstrip("/"): file
        for file in files
        if any(fnmatch(file.uri, pattern) for pattern in patterns)
    }


def _download(repository: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from revise_vqatd.data.hub_download import download_snapshot  # Importing huggingface_hub is slow.

    return download_snapshot(repository, revision, patterns)
