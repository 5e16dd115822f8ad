"""Looks up the version and size of the images that tables name, and completes names that lack an extension."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import carried, images, storage
from revise_vqatd.data.image_columns import ImageIndex
from revise_vqatd.data.locations import Location
from revise_vqatd.data.stores import MISSING, File

NO_IMAGE = "none"
IMAGES_PER_PART = 50_000
STAT_SCHEMA = pa.schema({"image": pa.string(), "_version": pa.string(), "_size": pa.int64()})

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


def map_parts(map: Map, function: Callable[[Any], Any], parts: Sequence[Any]) -> list[Any]:
    """A single part is never worth another process."""
    return list(map(function, parts)) if len(parts) > 1 else [function(part) for part in parts]


def add_versions(table: pa.Table, map: Map) -> pa.Table:
    """Fills the nulls of `_version` and `_size`. Images go in order, so that each part lists one range of keys."""
    unknown = pc.unique(table["image"].filter(table["_version"].is_null())).drop_null().sort()
    starts = range(0, len(unknown), IMAGES_PER_PART)
    parts = [pa.concat_arrays([unknown[start : start + IMAGES_PER_PART]]) for start in starts]
    stats = pa.Table.from_batches(map_parts(map, _stat_images, parts), STAT_SCHEMA)
    stats = stats.take(pc.index_in(table["image"], unknown))
    if stats["image"].null_count < len(stats):
        table = carried.replace_column(table, "image", pc.coalesce(stats["image"], table["image"]))
    table = carried.replace_column(table, "_size", pc.coalesce(table["_size"], stats["_size"], 0))
    return carried.replace_column(table, "_version", pc.coalesce(table["_version"], stats["_version"], NO_IMAGE))


def _stat_images(locations: pa.Array) -> pa.RecordBatch:
    """`image` is null, except where a name was completed."""
    parsed = [Location.parse(location) for location in locations.to_pylist()]
    uris = list(dict.fromkeys(location.file for location in parsed))
    index = ImageIndex()
    files = {file.uri: _complete_name(file, index) for file in storage.stat_files(uris)}
    completed, versions, sizes = [], [], []
    for location in parsed:
        file = files[location.file]
        completed.append(None if file.uri == location.file else str(location._replace(file=file.uri)))
        versions.append(file.version)
        sizes.append(location.size or (0 if location.column else file.size))
    return pa.record_batch([completed, versions, sizes], STAT_SCHEMA)


def _complete_name(file: File, index: ImageIndex) -> File:
    if file.version != MISSING or storage.suffix(file.uri) in images.EXTENSIONS:
        return file
    if storage.SCHEME.match(file.uri) and not storage.is_remote(file.uri):
        return file
    return index.find_file(file.uri) or file
