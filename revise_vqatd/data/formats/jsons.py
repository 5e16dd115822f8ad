"""JSON Lines, and JSON documents that hold a list of records or records by id."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from revise_vqatd.data import formats
from revise_vqatd.data.formats import Place, Record
from revise_vqatd.data.stores import File
from revise_vqatd.errors import UserError


class DuplicateKeyError(ValueError):
    """A JSON object has one key twice. `json.loads` would drop the first value."""


def _create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DuplicateKeyError(f"the key {key!r} is repeated in one object; rename or remove one")
    return fields


parse_json = json.JSONDecoder(object_pairs_hook=_create_object).decode


def read_lines(file: File, encoding: str | None = None) -> Iterator[Record]:
    offset = 0
    with formats.open_decompressed(file) as stream:
        is_utf8 = formats.get_encoding(stream, encoding) in ("utf-8", "utf-8-sig")
        is_byte_range = is_utf8 and not formats.is_compressed(file.uri)
        lines = stream if is_utf8 else map(str.encode, formats.text_lines(file, encoding))
        for number, line in enumerate(lines, 1):
            place = Place("line", number, offset, len(line), is_byte_range)
            offset += len(line)
            try:
                if text := line.decode().lstrip("\ufeff").strip():
                    yield place, _fields(parse_json(text), file, place)
            except UnicodeDecodeError:
                raise formats.create_decoding_error(file, number, "utf-8") from None
            except json.JSONDecodeError as error:
                advice = "; JSON Lines has one whole record on each line, and a list needs the extension .json"
                raise place.error(file, f"not JSON ({error.msg}, column {error.colno}){advice}") from None
            except DuplicateKeyError as error:
                raise place.error(file, error) from None


def load(file: File, encoding: str | None = None) -> Any:
    try:
        return parse_json("".join(formats.text_lines(file, encoding)))
    except json.JSONDecodeError as error:
        advice = "; a file with one record a line needs the extension .jsonl" if error.msg == "Extra data" else ""
        raise Place("line", error.lineno).error(file, f"not JSON ({error.msg}, column {error.colno}){advice}") from None
    except DuplicateKeyError as error:
        raise UserError(f"{file.uri}: {error}") from None


def read_document(file: File, encoding: str | None = None) -> Iterator[Record]:
    document = load(file, encoding)
    if isinstance(document, list):
        for number, value in enumerate(document, 1):
            place = Place("record", number)
            yield place, _fields(value, file, place)
    elif isinstance(document, dict) and all(isinstance(value, dict) for value in document.values()):
        yield from ((Place("record", key), {"id": key, **fields}) for key, fields in document.items())
    else:
        raise UserError(f"{file.uri} is neither a list of records nor an object of records by id")


def _fields(value: Any, file: File, place: Place) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise place.error(file, f"expected a JSON object, not {json.dumps(value)[:40]}")
    return value
