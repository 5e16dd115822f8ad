"""Expands a column of conversations into one row for each user message, whose reply is its gold answer."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from revise_vqatd import cells
from revise_vqatd.data import conversations, embedded
from revise_vqatd.data.columns import set_aside
from revise_vqatd.data.conversations import Conversation
from revise_vqatd.data.formats import Chunk
from revise_vqatd.data.stores import File

EMPTY = Conversation([("", None)], None, [], False)


def expand_turns(
    chunk: Chunk, matched: dict[str, str], mapping: Mapping[str, str], file: File
) -> tuple[Chunk, dict[str, str]]:
    """The new chunk, and our column names `matched` to its own. A chunk without conversations is unchanged."""
    column = _find_column(chunk, matched, mapping)
    if column is None:
        return chunk, matched
    uses_images = mapping.get("image") != "" and not chunk.places[0].is_image
    parsed = _parse_column(chunk, column, matched.get("image"), file, check_images=uses_images)
    row_indices = [index for index, conversation in enumerate(parsed) for _ in conversation.turns]
    columns = {name: _take(values, row_indices) for name, values in chunk.columns.items()}
    expanded = Chunk([chunk.places[index] for index in row_indices], columns)

    matched = dict(matched)
    if uses_images and "image" not in matched and any(conversation.images for conversation in parsed):
        matched["image"] = column
    else:
        del columns[column]
    if "id" in matched:
        columns[matched["id"]] = _number_turns(chunk.get_values(matched["id"]), parsed)

    questions, replies = zip(*(turn for conversation in parsed for turn in conversation.turns), strict=True)
    matched["question"] = _add_column(columns, "question", list(questions))
    if any(replies) and ("answers" in matched or "answers" in mapping):
        _add_column(columns, "reply", list(replies))
    elif any(replies):
        matched["answers"] = _add_column(columns, "answers", [[reply] if reply else None for reply in replies])
    if any(system_prompts := [parsed[index].system_prompt for index in row_indices]):
        _add_column(columns, "system_prompt", system_prompts)
    return expanded, matched


def _find_column(chunk: Chunk, matched: dict[str, str], mapping: Mapping[str, str]) -> str | None:
    if "question" in matched:
        names = [matched["question"]]
    elif "question" in mapping:
        names = []
    else:
        names = [name for name in chunk.columns if name.strip().lower() in conversations.COLUMN_NAMES]
    for name in names:
        values = chunk.columns[name]
        values = values if isinstance(values, list) else values.drop_null()[:1].to_pylist()
        if conversations.load_messages(next(filter(None, values), None)):
            return name
    return None


def _parse_column(
    chunk: Chunk, column: str, image_column: str | None, file: File, *, check_images: bool
) -> list[Conversation]:
    image_cells = chunk.get_values(image_column) if image_column else [None] * len(chunk.places)
    parsed = []
    for place, cell, image_cell in zip(chunk.places, chunk.get_values(column), image_cells, strict=True):
        try:
            conversation = conversations.parse_conversation(cell) if cell else EMPTY
            if check_images:
                _check_images(conversation, image_column, embedded.content(image_cell))
        except ValueError as error:
            raise place.error(file, f"`{column}` {error}") from None
        parsed.append(conversation)
    return parsed


def _check_images(conversation: Conversation, image_column: str | None, image: Any) -> None:
    if image_column and any(embedded.content(own) != image for own in conversation.images):
        raise ValueError(f"has an image that is not the one in `{image_column}`; a row has one image")
    if conversation.has_image_placeholder and not image and not conversation.images:
        raise ValueError("has an image placeholder, but the row has no image; name its column with --column image=NAME")


def _take(values: list[Any] | pa.Array, indices: list[int]) -> list[Any] | pa.Array:
    return [values[index] for index in indices] if isinstance(values, list) else values.take(indices)


def _number_turns(ids: list[Any], parsed: list[Conversation]) -> list[Any]:
    """A conversation of several turns gives the ids `<id>/turn-1` and so on."""
    numbered = []
    for row_id, conversation in zip(ids, parsed, strict=True):
        turn_count = len(conversation.turns)
        if turn_count > 1 and not isinstance(row_id, list | dict) and (text := cells.optional_text(row_id)):
            numbered += [f"{text}/turn-{number}" for number in range(1, turn_count + 1)]
        else:
            numbered += [row_id] * turn_count
    return numbered


def _add_column(columns: dict[str, Any], name: str, values: list[Any]) -> str:
    name = set_aside(name, columns) if name in columns else name
    columns[name] = values
    return name
