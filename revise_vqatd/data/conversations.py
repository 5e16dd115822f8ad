"""Chat transcripts in a cell: LLaVA's `conversations`, OpenAI's and TRL's `messages`, and The Cauldron's `texts`."""

import json
import re
import reprlib
from contextlib import suppress
from typing import Any, NamedTuple

from revise_vqatd import cells

COLUMN_NAMES = ("conversations", "conversation", "messages", "texts")
ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "model": "assistant"}
ROLES |= {"system": "system", "developer": "system"}
IMAGE_PART_TYPES = ("image", "image_url", "input_image")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
IMAGE_TOKEN = re.compile(r"\s*<image>\s*")
IMAGE_TAG = re.compile(r"(?:Picture \d+: *)?<img>(.*?)</img>")
"""Qwen-VL's way to name an image inside the text."""


class Conversation(NamedTuple):
    turns: list[tuple[str, str | None]]
    """Each user message, with the reply to it."""
    system_prompt: str | None
    images: list[Any]
    """Those that the messages themselves name or hold."""
    has_image_placeholder: bool


def load_messages(cell: Any) -> list[Any] | None:
    """The messages of a cell, also where it is JSON text. None if it is not a conversation."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, list) and cell and isinstance(cell[0], dict) and cell[0].keys() & {"from", "role", "user"}:
        return cell
    return None


def parse_conversation(cell: Any) -> Conversation:
    """Raises ValueError for anything that would otherwise be dropped."""
    if not (messages := load_messages(cell)):
        raise ValueError(f"must be a list of messages, not {reprlib.repr(cell)}")
    turns: list[tuple[str, str | None]] = []
    system_texts: list[str] = []
    images: list[Any] = []
    has_image_placeholder = False
    for role, content in (pair for message in messages for pair in _split_message(message)):
        text = "\n".join(_parse_parts(content, images))
        images += IMAGE_TAG.findall(text)
        text, placeholder_count = IMAGE_TOKEN.subn(" ", IMAGE_TAG.sub("", text))
        has_image_placeholder |= placeholder_count > 0
        text = text.strip()
        if role == "system":
            system_texts.append(text)
        elif role == "assistant":
            if not turns or turns[-1][1] is not None:
                raise ValueError(f"has a reply that follows no user message: {reprlib.repr(text)}")
            turns[-1] = (turns[-1][0], text)
        elif turns and turns[-1][1] is None:
            turns[-1] = (f"{turns[-1][0]}\n{text}".strip(), None)
        else:
            turns.append((text, None))
    if not turns:
        raise ValueError("has no user message")
    distinct_images = [image for index, image in enumerate(images) if image not in images[:index]]
    return Conversation(turns, "\n".join(system_texts) or None, distinct_images, has_image_placeholder)


def _split_message(message: Any) -> list[tuple[str, Any]]:
    """A message as pairs of a role and its content."""
    if not isinstance(message, dict):
        raise ValueError(f"has a message that is not an object: {reprlib.repr(message)}")
    if "user" in message and "role" not in message and "from" not in message:
        return [(role, message[role]) for role in ("user", "assistant") if message.get(role) is not None]
    role = str(message.get("role") or message.get("from")).strip().lower()
    if role not in ROLES:
        raise ValueError(f"has a message with the role {role!r}; expected one of {', '.join(ROLES)}")
    if not message.keys() & {"content", "value"}:
        raise ValueError(f"has a message with neither `content` nor `value`: {reprlib.repr(message)}")
    return [(ROLES[role], message.get("content", message.get("value")))]


def _parse_parts(content: Any, images: list[Any]) -> list[str]:
    """The texts of a message's content. Its images are appended to `images`."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(cells.text(part) or "")
        elif part.get("type", "image" if part.get("image") else "text") in IMAGE_PART_TYPES:
            image = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
            if image is None:
                texts.append("<image>")
            else:
                images.append(image.get("url", image) if isinstance(image, dict) else image)
        elif part.get("type", "text") in TEXT_PART_TYPES and "text" in part:
            texts.append(cells.text(part["text"]) or "")
        else:
            raise ValueError(f"has a part that is neither text nor an image: {reprlib.repr(part)}")
    return texts
