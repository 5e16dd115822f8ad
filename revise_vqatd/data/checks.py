"""Refusals of a whole input, and warnings about it, made before any model loads."""

import logging
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import conversations, image_columns
from revise_vqatd.data.source import INPUT_COLUMNS, Source
from revise_vqatd.errors import UserError

QUESTION_NAME = re.compile(r"questions?(?![ _-]?(id|type|name))|prompt|query|instruction|^q$", re.IGNORECASE)
SERIALIZED_QUESTION_KEY = re.compile(r"""[\[{].*?["']questions?["']\s*:""", re.IGNORECASE | re.DOTALL)
SIMILAR_NAMES = {
    "answers": re.compile(r"(input_|gold_|correct_|gt_)?answers?|gold|ground_truth", re.IGNORECASE),
    "explanations": re.compile(r"(input_|gold_)?(explanation|rationale)s?", re.IGNORECASE),
    "choices": re.compile(r"options|candidates|choice|answer_choices|((option|choice)[ _]?)?A", re.IGNORECASE),
}
"""Columns that are only carried, although the user probably means one of INPUT_COLUMNS."""
HIDDEN_COLUMNS = ("_version", "_identity", "_size")

logger = logging.getLogger(__name__)


def _list_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name not in HIDDEN_COLUMNS]


def _sample_carried_columns(table: pa.Table) -> dict[str, list[Any]]:
    names = (name for name in _list_columns(table) if name not in INPUT_COLUMNS)
    return {name: image_columns.sample_values(table[name]) for name in names}


def _create_missing_column_error(
    table: pa.Table, path: str, canonical_name: str, suggestion: str, advice: str = ""
) -> UserError:
    return UserError(
        f"{path} has no `{canonical_name}` column; its columns are {', '.join(_list_columns(table))}. "
        f"Name it with --column {canonical_name}=NAME (perhaps {canonical_name}={suggestion}){advice}, "
        f"or say there is none: --column {canonical_name}="
    )


def infer_image_column(table: pa.Table, path: str, directory: str, *, is_optional: bool = False) -> str | None:
    """For a table without `image`: the one column that is named like it and whose values are images in `directory`.

    None if no column refers to images. If one may, but that is not certain, the table is refused unless `is_optional`.
    """
    samples = _sample_carried_columns(table)
    index = image_columns.ImageIndex()
    named = [name for name in samples if image_columns.is_image_column_name(name)]
    resolved = [
        name for name in named if image_columns.are_image_files(samples[name], directory, index, allow_paths=True)
    ]
    if len(resolved) == 1 and not table[resolved[0]].null_count:
        return resolved[0]
    if is_optional:
        return None
    if "id" in table.column_names:
        samples["id"] = image_columns.sample_values(table["id"])
    suspected = [
        name
        for name, values in samples.items()
        if image_columns.are_image_references(values)
        or image_columns.are_image_files(values, directory, index, allow_paths=False)
    ]
    if candidates := resolved + suspected + named:
        advice = "" if resolved else " and the images' directory with --images"
        raise _create_missing_column_error(table, path, "image", candidates[0], advice)
    return None


def check_same_columns(tables: Mapping[str, pa.Table]) -> None:
    """Refuses one of several files that lacks the `image` or `question` column of another."""
    for canonical_name in ("image", "question"):
        having = [uri for uri, table in tables.items() if canonical_name in table.column_names]
        lacking = [uri for uri, table in tables.items() if canonical_name not in table.column_names]
        if having and lacking:
            raise UserError(
                f"{lacking[0]} has no `{canonical_name}` column, but {having[0]} has; its columns are "
                f"{', '.join(_list_columns(tables[lacking[0]]))}. Give the files the same columns, or read them apart"
            )


def check_columns(table: pa.Table, source: Source, *, asking: bool) -> None:
    """Refuse a table that lacks a column, rather than answer without its images or make up its questions."""
    names = _list_columns(table)
    listing = f"its columns are {', '.join(names)}"
    for canonical_name, source_name in source.columns.items():
        if source_name and canonical_name not in names:
            option = f"--column {canonical_name}={source_name}"
            raise UserError(f"{source.path} has no column {source_name!r} for {option}; {listing}")
    if "question" not in names and "question" not in source.columns and not asking:
        for name, values in _sample_carried_columns(table).items():
            if _are_questions(name, values):
                raise _create_missing_column_error(table, source.path, "question", name)
    if "image" not in names and (asking or "question" not in names):
        raise UserError(f"{source.path} has no `image` column; {listing}. Name it with --column image=NAME")
    if "choices" in names and "question" not in names and not asking:
        raise UserError(
            f"{source.path} has choices but no question; {listing}. Give --column question=NAME or --question"
        )
    _warn_of_similar_columns(names, source)


