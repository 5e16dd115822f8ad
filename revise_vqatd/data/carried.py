"""The input's other columns, in types that Parquet can store. Values that share no type become JSON text."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

JSON = pa.json_()
"""Marks JSON text until all parts are joined, so that it is not taken for plain text."""
MAX_ARRAY_BYTES = 1 << 30
BLOCK_BYTES = 16 << 20


def to_array(values: list[Any]) -> pa.Array:
    if _share_a_type(values):
        with suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
            return pa.array(values)
    return to_json_array(values)


def _share_a_type(values: list[Any]) -> bool:
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {list}:
        return _share_a_type([item for value in present for item in value])
    if kinds == {dict}:
        keys = present[0].keys()
        same_keys = bool(keys) and all(value.keys() == keys for value in present)
        return same_keys and all(_share_a_type([value[key] for value in present]) for key in keys)
    return len(kinds) <= 1 or kinds == {int, float}


def to_json_array(values: list[Any]) -> pa.Array:
    dumped = (None if value is None else json.dumps(value, ensure_ascii=False, default=str) for value in values)
    return pa.array([text and text.encode(errors="backslashreplace") for text in dumped], pa.string()).cast(JSON)


def concatenate(tables: Sequence[pa.Table], *, is_partial: bool = False) -> pa.Table:
    """Every column of any table, null where a table lacks it, in one type that fits all its parts.

    With `is_partial`, JSON and null columns keep those types, so that the result can be concatenated again.
    """
    names = dict.fromkeys(name for table in tables for name in table.column_names)
    parts: dict[str, list[pa.Array]] = defaultdict(list)
    for table in tables:
        own = set(table.column_names)
        for name in names:
            parts[name] += table[name].chunks if name in own else [pa.nulls(len(table))]
    return pa.table({name: _join(arrays, is_partial) for name, arrays in parts.items()})


def _join(arrays: list[pa.Array], is_partial: bool) -> pa.ChunkedArray:
    kinds = dict.fromkeys(array.type for array in arrays)
    if JSON not in kinds:
        with suppress(pa.ArrowException):
            schema = pa.unify_schemas([pa.schema({"x": kind}) for kind in kinds], promote_options="permissive")
            kind = pa.string() if schema[0].type == pa.null() and not is_partial else schema[0].type
            return pa.chunked_array([array.cast(kind) for array in arrays], kind)
    as_json = (array if array.type == JSON else to_json_array(array.to_pylist()) for array in arrays)
    if is_partial:
        return pa.chunked_array(list(as_json), JSON)
    return pa.chunked_array([array.storage for array in as_json], pa.string())


def replace_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)


def take_rows(table: pa.Table, indices: npt.NDArray[np.integer]) -> pa.Table:
    """`table.take`, which builds one array for each column and so fails where that exceeds 2 GB."""
    max_repeats = int(np.bincount(indices).max(initial=0))
    columns = [
        column.take(indices) if column.nbytes * max_repeats <= MAX_ARRAY_BYTES else _take_in_blocks(column, indices)
        for column in table.columns
    ]
    return pa.table(columns, schema=table.schema)


def _take_in_blocks(column: pa.ChunkedArray, indices: npt.NDArray[np.integer]) -> pa.ChunkedArray:
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    chunk_starts = np.cumsum([0, *map(len, chunks)])
    chunk_indices = np.searchsorted(chunk_starts, indices, side="right") - 1
    mean_row_bytes = np.array([chunk.nbytes / len(chunk) for chunk in chunks])
    block_numbers = np.cumsum(mean_row_bytes[chunk_indices]) // BLOCK_BYTES
    boundaries = np.flatnonzero(np.diff(block_numbers)) + 1
    blocks = []
    for rows, sources in zip(np.split(indices, boundaries), np.split(chunk_indices, boundaries), strict=True):
        parts = [chunks[source].take(rows[sources == source] - chunk_starts[source]) for source in np.unique(sources)]
        original_order = np.argsort(np.argsort(sources, kind="stable"))
        blocks.append(pa.concat_arrays(parts).take(original_order) if len(parts) > 1 else parts[0])
    return pa.chunked_array(blocks, column.type)
