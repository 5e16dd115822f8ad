"""WebDataset shards: one record for each image, with the fields of the files that share its key."""

import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from revise_vqatd.data import images, storage
from revise_vqatd.data.formats import Place, Record, Warn, get_format, sidecars
from revise_vqatd.data.locations import Location
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError

MAX_UNKNOWN_TEXT_BYTES = 1 << 16
"""A larger member whose extension is not a text format is not read. Its column holds its location."""


def read(file: File, encoding: str | None, warn: Warn) -> Iterator[Record]:
    image_members, other_members = _scan_members(file)
    keys = {key for place in image_members for key in sidecars.get_keys(str(place.name))}
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    orphans = []
    for place, data in other_members:
        if key := sidecars.find_key(str(place.name), keys):
            fields[key] |= _parse_member(file, place, data, key, encoding)
        else:
            orphans.append(place.name)
    if orphans:
        warn(f"{file.uri}: not reading {len(orphans):,} members that belong to no image, such as {orphans[0]}")
    for place in image_members:
        image_keys = sidecars.get_keys(str(place.name))
        yield place, {name: value for key in image_keys for name, value in fields.get(key, {}).items()}


def _scan_members(file: File) -> tuple[list[Place], list[tuple[Place, bytes | None]]]:
    """The images, and the other members with the content of those that may be text."""
    image_members: list[Place] = []
    other_members: list[tuple[Place, bytes | None]] = []
    try:
        with storage.open_input(file) as stream, tarfile.open(fileobj=stream, mode="r:") as shard:
            for member in shard:
                name = posixpath.normpath(member.name)
                if not member.isfile() or any(part.startswith(".") for part in name.split("/")):
                    continue
                place = Place("member", name, member.offset_data, member.size)
                if storage.suffix(name) in images.EXTENSIONS:
                    image_members.append(place)
                elif get_format(name) in sidecars.TEXT_FORMATS or place.size <= MAX_UNKNOWN_TEXT_BYTES:
                    stream.seek(place.offset)
                    data = stream.read(place.size)
                    is_binary = get_format(name) not in sidecars.TEXT_FORMATS and b"\0" in data
                    other_members.append((place, None if is_binary else data))
                else:
                    other_members.append((place, None))
            stream.seek(shard.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"cut short or damaged at byte {shard.offset:,}")
    except tarfile.TarError as error:
        raise UserError(f"{file.uri} is not a whole, uncompressed tar file: {error}") from error
    return image_members, other_members


def _parse_member(file: File, place: Place, data: bytes | None, key: str, encoding: str | None) -> dict[str, Any]:
    name = str(place.name)
    if data is not None:
        try:
            return sidecars.parse_fields(data, name, key, encoding)
        except ValueError as error:
            if get_format(name) in sidecars.TEXT_FORMATS:
                raise place.error(file, error) from None
    location = Location(file.uri, member=name, offset=place.offset, size=place.size)
    return {sidecars.get_field_name(name, key): str(location)}
