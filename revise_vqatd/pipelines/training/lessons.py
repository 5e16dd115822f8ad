"""The rows to learn from, and the order in which workers meet them. It needs no Ray."""

import json
import random
from collections import Counter
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from revise_vqatd.data.formats import CHUNK_ROWS
from revise_vqatd.data.rows import TEXTS, digest
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.pipelines.training.image_check import MINED_DIGEST
from revise_vqatd.pipelines.training.recipe import Recipe
from revise_vqatd.records import Box, Question
from revise_vqatd.revise.crops import random_box
from revise_vqatd.vqatd import steps

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "image", "_version", "question", "hint", "answer"), pa.string()),
        "choices": TEXTS,
        "explanations": TEXTS,
        "_derived_id": pa.bool_(),
        "image_digest": pa.string(),
    }
)
WHOLE: Box = (0, 0, 1, 1)
CROP_GRID = 64
PADDING = -1


def from_input(table: pa.Table, path: str) -> pa.Table:
    """The rows that have a gold answer and explanation. Of several answers, the commonest is taught."""
    for name in ("answers", "explanations"):
        if name not in table.column_names:
            raise UserError(f"{path} has no `{name}` column to learn from; name it with --column {name}=NAME")
    columns = [name for name in (*SCHEMA.names, "answers") if name != "answer" and name in table.column_names]
    batches = [
        pa.RecordBatch.from_pylist([lesson for row in batch.to_pylist() if (lesson := _lesson(row))], SCHEMA)
        for batch in table.select(columns).to_batches(CHUNK_ROWS)
    ]
    lessons = pa.Table.from_batches(batches, SCHEMA)
    if not lessons.num_rows:
        raise UserError(f"no row of {path} has both `answers` and `explanations` to learn from")
    return lessons.sort_by("id").combine_chunks()


def _lesson(row: dict[str, Any]) -> dict[str, Any] | None:
    answers, reasons = ([t.strip() for t in row[name] or () if t and t.strip()] for name in ("answers", "explanations"))
    if not answers or not reasons:
        return None
    try:
        Question.from_row(row)
    except RowError as error:
        raise UserError(f"cannot train on row {row['id']}: {error}") from None
    image_digest = row.get("image_digest")
    is_mined_digest = isinstance(image_digest, str) and MINED_DIGEST.fullmatch(image_digest)
    return {
        **row,
        "answer": Counter(answers).most_common(1)[0][0],
        "explanations": reasons,
        "image_digest": image_digest if is_mined_digest else None,
    }


def assign_row_keys(rows: pa.Table, seed: int) -> pa.Table:
    """Adds `row_key` and `crop_seed` to rows from `check_images`, and sorts by `row_key`.

    A row's key is its given id or else a digest of its content, so that neither depends on where the data is stored.
    """
    content_columns = ["image_digest", "question", "choices", "hint", "answer", "explanations"]
    keys = [
        digest(json.dumps([row[name] for name in content_columns]).encode()) if row["_derived_id"] else row["id"]
        for batch in rows.to_batches(CHUNK_ROWS)
        for row in batch.to_pylist()
    ]
    rows = rows.append_column("row_key", pa.array(keys, pa.string()))
    rows = rows.append_column("crop_seed", pa.array([f"{seed} {key}" for key in keys], pa.string()))
    return rows.sort_by("row_key").combine_chunks()


def assign_format_1_crop_seeds(rows: pa.Table) -> pa.Table:
    """A checkpoint of release 0.2.0 resumes with the crops that it began with: seeded by the image's base name."""
    return rows.append_column("crop_seed", pc.replace_substring_regex(rows["image"], "(?s)^.*/", ""))


def steps_needed(lessons: pa.Table) -> int:
    """For 99% of VQA-TD's chains, with the answer's step."""
    explanations = pc.list_flatten(lessons["explanations"])
    some = explanations.take(np.arange(0, len(explanations), 1 + len(explanations) // 100_000)).to_pylist()
    return 1 + int(np.percentile([len(steps.split(text)) for text in some], 99, method="higher"))


def boxes(row: dict[str, Any], second_looks: float) -> list[Box]:
    """The views that a row's examples show: the whole image and, for the share `second_looks` of rows, a crop."""
    if row["image"] is None:
        return []
    seed = row["crop_seed"]
    return [WHOLE, random_box(CROP_GRID, seed)] if random.Random(f"look {seed}").random() < second_looks else [WHOLE]


def order(count: int, recipe: Recipe, epoch: int | None, rank: int, workers: int) -> npt.NDArray[np.int64]:
    """One worker's rows, as [step, place], with PADDING in the empty places. Without an `epoch`, unshuffled.

    A step's rows are the same for any number of workers, so a run can resume on another cluster.
    """
    rows = np.arange(count) if epoch is None else np.random.default_rng([recipe.seed, epoch]).permutation(count)
    batches = np.pad(rows, (0, -count % recipe.batch_size), constant_values=PADDING).reshape(-1, recipe.batch_size)
    return np.pad(batches, ((0, 0), (0, -recipe.batch_size % workers)), constant_values=PADDING)[:, rank::workers]
