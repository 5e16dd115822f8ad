"""From whatever the user points at to one table of questions, with locations in place of pictures."""

import hashlib
import json
import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data import carried, checks, discovery, gold, questions, storage, tables, versions
from revise_vqatd.data.companions import is_metadata, warn_of_unread_questions
from revise_vqatd.data.formats import CHUNK_ROWS, get_format
from revise_vqatd.data.image_files import read_image_files
from revise_vqatd.data.rows import IMAGE_SCHEMA, TEXTS, digest
from revise_vqatd.data.source import Source
from revise_vqatd.data.splits import normalize_split
from revise_vqatd.data.stores import File
from revise_vqatd.data.versions import Map
from revise_vqatd.errors import UserError

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "image": pa.string(),
        "question": pa.string(),
        "choices": TEXTS,
        "hint": pa.string(),
        "_version": pa.string(),
        "_size": pa.int64(),
    }
)
"""The columns that every table starts with."""

logger = logging.getLogger(__name__)


def read_input(source: Source, map: Map = map) -> pa.Table:
    """One row for each question, with an image's rows together.

    `map(function, parts)` may spread the reading over other processes. It must keep the order of the parts.
    """
    asked = questions.read_questions(source)
    source = replace(source, path=storage.resolve(source.path), images=source.images and storage.resolve(source.images))
    if source.images and not storage.exists(source.images):
        raise UserError(f"no such folder for --images: {source.images}")
    input_files = discovery.find_files(source)
    table, unlabeled = _read_files(input_files, source, map)
    checks.check_columns(table, source, asking=bool(asked))
    is_image_input = unlabeled is not None
    if source.split is not None:
        table = _filter_split(table, source.split, source.path, required=not input_files.is_split_selected)
        unlabeled = unlabeled if input_files.is_split_selected else None
    checks.check_rows_without_image(table, source.path, asking=bool(asked))
    if not (asked and is_image_input):
        checks.check_rows_without_question(table, source.path)
    table = _with_ids(_with_questions(table, asked, unlabeled))
    table = _resolve_gold(table, source.path)
    checks.check_unique(table, source.path)
    if source.fraction is not None:
        table = sample(table, math.ceil(round(source.fraction * len(table), 6)), source.seed)
    table = versions.add_versions(_by_image(table), map)
    first = [name for name in (*SCHEMA.names, "answers", "explanations") if name in table.column_names]
    return table.select(first + [name for name in table.column_names if name not in first])


def sample(table: pa.Table, n: int, seed: int = 0) -> pa.Table:
    """The `n` rows whose ids hash lowest, in their order. So a larger draw holds every smaller one."""
    if n >= len(table):
        return table
    hashes = b"".join(
        hashlib.sha256(f"{seed} {key}".encode()).digest()[:8]
        for batch in table.select(["id"]).to_batches(CHUNK_ROWS)
        for key in batch["id"].to_pylist()
    )
    chosen = np.zeros(len(table), bool)
    chosen[np.argsort(np.frombuffer(hashes, ">u8"), kind="stable")[: max(n, 0)]] = True
    return table.filter(chosen)


def _read_files(input_files: discovery.InputFiles, source: Source, map: Map) -> tuple[pa.Table, pa.Table | None]:
    """The rows, and any images that have no question although others in their directory have."""
    loose_images: list[File] = []
    table_files: list[File] = []
    for file in input_files.files:
        (table_files if get_format(file.uri) in tables.EXTENSIONS else loose_images).append(file)
    _check_options(input_files, table_files, source)
    unlabeled = None
    try:
        results = versions.map_parts(map, partial(tables.read_table, source, input_files.root), table_files)
        pieces = {result.uri: result.table for result in results if len(result.table)}
        if loose_images:
            if not input_files.is_directory:
                warn_of_unread_questions(loose_images, input_files.companions, source)
            pieces[loose_images[0].uri], unlabeled = read_image_files(loose_images, input_files.companions, source)
    except FileNotFoundError as error:
        raise UserError(f"no such file: {error.filename}") from error
    warnings = [warning for result in results for warning in result.warnings]
    if warnings:
        logger.warning(warnings[0] + (f"; {len(warnings) - 1:,} more files are alike" if len(warnings) > 1 else ""))
    if not any(len(piece) for piece in pieces.values()):
        raise UserError(f"no rows in {source.path}")
    checks.check_same_columns(pieces)
    table = carried.concatenate(list(pieces.values()))
    if source.images and not any(result.uses_images_option for result in results):
        reason = "has no `image` column" if "image" not in table.column_names else "names no image by a relative path"
        raise UserError(
            f"--images {source.images} has no effect: {source.path} {reason}. "
            "Give a table as the input and name its images with --column image=NAME, or remove --images"
        )
    return table, unlabeled


def _check_options(input_files: discovery.InputFiles, table_files: list[File], source: Source) -> None:
    """Reports --column image= and --encoding where the files' formats leave them nothing to do."""
    formats = {get_format(file.uri) for file in table_files}
    has_metadata = source.columns.get("image") and any(is_metadata(file.uri) for file in input_files.companions)
    if "image" in source.columns and formats.issubset(tables.SHARDS) and not has_metadata:
        option = f"--column image={source.columns['image']}"
        raise UserError(f"{option} has no effect: {source.path} is read as images or shards, not as a table")
    has_text = input_files.companions or source.questions_file or formats.difference(tables.PARQUET, tables.WORKBOOKS)
    if source.encoding and not has_text:
        logger.warning(f"--encoding {source.encoding} has no effect: {source.path} is not read as text")


