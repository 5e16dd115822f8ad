"""Two runs of the same questions, compared row by row."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from revise_vqatd.data.gold import GoldAnswerError
from revise_vqatd.errors import UserError
from revise_vqatd.metrics.answers import normalise
from revise_vqatd.metrics.labels import resolve_labels
from revise_vqatd.metrics.options import TITLES, Options
from revise_vqatd.metrics.results import Row
from revise_vqatd.metrics.scienceqa import get_group_indices
from revise_vqatd.metrics.scorecard import Scorecard, credits_of, describe_invalid_answers, estimates, flips, score
from revise_vqatd.metrics.tally import Tally


def compare(base_rows: Sequence[Row], new_rows: Sequence[Row], **options: Any) -> dict[str, Any]:
    """The object that `evaluate --against --json` prints. The keywords are the fields of `Options`.

    `base_wrong` is the subset of the paper's Table 2. It flatters any change, so it always comes with `all`.
    Gold that only one run has scores both. `changes` needs no gold.
    """
    chosen = Options(**options)
    base, new = _paired(_by_id(base_rows, "base"), _by_id(new_rows, "new"))
    wrong = credits_of(base) == 0
    cards, notes = score([base, new, list(compress(base, wrong)), list(compress(new, wrong))], chosen)
    return {
        "protocol": chosen.protocol,
        "count": len(base),
        "unpaired": {"base": len(base_rows) - len(base), "new": len(new_rows) - len(new)},
        "all": _contrast(cards[0], cards[1], chosen.seed),
        "base_wrong": _contrast(cards[2], cards[3], chosen.seed),
        "groups": _compare_groups(cards[0], cards[1], chosen.seed) if chosen.protocol == "scienceqa" else None,
        "changes": _compare_predictions(base, new, chosen.seed),
        "notes": [*notes, *describe_invalid_answers(base, "Base answers"), *describe_invalid_answers(new)],
    }


def _by_id(rows: Sequence[Row], side: str) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        if row.get("id") is None:
            raise UserError(f"rows are paired by `id`, and a row of the {side} run has none")
        if str(row["id"]) in found:
            raise UserError(f"rows are paired by `id`, and the {side} run has {row['id']!r} twice")
        found[str(row["id"])] = row
    return found


def _paired(base: dict[str, Row], new: dict[str, Row]) -> tuple[list[Row], list[Row]]:
    shared = [key for key in new if key in base]
    if not shared:
        raise UserError("the two runs have no `id` in common: compare runs of the same questions")
    base_rows, new_rows = [dict(base[key]) for key in shared], [dict(new[key]) for key in shared]
    for rows, other_rows in ((base_rows, new_rows), (new_rows, base_rows)):
        _fill_gold(rows, other_rows)
    for rows in (base_rows, new_rows):
        try:
            resolve_labels(rows)
        except GoldAnswerError as error:
            raise UserError(f"id {shared[error.row_index]!r}: `answers` {error}") from None
    for before, after in zip(base_rows, new_rows, strict=True):
        for column in ("answers", "explanations"):
            if sorted(before.get(column) or ()) != sorted(after.get(column) or ()):
                raise UserError(
                    f"the two runs have different gold `{column}` for {before['id']!r}: compare runs of the same input"
                )
    return base_rows, new_rows


def _fill_gold(rows: list[Row], other_rows: list[Row]) -> None:
    """Copies into `rows` the gold that only `other_rows` have, and their `choices`, so that one rule scores both."""
    for row, other in zip(rows, other_rows, strict=True):
        for column in ("answers", "explanations", "choices"):
            if other.get(column) and not row.get(column):
                row[column] = other[column]


def _compare_predictions(base: Sequence[Row], new: Sequence[Row], seed: int) -> dict[str, Any]:
    """Over the rows that failed in neither run: the percentages that changed, and the mean confidence."""
    pairs = [pair for pair in zip(base, new, strict=True) if not any(row.get("error") for row in pair)]
    explanations = [(before.get("explanation"), after.get("explanation")) for before, after in pairs]
    confidences = np.array([[row.get("confidence") for row in pair] for pair in pairs], np.float64).reshape(-1, 2)
    confidences = confidences[~np.isnan(confidences).any(axis=1)]
    tallies = {
        "answers": Tally.mean([_is_answer_changed(before, after) for before, after in pairs]),
        "explanations": Tally.mean([np.nan if None in texts else texts[0] != texts[1] for texts in explanations]),
        "base_confidence": Tally.mean(confidences[:, 0], scale=1),
        "new_confidence": Tally.mean(confidences[:, 1], scale=1),
    }
    return {"count": len(pairs), **estimates(tallies, seed)}


def _is_answer_changed(base: Row, new: Row) -> bool:
    before, after = base.get("answer") or "", new.get("answer") or ""
    return before != after if base.get("choices") and new.get("choices") else normalise(before) != normalise(after)


def _compare_groups(base: Scorecard, new: Scorecard, seed: int) -> dict[str, Any]:
    merged_rows = [before | after for before, after in zip(base.rows, new.rows, strict=True)]
    groups = {}
    for group, indices in get_group_indices(merged_rows).items():
        before, after = base.credits[indices], new.credits[indices]
        tallies = {"base": Tally.mean(before), "new": Tally.mean(after), "difference": Tally.mean(after - before)}
        groups[group] = {"count": int((~np.isnan(before)).sum()), **estimates(tallies, seed)}
    return groups


def _contrast(base: Scorecard, new: Scorecard, seed: int) -> dict[str, Any]:
    difference = estimates({"accuracy": Tally.mean(new.credits - base.credits)}, seed)
    for subset, tallies in new.tallies.items():
        changes = {key: tally - base.tallies[subset][key] for key, tally in tallies.items()}
        difference[subset] = {**dict.fromkeys(TITLES), **estimates(changes, seed)}
    return {
        "count": len(base.rows),
        "base": base.as_json(seed),
        "new": new.as_json(seed),
        "difference": difference,
        **flips(base.credits, new.credits),
    }
