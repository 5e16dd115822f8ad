"""Parses a --questions file into entries. Text that the file's syntax would drop is kept, or refused by line."""

import logging
import re
from collections.abc import Iterator
from typing import Any

import yaml

from revise_vqatd.data.formats import Place, get_format, jsons, records, spreadsheet, text_lines
from revise_vqatd.data.stores import File

FIELDS = ["name", "question", "choices"]
NUMBER_SIGN_TEXT = re.compile(r"#(?:[^\s#]|\s+\d|\s+of\s)")
"""A `#` that probably starts text and not a comment, as in `#7`, `# 7` and `# of people`."""

logger = logging.getLogger(__name__)


def read_entries(file: File, encoding: str | None) -> Iterator[tuple[Place, Any]]:
    """Each entry is a question's text, or a mapping of FIELDS."""
    extension = get_format(file.uri)
    if extension in records.JSON_LINES + records.SPREADSHEETS + records.WORKBOOKS:
        return records.read_records(file, FIELDS, encoding)
    if extension == ".json":
        return _list_document_entries(jsons.load(file, encoding))
    lines = list(text_lines(file, encoding))
    if extension in (".yaml", ".yml"):
        return _read_yaml(file, lines)
    if lines and "\t" in lines[0].strip() and "question" in map(str.strip, lines[0].lower().split("\t")):
        return spreadsheet.read(file, FIELDS, encoding)
    return _read_plain_lines(file, lines)


def _read_plain_lines(file: File, lines: list[str]) -> Iterator[tuple[Place, Any]]:
    for number, line in enumerate(map(str.strip, lines), 1):
        place = Place("line", number)
        if NUMBER_SIGN_TEXT.match(line):
            raise place.error(file, f"{line!r} may be a question or a comment; reword it, or quote it in a YAML list")
        if line.startswith("#") and "?" in line:
            logger.warning(f"{file.uri}, line {number}: not asking {line!r}, which starts with # and so is a comment")
        elif line and not line.startswith("#"):
            yield place, line


def _read_yaml(file: File, lines: list[str]) -> Iterator[tuple[Place, Any]]:
    """Every scalar stays text, so that the choices yes and no do not become true and false."""
    text = "".join(lines)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
        raise Place("line", line).error(file, f"not YAML ({getattr(error, 'problem', error)})") from None
    if isinstance(root, yaml.ScalarNode) and root.style is None:  # YAML would fold plain lines into one question.
        return _read_plain_lines(file, ["" if line.strip() in ("---", "...") else line for line in lines])
    _check_yaml_node(root, text, file, set())
    return _list_document_entries(document)


def _check_yaml_node(node: yaml.Node | None, text: str, file: File, visited: set[int]) -> None:
    if node is None or id(node) in visited:
        return
    visited.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        _check_yaml_comment(node, text, file)
        return
    children = node.value
    if isinstance(node, yaml.MappingNode):
        children = [value for _, value in node.value]
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                problem = f"the key {key.value!r} is repeated; rename it, or write the questions as a list"
                raise Place("line", key.start_mark.line + 1).error(file, problem)
            keys.add(key.value)
    for child in children:
        _check_yaml_node(child, text, file, visited)


def _check_yaml_comment(node: yaml.ScalarNode, text: str, file: File) -> None:
    comment = text[node.end_mark.index :].partition("\n")[0].strip()
    if node.style is not None or not comment.startswith("#"):
        return
    continues_question = "?" in comment and not node.value.endswith(("?", "."))
    if NUMBER_SIGN_TEXT.match(comment) or continues_question:
        problem = f"YAML drops {comment!r} as a comment; put the whole text in quotes"
        raise Place("line", node.end_mark.line + 1).error(file, problem)


def _list_document_entries(document: Any) -> Iterator[tuple[Place, Any]]:
    """A list of questions or a mapping by name, either of which may be under `questions`."""
    if isinstance(document, dict) and document.keys() == {"questions"}:
        document = document["questions"]
    if isinstance(document, dict) and "question" not in document:
        document = [
            {"name": name, **(entry if isinstance(entry, dict) else {"question": entry})}
            for name, entry in document.items()
        ]
    entries = document if isinstance(document, list) else [document] if document else []
    return ((Place("question", number), entry) for number, entry in enumerate(entries, 1))
