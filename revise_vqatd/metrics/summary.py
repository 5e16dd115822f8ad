"""Everything that `evaluate` says about one run."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from revise_vqatd.errors import UserError
from revise_vqatd.metrics.options import Options
from revise_vqatd.metrics.results import Row
from revise_vqatd.metrics.scienceqa import get_group_indices
from revise_vqatd.metrics.scorecard import Scorecard, credits_of, describe_invalid_answers, estimates, flips, score
from revise_vqatd.metrics.tally import Array, Tally

SUREST_PERCENT = 30


def evaluate(rows: Sequence[Row], **options: Any) -> dict[str, Any]:
    """The object that `evaluate --json` prints. The keywords are the fields of `Options`."""
    chosen = Options(**options)
    (card,), notes = score([rows], chosen)
    if not card.has_gold:
        raise UserError("nothing to score against: no row has gold `answers` or `explanations`")
    return {
        "protocol": chosen.protocol,
        **card.as_json(chosen.seed),
        "groups": _groups(card, chosen.seed) if chosen.protocol == "scienceqa" else None,
        "surest": _surest(card, chosen.seed),
        "passes": _passes(card, chosen.seed),
        "convergence": convergence(rows),
        "notes": [*notes, *describe_invalid_answers(rows)],
    }


def _accuracy(credits: Array, seed: int) -> dict[str, Any]:
    return {"count": int((~np.isnan(credits)).sum()), **estimates({"accuracy": Tally.mean(credits)}, seed)}


def _groups(card: Scorecard, seed: int) -> dict[str, Any]:
    return {group: _accuracy(card.credits[indices], seed) for group, indices in get_group_indices(card.rows).items()}


def _surest(card: Scorecard, seed: int) -> dict[str, Any] | None:
    """Accuracy of the most confident rows. One with no confidence is the least sure."""
    graded = ~np.isnan(card.credits)
    confidence = np.array([row.get("confidence") for row in card.rows], dtype=np.float64)[graded]
    if np.isnan(confidence).all():
        return None
    surest = np.argsort(-confidence, kind="stable")[: math.ceil(len(confidence) * SUREST_PERCENT / 100)]
    return {"percent": SUREST_PERCENT, **_accuracy(card.credits[graded][surest], seed)}


def _passes(card: Scorecard, seed: int) -> dict[str, Any] | None:
    """ReVisE's accuracy after each pass. VQA-TD's steps are not attempts at the answer, so it has none."""
    stepped = [row for row in card.rows if row.get("steps")]
    chains = any(row.get("stopped") == "answered" for row in stepped)
    if chains or np.isnan(card.credits).all() or not any(row["steps"][0].get("answer") for row in stepped):
        return None
    credits = [credits_of(card.rows, step) for step in range(max(len(row["steps"]) for row in stepped))]
    return {
        "accuracy": [Tally.mean(values).value() for values in credits],
        **estimates({"gain": Tally.mean(card.credits - credits[0])}, seed),
        **flips(credits[0], card.credits),
    }


def convergence(rows: Sequence[Row]) -> dict[str, Any] | None:
    """Figure 3: how many rows settled after one step, two steps, and so on."""
    stepped = [row for row in rows if row.get("steps") and not row.get("error")]
    if not stepped:
        return None
    settled = Counter(len(row["steps"]) for row in stepped if row.get("stopped") not in ("cycle", "limit"))
    return {
        "count": len(stepped),
        "steps": {str(steps): settled[steps] for steps in range(1, max(settled, default=0) + 1)},
        "unsettled": len(stepped) - settled.total(),
        "stopped": dict(Counter(row["stopped"] for row in stepped if row.get("stopped")).most_common()),
    }
