"""The Ray Data stages that turn rows of questions into rows of results: decode on CPUs, then explain in actors."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from ray.actor import ActorHandle
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy
from ray.data.block import BlockAccessor

from revise_vqatd import models
from revise_vqatd.data import storage
from revise_vqatd.data.locations import read_image
from revise_vqatd.data.pictures import prepare, read_image_bytes
from revise_vqatd.data.rows import digest
from revise_vqatd.data.runs import IMAGE_DIGEST, RESULT
from revise_vqatd.errors import RowError, UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.blocks import Rest
from revise_vqatd.records import Framing, Picture, Question, Result, Settings

PICTURE = pa.schema(
    {"_first": pa.int64(), "_pixels": pa.large_binary(), "_original": pa.large_binary(), "_error": pa.string()}
)
"""A picture travels once, on the `_first` row of the block that asks about it."""
ASKED = ("question", "question_name", "choices", "hint")
"""The only columns that a model is shown."""
OWN_QUESTION = "own-"
BLOCKS_IN_FLIGHT = 4
S3_READERS = 8
"""A request takes several times as long as decoding what it brings."""
REPORT_SECONDS = 0.5


@dataclass(frozen=True)
class RunContext:
    """What the stages need when their rows are a run's manifest, rather than a user's own data set."""

    tally: ActorHandle
    required_paths: Sequence[str]
    """Local paths without which a node must not take part."""
    given_answer_column: str | None


def block_limits(model: ModelRef, gpu: bool) -> tuple[int, int]:
    """The most images and rows in a block: enough to hide Ray's overhead, and few enough to lose little to a kill."""
    images = 128 if gpu else min(128, max(4, 12 * 360_000_000 // model.parameters))
    return images, 4 * images


def helper_options(pool: pools.Pool) -> dict[str, Any]:
    """CPU workers hold every core, so beside them the light stages reserve none, and only a few run at once."""
    if pool.gpu:
        return {"num_cpus": 0.5, "compute": TaskPoolStrategy()}
    return {"num_cpus": 0, "compute": TaskPoolStrategy(size=pool.workers if pool.fixed else max(4, pool.workers))}


def add_stages(
    dataset: Dataset,
    model: ModelRef,
    settings: Settings,
    pool: pools.Pool,
    *,
    batch_size: int | None = None,
    preprocess: Callable[[pa.Table], pa.Table] = lambda block: block,
    run_context: RunContext | None = None,
) -> Dataset:
    """`preprocess` is applied to each block in the decoding task."""
    dataset.context.custom_execution_callback_classes.append(Rest)
    actors = ActorPoolStrategy(
        min_size=pool.workers if pool.fixed else 1,
        initial_size=pool.workers,
        max_size=pool.workers if pool.fixed else None,
        max_tasks_in_flight_per_actor=BLOCKS_IN_FLIGHT,
        max_concurrent_calls_per_actor=BLOCKS_IN_FLIGHT,
        enable_true_multi_threading=True,
    )
    decoded = dataset.map_batches(
        decode_pictures,
        fn_args=(preprocess, model.framing, run_context),
        batch_format="pyarrow",
        batch_size=batch_size,
        **helper_options(pool),
    )
    return decoded.map_batches(
        Explain,
        fn_constructor_args=(model, settings, pool.threads, run_context),
        batch_format="pyarrow",
        batch_size=None,
        compute=actors,
        **pool.resources,
    )


def decode_pictures(
    block: pa.Table, preprocess: Callable[[pa.Table], pa.Table], framing: Framing, run_context: RunContext | None
) -> pa.Table:
    block = preprocess(block)
    if run_context:
        pools.require_visible(run_context.required_paths)
        run_context.tally.begin.remote()
    images = _get_images(block)
    first_indices: dict[object, int] = {}
    keys = (image if isinstance(image, str | bytes | None) else index for index, image in enumerate(images))
    rows: list[dict[str, Any]] = [{"_first": first_indices.setdefault(key, index)} for index, key in enumerate(keys)]
    first_indices.pop(None, None)
    is_remote = any(isinstance(key, str) and storage.is_remote(key) for key in first_indices)
    read = read_image if run_context else read_image_bytes
    digests: dict[int, str] = {}
    with ThreadPoolExecutor(S3_READERS if is_remote else 1) as readers:
        contents = {index: readers.submit(read, images[index]) for index in first_indices.values()}
        for index, content in contents.items():
            try:
                digests[index] = digest(content.result())
                picture = prepare(content.result(), framing)
                rows[index].update(_pixels=picture.pixels, _original=picture.original)
            except RowError as error:
                rows[index]["_error"] = str(error)
    if run_context:
        block = block.append_column(IMAGE_DIGEST, pa.array([digests.get(row["_first"]) for row in rows], pa.string()))
    return _beside(block, pa.Table.from_pylist(rows, PICTURE))


def _get_images(block: pa.Table) -> list[Any]:
    """The `image` column as Python values. A tensor column, as `ray.data.read_images` makes, gives NumPy arrays."""
    if isinstance(block["image"].type, pa.BaseExtensionType):
        return list(BlockAccessor.for_block(block).to_numpy("image"))
    return block["image"].to_pylist()


class Explain:
    """One model. Several blocks call it at once, so its engine stays full from one block to the next."""

    def __init__(self, model: ModelRef, settings: Settings, threads: int, run_context: RunContext | None) -> None:
        pools.use_threads(threads)
        from revise_vqatd.decoding.engine import Engine

        self.run_context = run_context
        self.tally = run_context.tally if run_context else None
        self.refusal: UserError | None = None
        try:
            self.engine = Engine(lambda: models.load_explainer(model, settings))
        except UserError as error:
            self.refusal = error  # Raised here, it would reach the driver as a lost worker, and be retried.

    def __call__(self, block: pa.Table) -> pa.Table:
        if self.refusal:
            raise self.refusal
        shown = (*ASKED, *PICTURE.names, self.run_context and self.run_context.given_answer_column)
        rows = block.select([name for name in block.column_names if name in shown]).to_pylist()
        results: list[dict[str, Any]] = [{} for _ in rows]
        by_picture: dict[int, dict[int, Question | int]] = defaultdict(dict)
        for index, row in enumerate(rows):
            try:
                if error := rows[row["_first"]]["_error"]:
                    raise RowError(error)
                by_picture[row["_first"]][index] = self._build_question(row)
            except RowError as error:
                results[index]["error"] = str(error)
        running: dict[Future[Result], int] = {}
        for first, questions in by_picture.items():
            picture = Picture(rows[first]["_pixels"], rows[first]["_original"]) if rows[first]["_pixels"] else None
            running.update(zip(self.engine.submit(picture, list(questions.values())), questions, strict=True))
        try:
            self._collect(running, results)
        finally:
            for future in running:
                future.cancel()
        block = block.drop_columns(PICTURE.names)
        if self.run_context:  # A row with no question gets the one that the model generated.
            texts = [result.get("question", row["question"]) for row, result in zip(rows, results, strict=True)]
            block = _beside(block, pa.table({"question": pa.array(texts, block["question"].type)}))
        return _beside(block, pa.Table.from_pylist(results, RESULT))

    def _build_question(self, row: dict[str, Any]) -> Question | int:
        """The row's question, or the index of one that the model is to generate."""
        if not self.run_context:
            return Question.from_row(row)
        if row["question"] is None:
            return int(row["question_name"].removeprefix(OWN_QUESTION)) - 1
        column = self.run_context.given_answer_column
        return replace(Question.from_row(row), given_answer=row[column] if column else None)

    def _collect(self, running: dict[Future[Result], int], results: list[dict[str, Any]]) -> None:
        unreported, reported_at = len(results) - len(running), time.monotonic()
        for future in as_completed(running):
            try:
                results[running[future]] = future.result().as_row()
            except RowError as error:
                results[running[future]]["error"] = str(error)
            unreported += 1
            if self.tally and time.monotonic() - reported_at > REPORT_SECONDS:
                self.tally.advance.remote(unreported)
                unreported, reported_at = 0, time.monotonic()
        if self.tally:
            self.tally.advance.remote(unreported)


def _beside(table: pa.Table, columns: pa.Table) -> pa.Table:
    """`table` with `columns`, which replace any of the same name."""
    merged = {name: part[name] for part in (table, columns) for name in part.column_names}
    return pa.table(merged)
