"""One reader for each file format. They find records, and leave their meaning to `rows`."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, cast

import pyarrow as pa

from revise_vqatd.data import storage
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

CHUNK_ROWS = 8192
CHUNK_BYTES = 32 << 20
GZIP_SUFFIXES = (".gz", ".gzip")

Warn = Callable[[str], None]


class Place(NamedTuple):
    """Where a record is in its file, such as line 3."""

    unit: str
    name: int | str
    offset: int = 0
    size: int = 0
    is_byte_range: bool = False
    """Whether the record is UTF-8 JSON at `offset` in the file as it is stored."""

    @property
    def is_image(self) -> bool:
        """Whether the record belongs to an image file or a shard's member, and so names no image itself."""
        return self.unit in ("member", "image")

    def error(self, file: File, problem: object) -> UserError:
        return UserError(f"{file.uri}, {self.unit} {self.name}: {' '.join(str(problem).split())}")


Record = tuple[Place, dict[str, Any]]


class Chunk(NamedTuple):
    """Some records, by column."""

    places: list[Place]
    columns: dict[str, list[Any] | pa.Array]

    def get_values(self, name: str) -> list[Any]:
        column = self.columns[name]
        return column if isinstance(column, list) else column.to_pylist()


def batch_records(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record[0].size
        if len(batch) == CHUNK_ROWS or size > CHUNK_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def get_format(uri: str) -> str:
    """The extension in lower case, without a final `.gz`."""
    extension = storage.suffix(uri)
    return storage.suffix(uri[: -len(extension)]) if extension in GZIP_SUFFIXES else extension


def is_compressed(uri: str) -> bool:
    return storage.suffix(uri) in GZIP_SUFFIXES


@contextmanager
def open_decompressed(file: File) -> Iterator[BinaryIO]:
    try:
        with storage.open_input(file) as stream:
            yield cast(BinaryIO, gzip.open(stream)) if is_compressed(file.uri) else stream  # noqa: SIM115
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file.uri} is not a complete gzip file: {error}") from error


def get_encoding(stream: BinaryIO, encoding: str | None) -> str:
    """The Unicode encoding that the stream's byte order mark declares, or else `encoding`, or else UTF-8."""
    declared = json.detect_encoding(stream.read(4))
    stream.seek(0)
    return encoding if encoding and declared == "utf-8" else declared


def text_lines(file: File, encoding: str | None = None) -> Iterator[str]:
    """The lines of a text file, with their endings."""
    with open_decompressed(file) as stream:
        encoding = get_encoding(stream, encoding)
        line_count = 0
        try:
            for line in io.TextIOWrapper(stream, encoding, "surrogateescape", newline=""):
                line.encode()  # Raises for the escape of an undecodable byte, so that its line is known.
                if "\0" in line:
                    raise Place("line", line_count + 1).error(file, "has a NUL character, so it is not text; remove it")
                yield line
                line_count += 1
        except UnicodeError:
            raise create_decoding_error(file, line_count + 1, encoding) from None


def create_decoding_error(file: File, line_number: int, encoding: str) -> UserError:
    name = encoding.upper().removesuffix("-SIG")
    problem = f"not {name} text; save the file as UTF-8, or name its encoding, as in --encoding cp1252"
    return Place("line", line_number).error(file, problem)
