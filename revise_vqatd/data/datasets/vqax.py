"""VQA-X (Park et al., 2018), as `vqaX_<split>.json`, on COCO 2014 photos."""

from typing import Any

from revise_vqatd.data.datasets.layout import Context, Layout


def convert(record: dict[str, Any], context: Context) -> dict[str, Any]:
    name = record["image_name"]
    part = "train2014" if "train2014" in name else "val2014"
    return {
        "id": record.get("id", record.get("question_id")),
        "image": context.photo(name, part, f"images/{part}", f"coco/{part}"),
        "question": record["question"],
        "answers": record["answers"],
        "explanations": record["explanation"],
    }


LAYOUT = Layout(
    "VQA-X",
    "vqaX_*.json",
    frozenset({"question", "answers", "image_id", "image_name", "explanation"}),
    convert,
    ("id", "question_id"),
)
