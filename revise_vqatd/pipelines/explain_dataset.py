"""The model as a stage of a user's own Ray Data pipeline."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
from ray.data import Dataset

from revise_vqatd import models
from revise_vqatd.data.rows import set_aside
from revise_vqatd.data.runs import RESULT
from revise_vqatd.errors import UserError
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.stage import PICTURE, add_stages, block_limits
from revise_vqatd.records import DEFAULT_MODEL, Device, Placement, Settings

REQUIRED_COLUMNS = ("image", "question")
PROMPT_COLUMNS = (*REQUIRED_COLUMNS, "choices", "hint")


def explain_dataset(
    dataset: Dataset,
    model: str = DEFAULT_MODEL,
    *,
    workers: int | None = None,
    device: Device = "auto",
    **settings: Any,
) -> Dataset:
    """Adds the result columns to a data set that has `question` and `image` columns.

    An image is an absolute path, a URI, bytes, an array or None. A column that has a result column's name gets the
    prefix `input_`.
    """
    requested_settings = Settings.from_keywords(settings)
    reference = models.find(model)
    requested_settings.check_effective(reference.complete(requested_settings))
    pool = pools.fit(reference.parameters, Placement(None, workers, device))
    pool = replace(pool, shared=1, fixed=pool.fixed or not pool.gpu)
    resolved_settings = pool.run(models.settle, reference, requested_settings)
    batch_size = block_limits(reference, pool.gpu)[0]
    return add_stages(dataset, reference, resolved_settings, pool, batch_size=batch_size, preprocess=rename_columns)


def rename_columns(block: pa.Table) -> pa.Table:
    """Matches the prompt's columns in any letter case, and frees the names that the stages write."""
    original_names = block.column_names
    names: list[str] = []
    for name in original_names:
        if name.lower() in PROMPT_COLUMNS and name.lower() not in (*original_names, *names):
            name = name.lower()
        elif name.lower() in (*RESULT.names, *PICTURE.names):
            name = set_aside(name, [*original_names, *names])
        names.append(name)
    if missing := [name for name in REQUIRED_COLUMNS if name not in names]:
        raise UserError(
            f"the data set has no `{missing[0]}` column; its columns are {', '.join(original_names)}. "
            "Rename or add it; for a question with no image, the `image` is None"
        )
    return block.rename_columns(names)
