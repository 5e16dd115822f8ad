"""Opens every image before training starts, so that a broken or changed one cannot stop it midway."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import storage
from revise_vqatd.data.images import decode
from revise_vqatd.data.inputs import Map
from revise_vqatd.data.locations import Location, read_image
from revise_vqatd.data.rows import digest
from revise_vqatd.errors import RowError, UserError

logger = logging.getLogger(__name__)

IMAGES_PER_PART = 512
MAX_LOCAL_THREADS, REMOTE_THREADS = 8, 16
MINED_DIGEST = re.compile("[0-9a-f]{24}")
"""What `mine` writes. An input's own `image_digest` column in another format is not compared."""
RESULT_SCHEMA = pa.schema({"digest": pa.string(), "error": pa.string()})


def check_images(rows: pa.Table, path: str, map: Map = map) -> pa.Table:
    """Returns `rows` with the actual digest of each image in `image_digest`, or raises a UserError for the bad rows."""
    locations = sorted(pc.unique(rows["image"]).drop_null().to_pylist(), key=_get_read_order)
    parts = list(batched(locations, IMAGES_PER_PART, strict=False))
    results = pa.Table.from_batches(map(_open_images, parts), RESULT_SCHEMA)
    results = results.take(pc.index_in(rows["image"], pa.array(locations, pa.string())))
    changed = pc.fill_null(pc.not_equal(rows["image_digest"], results["digest"]), False)
    change_error = "changed image: its content no longer has the image_digest that `mine` recorded"
    errors = pc.if_else(changed, change_error, results["error"])
    failures = rows.select(["id", "image"]).append_column("error", errors).filter(errors.is_valid())
    if failures.num_rows:
        raise UserError(_describe_failures(failures, path))
    return rows.drop_columns("image_digest").append_column("image_digest", results["digest"])


def _get_read_order(location: str) -> tuple[str, int, int]:
    """Images that are embedded in one file are read in their stored order."""
    parsed = Location.parse(location)
    return parsed.file, parsed.row or 0, parsed.offset


def _open_images(locations: tuple[str, ...]) -> pa.RecordBatch:
    """Reading, decoding and hashing all release the GIL."""
    local_threads = min(MAX_LOCAL_THREADS, os.process_cpu_count() or 1)
    with ThreadPoolExecutor(REMOTE_THREADS if storage.is_remote(locations[0]) else local_threads) as executor:
        return pa.RecordBatch.from_pylist(list(executor.map(_open_image, locations)), RESULT_SCHEMA)


def _open_image(location: str) -> dict[str, str]:
    try:
        content = read_image(location)
        decode(content, at_least=1)
    except RowError as error:
        return {"error": str(error)}
    return {"digest": digest(content)}


def _describe_failures(failures: pa.Table, path: str) -> str:
    descriptions = [f"row {row['id']} ({row['image']}): {row['error']}" for row in failures.to_pylist()]
    if len(descriptions) == 1:
        return f"cannot train on {descriptions[0]}"
    for description in descriptions:
        logger.info("Cannot train on %s", description)
    return f"cannot train on {len(descriptions):,} rows of {path} (--verbose lists all), such as {descriptions[0]}"
