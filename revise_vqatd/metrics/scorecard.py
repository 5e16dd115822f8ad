"""The papers' scores for one set of rows: accuracy, and explanations filtered and unfiltered."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from revise_vqatd.metrics.answers import credit
from revise_vqatd.metrics.corpus import Pair
from revise_vqatd.metrics.explanations import score_explanations
from revise_vqatd.metrics.judge import context_of
from revise_vqatd.metrics.options import TITLES, Options
from revise_vqatd.metrics.results import Row
from revise_vqatd.metrics.tally import Array, Mask, Tally

_WORD = re.compile(r"\w")


@dataclass
class Scorecard:
    """Tallies laid out over all of `rows`, so that two cards of the same questions can be subtracted."""

    rows: Sequence[Row]
    credits: Array
    """NaN for a row with no gold answer."""
    subsets: dict[str, Mask]
    """The rows whose explanations are scored, as `filtered` and `unfiltered`."""
    tallies: dict[str, dict[str, Tally]] = field(default_factory=dict)

    @property
    def has_gold(self) -> bool:
        return bool(self.subsets["unfiltered"].any() or not np.isnan(self.credits).all())

    def as_json(self, seed: int) -> dict[str, Any]:
        """Counts, scores and intervals. A score that was not computed is null."""
        return {
            "count": len(self.rows),
            "graded": int((~np.isnan(self.credits)).sum()),
            "errors": sum(bool(row.get("error")) for row in self.rows),
            "truncated": _count_truncated(self.rows),
            **estimates({"accuracy": Tally.mean(self.credits)}, seed),
            **{
                name: {"count": int(chosen.sum()), **dict.fromkeys(TITLES), **estimates(self.tallies[name], seed)}
                for name, chosen in self.subsets.items()
            },
        }


def score(row_sets: Sequence[Sequence[Row]], options: Options) -> tuple[list[Scorecard], list[str]]:
    """A card for each set of rows, and notes on whatever could not be computed."""
    judged = "g_eval" in options.explanation_metrics()
    cards, corpora = [], []
    for rows in row_sets:
        credits = credits_of(rows)
        pairs = [_pair(row, judged) for row in rows]
        explained = np.array([bool(pair.references) for pair in pairs], dtype=bool)
        cards.append(Scorecard(rows, credits, {"filtered": explained & (credits > 0), "unfiltered": explained}))
        corpora += [list(compress(pairs, chosen)) for chosen in cards[-1].subsets.values()]
    tallies, notes = score_explanations(corpora, options)
    is_requested = options.metrics is not None or options.get_configured_metrics()
    if is_requested and not any(corpora) and (metrics := options.explanation_metrics()):
        notes.append(f"Not computed, because no row has gold `explanations`: {', '.join(metrics)}")
    for card in cards:
        for name, chosen in card.subsets.items():
            card.tallies[name] = {key: tally.spread(chosen) for key, tally in tallies.pop(0).items()}
    return cards, notes


def credits_of(rows: Sequence[Row], step: int | None = None) -> Array:
    """The credit of each row's final answer, or of its answer at `step` if it got that far. An error is wrong."""

    def one(row: Row) -> float:
        if not row.get("answers"):
            return np.nan
        steps = row.get("steps") or ()
        source = row if step is None or step >= len(steps) else steps[step]
        return 0 if row.get("error") else credit(source.get("answer"), row["answers"], row.get("choices"))

    return np.fromiter(map(one, rows), np.float64, len(rows))


def flips(before: Array, after: Array) -> dict[str, int]:
    """How many rows crossed between no credit and some, and how many gained or lost any credit."""
    return {
        "wrong_to_right": int(((before == 0) & (after > 0)).sum()),
        "right_to_wrong": int(((before > 0) & (after == 0)).sum()),
        "better": int((after > before).sum()),
        "worse": int((after < before).sum()),
    }


def estimates(tallies: Mapping[str, Tally], seed: int) -> dict[str, Any]:
    """Each tally's value under its key, and all their intervals under `intervals`."""
    return {
        **{key: tally.value() for key, tally in tallies.items()},
        "intervals": {key: tally.interval(seed) for key, tally in tallies.items()},
    }


def describe_invalid_answers(rows: Sequence[Row], label: str = "Answers") -> list[str]:
    """Notes that count the graded answers that are empty, and those that are none of their row's choices."""
    graded = [row for row in rows if row.get("answers") and not row.get("error")]
    answered = [row for row in graded if (row.get("answer") or "").strip()]
    counts = {
        "empty": len(graded) - len(answered),
        "not among their row's `choices`": sum(
            row["answer"] not in row["choices"] for row in answered if row.get("choices")
        ),
    }
    return [f"{label} that are {cause}, and so count as wrong: {count:,}" for cause, count in counts.items() if count]


def _count_truncated(rows: Sequence[Row]) -> int | None:
    """None if no row records it, as in a run of 0.2.0."""
    flags = [row["truncated"] for row in rows if row.get("truncated") is not None]
    return sum(flags) if flags else None


def _pair(row: Row, judged: bool) -> Pair:
    references = tuple(filter(_WORD.search, row.get("explanations") or ()))
    explanation = "" if row.get("error") else row.get("explanation") or ""
    return Pair(explanation, references, context_of(row) if judged else "")
