"""An explanation as reasoning steps: its sentences. It imports no torch."""

import re

MOST_STEPS = 32
"""With the answer's. A longer explanation loses its last sentences in training."""
_BREAK = re.compile(r"(?<=[.!?])(?<!\.[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|vs)\.)(?<!Mrs\.)(?<! \.)\s+(?![a-z.])|\s*\n\s*")


def split(explanation: str) -> list[str]:
    """A full stop in a title or in "U.S.", or before a small letter, ends no step."""
    return [step for part in _BREAK.split(explanation) if (step := part.strip())][: MOST_STEPS - 1]
