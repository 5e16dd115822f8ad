"""Files by name, local or `s3://` alike.

A missing file is a FileNotFoundError. A passing fault is retried for about two seconds and is then a
TransientError. Anything that the user must mend, such as denied access, is a UserError.
"""

import importlib
import io
import json
import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from pyarrow import fs

from revise_vqatd.data.stores import MISSING, File, local
from revise_vqatd.errors import UserError

SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
READ_AHEAD = {"local": 1 << 16, "remote": 8 << 20}

Name = str | os.PathLike[str]


def is_remote(uri: Name) -> bool:
    return os.fspath(uri).startswith("s3://")


def resolve(path: Name) -> str:
    """An absolute path or an S3 URI, with no slash at its end. S3 keys are literal: nothing in them is escaped."""
    path = os.fspath(path)
    if not (scheme := SCHEME.match(path)):
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111 (links are not followed)
    if scheme[1].lower() == "file":
        return resolve(unquote(urlsplit(path).path, errors="surrogateescape"))
    if scheme[1].lower() != "s3":
        raise UserError(f"cannot open {path}: only local paths and s3:// are read")
    return "s3://" + path[scheme.end() :].rstrip("/")


def join(uri: Name, *parts: str) -> str:
    """`uri` with `parts` below it, and any `.` and `..` among them worked out."""
    uri = os.fspath(uri)
    scheme = "s3://" if is_remote(uri) else ""
    return scheme + posixpath.normpath("/".join((uri.removeprefix(scheme).rstrip("/"), *parts)))


def parent(uri: str) -> str:
    """The folder that holds a resolved `uri`. A bucket is its own parent, as `/` is."""
    return uri if is_remote(uri) and uri.count("/") == 2 else posixpath.dirname(uri)


def suffix(uri: str) -> str:
    """The extension in lower case, with its dot."""
    return posixpath.splitext(uri)[1].lower()


def _store(uri: Name) -> tuple[Any, str]:
    uri = resolve(uri)
    return (importlib.import_module("revise_vqatd.data.stores.s3") if is_remote(uri) else local), uri


def filesystem(uri: Name) -> tuple[fs.FileSystem, str]:
    """The pyarrow file system of `uri`, and its path there."""
    store, uri = _store(uri)
    return store.filesystem(uri)


def exists(uri: Name) -> bool:
    """Whether there is a file or a folder at `uri`."""
    store, uri = _store(uri)
    return store.exists(uri)


def stat(uri: Name) -> File:
    """The size and version of a file. A folder counts as missing."""
    store, uri = _store(uri)
    return store.stat(uri)


def stat_files(uris: Sequence[str]) -> list[File]:
    """`stat` of each resolved URI; an absent file has version MISSING. S3 is listed, up to 1,000 keys a request."""
    found = local.stat_files([uri for uri in uris if not SCHEME.match(uri)])
    if remote := [uri for uri in uris if is_remote(uri)]:
        found |= _store(remote[0])[0].stat_files(remote)
    return [found.get(uri) or File(uri, 0, MISSING) for uri in uris]


def list_files(uri: Name, *, recursive: bool = True, hidden: bool = True) -> list[File]:
    """The files below a folder, sorted by name; none if it is missing. Hidden names start with a dot."""
    store, uri = _store(uri)
    return sorted(store.list_files(uri, recursive, hidden), key=lambda file: file.uri)


def read_bytes(uri: Name, limit: int | None = None) -> bytes:
    """A whole file. One of more than `limit` bytes raises TooLarge, unread."""
    store, uri = _store(uri)
    return store.read_bytes(uri, limit)


def read_json(uri: Name) -> dict[str, Any]:
    """Empty where there is no file."""
    try:
        return json.loads(read_bytes(uri))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UserError(f"{uri} is damaged: {error}") from None


def read_range(uri: Name, offset: int, size: int) -> bytes:
    """Part of a file, in one request. It is short where the file ends early."""
    store, uri = _store(uri)
    return store.read_range(uri, offset, size)


class _Ranges(io.RawIOBase):
    """A seekable stream made of ranged reads, each retried by itself. It holds nothing open."""

    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self.file.size - self.position)
        data = read_range(self.file.uri, self.position, size) if size > 0 else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def open_input(file: File) -> BinaryIO:
    """A seekable stream of a file from `stat` or `list_files`."""
    return io.BufferedReader(_Ranges(file), READ_AHEAD["remote" if is_remote(file.uri) else "local"])


def open_output(uri: Name) -> AbstractContextManager[BinaryIO]:
    """A binary stream that becomes the file when the block ends. If the block raises, nothing changes."""
    store, uri = _store(uri)
    return store.open_output(uri)


def write_bytes(uri: Name, data: bytes) -> None:
    """Write a file atomically, making the folders above it."""
    with open_output(uri) as stream:
        stream.write(data)


def delete(uri: Name) -> None:
    """Remove a file or a tree, if there is one."""
    store, uri = _store(uri)
    store.delete(uri)


def copy_tree(source: Name, target: Name) -> None:
    """Copy every file below `source` to the same place below `target`, each atomically."""
    source = resolve(source)
    files = list_files(source)
    if not files and not exists(source):
        raise FileNotFoundError(source)
    for file in files:
        name = Path(file.uri.removeprefix(source).lstrip("/"))
        if ".." in name.parts:
            raise UserError(f"cannot copy {file.uri}: its name leads out of the folder")
        with open_input(file) as reader, open_output(join(target, *name.parts)) as writer:
            shutil.copyfileobj(reader, writer, READ_AHEAD["remote"])
