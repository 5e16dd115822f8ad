"""What identifies a training: its rows, starting model and recipe. It resumes only if all three are unchanged.

Rows and model directories are identified by content. Release 0.2.0 identified them by path, and its records are
compared that way.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from revise_vqatd.data import hub, storage
from revise_vqatd.errors import UserError
from revise_vqatd.pipelines.training.plan import CHECKPOINT, PROGRESS, STAGES
from revise_vqatd.pipelines.training.recipe import Recipe, VqaTdRecipe

FORMAT = 2
JOB_FILE = "job.json"
DIGEST_BATCH_ROWS = 8192
"""Stored digests depend on it."""
CONTENT_COLUMNS = ["row_key", "image_digest", "question", "hint", "answer", "choices", "explanations"]
FORMAT_1_COLUMNS = ["id", "image", "question", "hint", "answer", "choices", "explanations"]

Record = dict[str, Any]


def read_job_record(state_directory: str) -> Record:
    """Empty until the training has stored something that depends on the record."""
    record = storage.read_json(storage.join(state_directory, JOB_FILE))
    if record and record["format"] > FORMAT:
        raise UserError(
            f"{state_directory} has format {record['format']}; upgrade revise-vqatd, which reads format {FORMAT}"
        )
    has_progress = any(storage.exists(storage.join(state_directory, name)) for name in (CHECKPOINT, PROGRESS, STAGES))
    return record if has_progress else {}


def write_job_record(state_directory: str, record: Record) -> None:
    storage.write_bytes(storage.join(state_directory, JOB_FILE), json.dumps({"format": FORMAT, **record}).encode())


def is_format_1(record: Record) -> bool:
    """For a job record, or for the `training` of a model card."""
    return bool(record) and "images" not in record


def describe_rows(rows: pa.Table, *, format_1: bool = False) -> Record:
    if format_1:
        return {"rows": rows.num_rows, "examples": _compute_digest(rows.select(FORMAT_1_COLUMNS))}
    return {
        "rows": rows.num_rows,
        "examples": _compute_digest(rows.select(CONTENT_COLUMNS)),
        "images": _compute_digest(rows.select(["image_digest"]).sort_by("image_digest")),
    }


def require_same_rows(output_directory: str, stored: Record, actual: Record) -> None:
    if stored.get("examples") == actual["examples"]:
        return
    if stored.get("rows", actual["rows"]) != actual["rows"]:
        cause = f"the input has {actual['rows']:,} rows to learn from, expected {stored['rows']:,}"
    elif "images" not in actual:
        cause = (
            "their image paths or text differ. Release 0.2.0 identified images by path, and did not map gold answers "
            "to their choices"
        )
    elif stored["images"] != actual["images"]:
        cause = "their images differ in content, or --fraction drew other rows"
    else:
        cause = "their ids, questions, answers or explanations differ"
    raise UserError(f"{output_directory} was trained on other rows: {cause}. Use the original input or a new --output")


def require_same_validation(output_directory: str, stored: Record, actual: Record) -> None:
    if stored.get("validation") != actual.get("validation"):
        raise UserError(
            f"{output_directory} was trained with other validation rows, on which decay: plateau depends. "
            "Use the original --validation or a new --output"
        )


def require_same_model(output_directory: str, stored: Record, name: str) -> None:
    """A repository is compared by name, and a directory by content."""
    if not hub.is_folder(name) or not hub.is_folder(stored["model"]):
        is_same = name == stored["model"]
    elif "model_digest" in stored:
        is_same = hub.compute_content_digest(name, hub.latest_revision(name)) == stored["model_digest"]
    else:
        is_same = hub.latest_revision(name) == stored.get("revision")
    if is_same:
        return
    if name != stored["model"]:
        raise UserError(
            f"{output_directory} was trained with model {stored['model']}, not {name}; use another --output"
        )
    difference = "content" if "model_digest" in stored else "sizes or modification times"
    raise UserError(
        f"cannot resume {output_directory}: the files of the model at {name} have changed in {difference} since "
        "training began. Restore them, or use another --output"
    )


def require_same_recipe(output_directory: str, stored: Record, recipe: Recipe | VqaTdRecipe) -> None:
    """A key that the stored recipe lacks had its default value."""
    stored_recipe = type(recipe)().identity() | stored["recipe"]
    for key, value in recipe.identity().items():
        for name, expected, actual in _find_differences(key, stored_recipe[key], value):
            difference = f"other {name}" if isinstance(actual, list) else f"{name} {expected}, not {actual}"
            raise UserError(f"{output_directory} was trained with {difference}; use another --output")


def _find_differences(name: str, expected: Any, actual: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(actual, dict):
        for key, value in actual.items():
            yield from _find_differences(f"{name}.{key}", expected.get(key), value)
    elif expected != actual:
        yield name, expected, actual


def _compute_digest(table: pa.Table) -> str:
    total = hashlib.blake2b(digest_size=12)
    for batch in table.combine_chunks().to_batches(DIGEST_BATCH_ROWS):
        total.update(repr(batch.to_pydict()).encode())
    return total.hexdigest()
