"""Does the work of frozen parts once, on Ray Data: a file for each view of a picture, or each chain of VQA-TD."""

import shutil
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import ActorPoolStrategy
from rich.filesize import decimal

from revise_vqatd.data import storage
from revise_vqatd.errors import UserError
from revise_vqatd.pipelines import blocks
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.progress import Progress
from revise_vqatd.pipelines.stage import block_limits, helper_options
from revise_vqatd.pipelines.training import feed
from revise_vqatd.pipelines.training.plan import LATENTS, Plan
from revise_vqatd.records import Part, Tuning

PIXELS = pa.schema({"file": pa.string(), "pixels": pa.large_binary()})
VIEW_SCHEMA = pa.schema({"id": pa.string(), "image": pa.string(), "box": pa.list_(pa.float64()), "file": pa.string()})
GPU_BATCH = 32
CHAIN_BLOCK, CHAIN_BATCH = 256, 32


def fill(plan: Plan, lessons: pa.Table, progress: Progress, check_lock: Callable[[], None]) -> None:
    known_files = {file.uri for file in storage.list_files(plan.feature_folder)}
    batches = []
    for batch in lessons.select(["id", "image", "_version", "crop_seed"]).sort_by("image").to_batches(10_000):
        missing_views = []
        for row in batch.to_pylist():
            for box in plan.boxes(row):
                if (file := plan.feature_file(row, box)) not in known_files:
                    known_files.add(file)
                    missing_views.append({**row, "box": box, "file": file})
        batches.append(pa.RecordBatch.from_pylist(missing_views, VIEW_SCHEMA))
    views = pa.Table.from_batches(batches, VIEW_SCHEMA)
    if not (total := views.num_rows):
        return
    _announce(plan, total, progress)
    size = block_limits(plan.model, plan.pool.gpu)[0]
    read = partial(_read_pixels, plan, ray.put(views), size)
    with closing(_store(plan, -(-total // size), read)) as counts:
        for done in counts:
            check_lock()
            progress.advance("Caching features", done, total)


def fill_latents(plan: Plan, lessons: pa.Table, progress: Progress, check_lock: Callable[[], None]) -> None:
    """For a stage that trains the denoiser. The features of its pictures must be there."""
    stored = {file.uri for file in storage.list_files(storage.join(plan.state, LATENTS))}
    chains = lessons.take(pc.list_parent_indices(lessons["explanations"]))
    chains = chains.append_column("taught", pc.list_flatten(lessons["explanations"]))
    lacking = [
        plan.latent_file(row, row["taught"]) not in stored
        for batch in chains.select(["id", "image", "question", "taught"]).to_batches(10_000)
        for row in batch.to_pylist()
    ]
    if total := sum(lacking):
        read = partial(_read_chains, plan, ray.put(chains.filter(pa.array(lacking))))
        with closing(_store(plan, -(-total // CHAIN_BLOCK), read)) as counts:
            for done in counts:
                check_lock()
                progress.advance("Caching latents", done, total)


def _store(plan: Plan, count: int, read: Callable[[int], pa.Table]) -> Generator[int]:
    """Yields the number of files written so far. Closing the generator stops the encoders."""
    dataset = blocks.in_order(count, read, **helper_options(plan.pool)).map_batches(
        Encoder,
        fn_constructor_args=(plan,),
        batch_format="pyarrow",
        batch_size=None,
        compute=ActorPoolStrategy(size=min(count, plan.pool.workers)),
        **plan.pool.resources,
    )
    done = 0
    for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield (done := done + batch.num_rows)


def _announce(plan: Plan, views: int, progress: Progress) -> None:
    size = views * plan.model.features * (4 if plan.feature_precision == "fp32" else 2)
    progress.note(f"The feature cache will take {decimal(size)} more in {plan.feature_folder}")
    if not storage.is_remote(plan.feature_folder):
        Path(plan.feature_folder).mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(plan.feature_folder).free):
            raise UserError(f"only {decimal(free)} are free; set feature_folder, or feature_cache: false")


def _read_pixels(plan: Plan, views: ray.ObjectRef, size: int, number: int) -> pa.Table:
    rows = []
    for _, group in groupby(ray.get(views).slice(number * size, size).to_pylist(), itemgetter("image")):
        image_views = list(group)
        pixels = plan.pixels(image_views[0], [tuple(view["box"]) for view in image_views])
        rows += [{"file": view["file"], "pixels": data} for view, data in zip(image_views, pixels, strict=True)]
    return pa.Table.from_pylist(rows, PIXELS)


def _read_chains(plan: Plan, chains: ray.ObjectRef, number: int) -> pa.Table:
    rows = ray.get(chains).slice(number * CHAIN_BLOCK, CHAIN_BLOCK)
    files = pa.array(
        [plan.latent_file(row, row["taught"]) for row in rows.select(["id", "image", "question", "taught"]).to_pylist()]
    )
    return feed.to_table(replace(plan, part="autoencoder"), rows, rows["taught"].to_pylist()).append_column(
        "file", files
    )


def frozen_learner(plan: Plan) -> Any:
    from revise_vqatd.decoding.memory import keep_freed_memory
    from revise_vqatd.decoding.precision import best_device

    part: Part | None = plan.part and "autoencoder"
    tuning = Tuning(plan.feature_precision, False, activation_checkpointing=False, cached=False, part=part)
    learner = plan.model.learner(plan.recipe.paper, tuning).to(best_device()).eval()
    keep_freed_memory()
    return learner


class Encoder:
    def __init__(self, plan: Plan) -> None:
        pools.use_threads(plan.pool.threads)
        self.plan = plan

    @cached_property
    def learner(self) -> Any:
        return frozen_learner(self.plan)

    def __call__(self, block: pa.Table) -> pa.Table:
        import torch

        pictures = "pixels" in block.column_names
        for batch in block.to_batches((GPU_BATCH if self.plan.pool.gpu else 1) if pictures else CHAIN_BATCH):
            with torch.no_grad():
                learner = self.learner
                made = (
                    learner.freeze(batch["pixels"].to_pylist()) if pictures else learner.distil(feed.from_table(batch))
                )
            for uri, content in zip(batch["file"].to_pylist(), made, strict=True):
                storage.write_bytes(uri, content)
        return block.select(["file"])
