"""ScienceQA's protocol: eight groups of questions, and scores averaged sentence by sentence."""

import re
import sys
from collections.abc import Sequence

import numpy as np
from rouge import Rouge

from revise_vqatd.metrics import coco
from revise_vqatd.metrics.corpus import Corpus, Pair
from revise_vqatd.metrics.results import Row
from revise_vqatd.metrics.tally import Array

GROUPS = ("NAT", "SOC", "LAN", "TXT", "IMG", "NO", "G1-6", "G7-12")
_SUBJECTS = {"natural science": "NAT", "social science": "SOC", "language science": "LAN"}
_GRADES = {str(grade): "G1-6" if grade <= 6 else "G7-12" for grade in range(1, 13)}
_CONTEXT_COLUMNS = frozenset({"hint", "image", "has_hint", "has_image"})


def groups_of(row: Row) -> set[str]:
    """The groups that a row is known to be in. One with both a hint and a picture is in TXT and IMG."""
    grade = str(row.get("grade")).lower().removeprefix("grade").strip().removesuffix(".0")
    hint, image = (bool(row.get(name) or row.get(f"has_{name}")) for name in ("hint", "image"))
    member = {"TXT": hint, "IMG": image, "NO": not (hint or image or _CONTEXT_COLUMNS.isdisjoint(row))}
    named = {_SUBJECTS.get(str(row.get("subject")).lower()), _GRADES.get(grade)}
    return {group for group in GROUPS if group in named or member.get(group)}


def get_group_indices(rows: Sequence[Row]) -> dict[str, list[int]]:
    """The indices of the rows in each of `GROUPS`."""
    indices: dict[str, list[int]] = {group: [] for group in GROUPS}
    for index, row in enumerate(rows):
        for group in groups_of(row):
            indices[group].append(index)
    return indices


def sentence_bleu(pairs: Corpus) -> Array:
    """[rows, 4]: unsmoothed BLEU-1 to 4, on tokens split at spaces and full stops."""
    split = [Pair(p.explanation.replace(".", " "), tuple(r.replace(".", " ") for r in p.references)) for p in pairs]
    counts = coco.bleu_counts(split)
    return np.column_stack([coco.bleu(counts, order, smooth=False) / 100 for order in range(1, 5)])


def rouge_l(pairs: Corpus) -> Array:
    """The `rouge` package's ROUGE-L F against the best reference, which goes first as in ScienceQA's scorer."""
    scorer = Rouge(metrics=["rouge-l"])

    def score(reference: str, explanation: str) -> float:
        return scorer.get_scores(reference, explanation)[0]["rouge-l"]["f"] if re.search(r"[^.\s]", explanation) else 0

    # The package recurses once for each word of a sentence.
    depth = sys.getrecursionlimit()
    sys.setrecursionlimit(depth + max(len(pair.explanation) + max(map(len, pair.references)) for pair in pairs))
    try:
        return np.array([max(score(text, pair.explanation) for text in pair.references) for pair in pairs], dtype=float)
    finally:
        sys.setrecursionlimit(depth)
