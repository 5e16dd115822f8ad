"""From one file's records to our columns: names mapped, values typed, pictures located."""

import hashlib
import json
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from revise_vqatd import cells
from revise_vqatd.data import carried, embedded, runs, storage, turns
from revise_vqatd.data.columns import match_columns, set_aside
from revise_vqatd.data.formats import Chunk, Place, get_format
from revise_vqatd.data.formats.records import DELIMITED_TEXT, SPREADSHEETS, WORKBOOKS
from revise_vqatd.data.locations import Location
from revise_vqatd.data.source import INPUT_COLUMNS, Source
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

TEXTS = pa.list_(pa.string())
TYPED: dict[str, tuple[Callable[[Any], Any], pa.DataType]] = {
    "id": (cells.optional_text, pa.string()),
    "question": (cells.text, pa.string()),
    "choices": (cells.choices, TEXTS),
    "hint": (cells.optional_text, pa.string()),
    "answers": (cells.answers, TEXTS),
    "explanations": (cells.texts, TEXTS),
}
IMAGE_SCHEMA = pa.schema({"image": pa.string(), "_version": pa.string(), "_identity": pa.string(), "_size": pa.int64()})
"""`_identity` stands for the picture in a derived id, where its location holds a row number or an offset."""
RUN_COLUMNS = (*runs.RESULT.names, runs.DIGEST, runs.IMAGE_DIGEST, runs.IMAGE_VERSION, runs.IMAGE_SIZE, runs.REPLACES)
TRANSIENT_COLUMNS = ("_derived_id", "_first", "_pixels", "_original", "_error")
"""The pipelines add these to a table, and drop them before writing results."""
RESERVED = frozenset((*INPUT_COLUMNS, *RUN_COLUMNS, *TRANSIENT_COLUMNS, *IMAGE_SCHEMA.names))
TEXT_ONLY = "none"
"""In an image cell, marks a question without an image, as null does. A blank cell is refused as an accident."""

Picture = tuple[str | None, str | None, str | None, int | None]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def compute_embedded_version(content_digest: str, location: str) -> str:
    """The version of an image in a table's cell. Runs store it."""
    return digest(f"{content_digest} {location}".encode())


