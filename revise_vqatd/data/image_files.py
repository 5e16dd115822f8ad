"""Rows for image files, with the columns of their sidecars and of Hugging Face imagefolder's `metadata` tables."""

import logging
import posixpath
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import carried, storage, tables, versions
from revise_vqatd.data.columns import create_chunks, set_aside
from revise_vqatd.data.companions import ParseFailure, create_sidecar_failure, is_metadata, report_failures
from revise_vqatd.data.formats import Place, Record, batch_records, get_format, sidecars
from revise_vqatd.data.locations import Location
from revise_vqatd.data.repeated_rows import merge_repeated_rows
from revise_vqatd.data.rows import RowMaker
from revise_vqatd.data.source import INPUT_COLUMNS, Source
from revise_vqatd.data.stores import MISSING, File, FileError
from revise_vqatd.errors import UserError

SIDECAR_FORMATS = (*sidecars.TEXT_FORMATS, *(f".{name}" for name in INPUT_COLUMNS), ".answer", ".explanation")
READ_THREADS = 32

logger = logging.getLogger(__name__)


class ImageRows(NamedTuple):
    table: pa.Table
    unlabeled: pa.Table
    """Where `table` has questions: the images that no sidecar or metadata row describes."""


def find_sidecars(image_files: list[File], other_files: list[File]) -> dict[str, list[File]]:
    """By key, which is an image's URI with or without its extension."""
    candidates = [file for file in other_files if get_format(file.uri) in SIDECAR_FORMATS]
    if not candidates:
        return {}
    keys = {key for file in image_files for key in _get_keys(file)}
    by_key = defaultdict(list)
    for file in candidates:
        if key := sidecars.find_key(file.uri, keys):
            by_key[key].append(file)
    return by_key


def _get_keys(file: File) -> tuple[str, str]:
    return posixpath.splitext(file.uri)[0], file.uri


def read_image_files(files: list[File], companions: list[File], source: Source) -> ImageRows:
    """In the order of `files`. `companions` are the sidecars and metadata tables among their neighbors."""
    listing = pa.table(
        {
            "image": [str(Location(file.uri)) for file in files],
            "_version": [file.version for file in files],
            "_size": [file.size for file in files],
        }
    )
    pieces, metadata_failures = _read_metadata_files(companions, listing["image"], source)
    described = {image for piece in pieces for image in piece["image"].to_pylist()}
    sidecar_pieces, sidecar_failures = _read_sidecars(files, companions, described, source)
    pieces += sidecar_pieces
    has_questions = any("question" in piece.column_names for piece in pieces)
    report_failures(metadata_failures + sidecar_failures, source, has_questions=has_questions)
    if not pieces:
        return ImageRows(listing, listing.slice(0, 0))

    table = carried.concatenate(pieces, is_partial=True)
    unlabeled = listing.filter(pc.invert(pc.is_in(listing["image"], table["image"])))
    if "question" not in table.column_names:
        if "id" in table.column_names and "id" not in source.columns:  # An image's rows keep their derived ids.
            table = table.rename_columns({"id": set_aside("id", table.column_names)})
        table = carried.concatenate([table, unlabeled], is_partial=True)
        unlabeled = listing.slice(0, 0)
    listing_indices = pc.index_in(table["image"], listing["image"]).fill_null(len(listing)).to_numpy()
    return ImageRows(carried.take_rows(table, np.argsort(listing_indices, kind="stable")), unlabeled)


def _read_metadata_files(
    companions: list[File], listed_images: pa.ChunkedArray, source: Source
) -> tuple[list[pa.Table], list[ParseFailure]]:
    with_questions: list[pa.Table] = []
    without_questions: list[pa.Table] = []
    failures = []
    for file in companions:
        try:
            if is_metadata(file.uri) and (table := _read_metadata(file, listed_images, source)) is not None:
                (with_questions if "question" in table.column_names else without_questions).append(table)
        except UserError as error:
            failures.append(ParseFailure(file, None, str(error)))
    if not without_questions:
        return with_questions, failures
    key_names = ["image", "choices", "hint"]
    table = carried.concatenate(without_questions, is_partial=True)
    if "id" in source.columns or with_questions:
        key_names.append("id")
    elif "id" in table.column_names:
        table = table.rename_columns({"id": set_aside("id", table.column_names)})
    return [*with_questions, merge_repeated_rows(table, key_names)], failures


