"""Which questions a model asks itself. It drafts many, and keeps those that fit the picture and that it can answer."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from revise_vqatd.metrics.answers import normalise
from revise_vqatd.records import Question

STARTS = (
    *(f"What {kind}" for kind in ("room", "sport", "animal", "vehicle", "food", "activity", "kind of")),
    *("What is the", "What are the", "What is on the", "Where is"),
)
"""Without its first words, the model writes a caption. Counts and colours leave it nothing to give as a reason."""
NON_ANSWERS = frozenset({"0", "no", "nothing", "unknown"})
MIN_IMAGE_EVIDENCE = -2.0
"""In nats. Of VQA-X training questions, 10% are below it with their own images, and 75% with others."""


class Draft(NamedTuple):
    question: Question
    answer: str
    confidence: float


def compute_specificity(image_evidence: float) -> float:
    """From 0 to 1, given a draft's log-probability with the image minus that without. It only ranks drafts."""
    return math.exp(min(0, image_evidence - MIN_IMAGE_EVIDENCE) / 2)


def best_first(drafts: Iterable[Draft]) -> list[Question]:
    """The surest first, but last of all those whose answer is empty, in the question, or that of a surer one."""
    fresh: list[Question] = []
    stale: list[Question] = []
    known = set(NON_ANSWERS)
    for draft in sorted(drafts, key=lambda draft: -draft.confidence):
        answer = normalise(draft.answer)
        is_stale = answer in known or f" {answer} " in f" {normalise(draft.question.text)} "
        (stale if is_stale else fresh).append(draft.question)
        known.add(answer)
    return list(dict.fromkeys(fresh + stale))
