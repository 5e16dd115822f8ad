"""Reports the companions of images (sidecars and metadata tables) that are malformed or outside the input."""

import logging
import posixpath
import re
from typing import NamedTuple

from revise_vqatd.data import storage
from revise_vqatd.data.formats import get_format, sidecars
from revise_vqatd.data.source import INPUT_COLUMNS, Source
from revise_vqatd.data.stores import MISSING, File, FileError
from revise_vqatd.errors import UserError

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
QUESTION_SUFFIXES = (".json", ".question", ".question.txt")
QUESTION_FIELD = re.compile(
    rb'"(questions?|conversations?|messages)"\s*:|\A([^\n{]*[,;\t|])?"?question"?[,;\t|\r\n]', re.IGNORECASE
)
"""A JSON key, or a column in a CSV header."""
SAMPLE_BYTES = 1 << 16
SAMPLE_IMAGES = 100

logger = logging.getLogger(__name__)


class ParseFailure(NamedTuple):
    file: File
    field_name: str | None
    """The one column that a text sidecar supplies. None for JSON and metadata, which may supply any."""
    message: str
    """Names the file and the cause."""


def is_metadata(uri: str) -> bool:
    return posixpath.basename(uri).lower() in METADATA_NAMES


def create_sidecar_failure(file: File, key: str, cause: object) -> ParseFailure:
    field_name = None if get_format(file.uri) == ".json" else sidecars.get_field_name(file.uri, key)
    return ParseFailure(file, field_name, f"{file.uri}: {cause}")


def report_failures(failures: list[ParseFailure], source: Source, *, has_questions: bool) -> None:
    """Raises for a file that the job may depend on, and logs one warning for the others.

    `has_questions` is whether the companions that were parsed supply a `question` column.
    """
    mapped_names = {name.lower() for name in source.columns.values() if name}
    for failure in failures:
        is_mapped = failure.field_name in mapped_names if failure.field_name else bool(mapped_names)
        may_supply_input = failure.field_name in (None, *INPUT_COLUMNS)
        is_required = (
            may_supply_input and _needs_questions(source) and (has_questions or _has_question_field(failure.file))
        )
        if is_mapped or is_required:
            raise UserError(failure.message)
    if failures:
        count = f"{len(failures):,} sidecar or metadata {'file' if len(failures) == 1 else 'files'}"
        logger.warning(f"not reading {count} that cannot be parsed, such as {failures[0].message}")


def warn_of_unread_questions(image_files: list[File], companions: list[File], source: Source) -> None:
    """Warns if a companion of the first SAMPLE_IMAGES `image_files` has questions and is not in `companions`."""
    if not _needs_questions(source):
        return
    uris: set[str] = set()
    for file in image_files[:SAMPLE_IMAGES]:
        keys = (posixpath.splitext(file.uri)[0], file.uri)
        uris.update(key + suffix for key in keys for suffix in QUESTION_SUFFIXES)
        uris.update(storage.join(storage.parent(file.uri), name) for name in METADATA_NAMES)
    uris.difference_update(file.uri for file in companions)
    try:
        candidates = storage.stat_files(sorted(uris))
    except FileError as error:  # An S3 policy may allow reading the image and deny listing its prefix.
        logger.info(f"not checking {source.path} for sidecars: {error}")
        return
    for file in candidates:
        if file.version != MISSING and _has_question_field(file):
            logger.warning(
                f"not reading the questions in {file.uri}: {source.path} does not match that file. "
                "To read sidecars and metadata, give their directory as the input"
            )
            return


def _needs_questions(source: Source) -> bool:
    return not source.questions and source.questions_file is None and source.columns.get("question") != ""


def _has_question_field(file: File) -> bool:
    """Searches the file's name and its first SAMPLE_BYTES, so it also applies to a malformed file."""
    if "question" in posixpath.basename(file.uri).lower().split(".")[1:]:
        return True
    try:
        return bool(file.size and QUESTION_FIELD.search(storage.read_range(file.uri, 0, SAMPLE_BYTES)))
    except FileNotFoundError, FileError:
        return False
