"""Questions that are asked of every image: from options, from a file, or the model's own."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd import cells
from revise_vqatd.data import carried, storage
from revise_vqatd.data.columns import set_aside
from revise_vqatd.data.question_files import FIELDS, read_entries
from revise_vqatd.data.rows import TEXTS
from revise_vqatd.data.source import Source
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.records import Question


class Asked(NamedTuple):
    name: str
    text: str | None
    choices: list[str] | None = None


OWN_QUESTIONS = [Asked(f"own-{number}", None) for number in (1, 2, 3)]


def read_questions(source: Source) -> list[Asked]:
    """Those of the options, then those of the file. One with no name is named by its text."""
    try:
        asked = [_parse(text) for text in source.questions]
    except (ValueError, RowError) as error:
        raise UserError(f"--question: {error}") from None
    if source.questions_file is not None:
        asked += _read_file(source.questions_file, source.encoding)
    seen: set[object] = set()
    for question in asked:
        keys = {question.name, (question.text, *(question.choices or ()))}
        if keys & seen:
            raise UserError(f"the question {question.name!r} repeats the name or the text of another")
        seen |= keys
    return asked


def _read_file(path: str, encoding: str | None) -> list[Asked]:
    try:
        file = storage.stat(path)
    except FileNotFoundError:
        raise UserError(f"no such questions file: {storage.resolve(path)}") from None
    asked = []
    for place, entry in read_entries(file, encoding):
        try:
            asked.append(_parse(entry))
        except (ValueError, RowError) as error:
            raise place.error(file, error) from None
    if not asked:
        raise UserError(f"no questions in {file.uri}")
    return asked


def _parse(entry: Any) -> Asked:
    fields = {key.strip().lower(): entry[key] for key in entry} if isinstance(entry, dict) else {"question": entry}
    if isinstance(entry, dict) and len(fields) < len(entry):
        raise ValueError(f"one field is given twice, among {', '.join(entry)}")
    if unknown := [key for key in fields if key not in FIELDS]:
        raise ValueError(f"unknown field {unknown[0]!r}; a question has {', '.join(FIELDS)}")
    text = (cells.text(fields.get("question")) or "").strip()
    try:
        choices = cells.choices(fields.get("choices"))
    except ValueError as error:
        raise ValueError(f"`choices` {error}") from None
    Question(text, tuple(choices or ()))
    return Asked(cells.optional_text(fields.get("name")) or text, text, choices)


def ask_each(table: pa.Table, asked: list[Asked]) -> pa.Table:
    """One row for each row and question. An id becomes `<id>/<name>`, and is also kept as `input_id`."""
    schema = pa.schema({"name": pa.string(), "text": pa.string(), "choices": TEXTS})
    question_table = pa.Table.from_pylist([question._asdict() for question in asked], schema)
    names, texts, choices = carried.take_rows(question_table, np.tile(np.arange(len(asked)), len(table))).columns
    table = free_name(carried.take_rows(table, np.repeat(np.arange(len(table)), len(asked))))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if table["id"].null_count < len(table):
        columns[set_aside("id", columns)] = table["id"]
        columns["id"] = pc.binary_join_element_wise(table["id"], names, "/")
    columns |= {"question": texts, "choices": pc.coalesce(choices, table["choices"]), "question_name": names}
    return pa.table(columns)


def free_name(table: pa.Table) -> pa.Table:
    """The table with any `question_name` of its own set aside."""
    names = table.column_names
    return table.rename_columns([set_aside(name, names) if name.lower() == "question_name" else name for name in names])
