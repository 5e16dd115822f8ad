"""Text and lists of text, from however a table spells them. A value that fits neither is a ValueError."""

import ast
import json
import re
import reprlib
from contextlib import suppress
from typing import Any

QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{QUOTED})[\s,]*)*\]")

QUOTED_START = re.compile(r"""[\[({][\s{]*u?['"\u2018\u201c]""")
UNPARSED_LIST = re.compile(r"""[\[\]"\u201c]|^[-\d.]+(\s+[-\d.]+)+$""")


def text(value: Any) -> str | None:
    """None for no value. Whole numbers have no decimal point, however they were stored."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return None
    if isinstance(value, list | dict):
        raise ValueError(f"must be text, not {reprlib.repr(value)}")
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, bool):
        return json.dumps(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def optional_text(value: Any) -> str | None:
    """None for a blank, too."""
    found = text(value)
    return found if found and not found.isspace() else None


def texts(value: Any) -> list[str] | None:
    """A list as it is, a list that was saved as text, or one value as a list of one."""
    if isinstance(value, str):
        value = parse_serialized_list(value.strip()) if value.lstrip().startswith("[") else value
    if not isinstance(value, list):
        return [found] if (found := optional_text(value)) else None
    items = (item["answer"] if isinstance(item, dict) and "answer" in item else item for item in value)
    return [found for item in items if (found := text(item)) is not None]


def choices(value: Any) -> list[str] | None:
    """As `texts`, or `a|b|c`. Other lone text is refused: "yes, no" could be one choice or two."""
    found = texts(value)
    if isinstance(value, str) and found == [value]:
        if "|" not in value:
            raise ValueError(f'must be a list such as ["a", "b"] or a|b, not {reprlib.repr(value)}')
        return [choice.strip() for choice in value.split("|")]
    return found or None


def answers(value: Any) -> list[str] | None:
    """As `texts`, or `a|b`, or `[a, b]` without quotes. The items of a real list are never split."""
    parsed = texts(value)
    if not isinstance(value, str) or parsed != [value]:
        return parsed
    value = value.strip()
    if "|" not in value and not value.startswith(("[", "(", "{")):
        return parsed
    malformed = ValueError(f'must be a list such as ["a", "b"] or a|b, not {reprlib.repr(value)}')
    if QUOTED_START.match(value):
        with suppress(ValueError, SyntaxError, TypeError):
            literal = ast.literal_eval(value)
            if isinstance(literal, list | tuple | set):
                return texts(sorted(literal) if isinstance(literal, set) else list(literal))
        raise malformed
    if value.startswith("[") and value.endswith("]"):
        if UNPARSED_LIST.search(value[1:-1]):
            raise malformed
        return [item.strip() for item in re.split("[,|;]", value[1:-1]) if item.strip()]
    items = [item.strip() for item in value.split("|")]
    is_list = len(items) > 1 and all(item and item.count("(") == item.count(")") for item in items)
    return items if is_list else parsed


def parse_serialized_list(value: str) -> Any:
    """As JSON, Python or NumPy print one. Other text is returned as it is."""
    with suppress(ValueError):
        return json.loads(value, parse_float=str, parse_int=str)
    if QUOTED_LIST.fullmatch(value):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(QUOTED, value)]
    return value
