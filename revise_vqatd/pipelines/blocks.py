"""A Ray Data set of any work that can be cut into numbered pieces."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Dataset, Datasource, ExecutionResources, ReadTask
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data.block import BlockMetadata

READ_AHEAD_BYTES = 192 << 20
REST_SECONDS = 0.05


class _Pieces(Datasource):
    def __init__(self, count: int, make: Callable[[int], pa.Table]) -> None:
        super().__init__()
        self.count, self.make = count, make

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(partial(_block, self.make, number), unknown) for number in range(self.count)]


class Rest(ExecutionCallback):
    """While a stage is ahead of the next, Ray Data's scheduler spins, and would take a core from the model."""

    def on_execution_step(self, executor: Any) -> None:
        time.sleep(REST_SECONDS)


def _block(make: Callable[[int], pa.Table], number: int) -> list[pa.Table]:
    return [make(number)]


def in_order(count: int, make: Callable[[int], pa.Table], **options: Any) -> Dataset:
    """The blocks `make(0)`, `make(1)` and so on, made in parallel and a bounded way ahead of their reader."""
    context = DataContext.get_current().copy()
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=READ_AHEAD_BYTES)
    context.target_max_block_size = None
    context.enable_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.custom_execution_callback_classes = [Rest]
    with DataContext.current(context):
        return ray.data.read_datasource(_Pieces(count, make), override_num_blocks=count, **options)
