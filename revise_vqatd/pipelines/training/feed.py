"""One worker's examples, read and decoded ahead of it by Ray Data."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import ray
from ray.data import TaskPoolStrategy

from revise_vqatd.pipelines import blocks
from revise_vqatd.pipelines.training.lessons import PADDING
from revise_vqatd.pipelines.training.plan import Plan
from revise_vqatd.records import Example, Question

VIEWS = pa.list_(pa.large_binary())
BLOCK_BYTES = 24 << 20
BLOCK_ROWS = 512
GPU_READERS = 4
"""For each GPU. A CPU worker, which is far slower, has one."""


def steps(
    plan: Plan, lessons: ray.ObjectRef, order: npt.NDArray[np.int64], epochs: npt.NDArray[np.int64]
) -> Iterator[list[Example]]:
    """The examples of each step of `order`. Where a row has several explanations, the `epochs` take them in turn."""
    wanted = np.stack(np.broadcast_arrays(order, epochs[:, None]), axis=2)[order != PADDING]
    row_bytes = 2 * plan.model.features if plan.recipe.feature_cache else 3 * plan.model.framing.size**2
    size = max(1, min(BLOCK_ROWS, BLOCK_BYTES // row_bytes))
    examples: Iterator[Example] = iter(())
    if len(wanted):
        readers = TaskPoolStrategy(size=GPU_READERS if plan.pool.gpu else 1)
        read = partial(_read, plan, lessons, ray.put(wanted), size)
        dataset = blocks.in_order(-(-len(wanted) // size), read, num_cpus=0, compute=readers)
        batches = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        examples = (example for batch in batches for example in from_table(batch))
    for places in order:
        yield list(islice(examples, int((places != PADDING).sum())))


def to_table(plan: Plan, rows: pa.Table, explanations: list[str]) -> pa.Table:
    views = [plan.views(row, own) for row, own in zip(rows.to_pylist(), explanations, strict=True)]
    rows = rows.drop_columns("explanations").append_column("explanation", pa.array(explanations, pa.string()))
    return rows.append_column("views", pa.array(views, VIEWS))


def from_table(table: pa.Table) -> list[Example]:
    return [Example(Question.from_row(r), r["answer"], r["explanation"], tuple(r["views"])) for r in table.to_pylist()]


def _read(plan: Plan, lessons: ray.ObjectRef, wanted: ray.ObjectRef, size: int, number: int) -> pa.Table:
    rows, epochs = ray.get(wanted)[number * size : (number + 1) * size].T
    table = ray.get(lessons).take(rows)
    pairs = zip(table["explanations"].to_pylist(), epochs, strict=True)
    return to_table(plan, table, [explanations[epoch % len(explanations)] for explanations, epoch in pairs])