def _warn_of_similar_columns(names: list[str], source: Source) -> None:
    for canonical_name, pattern in SIMILAR_NAMES.items():
        if (
            canonical_name not in names
            and canonical_name not in source.columns
            and (name := next(filter(pattern.fullmatch, names), None))
        ):
            source_name = name.removeprefix("input_")
            logger.warning(
                f"{source.path} has no `{canonical_name}`, and `{source_name}` is only copied to the output, "
                f"as `{name}`. To use a column as `{canonical_name}`, pass --column {canonical_name}=NAME"
            )


def _are_questions(name: str, values: list[Any]) -> bool:
    if QUESTION_NAME.search(name) or name.lower() in conversations.COLUMN_NAMES:
        return True
    return 2 * sum(map(_contains_question, values)) > len(values)


def _contains_question(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key.lower() in ("question", "questions") for key in value) or _contains_question(
            list(value.values())
        )
    if isinstance(value, list):
        return any(map(_contains_question, value))
    if not isinstance(value, str):
        return False
    is_nested = SERIALIZED_QUESTION_KEY.match(value) or conversations.load_messages(value)
    return bool(is_nested) or value.rstrip().endswith(("?", "\uff1f"))


def check_rows_without_image(table: pa.Table, path: str, *, asking: bool) -> None:
    """Refuses rows with a null `image` that have no question either, or whose image is in another column."""
    if "image" not in table.column_names or not (null_count := table["image"].null_count):
        return
    if "question" not in table.column_names:
        raise UserError(f"{path} has {null_count:,} rows with neither an image nor a question; remove them")
    if asking and null_count == len(table):
        raise UserError(f"--question and --questions are asked of each image, and no row of {path} has one")
    is_text_only = table["image"].is_null()
    for name in _list_columns(table):
        if name in INPUT_COLUMNS:
            continue
        values = image_columns.sample_values(table[name].filter(is_text_only))
        replaces_image = image_columns.is_image_column_name(name) and not image_columns.sample_values(
            table[name].filter(table["image"].is_valid())
        )
        if values and (replaces_image or image_columns.are_image_references(values)):
            raise UserError(
                f"{path} has rows with no `image` whose `{name}` is {reprlib.repr(values[0])}. "
                f"Put every image in one column, or clear `{name}` in the rows that have none"
            )


def check_rows_without_question(table: pa.Table, path: str) -> None:
    """Refuses rows with a null or empty `question` whose question is in another column."""
    if "question" not in table.column_names:
        return
    is_blank = pc.equal(table["question"].fill_null(""), "")
    if not pc.any(is_blank).as_py():
        return
    for name in _list_columns(table):
        if name in INPUT_COLUMNS or not (values := image_columns.sample_values(table[name].filter(is_blank))):
            continue
        replaces_question = _are_questions(name, values) and not image_columns.sample_values(
            table[name].filter(pc.invert(is_blank))
        )
        if replaces_question or any(map(conversations.load_messages, values)):
            raise UserError(
                f"{path} has rows with no `question` whose `{name}` is {reprlib.repr(values[0])}. "
                f"Put every question in one column, or read the rows with `{name}` as a separate input"
            )


def check_unique(table: pa.Table, path: str) -> None:
    if pc.count_distinct(table["id"]).as_py() == len(table):
        return
    counts = pc.value_counts(table["id"])
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    first = table.slice(pc.index(table["id"], repeated[0]).as_py(), 1).select(["image", "question"]).to_pylist()[0]
    more = f" and {len(repeated) - 5:,} more" if len(repeated) > 5 else ""
    raise UserError(
        f"{path} has duplicate ids: {', '.join(map(repr, repeated[:5].to_pylist()))}{more} (the first is "
        f"{first['question']!r} of {first['image']}). Remove the repeated rows, or give each its own `id`"
    )
