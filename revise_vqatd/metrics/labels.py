"""Maps the gold answers of scored rows to the text of their choices."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from revise_vqatd import cells
from revise_vqatd.data.gold import GoldAnswerError, resolve_gold_column
from revise_vqatd.data.runs import IMAGE_DIGEST

MAX_LABEL_LENGTH = 3


def resolve_labels(rows: Sequence[dict[str, Any]]) -> None:
    """Replaces indices and letters in `answers`, in place. Raises GoldAnswerError for an ambiguous row.

    If predictions are written as the gold is, such as `B` against `B`, they are mapped with it.
    """
    indices = [index for index, row in enumerate(rows) if row.get("choices") and row.get("answers")]
    graded = [rows[index] for index in indices]
    gold = [row["answers"] for row in graded]
    has_label_predictions = any(row.get("answer") in row["answers"] and not _is_choice(row) for row in graded)
    labels = {label for row in graded for label in row["answers"] if label not in row["choices"]}
    predictions = [[row["answer"]] if has_label_predictions and _is_label(row, labels) else None for row in graded]
    try:
        resolved = resolve_gold_column([*gold, *predictions], [row["choices"] for row in graded] * 2)
    except GoldAnswerError as error:
        raise GoldAnswerError(str(error), indices[error.row_index % len(indices)]) from None
    for row, answers, prediction in zip(graded, resolved, resolved[len(graded) :], strict=False):
        row["answers"] = answers
        if prediction:
            row["answer"] = prediction[0]


def resolve_stored_gold(rows: Sequence[dict[str, Any]]) -> None:
    """`resolve_labels` for a run's rows. Those of format 1 may also hold a cell such as `cat|dog` unparsed."""
    for row in rows:
        if IMAGE_DIGEST not in row and len(row.get("answers") or ()) == 1 and not row.get("choices"):
            with suppress(ValueError):
                row["answers"] = cells.answers(row["answers"][0])
    resolve_labels(rows)


def _is_label(row: dict[str, Any], labels: set[str]) -> bool:
    """Whether the prediction equals its own gold, or is one of the letters or indices in other rows' gold."""
    answer = row.get("answer")
    return answer in row["answers"] or (answer in labels and len(answer) <= MAX_LABEL_LENGTH)


def _is_choice(row: dict[str, Any]) -> bool:
    return row["answer"] in row["choices"]
