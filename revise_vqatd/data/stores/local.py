"""Files on a disk or a mounted share."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from pyarrow import fs

from revise_vqatd.data.stores import MISSING, File, FileError, TooLarge, retried
from revise_vqatd.errors import TransientError

PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
PASSING |= {errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNRESET, errno.ECONNABORTED}
ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP}
DRAFT = ".tmp"
"""Ends the hidden name of a file that is being written."""


@contextmanager
def faults(uri: str, *, writing: bool = False) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        if error.errno in PASSING:
            raise TransientError(f"{uri}: {error.strerror}") from error
        if writing:
            raise FileError(f"cannot write {uri}: {error.strerror}") from error
        if error.errno in ABSENT:
            raise FileNotFoundError(errno.ENOENT, "No such file", uri) from error
        raise FileError(f"{error.filename or uri}: {error.strerror}") from error


def filesystem(uri: str) -> tuple[fs.FileSystem, str]:
    return fs.LocalFileSystem(), uri


def _file(uri: str, status: os.stat_result) -> File:
    return File(uri, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


@retried(faults)
def stat(uri: str) -> File:
    status = os.stat(uri)  # noqa: PTH116 (a Path for each of a million files costs more than the call)
    if not S_ISREG(status.st_mode):
        raise FileNotFoundError(errno.ENOENT, "No such file", uri)
    return _file(uri, status)


@retried(faults)
def exists(uri: str) -> bool:
    return Path(uri).exists()


def stat_files(uris: Sequence[str]) -> dict[str, File]:
    found = {}
    for uri in uris:
        try:
            found[uri] = stat(uri)
        except FileNotFoundError, FileError:
            continue
    return found


def read_bytes(uri: str, limit: int | None) -> bytes:
    size = stat(uri).size
    if limit is not None and size > limit:
        raise TooLarge(uri, size)
    return read_range(uri, 0, size)


@retried(faults)
def read_range(uri: str, offset: int, size: int) -> bytes:
    with Path(uri).open("rb") as stream:
        stream.seek(offset)
        return stream.read(size)


@contextmanager
def open_output(uri: str) -> Iterator[BinaryIO]:
    target = Path(uri)
    draft = target.with_name(f".{uuid.uuid4().hex}{DRAFT}")
    with faults(uri, writing=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        stream = draft.open("wb")
    try:
        with stream:
            yield stream
        with faults(uri, writing=True), draft.open("rb") as written:
            os.fsync(written.fileno())
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _walk(folder: str, recursive: bool, hidden: bool, above: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") and not hidden:
                continue
            try:
                if entry.is_dir():
                    yield from _walk(entry.path, recursive, hidden, above | {real}) if recursive else ()
                elif S_ISREG((status := entry.stat()).st_mode):
                    yield _file(entry.path, status)
            except OSError as error:
                if error.errno not in ABSENT:
                    raise
                if entry.is_symlink():
                    yield File(entry.path, 0, MISSING)


@retried(faults)
def list_files(uri: str, recursive: bool, hidden: bool) -> list[File]:
    return list(_walk(uri, recursive, hidden, frozenset())) if Path(uri).is_dir() else []


@retried(faults)
def delete(uri: str) -> None:
    path = Path(uri)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
