"""Base64 images in tables that cannot be read by byte range: CSV, JSON, xlsx, and compressed or UTF-16 JSON Lines.

A process parses such a table once, and spools its images to an anonymous temporary file.
"""

import os
import tempfile
import threading
import weakref
from functools import lru_cache

from revise_vqatd.data import embedded, storage
from revise_vqatd.data.formats.records import read_records
from revise_vqatd.data.source import INPUT_COLUMNS
from revise_vqatd.data.stores import File

MAX_OPEN_SPOOLS = 64

_spool_lock = threading.Lock()


def read_cell(uri: str, record: str, column: str, encoding: str | None) -> str | None:
    """The base64 text in `column` of the record with that line number, index or key. None if there is none."""
    file = storage.stat(uri)
    with _spool_lock:
        spool = _open_spool(file, column, encoding)
    return spool.read(record)


class _Spool:
    def __init__(self, file: File, column: str, encoding: str | None) -> None:
        self.stream = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the cache evicts the spool)
        weakref.finalize(self, self.stream.close)
        self.byte_ranges: dict[str, tuple[int, int]] = {}
        for place, fields in read_records(file, [column, *INPUT_COLUMNS], encoding, warn=lambda message: None):
            value = embedded.content(embedded.get_cell(fields, column))
            if embedded.is_inline(value):
                offset = self.stream.tell()
                self.byte_ranges[str(place.name)] = (offset, self.stream.write(value.encode()))
        self.stream.flush()

    def read(self, record: str) -> str | None:
        if record not in self.byte_ranges:
            return None
        offset, size = self.byte_ranges[record]
        return os.pread(self.stream.fileno(), size, offset).decode()


_open_spool = lru_cache(maxsize=MAX_OPEN_SPOOLS)(_Spool)