class RowMaker:
    """Turns the chunks of one file into tables. Each has only those of our columns that its chunk has."""

    def __init__(
        self, file: File, source: Source, directory: str, image_files: Mapping[str, File] | None = None
    ) -> None:
        """Relative paths start from `directory`. `image_files` are those whose sidecars the records came from."""
        self.file, self.source, self.directory, self.image_files = file, source, directory, image_files or {}
        self.uses_directory = False
        """Whether any image path is relative to `directory`, or inside it."""
        self.is_spreadsheet = get_format(file.uri) in SPREADSHEETS + DELIMITED_TEXT + WORKBOOKS
        """Such a file has no null, so an empty image cell is a blank."""
        self.first_seen: dict[str, str] = {}
        self.repeats: Counter[tuple[str, str]] = Counter()

    def table(self, chunk: Chunk) -> pa.Table:
        theirs = match_columns(chunk.columns, self.source.columns)
        chunk, theirs = turns.expand_turns(chunk, theirs, self.source.columns, self.file)
        columns = {
            name: self._column(chunk, theirs[name], convert, kind)
            for name, (convert, kind) in TYPED.items()
            if name in theirs
        }
        if chunk.places[0].is_image:
            theirs.pop("image", None)
            columns |= _picture_columns([self._locate_file_or_member(place) for place in chunk.places])
        elif "image" in theirs:
            columns |= _picture_columns(self._pictures(chunk, theirs))
        for name in chunk.columns:
            if name not in theirs.values():
                free = set_aside(name, [*chunk.columns, *columns]) if name.lower() in RESERVED else name
                columns[free] = self._carry(chunk, name)
        return pa.table(columns or {"id": pa.nulls(len(chunk.places), pa.string())})

    def add_image_column(self, table: pa.Table, column: str | None) -> pa.Table:
        """`table` with the images that its carried `column` names, if there is such a column."""
        if column is None:
            return table
        values = table[column].to_pylist()
        if table[column].type == carried.JSON:
            values = list(map(json.loads, values))
        try:
            images: list[Picture] = [(self._path(value), None, None, None) for value in values]
        except ValueError as error:
            raise UserError(f"{self.file.uri}: `{column}` {error}") from None
        return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | _picture_columns(images))

    def _column(self, chunk: Chunk, name: str, convert: Callable[[Any], Any], kind: pa.DataType) -> pa.Array:
        values: list[Any] = []
        try:
            for value in chunk.get_values(name):
                values.append(convert(value))
        except ValueError as error:
            raise chunk.places[len(values)].error(self.file, f"`{name}` {error}") from None
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError as error:
            row = next(
                row for row, value in enumerate(values) if value == error.object or error.object in (value or ())
            )
            raise chunk.places[row].error(self.file, f"`{name}` holds half of a Unicode character") from None

    def _locate_file_or_member(self, place: Place) -> Picture:
        if place.unit == "image":
            file = self.image_files[str(place.name)]
            return str(Location(file.uri)), file.version, None, file.size
        location = Location(self.file.uri, member=str(place.name))
        return (
            str(location._replace(offset=place.offset, size=place.size)),
            self.file.version,
            str(location),
            place.size,
        )

    def _pictures(self, chunk: Chunk, theirs: dict[str, str]) -> list[Picture]:
        column = theirs["image"]
        asked = [chunk.get_values(theirs[name]) for name in ("question", "choices", "hint") if name in theirs]
        pictures: list[Picture] = []
        for row, (place, cell) in enumerate(zip(chunk.places, chunk.get_values(column), strict=True)):
            try:
                value = embedded.content("" if cell is None and self.is_spreadsheet else cell)
                if embedded.is_inline(value):
                    pictures.append(self._inline(value, place, column, repr([values[row] for values in asked])))
                else:
                    pictures.append((self._path(value), None, None, None))
            except ValueError as error:
                raise place.error(self.file, f"`{column}` {error}") from None
        return pictures

    def _path(self, value: Any) -> str | None:
        if value is None:
            return None
        if isinstance(value, list):
            raise ValueError(f"holds {len(value)} images, and a row may have only one")
        if isinstance(value, dict):
            raise ValueError(f"must be one path or one image, not {reprlib.repr(value)}")
        if not (path := cells.optional_text(value)):
            raise ValueError(f"is blank. Give the image, or write {TEXT_ONLY} for a question that has no image")
        if path.lower() == TEXT_ONLY:
            return None
        if "\0" in path or not (path.isascii() or path.encode(errors="ignore").decode() == path):
            raise ValueError(f"is not a path: {reprlib.repr(path)}")
        if scheme := storage.SCHEME.match(path):
            if scheme[1].lower() not in ("s3", "file"):
                return path
            location = Location.parse(path)
            self.uses_directory |= path.startswith(self.directory)
            return str(location._replace(file=storage.resolve(location.file)))
        if path.startswith(("/", "~/")):
            self.uses_directory |= path.startswith(self.directory)
            return storage.resolve(path)
        self.uses_directory = True
        return str(Location(storage.join(self.directory, path if "/" in path else path.replace("\\", "/"))))

    def _inline(self, value: str | bytes, place: Place, column: str, asked: str) -> Picture:
        """Rows with the same bytes share the first one's location, so that the model encodes them once."""
        content = digest(value if isinstance(value, bytes) else value.encode())
        location = self.first_seen.setdefault(content, self._cell(place, column))
        repeat = (content, digest(asked.encode()))
        self.repeats[repeat] += 1
        identity = f"{Location(self.file.uri)}#{content}-{self.repeats[repeat]}"
        return location, compute_embedded_version(content, location), identity, embedded.get_decoded_size(value)

    def _cell(self, place: Place, column: str) -> str:
        if place.unit == "row":
            return str(Location(self.file.uri, column=column, row=int(place.name)))
        if not place.is_byte_range:
            return str(Location(self.file.uri, column=column, record=str(place.name), encoding=self.source.encoding))
        return str(Location(self.file.uri, column=column, line=int(place.name), offset=place.offset, size=place.size))

    def _carry(self, chunk: Chunk, name: str) -> pa.Array:
        """A further column. Pictures in it give way to their locations, or to null where they have none."""
        column = chunk.columns[name]
        if isinstance(column, pa.Array):
            if pa.types.is_dictionary(column.type):
                column = column.dictionary_decode()
            if not _has_picture(column.drop_null()[:1].to_pylist()):
                return column
        elif not _has_picture(next((value for value in column if value), None)):
            return carried.to_array(column)
        values = chunk.get_values(name)
        addressable = chunk.places[0].unit == "row" or chunk.places[0].is_byte_range
        for row, (place, value) in enumerate(zip(chunk.places, values, strict=True)):
            if _has_picture(value):
                values[row] = self._cell(place, name) if addressable and embedded.is_picture(value) else None
        return carried.to_array(values)


def _has_picture(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_picture, value.values() if isinstance(value, dict) else value))
    return embedded.is_picture(value)


def _picture_columns(pictures: list[Picture]) -> dict[str, pa.Array]:
    columns = zip(*pictures, strict=True)
    return {field.name: pa.array(values, field.type) for field, values in zip(IMAGE_SCHEMA, columns, strict=True)}
