"""Tells whether an image is still the one that a stored result is about."""

import hashlib
import posixpath
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from revise_vqatd.data import embedded, storage
from revise_vqatd.data.locations import Location, read_cell, read_image
from revise_vqatd.data.questions import OWN_QUESTIONS
from revise_vqatd.data.rows import compute_embedded_version, digest
from revise_vqatd.data.runs import DIGEST, IMAGE_DIGEST, IMAGE_SIZE, IMAGE_VERSION, RESULT
from revise_vqatd.errors import RowError

Row = Mapping[str, Any]

OWN_QUESTION_NAMES = frozenset(question.name for question in OWN_QUESTIONS)
OUTPUT_COLUMNS = frozenset({*RESULT.names, DIGEST, IMAGE_VERSION, IMAGE_SIZE, IMAGE_DIGEST})
"""The columns of a result file that do not come from the input."""


class ChangedImageError(RowError):
    """A result's `image` location now holds another image."""


def compute_input_digest(row: Row) -> str:
    """Digests an input row with its `_version`. Format 1 stored this digest, so it must not change."""
    return hashlib.blake2b(repr(dict(sorted(row.items()))).encode(), digest_size=8).hexdigest()


def has_image_version(result: Row, version: str) -> bool:
    """Whether `result` was made from an image with this storage version."""
    if result.get(IMAGE_VERSION):
        return result[IMAGE_VERSION] == version
    # Format 1 kept the version only inside the input digest, so the input row is rebuilt and digested again.
    row = {name: value for name, value in result.items() if name not in OUTPUT_COLUMNS}
    if "input_truncated" in row:
        row["truncated"] = row.pop("input_truncated")
    if row.get("question_name") in OWN_QUESTION_NAMES:
        row["question"] = None
    return compute_input_digest({**row, "_version": version}) == result[DIGEST]


def has_embedded_image(result: Row, location: str) -> bool:
    """Whether the table's cell at `location` holds the image of `result`, whose version is then a content digest."""
    cell = Location.parse(location)
    if cell.column is None:
        return False
    value = embedded.content(read_cell(cell, cell.column))
    content_digest = digest(value if isinstance(value, bytes) else str(value).encode())
    return has_image_version(result, compute_embedded_version(content_digest, result["image"]))


def verify_image(result: Row, content_digest: str) -> bool:
    """Raises ChangedImageError unless the image at `result["image"]`, with this digest, is the one that was annotated.

    Returns False if that cannot be decided: a format 1 result has no content digest, and its file's version differs,
    as it does after a copy. `result` needs all of its input columns for a format 1 check.
    """
    location = Location.parse(result["image"])
    if expected_digest := result.get(IMAGE_DIGEST):
        is_unchanged = content_digest == expected_digest
    elif has_image_version(result, storage.stat(location.file).version):
        is_unchanged = True
    elif location.column is not None:
        is_unchanged = has_embedded_image(result, result["image"])
    elif location.member is not None and not _is_member_at_offset(location):
        is_unchanged = False
    else:
        return False
    if not is_unchanged:
        raise ChangedImageError(f"changed image: {result['image']} is not the image that was annotated")
    return True


def _is_member_at_offset(location: Location) -> bool:
    """Whether the tar header before the location's offset is that member's. A header holds a long name's prefix."""
    block = storage.read_range(location.file, location.offset - tarfile.BLOCKSIZE, tarfile.BLOCKSIZE)
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return header.size == location.size and str(location.member).startswith(posixpath.normpath(header.name))


def recover_image_digest(result: Row) -> Row:
    """Adds the image's digest and size to a format 1 answer, if its image is verifiably unchanged."""
    if result.get(IMAGE_DIGEST) or result["error"] or not result["image"]:
        return result
    with suppress(RowError):
        content = read_image(result["image"])
        if verify_image(result, digest(content)):
            return {**result, IMAGE_DIGEST: digest(content), IMAGE_SIZE: len(content)}
    return result


def read_verified_image(result: Row) -> bytes:
    """The encoded image of a stored result. Raises RowError if it is missing or has changed."""
    content = read_image(result["image"])
    verify_image(result, digest(content))
    return content
