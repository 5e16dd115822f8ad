"""Reads one table or shard, whatever its format, into our columns."""

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from revise_vqatd.data import carried, checks, datasets, storage
from revise_vqatd.data.columns import create_chunks
from revise_vqatd.data.formats import Chunk, Warn, get_format, is_compressed, parquet, shards
from revise_vqatd.data.formats.records import DELIMITED_TEXT, JSON_LINES, SPREADSHEETS, WORKBOOKS, read_records
from revise_vqatd.data.rows import RowMaker
from revise_vqatd.data.source import INPUT_COLUMNS, Source
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

SHARDS = (".tar",)
PARQUET = (".parquet", ".pq")
EXTENSIONS = (*JSON_LINES, ".json", *SPREADSHEETS, *DELIMITED_TEXT, *WORKBOOKS, *PARQUET, *SHARDS)
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class FileRows(NamedTuple):
    """The rows of one file, and what the driver must know about it."""

    uri: str
    table: pa.Table
    """Unfinished: `carried.concatenate` joins it with those of the other files."""
    uses_images_option: bool
    warnings: list[str]


def read_table(source: Source, root: str, file: File, *, is_metadata: bool = False) -> FileRows:
    """`root` is the input's directory. Directories below it that are named `key=value` supply columns.

    `is_metadata` marks an imagefolder table beside images, in which `file_name` names the image.
    """
    warnings: list[str] = []
    directory = source.images or storage.parent(file.uri)
    row_maker = RowMaker(file, source, directory)
    partitions = _parse_partitions(storage.parent(file.uri).removeprefix(root))
    chunks = _read_chunks(file, source, warnings.append)
    pieces = [row_maker.table(_add_partitions(chunk, partitions)) for chunk in chunks]
    table = carried.concatenate(pieces, is_partial=True)
    if len(table) and "image" not in table.column_names and "image" not in source.columns:
        if is_metadata and "file_name" in table.column_names:
            column: str | None = "file_name"
        else:
            is_optional = is_metadata and "question" not in table.column_names
            column = checks.infer_image_column(table, file.uri, directory, is_optional=is_optional)
        table = row_maker.add_image_column(table, column)
    return FileRows(file.uri, table, row_maker.uses_directory, warnings)


def _read_chunks(file: File, source: Source, warn: Warn) -> Iterator[Chunk]:
    extension = get_format(file.uri)
    if extension in PARQUET:
        return parquet.read(file, label_column=source.columns.get("answers", "answers"))
    if extension in SHARDS:
        if is_compressed(file.uri):
            raise UserError(f"{file.uri} is compressed, so its images cannot be read one by one; run gunzip on it")
        return create_chunks(shards.read(file, source.encoding, warn), source.columns)
    expected = [*INPUT_COLUMNS, "images", *source.columns.values(), *datasets.esnlive.CSV_LAYOUT.keys]
    records = read_records(file, expected, source.encoding, warn)
    return create_chunks(datasets.convert(records, file, source), source.columns)


def _parse_partitions(relative_directory: str) -> dict[str, str | None]:
    """Hive partitions, which Spark, pandas and pyarrow keep in the path and not in the file. Values stay text."""
    pairs = (name.partition("=") for name in relative_directory.split("/"))
    return {unquote(key): None if value == HIVE_NULL else unquote(value) for key, sign, value in pairs if key and sign}


def _add_partitions(chunk: Chunk, partitions: dict[str, str | None]) -> Chunk:
    columns = {key: [value] * len(chunk.places) for key, value in partitions.items() if key not in chunk.columns}
    return Chunk(chunk.places, {**chunk.columns, **columns})
