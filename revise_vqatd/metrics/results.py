"""Reads the rows to score, from a run or from a table."""

import json
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from revise_vqatd import cells
from revise_vqatd.data import storage
from revise_vqatd.data.formats import Record, get_format, jsons, parquet, records, text_lines
from revise_vqatd.data.gold import GoldAnswerError
from revise_vqatd.data.run_status import count_remaining_rows, warn_about_orphans
from revise_vqatd.data.runs import STEP_ANSWERS, Run
from revise_vqatd.data.source import Source
from revise_vqatd.data.stores import File
from revise_vqatd.data.tables import PARQUET
from revise_vqatd.errors import UserError
from revise_vqatd.metrics.labels import resolve_labels

Row = dict[str, Any]


class MissingColumnError(UserError):
    """No row has `answer`, or a column that `--column` names."""


def _number(value: Any) -> float | None:
    try:
        number = None if value in (None, "") else float(value)
    except TypeError, ValueError:
        raise ValueError(f"must be a number, not {reprlib.repr(value)}") from None
    if number is not None and math.isinf(number):
        raise ValueError(f"must be a finite number, not {number}")
    return number


def _flag(value: Any) -> bool:
    return bool(value) and str(value).strip().lower() not in ("", "0", "false", "no", "nan")


def _optional_flag(value: Any) -> bool | None:
    return None if value is None else _flag(value)


def _error(value: Any) -> str | None:
    return str(value) if _flag(value) else None


def _steps(value: Any) -> list[Row]:
    steps = value or []
    if isinstance(steps, str):  # A spreadsheet's cell.
        with suppress(ValueError):
            steps = json.loads(steps)
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise ValueError(f"must be a list of objects, not {reprlib.repr(value)}")
    return [{"answer": cells.text(step.get("answer"))} for step in steps]


COLUMNS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("id", "question", "answer", "explanation", "stopped", "subject", "grade"), cells.text),
    "answers": cells.answers,
    "explanations": cells.texts,
    **dict.fromkeys(("hint", "image", "has_hint", "has_image"), _flag),
    "choices": cells.choices,
    "confidence": _number,
    "steps": _steps,
    "truncated": _optional_flag,
    "error": _error,
}
"""How each scored column is read. Of a hint or an image, only its presence matters."""
_ALIASES = {"answer": "predicted", "answers": "gold"}


def read_results(
    path: storage.Name, columns: Mapping[str, str] | None = None, encoding: str | None = None
) -> list[Row]:
    """The `COLUMNS` of each row. `columns` maps any of those names to the one that the file uses, or to "" for none.

    A file's rows keep their order. A run's are sorted by id, so that no score depends on which worker wrote first.
    """
    renamed, run = dict(columns or {}), find_run(path)
    for name in renamed.keys() - COLUMNS:
        raise UserError(f"no column {name!r} is scored: choose from {', '.join(COLUMNS)}")
    names = [*_ALIASES.items(), *((name, name) for name in COLUMNS)]
    names = [(ours, theirs) for ours, theirs in names if ours not in renamed and theirs not in renamed.values()]
    renamed = {ours: theirs for ours, theirs in renamed.items() if theirs}
    names += renamed.items()
    source_names = {theirs for _, theirs in names}
    locations, rows = [], []
    for location, record in _run_records(run, source_names) if run else _file_records(path, source_names, encoding):
        locations.append(location)
        rows.append(_row(record, names, location))
    if not rows:
        status = f"; rows that remain: {count_remaining_rows(run):,}" if run else ""
        raise UserError(f"{path} has no rows to score{status}")
    for ours, theirs in {"answer": "answer", **renamed}.items():
        if not any(ours in row for row in rows):
            raise MissingColumnError(f"{path} has no column {theirs!r}: name the one to read with --column {ours}=NAME")
    try:
        resolve_labels(rows)
    except GoldAnswerError as error:
        advice = "To score the answers as free text, pass --column choices="
        raise UserError(f"{locations[error.row_index]}: `answers` {error}. {advice}") from None
    return sorted(rows, key=lambda row: row.get("id") or "") if run else rows


def read_result_pair(
    paths: tuple[str, str], columns: Mapping[str, str], encoding: str | None = None
) -> tuple[list[list[Row]], list[str]]:
    """The rows of both paths, and notes. `columns` applies to each path that has all of them, and one must."""
    row_sets: list[list[Row]] = []
    notes: list[str] = []
    for path in paths:
        try:
            row_sets.append(read_results(path, columns, encoding))
        except MissingColumnError:
            if notes or not columns:
                raise
            row_sets.append(read_results(path, None, encoding))
            notes.append(f"{path} lacks a column that --column names, so it is read by the standard names")
    return row_sets, notes


def find_run(path: storage.Name) -> Run | None:
    run = Run(storage.resolve(path))
    return run if storage.exists(run.results) or storage.exists(run.record_file) else None


def is_text_file(path: storage.Name) -> bool:
    """Whether an encoding applies to `path`."""
    return not find_run(path) and get_format(str(path)) not in PARQUET + records.WORKBOOKS


def _run_records(run: Run, columns: set[str]) -> Iterator[tuple[str, Row]]:
    warn_about_orphans(run)
    for _, table in run.tables([STEP_ANSWERS if name == "steps" else name for name in columns]):
        is_format_1 = "truncated" not in table.column_names
        for record in table.to_pylist():
            if is_format_1 and len(record.get("answers") or ()) == 1:
                record["answers"] = record["answers"][0]  # 0.2.0 stored a cell such as `cat|dog` unparsed.
            yield f"{run.folder}, id {record.get('id')!r}", record


def _file_records(path: storage.Name, columns: set[str], encoding: str | None) -> Iterator[tuple[str, Row]]:
    uri = storage.resolve(path)
    Source(uri, encoding=encoding)  # Refuses an unknown encoding, as for any input.
    try:
        file = storage.stat(uri)
    except FileNotFoundError:
        raise UserError(f"{uri} is neither a run nor a file: give the --output of annotate, or a table") from None
    if get_format(uri) in PARQUET:
        file_records = _read_parquet(file)
    elif _is_json_lines(file, encoding):
        file_records = jsons.read_lines(file, encoding)
    else:
        file_records = records.read_records(file, columns, encoding)
    return ((f"{uri}, {place.unit} {place.name}", record) for place, record in file_records)


def _read_parquet(file: File) -> Iterator[Record]:
    for chunk in parquet.read(file):
        value_rows = zip(*map(chunk.get_values, chunk.columns), strict=True)
        for place, values in zip(chunk.places, value_rows, strict=True):
            yield place, dict(zip(chunk.columns, values, strict=True))


def _is_json_lines(file: File, encoding: str | None) -> bool:
    """JSON Lines is read under any extension. A `.json` or `.txt` file is that if its first line is a record."""
    extension = get_format(file.uri)
    if extension not in (".json", *records.DELIMITED_TEXT):
        return extension not in records.SPREADSHEETS + records.WORKBOOKS
    try:
        first_record = json.loads(next(filter(str.strip, text_lines(file, encoding)), ""))
    except ValueError:
        return False
    return isinstance(first_record, dict) and not all(isinstance(value, dict) for value in first_record.values())


def _row(record: Row, names: list[tuple[str, str]], place: str) -> Row:
    fields = {name.strip().lower(): value for name, value in record.items()} | record
    row = {}
    try:
        for ours, theirs in names:
            if theirs in fields:
                row[ours] = COLUMNS[ours](fields[theirs])
    except ValueError as error:
        raise UserError(f"{place}: `{theirs}` {error}") from None
    return row
