"""A location is one string that says where a picture is, from anywhere.

    /photos/cat.jpg
    s3://bucket/0.tar#member=cat.jpg&offset=512&size=4096
    /data/part.parquet#column=image&row=7
    /data/rows.jsonl#column=image&line=3&offset=9120&size=4511
    /data/rows.csv#column=image&record=3
    /vcr/frame.jpg#boxes=0,2

Only these exact endings count, so a file's own name may hold a `#`.
"""

import json
import posixpath
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa

from revise_vqatd.data import boxes, embedded, images, parquet_cells, record_cells, storage
from revise_vqatd.data.stores import FileError, TooLarge
from revise_vqatd.errors import RowError

FRAGMENT = re.compile(
    r"(?:member=(?P<member>[^&]+)|column=(?P<field>[^&]*)&line=(?P<line>\d+))&offset=(?P<offset>\d+)&size=(?P<size>\d+)"
    r"|column=(?P<column>[^&]*)&row=(?P<row>\d+)"
    r"|column=(?P<record_column>[^&]*)&record=(?P<record>[^&]*)(?:&encoding=(?P<encoding>[^&]+))?"
    r"|boxes=(?P<boxes>\d+(?:,\d+)*)"
)
UNDECODED = re.compile("[\udc80-\udcff]")


class Location(NamedTuple):
    file: str
    member: str | None = None
    column: str | None = None
    row: int | None = None
    """Of a Parquet file, from 0."""
    line: int | None = None
    """Of a JSON Lines file, from 1."""
    offset: int = 0
    size: int = 0
    boxes: tuple[int, ...] = ()
    """The objects to outline, from the VCR metadata beside the picture."""
    record: str | None = None
    """The line number, index or key of a record in any other table."""
    encoding: str | None = None
    """Of that table."""

    @classmethod
    def parse(cls, text: str) -> Location:
        file, mark, fragment = text.rpartition("#")
        if not mark or not (parts := FRAGMENT.fullmatch(fragment)):
            return cls(_from_text(text))
        file = _from_text(file)
        if parts["boxes"]:
            return cls(file, boxes=tuple(map(int, parts["boxes"].split(","))))
        if parts["row"]:
            return cls(file, column=unquote(parts["column"]), row=int(parts["row"]))
        if parts["record"] is not None:
            column, encoding = unquote(parts["record_column"]), parts["encoding"] and unquote(parts["encoding"])
            return cls(file, column=column, record=unquote(parts["record"]), encoding=encoding)
        offset, size = int(parts["offset"]), int(parts["size"])
        if parts["line"]:
            return cls(file, column=unquote(parts["field"]), line=int(parts["line"]), offset=offset, size=size)
        return cls(file, member=unquote(parts["member"], errors="surrogateescape"), offset=offset, size=size)

    def __str__(self) -> str:
        """A file name that is not UTF-8 is spelled as a `file://` URI, so that a table can hold it."""
        file = Path(self.file).as_uri() if UNDECODED.search(self.file) else self.file
        span = f"offset={self.offset}&size={self.size}"
        if self.member is not None:
            return f"{file}#member={quote(self.member, errors='surrogateescape')}&{span}"
        if self.column is not None and self.record is not None:
            encoding = f"&encoding={quote(self.encoding)}" if self.encoding else ""
            return f"{file}#column={quote(self.column)}&record={quote(self.record)}{encoding}"
        if self.column is not None:
            place = f"row={self.row}" if self.line is None else f"line={self.line}&{span}"
            return f"{file}#column={quote(self.column)}&{place}"
        return f"{file}#boxes={','.join(map(str, self.boxes))}" if self.boxes else file


def _from_text(file: str) -> str:
    return storage.resolve(file) if file.startswith("file://") else file


def read_image(location: str) -> bytes:
    """The picture's encoded bytes. A fault of this one picture is a RowError. Safe to call from many threads."""
    place = Location.parse(location)
    if (scheme := storage.SCHEME.match(place.file)) and scheme[1].lower() != "s3":
        raise RowError(f"image not fetched: {scheme[1]} URLs are never opened; copy {location} to disk or S3")
    try:
        return _read(place)
    except FileNotFoundError as error:
        raise RowError(f"missing image: {Location(error.filename)}") from error
    except TooLarge as error:
        raise images.too_large(error.size) from error
    except FileError as error:
        raise RowError(f"unreadable image: {error}") from error


def _read(place: Location) -> bytes:
    if place.member is not None:
        return _read_span(place, images.MAX_BYTES)
    if place.column is not None:
        data = embedded.to_bytes(read_cell(place, place.column))
        if len(data) > images.MAX_BYTES:
            raise images.too_large(len(data))
        return data
    data = storage.read_bytes(place.file, images.MAX_BYTES)
    if place.boxes:
        metadata = storage.read_bytes(posixpath.splitext(place.file)[0] + ".json", images.MAX_BYTES)
        return boxes.draw(data, metadata, place.boxes)
    return data


def _read_span(place: Location, limit: int) -> bytes:
    if place.size > limit:
        raise images.too_large(place.size)
    data = storage.read_range(place.file, place.offset, place.size)
    if len(data) < place.size:
        raise RowError(f"unreadable image: the file ends before {place}")
    return data


def read_cell(place: Location, column: str) -> object:
    try:
        if place.row is not None:
            return parquet_cells.read_cell(place.file, place.row, column)
        if place.record is not None:
            return record_cells.read_cell(place.file, place.record, column, place.encoding)
        return embedded.get_cell(json.loads(_read_span(place, images.MAX_BYTES * 3 // 2)), column)
    except FileNotFoundError, MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise RowError(f"unreadable image: the table is damaged or has changed at {place}") from error
