"""Finds images that a table names indirectly: in a column that is not `image`, by id, or without an extension."""

import json
import posixpath
import re
from collections import defaultdict
from typing import Any

import pyarrow as pa

from revise_vqatd.data import carried, images, storage
from revise_vqatd.data.locations import Location
from revise_vqatd.data.stores import File, FileError
from revise_vqatd.errors import UserError

IMAGE_COLUMN_NAME = re.compile(
    r"(\w+_)?(image|img|photo|picture|pic)s?[ _-]?(file[ _-]?)?(id|key|path|name|file|fn|ur[il]|link|src)?s?"
    r"|(\w+_)?file[ _-]?(name|path)s?|files?([ _-]?(id|ur[il]))?|(coco|flickr)_url|name|ur[il]|path|link|src",
    re.IGNORECASE,
)
IMAGE_FLAG_NAME = re.compile(r"(has|is|with|no|n|num|needs?|uses?|requires?)_", re.IGNORECASE)
NUMBERED_STEM = re.compile(r"(?:COCO_[a-z-]+[0-9]{4}_)?0*([0-9]+)")
SAMPLE_ROWS = 100


class ImageIndex:
    """Looks up images by file name, stem or number. Each directory is listed once."""

    def __init__(self) -> None:
        self.directories: dict[str, dict[str | int, list[File]]] = {}

    def find_files(self, uri: str) -> list[File]:
        """The images that `uri` may mean: `d/7` is `d/7.jpg`, or else `d/0007.jpg` or COCO's file of that id."""
        directory, name = posixpath.split(uri)
        if directory not in self.directories:
            self.directories[directory] = _index_directory(directory)
        index = self.directories[directory]
        is_number = name.isascii() and name.isdigit() and len(name) < 20
        return index.get(name) or (index.get(int(name), []) if is_number else [])

    def find_file(self, uri: str) -> File | None:
        files = self.find_files(uri)
        if len(files) > 1:
            raise UserError(f"the image {uri} could be {files[0].uri} or {files[1].uri}; give its full file name")
        return files[0] if files else None


def _index_directory(directory: str) -> dict[str | int, list[File]]:
    index: dict[str | int, list[File]] = defaultdict(list)
    try:
        files = storage.list_files(directory, recursive=False, hidden=False)
    except FileError:  # Each row in an unreadable directory gets its own error.
        return index
    for file in files:
        if storage.suffix(file.uri) in images.EXTENSIONS:
            name = posixpath.basename(file.uri)
            stem = posixpath.splitext(name)[0]
            index[name].append(file)
            index[stem].append(file)
            if number := NUMBERED_STEM.fullmatch(stem):
                index[int(number[1])].append(file)
    return index


def is_image_column_name(name: str) -> bool:
    return bool(IMAGE_COLUMN_NAME.fullmatch(name.strip())) and not IMAGE_FLAG_NAME.match(name)


def sample_values(column: pa.ChunkedArray) -> list[Any]:
    """The first values that are neither null nor blank."""
    values: list[Any] = []
    for chunk in column.chunks:
        values += (value for value in chunk.drop_null()[:SAMPLE_ROWS].to_pylist() if value not in ("", []))
        if len(values) >= SAMPLE_ROWS:
            break
    return list(map(json.loads, values)) if column.type == carried.JSON else values


def are_image_references(values: list[Any]) -> bool:
    """Whether most values end in an image extension, or are the location of an embedded image."""
    return 2 * sum(map(_is_image_reference, values)) > len(values)


def _is_image_reference(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_image_reference, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return False
    location = Location.parse(value.strip())
    path = location.file.partition("?")[0] if storage.SCHEME.match(location.file) else location.file
    return location.column is not None or storage.suffix(path) in images.EXTENSIONS


def are_image_files(values: list[Any], directory: str, index: ImageIndex, *, allow_paths: bool) -> bool:
    """Whether most values are the name, stem or id of an image in `directory`, or with `allow_paths` its path."""
    names = [str(value) for value in values if type(value) in (str, int)]
    names = [name for name in names if name.isprintable() and len(name) < 1024 and (allow_paths or "/" not in name)]
    uris = [
        storage.resolve(name) if name.startswith(("/", "s3://")) else storage.join(directory, name)
        for name in names
        if name.startswith("s3://") or not storage.SCHEME.match(name)
    ]
    return 2 * sum(bool(index.find_files(uri)) for uri in uris) > len(values)
