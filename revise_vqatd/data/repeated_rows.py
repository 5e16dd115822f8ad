"""Merges the rows of a metadata table that describe the same image, such as one row for each caption."""

import json
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import carried

GOLD_COLUMNS = ("answers", "explanations")


def merge_repeated_rows(table: pa.Table, key_names: list[str]) -> pa.Table:
    """One row for each distinct value of the `key_names` columns, of which `image` is one."""
    if pc.count_distinct(table["image"]).as_py() == len(table):
        return table
    indices_by_key = defaultdict(list)
    key_columns = [table[name].to_pylist() for name in key_names if name in table.column_names]
    for index, key in enumerate(zip(*key_columns, strict=True)):
        indices_by_key[json.dumps(key)].append(index)
    groups = list(indices_by_key.values())
    return pa.table({name: _merge_column(table.select([name]), groups) for name in table.column_names})


def _merge_column(table: pa.Table, groups: list[list[int]]) -> pa.Array | pa.ChunkedArray:
    """Merges the only column of `table`. If values differ within any group, every group gets a list of its values."""
    column = table.column(0)
    values: list[Any] = column.to_pylist()
    if table.column_names[0] in GOLD_COLUMNS:
        merged = [[item for index in group for item in values[index] or ()] or None for group in groups]
        return pa.array(merged, column.type)
    valid_groups = [[index for index in group if values[index] is not None] or group for group in groups]
    if all(values[index] == values[first] for first, *others in valid_groups for index in others):
        return carried.take_rows(table, np.array([group[0] for group in valid_groups])).column(0)
    if column.type == carried.JSON:
        return carried.to_array([[json.loads(values[index] or "null") for index in group] for group in groups])
    return pa.array([[values[index] for index in group] for group in groups], pa.list_(column.type))