def _filter_split(table: pa.Table, split: str, path: str, *, required: bool) -> pa.Table:
    """The rows whose `split` column names `split`. Unless `required`, the paths have selected the files already."""
    column_name = next((name for name in ("split", *table.column_names) if _is_split_column(name, table)), None)
    if column_name is None:
        if required:
            raise UserError(f"--split {split}: no path in {path} is in that split, and there is no `split` column")
        return table
    column = table[column_name].cast(pa.string())
    names = pc.unique(column).drop_null().to_pylist()
    if same := [name for name in names if normalize_split(name) == normalize_split(split)]:
        return table.filter(pc.is_in(column, pa.array(same if required else [*same, None])))
    if required:
        raise UserError(f"--split {split}: the splits in {path} are {', '.join(names[:10])}")
    return table


def _is_split_column(name: str, table: pa.Table) -> bool:
    return name.strip().lower() == "split" and name in table.column_names and not pa.types.is_nested(table[name].type)


def _with_questions(table: pa.Table, asked: list[questions.Asked], unlabeled: pa.Table | None = None) -> pa.Table:
    """A table's own questions stay as they are. Each of its images, and each `unlabeled` one, gets the `asked` ones."""
    has_own = "question" in table.column_names
    for field in (*SCHEMA, pa.field("_identity", pa.string())):
        if field.name not in table.column_names:
            table = table.append_column(field, pa.nulls(len(table), field.type))
    if not has_own:
        return questions.ask_each(table, asked or questions.OWN_QUESTIONS)
    table = carried.replace_column(table, "question", table["question"].fill_null(""))
    if not asked:
        if unlabeled:
            example = unlabeled["image"][0]
            logger.warning(f"not reading {len(unlabeled):,} images that have no question, such as {example}")
        return table
    first_rows = pc.index_in(pc.unique(table["image"]).drop_null(), table["image"]).to_numpy()
    images = carried.take_rows(table.select(IMAGE_SCHEMA.names), first_rows)
    images = carried.concatenate([images, unlabeled]) if unlabeled else images
    return carried.concatenate([questions.free_name(table), _with_questions(images, asked)])


def _with_ids(table: pa.Table) -> pa.Table:
    """Rows with no id get one from their picture and all that the model is told."""
    table = table.append_column("_derived_id", table["id"].is_null())
    if table["id"].null_count:
        asked = table["question"]
        if asked.null_count:
            asked = pc.coalesce(asked, table["question_name"])
        picture = pc.coalesce(table["_identity"], table["image"])
        keys = pa.table({"picture": picture, "asked": asked, "choices": table["choices"], "hint": table["hint"]})
        derived = [
            pa.array([digest(json.dumps(key).encode()) for key in zip(*batch.to_pydict().values(), strict=True)])
            for batch in keys.to_batches(CHUNK_ROWS)
            if len(batch)
        ]
        table = carried.replace_column(table, "id", pc.coalesce(table["id"], pa.chunked_array(derived)))
    return table.drop_columns("_identity")


def _resolve_gold(table: pa.Table, path: str) -> pa.Table:
    if "answers" not in table.column_names:
        return table
    batches = table.select(["answers", "choices"]).to_batches(CHUNK_ROWS)
    if all(_are_answers_choices(batch["answers"], batch["choices"]) for batch in batches):
        return table
    try:
        answers = gold.resolve_gold_column(table["answers"].to_pylist(), table["choices"].to_pylist())
    except gold.GoldAnswerError as error:
        row = table.slice(error.row_index, 1).select(["id", "question", "_derived_id"]).to_pylist()[0]
        name = row["question"] if row["_derived_id"] else row["id"]
        raise UserError(
            f"{path}, row {name!r}: `answers` {error}. To read the input without gold, pass --column answers="
        ) from None
    return carried.replace_column(table, "answers", pa.array(answers, TEXTS))


def _are_answers_choices(answers: pa.Array, choices: pa.Array) -> bool:
    """Whether every row with choices has no answer, or one that is exactly a choice. This is the vectorized check."""
    is_relevant = pc.and_(pc.greater(pc.list_value_length(answers), 0), choices.is_valid())
    answers, choices = answers.filter(is_relevant), choices.filter(is_relevant)
    if len(answers.flatten()) != len(answers):
        return False
    row_indices = pc.list_parent_indices(choices)
    is_match = pc.equal(choices.flatten(), answers.flatten().take(row_indices))
    return len(row_indices.filter(is_match).unique()) == len(answers)


def _by_image(table: pa.Table) -> pa.Table:
    """Each image's rows move up to its first. Rows with no image count as one group."""
    groups = pc.index_in(table["image"], pc.unique(table["image"])).to_numpy()
    return table if np.all(groups[:-1] <= groups[1:]) else carried.take_rows(table, np.argsort(groups, kind="stable"))
