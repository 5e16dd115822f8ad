"""Selects the reader of a table that is read record by record: any but Parquet."""

import logging
from collections.abc import Collection, Iterator

from revise_vqatd.data.formats import Record, Warn, get_format, jsons, spreadsheet, workbook
from revise_vqatd.data.stores import File

JSON_LINES = (".jsonl", ".ndjson")
SPREADSHEETS = (".csv", ".tsv")
DELIMITED_TEXT = (".txt", ".tab")
WORKBOOKS = (".xlsx", ".xlsm")

logger = logging.getLogger(__name__)


def read_records(
    file: File, expected: Collection[str], encoding: str | None = None, warn: Warn = logger.warning
) -> Iterator[Record]:
    """A spreadsheet's header is found by the `expected` names."""
    extension = get_format(file.uri)
    if extension in SPREADSHEETS + DELIMITED_TEXT:
        return spreadsheet.read(file, expected, encoding)
    if extension in WORKBOOKS:
        return workbook.read(file, expected, warn)
    return jsons.read_lines(file, encoding) if extension in JSON_LINES else jsons.read_document(file, encoding)
