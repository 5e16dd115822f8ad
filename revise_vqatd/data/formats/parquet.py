"""Parquet tables. Columns keep their types."""

import json
from collections.abc import Iterator

import pyarrow as pa

from revise_vqatd.data.formats import CHUNK_BYTES, CHUNK_ROWS, Chunk, Place
from revise_vqatd.data.parquet_cells import open_parquet
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

PICTURE_ROWS = 128


def read(file: File, label_column: str | None = None) -> Iterator[Chunk]:
    """If `label_column` is a Hugging Face ClassLabel, its integers are replaced by their names."""
    try:
        reader = open_parquet(file)
        schema = reader.schema_arrow
        most = PICTURE_ROWS if any("binary" in str(field.type) for field in schema) else CHUNK_ROWS
        index_ranges = _find_index_ranges(schema, reader.metadata.num_rows)
        label_names = _find_label_names(schema, label_column)
        plain_schema = pa.schema(map(_replace_view_types, schema))
        start = 0
        for group in range(reader.num_row_groups):
            layout = reader.metadata.row_group(group)
            rows = max(1, min(most, CHUNK_BYTES * layout.num_rows // max(1, layout.total_byte_size)))
            for batch in reader.iter_batches(rows, [group], use_threads=False):
                places = [Place("row", row) for row in range(start, start + len(batch))]
                columns = {field.name: batch[field.name].cast(field.type) for field in plain_schema}
                for name, values in index_ranges.items():
                    columns[name] = list(values[start : start + len(batch)])
                for name, labels in label_names.items():
                    columns[name] = [labels.get(index) for index in batch[name].to_pylist()]
                yield Chunk(places, columns)
                start += len(batch)
    except (pa.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
        raise UserError(f"{file.uri} is not a readable Parquet file: {' '.join(str(error).split())}") from error


def _replace_view_types(field: pa.Field) -> pa.Field:
    """`field` without `string_view` or `binary_view` at any depth. Arrow's take and filter do not support them."""
    match data_type := field.type:
        case pa.StructType():
            return field.with_type(pa.struct(map(_replace_view_types, data_type)))
        case pa.MapType():
            key_field, item_field = map(_replace_view_types, (data_type.key_field, data_type.item_field))
            return field.with_type(pa.map_(key_field, item_field, data_type.keys_sorted))
        case pa.ListType():
            return field.with_type(pa.list_(_replace_view_types(data_type.value_field)))
        case pa.LargeListType():
            return field.with_type(pa.large_list(_replace_view_types(data_type.value_field)))
        case pa.FixedSizeListType():
            return field.with_type(pa.list_(_replace_view_types(data_type.value_field), data_type.list_size))
    if pa.types.is_string_view(data_type):
        return field.with_type(pa.string())
    return field.with_type(pa.binary()) if pa.types.is_binary_view(data_type) else field


def _find_index_ranges(schema: pa.Schema, row_count: int) -> dict[str, range]:
    """pandas stores a named index of evenly spaced integers only in the schema's metadata."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index.get("kind") == "range" and index.get("name") is not None
    }
    return {name: values for name, values in ranges.items() if len(values) == row_count and name not in schema.names}


def _find_label_names(schema: pa.Schema, column: str | None) -> dict[str, dict[int, str]]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if column and name.lower() == column.lower() and name in schema.names
        if isinstance(feature, dict)
        and feature.get("_type") == "ClassLabel"
        and pa.types.is_integer(schema.field(name).type)
    }