def _read_metadata(file: File, listed_images: pa.ChunkedArray, source: Source) -> pa.Table | None:
    """The rows about `listed_images`, and the questions about missing images, which become error rows."""
    directory = storage.parent(file.uri)
    table = tables.read_table(replace(source, images=None), directory, file, is_metadata=True).table
    if "image" not in table.column_names:
        if "question" in table.column_names:
            raise UserError(f"{file.uri} has questions, but no `file_name` column that names their images")
        logger.warning(f"not reading {file.uri}: it has no `file_name` column")
        return None
    table = versions.add_versions(table, map)
    is_kept = pc.is_in(table["image"], listed_images)
    is_unmatched = pc.is_in(table["_version"], pa.array([MISSING, versions.NO_IMAGE]))
    if source.split is not None and not pc.any(is_kept).as_py():
        return None  # It describes another split.
    is_kept_or_unmatched = pc.or_(is_kept, is_unmatched)
    if "question" in table.column_names and (source.split is None or pc.all(is_kept_or_unmatched).as_py()):
        is_kept = is_kept_or_unmatched
    elif len(unmatched := table["image"].filter(is_unmatched)):
        logger.warning(f"{file.uri}: not reading {len(unmatched):,} rows without an image, such as {unmatched[0]}")
    return table.filter(is_kept) if pc.any(is_kept).as_py() else None


def _read_sidecars(
    files: list[File], companions: list[File], described: set[str], source: Source
) -> tuple[list[pa.Table], list[ParseFailure]]:
    """Rows for the images that have sidecars, unless a metadata table has `described` them."""
    by_key = find_sidecars(files, companions)
    with_sidecars = [file for file in files if any(key in by_key for key in _get_keys(file))] if by_key else []
    if shadowed := [file.uri for file in with_sidecars if file.uri in described]:
        logger.warning(
            f"not reading the sidecars of {len(shadowed):,} images in a metadata table, such as {shadowed[0]}"
        )
    files_by_uri = {file.uri: file for file in with_sidecars if file.uri not in described}

    row_maker = RowMaker(File(source.path, 0, ""), source, source.path, files_by_uri)
    failures: list[ParseFailure] = []

    def create_tables(records: list[Record]) -> list[pa.Table]:
        return [row_maker.table(chunk) for chunk in create_chunks(records, source.columns)]

    def read_record(file: File, *, validate: bool = False) -> Record:
        """With `validate`, also omits each sidecar that has a value which its column does not accept."""
        fields: dict[str, Any] = {}
        place = Place("image", file.uri)
        for key in _get_keys(file):
            for sidecar in by_key.get(key, ()):
                try:
                    parsed = sidecars.parse_fields(storage.read_bytes(sidecar.uri), sidecar.uri, key, source.encoding)
                    if validate:
                        create_tables([(place, fields | parsed)])
                except (ValueError, FileNotFoundError, FileError) as error:
                    failures.append(create_sidecar_failure(sidecar, key, error))
                except UserError as error:
                    cause = str(error).removeprefix(str(place.error(row_maker.file, "")))
                    failures.append(create_sidecar_failure(sidecar, key, cause))
                else:
                    fields |= parsed
                    place = place._replace(size=place.size + sidecar.size)
        return place, fields

    def convert_batch(records: list[Record]) -> list[pa.Table]:
        """Bisects a batch that has an invalid value, so that only the sidecars at fault are read again."""
        try:
            return create_tables(records)
        except UserError:
            if middle := len(records) // 2:
                return convert_batch(records[:middle]) + convert_batch(records[middle:])
        place, fields = read_record(files_by_uri[str(records[0][0].name)], validate=True)
        return create_tables([(place, fields)]) if fields else []

    with ThreadPoolExecutor(READ_THREADS) as pool:
        is_remote = storage.is_remote(source.path)
        images = files_by_uri.values()
        records = pool.map(read_record, images, buffersize=4 * READ_THREADS) if is_remote else map(read_record, images)
        batches = batch_records((place, fields) for place, fields in records if fields)
        pieces = [piece for batch in batches for piece in convert_batch(batch)]
    return pieces, sorted(set(failures), key=lambda failure: failure.file.uri)
