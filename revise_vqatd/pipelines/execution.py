"""One attempt at a run's remaining rows on Ray Data: manifest, decode, explain, and a checkpointed write."""

from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, ExecutionResources
from ray.data.block import BlockAccessor
from ray.data.checkpoint import CheckpointConfig, CheckpointManager
from ray.data.datasource import BlockBasedFileDatasink

from revise_vqatd.data import storage
from revise_vqatd.data.runs import Run
from revise_vqatd.errors import UserError
from revise_vqatd.interfaces import ModelRef
from revise_vqatd.pipelines import pool as pools
from revise_vqatd.pipelines.manifest import Manifest
from revise_vqatd.pipelines.stage import RunContext, add_stages, block_limits, helper_options
from revise_vqatd.records import Settings

WORKER_START_SECONDS = 24 * 3600
"""Spot machines can be long in coming."""
TASK_RETRIES = 5
READ_AHEAD_BYTES = 256 << 20
"""For each CPU worker. Without a limit, decoding outruns the model until large images fill the object store."""


def execute(
    run: Run, rows: pa.Table, model: ModelRef, settings: Settings, pool: pools.Pool, run_context: RunContext
) -> None:
    max_images, max_rows = block_limits(model, pool.gpu)
    manifest = Manifest(rows, run.manifest, max_images, max_rows)
    helpers = helper_options(pool)
    with DataContext.current(_context(run, pool)):
        dataset = ray.data.read_datasource(manifest, override_num_blocks=len(manifest.blocks), **helpers)
        dataset = add_stages(dataset, model, settings, pool, run_context=run_context)
        # With many workers, several blocks finish in the time that one takes, so they can share a file.
        file_rows = min(max_images * pool.workers, 10_000) if pool.workers > 2 else None
        dataset.write_datasink(
            ResultSink(run, run_context, file_rows),
            concurrency=helpers["compute"].size,
            ray_remote_args={"num_cpus": 0, "retry_exceptions": [OSError], "max_retries": TASK_RETRIES},
        )


def _context(run: Run, pool: pools.Pool) -> DataContext:
    context = DataContext.get_current().copy()
    filesystem, path = storage.filesystem(run.checkpoints)
    context.checkpoint_config = CheckpointConfig(
        "id",
        path,
        override_filesystem=filesystem,
        delete_checkpoint_on_success=False,
        checkpoint_manager_cls=AlreadyFiltered,
    )
    context.target_max_block_size = None  # A block is never split, so a retried task gives the same block.
    if pool.fixed and not pool.gpu:
        limits = ExecutionResources.for_limits(object_store_memory=READ_AHEAD_BYTES * pool.workers)
        context.execution_options.resource_limits = limits
    context.wait_for_min_actors_s = WORKER_START_SECONDS
    context.retried_map_errors, context.max_map_retries = ["TransientError"], TASK_RETRIES
    context.raise_original_map_exception = True
    return context


class AlreadyFiltered(CheckpointManager):
    """The manifest leaves out committed rows, so no actors need to hold every finished id to filter it."""

    def load_checkpoint(self, *_: Any, **__: Any) -> tuple[None, int]:
        return None, 0


class ResultSink(BlockBasedFileDatasink):
    """Each file appears whole or not at all, so the results can be read while the job runs, and after a kill."""

    def __init__(self, run: Run, run_context: RunContext, file_rows: int | None) -> None:
        filesystem, path = storage.filesystem(run.results)
        super().__init__(
            path, filesystem=filesystem, file_format="parquet", try_create_dir=False, min_rows_per_file=file_rows
        )
        self.run, self.tally, self.required_paths = run, run_context.tally, run_context.required_paths

    def write_block(self, block: BlockAccessor, block_index: int, ctx: Any) -> None:
        pools.require_visible(self.required_paths)
        if refusal := ray.get(self.tally.refusal.remote()):
            raise UserError(refusal)
        name = self.filename_provider.get_filename_for_task(ctx.kwargs["write_uuid"], ctx.task_idx)
        table = block.to_arrow()
        self.run.write_block(name, table)
        ray.get(self.tally.wrote.remote(table["error"].to_pylist()))
