"""Edits a run's result files in place. Each file is replaced atomically, so every id is always there exactly once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import storage
from revise_vqatd.data.carried import to_json_array
from revise_vqatd.data.runs import Run, from_parquet, list_parquet_files, map_files, to_parquet
from revise_vqatd.errors import UserError

CAST_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def merge_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Every column of any of `schemas`, in a type that holds all of its types, or else as text."""
    types: dict[str, pa.DataType] = {}
    for field in (field for schema in schemas for field in schema):
        candidates = [pa.schema([field]), pa.schema({field.name: types.get(field.name, field.type)})]
        try:
            types[field.name] = pa.unify_schemas(candidates, promote_options="permissive").field(0).type
        except CAST_ERRORS:
            types[field.name] = pa.string()
    return pa.schema(types)


def cast_column(column: pa.ChunkedArray, target: pa.DataType) -> pa.ChunkedArray:
    """Values that Arrow cannot cast to text, such as lists, become JSON text, as they do in an input."""
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), target)])
    try:
        return column.cast(target)
    except CAST_ERRORS:
        if target != pa.string():
            raise
        return pa.chunked_array([to_json_array(chunk.to_pylist()).storage for chunk in column.chunks], target)


def conform_table(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Casts `table` to `schema`, with nulls in the columns that it lacks."""
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(table.num_rows, field.type))
            continue
        try:
            columns.append(cast_column(table[field.name], field.type))
        except CAST_ERRORS as error:
            raise UserError(
                f"the type of column `{field.name}` differs between the input and the run, and "
                f"{table[field.name].type} cannot be stored as {field.type}; rename the column or use another --output"
            ) from error
    return pa.table(columns, schema)


def overwrite_rows(table: pa.Table, indices: Sequence[int], values: pa.Table) -> pa.Table:
    """Overwrites the rows at `indices` with those of `values`, in the columns that `values` has."""
    sources = np.arange(table.num_rows)
    sources[indices] = table.num_rows + np.arange(len(indices))
    for name in values.column_names:
        column = table[name]
        extended = pa.chunked_array([*column.chunks, *cast_column(values[name], column.type).chunks], column.type)
        table = table.set_column(table.column_names.index(name), name, extended.take(sources))
    return table


def rewrite_results(run: Run, edit: Callable[[pa.Table], pa.Table], uris: Sequence[str] | None = None) -> None:
    """Applies `edit` to each result file, or to those of `uris`, and writes the ones that it changes."""

    def rewrite(uri: str) -> None:
        table = from_parquet(uri)
        edited = edit(table)
        if not edited.num_rows:
            storage.delete(uri)
        elif not edited.equals(table):
            storage.write_bytes(uri, to_parquet(edited))

    list(map_files(rewrite, run.files() if uris is None else uris))


def read_replacement_ids(run: Run) -> dict[str, str]:
    """The URI of the file that holds each committed replacement, by id."""
    uris = [file.uri for file in list_parquet_files(run.replacements)]
    tables = map_files(lambda uri: from_parquet(uri, ["id"]), uris)
    return {row_id: uri for uri, table in zip(uris, tables, strict=True) for row_id in table["id"].to_pylist()}


def merge_replacements(run: Run) -> dict[str, str]:
    """Moves committed replacements into `results`. It is idempotent, so the next job completes it after a kill.

    An error never replaces an answer. Returns the errors that were discarded for that reason, by id.
    """
    if not (replacement_uris := read_replacement_ids(run)):
        return {}
    discarded_errors: dict[str, str] = {}

    def replace_rows(table: pa.Table) -> pa.Table:
        stored: dict[str, tuple[int, Any]] = {
            row["id"]: (index, row["error"]) for index, row in enumerate(table.select(["id", "error"]).to_pylist())
        }
        for uri in {replacement_uris[row_id] for row_id in stored if row_id in replacement_uris}:
            replacements = from_parquet(uri).filter(pc.field("id").isin(list(stored)))
            for row in replacements.select(["id", "error"]).to_pylist():
                if row["error"] and not stored[row["id"]][1]:
                    discarded_errors[row["id"]] = row["error"]
            replacements = replacements.filter([key not in discarded_errors for key in replacements["id"].to_pylist()])
            table = overwrite_rows(table, [stored[key][0] for key in replacements["id"].to_pylist()], replacements)
        return table

    affected = [uri for uri, table in run.tables(["id"]) if replacement_uris.keys() & set(table["id"].to_pylist())]
    rewrite_results(run, replace_rows, affected)
    storage.delete(run.replacements)
    return discarded_errors
