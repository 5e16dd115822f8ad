"""Excel workbooks. One sheet is read, and its cells become text as in a CSV file."""

import datetime
import re
import warnings
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from revise_vqatd import cells
from revise_vqatd.data.formats import Place, Record, Warn, open_decompressed, spreadsheet
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

PERCENT_FORMAT = re.compile(r"0(?:\.(0+))?%")
ZERO_PADDED_FORMAT = re.compile(r"0{2,}")


def read(file: File, expected: Collection[str], warn: Warn) -> Iterator[Record]:
    """The rows of the sheet whose header has the most `expected` names."""
    import openpyxl

    try:
        with open_decompressed(file) as stream:
            with warnings.catch_warnings(action="ignore"):  # They concern styles and other features that are unread.
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield from _read_best_sheet(file, workbook.worksheets, {name.lower() for name in expected}, warn)
    except (BadZipFile, ParseError, KeyError, ValueError, OSError) as error:
        raise UserError(f"{file.uri} is not a readable xlsx file: {' '.join(str(error).split())}") from error


def _read_best_sheet(file: File, sheets: list[Any], expected: set[str], warn: Warn) -> Iterator[Record]:
    headers = {sheet: header for sheet in sheets if (header := _find_header(sheet, expected))}
    if not headers:
        return
    best_score = max(score for score, _ in headers.values())
    sheet, *tied = (sheet for sheet, (score, _) in headers.items() if score == best_score)
    if tied and best_score:
        names = ", ".join(repr(sheet.title) for sheet in (sheet, *tied))
        raise UserError(f"{file.uri} has several sheets with input columns ({names}); save each as its own file")
    if skipped := [repr(other.title) for other in headers if other is not sheet]:
        warn(f"{file.uri}: reading sheet {sheet.title!r}, and not {', '.join(skipped)}")
    rows = islice(_read_rows(sheet), headers[sheet][1], None)
    yield from spreadsheet.name_cells(file, rows, "give every column a name")


def _find_header(sheet: Any, expected: set[str]) -> tuple[int, int] | None:
    """The count of `expected` names in the best early row, and that row's index. None for an empty sheet."""
    rows = enumerate(islice(_read_rows(sheet), spreadsheet.TITLE_LINES))
    scores = [(len(expected.intersection(map(str.lower, row))), index) for index, (_, row) in rows if any(row)]
    return max(scores, key=lambda score: score[0], default=None)


def _read_rows(sheet: Any) -> Iterator[tuple[Place, list[str]]]:
    sheet.reset_dimensions()  # Some writers declare a range that is too small.
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield Place("line", number), [_format_cell(cell) for cell in row]


def _format_cell(cell: Any) -> str:
    """The value as text. The two number formats that change its meaning are applied: 007 and 50%."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) in (int, float):
        if percent := PERCENT_FORMAT.fullmatch(cell.number_format):
            return f"{value:.{len(percent[1] or '')}%}"
        if ZERO_PADDED_FORMAT.fullmatch(cell.number_format):
            return f"{value:0{len(cell.number_format)}.0f}"
    return (cells.text(value) or "").strip()
