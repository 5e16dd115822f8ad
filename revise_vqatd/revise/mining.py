"""Which of a model's own explanations are worth training on."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from revise_vqatd.metrics.answers import is_right

MIN_CONFIDENCE = 0.85
UNSETTLED = ("cycle", "limit")
EMPTY_WORDS = frozenset(
    """
    a about all also an and another answer any appear are around as at be because been being but by can clear clearly
    could depict display do does evident for from given has have he her here him his how i if image in indicate into is
    it its just kind like look may mention most much no not obvious of on one only option or other our out photo
    photograph picture present question s say scene see seem seen she show shown so some such t than that the their them
    there these they thing this those to true type up us very visible was we were what when where which while who why
    will with would yes you
    bunch doing group lot man meal men people person piece playing position slice woman women
    """.split()  # noqa: SIM905
)
"""Words that name nothing in a picture. Those of the last line name too little: "people skiing", "a lot of goats"."""


def fault(row: Mapping[str, Any], min_confidence: float = MIN_CONFIDENCE, *, use_gold: bool = True) -> str | None:
    """Why a result row is not kept, or None if it is."""
    if row["error"]:
        return "error"
    if row.get("truncated"):  # Absent or null in rows that 0.2.0 wrote.
        return "truncated"
    if use_gold and row.get("answers"):
        return _not_corrected(row) or (None if _words(row["explanation"]) else "empty explanation")
    if not row["answer"].strip():
        return "empty answer"
    if row["stopped"] in UNSETTLED and len(row["steps"]) > 1:
        return "unsettled"
    if row["confidence"] < min_confidence:
        return "low confidence"
    # The steps of a chain rightly take up each other's words.
    parts = row["explanation"].split(". ") if row["stopped"] == "answered" else [row["explanation"]]
    if any(_loops(_words(part)) for part in parts):
        return "explanation loops"
    return _weakness(row["explanation"], f"{row['question']} {row['answer']}")


def _not_corrected(row: Mapping[str, Any]) -> str | None:
    """Algorithm 2, line 7: keep a row whose answer was wrong without ReVisE, and is right with it.

    A chain has no answer before its last step, so it is kept if that is right.
    """
    first, last = (is_right(a, row["answers"], row.get("choices")) for a in (row["steps"][0]["answer"], row["answer"]))
    if not last:
        return "wrong answer"
    return "right from the start" if first else None


def _weakness(explanation: str, known: str) -> str | None:
    if not (words := _words(explanation)):
        return "empty explanation"
    if not _content(words) - _content(_words(known)):
        return "explanation restates the question or answer"
    return None


def _loops(words: list[str]) -> bool:
    phrases = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    return len(set(phrases)) < len(phrases) or max(Counter(pairwise(words)).values(), default=0) > 2


def wording(explanation: str) -> str:
    """The same for explanations that differ only in case and punctuation."""
    return " ".join(_words(explanation))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _content(words: list[str]) -> set[str]:
    return {_stem(word) for word in words} - _EMPTY_STEMS


def _stem(word: str) -> str:
    """Crude, but it makes one word of "surfs", "surfer" and "surfing"."""
    return re.sub(r"(?<=\w{3})(?:ing|ers?|ed|es|s|e|y)$", "", word)


_EMPTY_STEMS = frozenset(map(_stem, EMPTY_WORDS))
