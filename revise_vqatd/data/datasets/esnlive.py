"""e-SNLI-VE (Do et al., 2020; Kayser et al., 2021), as `esnlive_<split>.csv` or `.json`, on Flickr30k photos."""

from typing import Any

from revise_vqatd import cells
from revise_vqatd.data.datasets.layout import Context, Layout

ANSWERS = {"entailment": "yes", "neutral": "maybe", "contradiction": "no"}
FOLDERS = ("flickr30k_images/flickr30k_images", "flickr30k_images", "flickr30k-images", "flickr30k")


def _row(record: dict[str, Any], context: Context, key: str | None, photo: str, label: str) -> dict[str, Any]:
    label = str(label).strip().lower()
    if not cells.optional_text(record["hypothesis"]):
        raise ValueError("`hypothesis` is empty")
    if label not in ANSWERS:
        raise ValueError(f"the label {label!r} is not one of {', '.join(ANSWERS)}")
    return {
        "id": key,
        "image": context.photo(photo, *FOLDERS),
        "question": f'Is this true of the image? "{record["hypothesis"].strip()}"',
        "choices": list(ANSWERS.values()),
        "answers": [ANSWERS[label]],
        "explanations": record.get("explanation"),
    }


def from_csv(record: dict[str, Any], context: Context) -> dict[str, Any]:
    return _row(record, context, record["pairID"], record["Flickr30kID"], record["gold_label"])


def from_json(record: dict[str, Any], context: Context) -> dict[str, Any]:
    """Each split counts its keys from 0, so the photo's name is part of the id."""
    photo = record["image_name"]
    return _row(record, context, f"{photo}#{record['id']}" if "id" in record else None, photo, record["answers"])


CSV_LAYOUT = Layout(
    "e-SNLI-VE",
    "esnlive_*.csv",
    frozenset({"pairID", "Flickr30kID", "hypothesis", "gold_label"}),
    from_csv,
    ("column_1", "explanation"),
)
JSON_LAYOUT = Layout(
    "e-SNLI-VE",
    "esnlive_*.json",
    frozenset({"hypothesis", "answers", "image_name"}),
    from_json,
    ("id", "explanation"),
)
