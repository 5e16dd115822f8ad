"""The rows that a run has left to do, stored as blocks that keep each image's questions together."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from revise_vqatd.data import storage
from revise_vqatd.data.runs import IMAGE_SIZE

BLOCKS_PER_FILE = 64
MAX_BLOCK_BYTES = 32 << 20
"""Of a block's encoded images together. A larger image has a block to itself."""


class Manifest(Datasource):
    """Writes `table` to `folder`, and reads it back with one task for each block."""

    def __init__(self, table: pa.Table, folder: str, max_images: int, max_rows: int) -> None:
        super().__init__()
        storage.delete(folder)
        spans = list(cut(table["image"].to_pylist(), table[IMAGE_SIZE].to_pylist(), max_images, max_rows))
        self.blocks: list[tuple[str, int, int]] = []
        self.row_bytes = table.nbytes // table.num_rows
        for first in range(0, len(spans), BLOCKS_PER_FILE):
            uri = storage.join(folder, f"{first:08}.parquet")
            with pq.ParquetWriter(sink := pa.BufferOutputStream(), table.schema, write_statistics=False) as writer:
                for group, (start, length) in enumerate(spans[first : first + BLOCKS_PER_FILE]):
                    writer.write_table(table.slice(start, length))
                    self.blocks.append((uri, group, length))
            storage.write_bytes(uri, sink.getvalue().to_pybytes())

    def estimate_inmemory_data_size(self) -> int:
        return sum(rows for *_, rows in self.blocks) * self.row_bytes

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        return [
            ReadTask(
                partial(_read_block, uri, group),
                BlockMetadata(num_rows=rows, size_bytes=rows * self.row_bytes, input_files=None, exec_stats=None),
            )
            for uri, group, rows in self.blocks
        ]


def cut(images: list[str | None], image_sizes: list[int], max_images: int, max_rows: int) -> Iterator[tuple[int, int]]:
    """The start and length of each block. An image's rows are parted only if they alone overfill a block."""
    start = length = image_count = byte_count = 0
    for _, group in groupby(images):
        rows, size = sum(1 for _ in group), image_sizes[start + length]
        if length and (image_count == max_images or length + rows > max_rows or byte_count + size > MAX_BLOCK_BYTES):
            yield start, length
            start, length, image_count, byte_count = start + length, 0, 0, 0
        while rows > max_rows:
            yield start, max_rows
            start, rows = start + max_rows, rows - max_rows
        length, image_count, byte_count = length + rows, image_count + 1, byte_count + size
    if length:
        yield start, length


def _read_block(uri: str, group: int) -> list[pa.Table]:
    return [pq.ParquetFile(pa.BufferReader(storage.read_bytes(uri))).read_row_group(group, use_threads=False)]
