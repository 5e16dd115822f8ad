"""Refuses a job that would mix unlike results in a run, or whose rows nearly all fail. It needs no Ray."""

import random
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from revise_vqatd import models
from revise_vqatd.data import hub
from revise_vqatd.data.images import decode
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.runs import Run
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.records import Question, Settings

HOPELESS = 0.9
"""The share of failed rows at which a run is not worth going on with."""
TRIAL_ROWS = 50


def pin(run: Run, name: str, asked: Settings) -> tuple[ModelRef, Settings]:
    """The model and settings of a run. Once it has results, they are those in its record, and others are refused."""
    record = run.record()
    if record is None or not run.files():
        model = models.find(name)
        asked.check_effective(model.complete(asked))
        return model, model.complete(asked)
    name, stored = hub.locate(name), Settings(**record["settings"])
    is_pinned_repository = name == record["model"] and not hub.is_folder(name)
    model = models.find(name, record["revision"] if is_pinned_repository else None)
    if not _is_recorded_model(model, record):
        if name == record["model"]:
            raise UserError(f"the files of model {name} have changed since this run began; use another --output")
        raise UserError(f"this run was made with model {record['model']}, not {name}; use another --output")
    for field, value in asdict(model.complete(asked)).items():
        if field in record["settings"] and value not in (getattr(stored, field), "auto"):
            option = field.replace("_", "-")
            raise UserError(
                f"this run was made with {option} {getattr(stored, field)}, not {value}; use another --output"
            )
    return model, stored


def _is_recorded_model(model: ModelRef, record: dict[str, Any]) -> bool:
    """A moved or copied model directory is the same model. Format 1 has only the revision, which a copy changes."""
    if "model_digest" in record:
        return hub.compute_content_digest(model.name, model.revision) == record["model_digest"]
    return model.revision == record["revision"]


def refuse_hopeless(table: pa.Table) -> None:
    """Tries a few rows from all over a large input, so that a wrong path is found before any model loads."""
    if table.num_rows < TRIAL_ROWS:
        return
    rows = table.take(random.Random(0).sample(range(table.num_rows), TRIAL_ROWS)).to_pylist()
    with ThreadPoolExecutor(4) as pool:
        errors = [error for error in pool.map(_trial, rows) if error]
    if len(errors) > HOPELESS * TRIAL_ROWS:
        raise UserError(describe_failures(errors, f"{TRIAL_ROWS} rows tried"))


def _trial(row: dict[str, Any]) -> str | None:
    try:
        if row["image"]:
            decode(read_image(row["image"]), at_least=1)
        if row["question"] is not None:
            Question.from_row(row)
    except RowError as error:
        return str(error)
    return None


def count_causes(errors: Iterable[str]) -> dict[str, int]:
    return dict(Counter(error.partition(":")[0] for error in errors).most_common())


def describe_failures(errors: list[str], among: str) -> str:
    commonest = next(iter(count_causes(errors)))
    return f"{len(errors):,} of {among} failed, such as: {next(e for e in errors if e.startswith(commonest))}"
