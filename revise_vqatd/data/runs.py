"""A run on disk or S3: `run.json`, the Parquet files in `results/`, and the `state/` that resuming needs."""

import json
import posixpath
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from revise_vqatd.data import storage
from revise_vqatd.data.parquet_cells import open_parquet
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

FORMAT = 2
"""Format 1 lacks the `truncated` and `_image_*` columns. It is read as it is, and upgraded when it is next written."""
DIGEST = "_input_digest"
"""A digest of the whole input row that a result was last compared with. If it matches, nothing else is compared."""
IMAGE_VERSION, IMAGE_SIZE, IMAGE_DIGEST = "_image_version", "_image_size", "_image_digest"
"""The image's storage version (size and mtime, or ETag), its size in bytes, and a digest of its content."""
REPLACES = "_replaces"
"""A column of the manifest only: whether the run already has a result with this row's id."""
STEP = pa.struct(
    {
        "answer": pa.string(),
        "explanation": pa.string(),
        "probability": pa.float64(),
        "box": pa.list_(pa.float32()),
        "attention": pa.list_(pa.float32()),
        "truncated": pa.bool_(),
    }
)
RESULT = pa.schema(
    {
        "answer": pa.string(),
        "explanation": pa.string(),
        "confidence": pa.float64(),
        "steps": pa.list_(STEP),
        "stopped": pa.string(),
        "truncated": pa.bool_(),
        "error": pa.string(),
    }
)
STEP_ANSWERS = "steps.list.element.answer"
"""Reads `steps` without the attention maps, which are most of a run's size."""
READERS = 16


def to_parquet(table: pa.Table) -> bytes:
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    return sink.getvalue().to_pybytes()


def from_parquet(uri: str, columns: list[str] | None = None, *, attention: bool = True) -> pa.Table:
    """Reads a result file, less any `columns` that it lacks. Without `attention`, it reads every column, but of
    `steps` only the answers.
    """
    try:
        file = pq.ParquetFile(pa.BufferReader(storage.read_bytes(uri)))
        if not attention:
            columns = [STEP_ANSWERS if name == "steps" else name for name in file.schema_arrow.names]
        table = file.read(columns, use_threads=False)
    except pa.ArrowInvalid as error:
        raise _describe_damage(uri, error) from error
    return table.rename_columns(_get_renamed_columns(file.schema_arrow, table.column_names))


def _get_renamed_columns(file_schema: pa.Schema, names: list[str]) -> list[str]:
    """In a format 1 file, `truncated` is a carried input column. It gets the prefix that it would get today."""
    if IMAGE_DIGEST in file_schema.names:
        return names
    return ["input_truncated" if name == "truncated" else name for name in names]


def _read_footer(file: File) -> pq.FileMetaData:
    try:
        return open_parquet(file).metadata
    except pa.ArrowInvalid as error:
        raise _describe_damage(file.uri, error) from error


def _describe_damage(uri: str, error: Exception) -> UserError:
    return UserError(f"{uri} is damaged ({error}); delete it and run annotate again to redo its rows")


def map_files[Item, Output](function: Callable[[Item], Output], files: Sequence[Item]) -> Iterator[Output]:
    """Applies `function` in threads and yields in order, with at most READERS outputs in memory."""
    with ThreadPoolExecutor(READERS) as executor:
        for batch in batched(files, READERS, strict=False):
            yield from executor.map(function, batch)


def list_parquet_files(directory: str) -> list[File]:
    """The complete Parquet files of `directory`, sorted by name."""
    return [file for file in storage.list_files(directory, hidden=False) if file.uri.endswith(".parquet")]


def read_footers(directory: str) -> Iterator[pq.FileMetaData]:
    """The metadata of each Parquet file in `directory`. A file that a writer removes meanwhile is skipped."""

    def read_if_present(file: File) -> pq.FileMetaData | None:
        try:
            return _read_footer(file)
        except FileNotFoundError:
            return None
        except UserError:
            return _read_footer(storage.stat(file.uri))  # A writer may have replaced the file since it was listed.

    return filter(None, map_files(read_if_present, list_parquet_files(directory)))


