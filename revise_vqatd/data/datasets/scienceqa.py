"""ScienceQA (Lu et al., 2022), as `problems.json` and `pid_splits.json`, with pictures in `<split>/<id>/`."""

from typing import Any

from revise_vqatd.data import storage
from revise_vqatd.data.datasets.layout import Context, Layout, select_choice
from revise_vqatd.data.formats import jsons

CARRIED = ("subject", "grade", "topic", "category", "skill", "lecture")


def convert(record: dict[str, Any], context: Context) -> dict[str, Any]:
    key, split, picture = str(record["id"]), record["split"], record["image"]
    return {
        "id": key,
        "image": context.photo(f"{key}/{picture}", f"images/{split}", split) if picture else None,
        "question": record["question"],
        "choices": record["choices"],
        "hint": record["hint"],
        "answers": [select_choice(record["choices"], record, "answer")],
        "explanations": [record["solution"]] if record["solution"] else [],
        **{name: record.get(name) for name in CARRIED},
        "split": context.split if key in _listed(context) else split,
    }


def _listed(context: Context) -> set[str]:
    """The ids of the split asked for. Only `pid_splits.json` knows such splits as `trainval` and `minitest`."""
    if "listed" not in context.cache:
        uri = storage.join(context.folder, "pid_splits.json")
        splits = jsons.load(storage.stat(uri)) if context.split and storage.exists(uri) else {}
        context.cache["listed"] = set(splits.get(context.split, ()))
    return context.cache["listed"]


LAYOUT = Layout(
    "ScienceQA",
    "problems.json",
    frozenset({"id", "image", "choices", "answer", "lecture", "solution", "split"}),
    convert,
    ("question", "hint", "task", *CARRIED),
)
