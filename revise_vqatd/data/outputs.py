"""Recognizes this program's own output directories, so that one inside the input is not read as input."""

import logging
import re
from contextlib import suppress

from revise_vqatd.data import images, storage, tables
from revise_vqatd.data.formats import get_format
from revise_vqatd.data.formats.records import JSON_LINES
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

OUTPUT_ENTRY = re.compile(r"/(?=(?:results|state|training)/|(?:run|revise_vqatd)\.json$)")
"""Matches after a directory that may be an output. Only those are examined, which saves requests to S3."""
MARKER_FILES = (
    "state/.lock",
    "revise_vqatd.json",
    "training/.lock",
    "training/job.json",
    "training/annotated/run.json",
)

logger = logging.getLogger(__name__)


def exclude_outputs(files: list[File], root: str) -> list[File]:
    """`files` without those in a run, a model or a training output below `root`, or of a run at `root`."""
    candidates = {
        file.uri[: match.start()] for file in files for match in OUTPUT_ENTRY.finditer(file.uri, len(root) + 1)
    }
    prefixes = tuple(f"{directory}/" for directory in sorted(candidates) if _is_output(directory))
    for prefix in prefixes:
        logger.info(f"not reading {prefix}: it is an output directory")
    return _exclude_root_run([file for file in files if not file.uri.startswith(prefixes)], root)


def _exclude_root_run(files: list[File], root: str) -> list[File]:
    """If `root` is a run: the input files beside it, or its results if there are none."""
    results, state, record = (storage.join(root, name) for name in ("results", "state", "run.json"))

    def is_run_file(file: File) -> bool:
        is_in_run = file.uri == record or file.uri.startswith((f"{results}/", f"{state}/"))
        return is_in_run and storage.suffix(file.uri) not in images.EXTENSIONS

    if not any(map(is_run_file, files)) or not _is_output(root):
        return files
    others = [file for file in files if not is_run_file(file) and not _is_mined(file)]
    if not any(
        get_format(file.uri) in images.EXTENSIONS or get_format(file.uri) in tables.EXTENSIONS for file in others
    ):
        return [file for file in files if file.uri.startswith(f"{results}/")]
    logger.info(f"not reading the results, state and mined files in {root}: they are the output of a run")
    return others


def _is_mined(file: File) -> bool:
    if storage.suffix(file.uri) not in JSON_LINES:
        return False
    with storage.open_input(file) as stream:
        return stream.readline().rstrip().endswith(b'"mined": true}')


def _is_output(directory: str) -> bool:
    with suppress(UserError, TypeError):
        record = storage.read_json(storage.join(directory, "run.json"))
        if "format" in record and ("settings" in record or "counts" in record):
            return True
    return any(storage.exists(storage.join(directory, name)) for name in MARKER_FILES)
