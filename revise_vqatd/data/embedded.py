"""Pictures that sit in a table's cell: bytes, base64, a data URI, or the Hugging Face struct of bytes and path."""

import base64
import re
from typing import Any

from revise_vqatd import cells
from revise_vqatd.data import conversations
from revise_vqatd.errors import RowError

SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|....ftyp(hei|mif|avif)", re.DOTALL)
BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]+=?=?\s*")
BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")
LONGEST_PATH = 1024


def content(cell: Any) -> Any:
    """The image in a cell, or its path: unwrapped from a list of one, a conversation or a Hugging Face struct.

    None for an empty list. Any other cell, such as a list of several, is returned as it is.
    """
    if isinstance(cell, str):
        if not (cell.startswith("[") and cell.endswith("]")):
            return cell
        cell = cells.parse_serialized_list(cell)
    if isinstance(cell, list):
        if conversations.load_messages(cell):
            cell = conversations.parse_conversation(cell).images
        if len(cell) <= 1:
            cell = cell[0] if cell else None
    return _unwrap_struct(cell)


def _unwrap_struct(cell: Any) -> Any:
    if isinstance(cell, dict) and ("bytes" in cell or "path" in cell):
        return cell.get("bytes") or cell.get("path")
    return cell


def get_cell(fields: dict[str, Any], column: str) -> Any:
    """The image cell of a record, which may spell `column` in another letter case, or `image` as `images`."""
    if column in fields:
        return fields[column]
    key = column.strip().lower()
    spellings = ("image", "images") if key in ("image", "images") else (key,)
    return next((value for name, value in fields.items() if name.strip().lower() in spellings), None)


def is_inline(value: Any) -> bool:
    """Whether the `content` of an image cell is the picture itself, not its path."""
    if not isinstance(value, str):
        return isinstance(value, bytes)
    if value.startswith("data:") and ";base64," in value[:100]:
        return True
    return (len(value) > LONGEST_PATH or value.startswith(BASE64_STARTS)) and bool(BASE64.fullmatch(value))


def is_picture(cell: Any) -> bool:
    """Whether a cell of any column holds a picture, going by its first bytes."""
    value = _unwrap_struct(cell)
    if isinstance(value, bytes):
        return bool(SIGNATURE.match(value))
    return isinstance(value, str) and value.startswith(("data:image/", *BASE64_STARTS)) and is_inline(value)


def get_decoded_size(value: str | bytes) -> int:
    """The size in bytes of an inline image, without decoding its base64."""
    if isinstance(value, bytes):
        return len(value)
    character_count = len(value) - value.rfind(",") - 1 - sum(map(value.count, "\r\n")) - value[-4:].count("=")
    return character_count * 3 // 4


def to_bytes(cell: Any) -> bytes:
    value = content(cell)
    if not is_inline(value):
        raise RowError("missing image: the table no longer has a picture in that row")
    try:
        return value if isinstance(value, bytes) else base64.b64decode(value.rpartition(",")[2] + "==")
    except ValueError as error:
        raise RowError(f"broken image: bad base64 ({error})") from error
