"""Questions that ask for yes or no. Left free, SmolVLM often echoes a word instead: "Is this a park?" gets "Park"."""

import re

YES_OR_NO = ["Yes", "No"]
_POLAR = re.compile(r"(?:is|are|was|were|do|does|did|has|have|had|can|could|should|would|will) [^?.\n]*\??", re.I)
_WANTS_MORE = re.compile(r"\b(?:or|what|which|who|where|when|why|how)\b|^\w+ you (?!see|think)|/", re.I)


def is_polar(question: str) -> bool:
    """False for "Is it red or blue?" and "Can you name it?"."""
    return bool(_POLAR.fullmatch(question.strip())) and not _WANTS_MORE.search(question.strip())
