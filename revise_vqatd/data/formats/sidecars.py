"""Sidecars: the files that share an image's name, in a shard or a directory, and supply its columns."""

import gzip
import json
import posixpath
import zlib
from collections.abc import Container
from typing import Any

from revise_vqatd.data import storage
from revise_vqatd.data.formats import get_format, is_compressed, jsons

TEXT_FORMATS = (".json", ".txt", ".text", ".cls", ".caption")


def get_keys(image_name: str) -> tuple[str, ...]:
    """What a sidecar's name may start with: `a`, `a.b` and `a.b.jpg` for `a.b.jpg`. Later keys take precedence."""
    directory, name = posixpath.split(image_name)
    keys = dict.fromkeys((name.partition(".")[0], name.rpartition(".")[0], name))
    return tuple(posixpath.join(directory, key) for key in keys)


def find_key(name: str, keys: Container[str]) -> str | None:
    """The longest of `keys` that `name` continues with a dot."""
    while extension := storage.suffix(name):
        name = name[: -len(extension)]
        if name in keys:
            return name
    return None


def get_field_name(name: str, key: str) -> str:
    """`question` for `<key>.question` and `<key>.question.txt`, and `txt` for `<key>.txt`."""
    extensions = name[len(key) + 1 :].lower().split(".")
    if len(extensions) > 1 and is_compressed(name):
        extensions.pop()
    if len(extensions) > 1 and f".{extensions[-1]}" in TEXT_FORMATS:
        extensions.pop()
    return ".".join(extensions)


def parse_fields(data: bytes, name: str, key: str, encoding: str | None) -> dict[str, Any]:
    """A JSON object gives its fields. Anything else gives one field. Raises ValueError for malformed content."""
    try:
        data = gzip.decompress(data) if is_compressed(name) else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"not a complete gzip file ({error})") from None
    declared = json.detect_encoding(data) if data[:1] >= b"\xef" else encoding or "utf-8"
    try:
        text = data.decode(declared).strip()
        value = jsons.parse_json(text) if get_format(name) == ".json" else text
    except UnicodeError:
        raise ValueError(f"not {declared.upper()} text; name its encoding, as in --encoding cp1252") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error})") from None
    return value if isinstance(value, dict) else {get_field_name(name, key): value}
