"""A-OKVQA (Schwenk et al., 2022), as `aokvqa_v1p0_<split>.json`, on COCO 2017 photos."""

from typing import Any

from revise_vqatd.data.datasets.layout import Context, Layout, select_choice


def convert(record: dict[str, Any], context: Context) -> dict[str, Any]:
    """As multiple choice. The test split has no gold."""
    part = f"{record['split']}2017"
    row = {
        "id": record["question_id"],
        "image": context.photo(f"{int(record['image_id']):012}.jpg", part, f"images/{part}", f"coco/{part}"),
        "question": record["question"],
        "choices": record["choices"],
    }
    if record.get("correct_choice_idx") is not None:
        row["answers"] = [select_choice(record["choices"], record, "correct_choice_idx")]
        row["explanations"] = record.get("rationales")
        row["direct_answers"] = record.get("direct_answers")
    return row | {name: record[name] for name in ("difficult_direct_answer", "split")}


LAYOUT = Layout(
    "A-OKVQA",
    "aokvqa_*.json",
    frozenset({"question_id", "image_id", "choices", "difficult_direct_answer"}),
    convert,
    ("split", "question", "correct_choice_idx", "direct_answers", "rationales"),
)