class Run:
    def __init__(self, folder: str) -> None:
        self.folder = storage.resolve(folder)
        self.record_file = storage.join(self.folder, "run.json")
        self.results = storage.join(self.folder, "results")
        self.state = storage.join(self.folder, "state")
        self.manifest = storage.join(self.state, "manifest")
        self.checkpoints = storage.join(self.state, "checkpoints")
        self.replacements = storage.join(self.state, "replacements")
        """New results for ids that `results` already has, until they are merged into it."""
        self.heartbeat_file = storage.join(self.state, "heartbeat.json")

    def record(self) -> dict[str, Any] | None:
        """The content of `run.json`, or None for a run that has not begun."""
        if not storage.exists(self.record_file):
            return None
        try:
            record = json.loads(storage.read_bytes(self.record_file))
            version = record["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.record_file} is not the record of a run") from error
        if version not in (1, FORMAT):
            raise UserError(
                f"{self.folder} has format {version}; upgrade revise-vqatd, which reads formats 1 to {FORMAT}"
            )
        return record

    def save(self, record: dict[str, Any]) -> None:
        """Writes `run.json`. The format is the current one unless `record` has its own."""
        storage.write_bytes(self.record_file, json.dumps({"format": FORMAT, **record}, indent=2).encode())

    def files(self) -> list[str]:
        return [file.uri for file in list_parquet_files(self.results)]

    def tables(self, columns: list[str] | None = None) -> Iterator[tuple[str, pa.Table]]:
        """Each file of results with its content, a few at a time."""
        return map_files(lambda uri: (uri, from_parquet(uri, columns)), self.files())

    def read_schemas(self) -> list[pa.Schema]:
        """The distinct schemas of the result files. There are several only if a rewrite was interrupted."""
        schemas: list[pa.Schema] = []
        for footer in read_footers(self.results):
            schema = footer.schema.to_arrow_schema()
            names = _get_renamed_columns(schema, schema.names)
            schema = pa.schema(field.with_name(name) for field, name in zip(schema, names, strict=True))
            if schema not in schemas:
                schemas.append(schema)
        return schemas

    def find_null_columns(self, names: Sequence[str]) -> list[str]:
        """Those of `names` that are null in every stored row."""
        tables = (table for _, table in self.tables(list(names))) if names else ()
        populated = {name for t in tables for name in t.column_names if t[name].null_count < t.num_rows}
        return [name for name in names if name not in populated]

    def head(self, count: int) -> list[dict[str, Any]]:
        rows = (row for uri in self.files() for row in from_parquet(uri).slice(0, count).to_pylist())
        return list(islice(rows, count))

    def finished(self) -> pa.Table:
        """The `id`, `image`, input digest and `error` of every row that has a result."""
        columns = ["id", "image", DIGEST, "error"]
        schema = pa.schema(dict.fromkeys(columns, pa.large_string()))
        tables = (table.select(columns).cast(schema) for _, table in self.tables(columns))
        return pa.concat_tables([schema.empty_table(), *tables]).combine_chunks()

    def write_block(self, name: str, block: pa.Table) -> None:
        """Writes annotated manifest rows as file `name`. Replacements are staged, so no id is in `results` twice."""
        for directory, replaces in ((self.results, False), (self.replacements, True)):
            rows = block.filter(pc.field(REPLACES) == replaces).drop_columns(REPLACES)
            if rows.num_rows:
                storage.write_bytes(storage.join(directory, name), to_parquet(rows))

    def roll_back(self) -> None:
        """Undoes each write that Ray Data's two-phase commit began and did not finish."""
        directories = (self.results, self.replacements)
        for marker in storage.list_files(self.checkpoints):
            if marker.uri.endswith(".pending.parquet"):
                name = posixpath.basename(marker.uri).replace(".pending", "")
                for directory in (self.checkpoints, *directories):
                    storage.delete(storage.join(directory, name))
                storage.delete(marker.uri)
        for directory in directories:
            for file in storage.list_files(directory):
                if posixpath.basename(file.uri).startswith("."):
                    storage.delete(file.uri)
