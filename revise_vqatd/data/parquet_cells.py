"""Single cells of a Parquet file. Rows asked for in about their order cost one pass, whatever the groups' size."""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from revise_vqatd.data import storage
from revise_vqatd.data.stores import File

OPEN_GROUPS = 4
WINDOW_BYTES = 64 << 20
BATCH_ROWS = 8

_opening = threading.Lock()


def open_parquet(file: File, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """A reader that streams pages instead of loading whole row groups."""
    return pq.ParquetFile(storage.open_input(file), metadata=metadata, pre_buffer=False, buffer_size=1 << 20)


def read_cell(uri: str, row: int, column: str) -> Any:
    """The value as Python has it, or None if there is no such row or column."""
    file = storage.stat(uri)
    with _opening:
        metadata, starts = _layout(file)
        if row >= metadata.num_rows:
            return None
        group = bisect_right(starts, row) - 1
        cursor = _cursor(file, group, column)
    return cursor.read(row - starts[group])


@lru_cache(maxsize=16)
def _layout(file: File) -> tuple[pq.FileMetaData, list[int]]:
    metadata = open_parquet(file).metadata
    sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return metadata, list(accumulate(sizes, initial=0))


class _Cursor:
    """Moves forward through one column of one row group, and keeps the last WINDOW_BYTES of it."""

    def __init__(self, file: File, group: int, column: str) -> None:
        self.file, self.group, self.column = file, group, column
        self.lock = threading.Lock()
        self._rewind()

    def _rewind(self) -> None:
        self.batches = self._stream()
        self.window: deque[pa.Scalar] = deque()
        self.sizes: deque[int] = deque()
        self.first = self.held = 0

    def _stream(self) -> Iterator[pa.RecordBatch]:
        reader = open_parquet(self.file, _layout(self.file)[0])
        if self.column in reader.schema_arrow.names:
            yield from reader.iter_batches(BATCH_ROWS, [self.group], [self.column], use_threads=False)

    def read(self, row: int) -> Any:
        with self.lock:
            if row < self.first:
                self._rewind()
            try:
                while row >= self.first + len(self.window):
                    if (batch := next(self.batches, None)) is None:
                        return None
                    self._keep(batch)
            except BaseException:
                self._rewind()  # A generator that has raised would look like the end of the group.
                raise
            return self.window[row - self.first].as_py()

    def _keep(self, batch: pa.RecordBatch) -> None:
        while self.held > WINDOW_BYTES:
            self.window.popleft()
            self.held -= self.sizes.popleft()
            self.first += 1
        share = batch.nbytes // len(batch) + 256
        self.window.extend(batch.column(self.column))
        self.sizes.extend([share] * len(batch))
        self.held += share * len(batch)


_cursor = lru_cache(maxsize=OPEN_GROUPS)(_Cursor)
