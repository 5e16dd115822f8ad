"""Whether a question fits its image. A model answers "What brand is the shoe?" even where there is no shoe.

The first physical object that the question presupposes is looked for with a yes-no question. A question that
presupposes none, such as "What is the weather like?", is never penalized. Both checks only score text.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from statistics import fmean

from revise_vqatd.revise.presuppositions import find_presupposed_phrases

OBJECT_PREFIXES = ("He pointed at the", "A close-up of a", "Behind the")
ATTRIBUTE_PREFIXES = ("The photo's overall", "The images differ in", "The photographer chose the")
CONCRETENESS_PREFIXES = OBJECT_PREFIXES + ATTRIBUTE_PREFIXES
"""With no image, "dog" is likelier after the first three, and "weather" or "color" after the others."""
MIN_CONCRETENESS = 0.8
"""The difference in mean log-probability above which a word describes a physical object."""
PRESENCE_QUESTION = "Is there a {} in the image?"
PRESENCE_ANSWERS = (" Yes", " No")
MIN_PRESENCE_LOGIT = 2.0
"""The log-probability of "Yes" minus that of "No", below which confidence is reduced."""
PENALTY_TEMPERATURE = 4.0
"""Each such amount below `MIN_PRESENCE_LOGIT` divides confidence by e."""
MAX_CACHED_WORDS = 50_000


class TargetSelector:
    """Selects the noun to look for. `score_word(prefix, word)` is a log-probability with no image."""

    def __init__(self, score_word: Callable[[str, str], Awaitable[float]]) -> None:
        self._score_word = score_word
        self._is_concrete_by_word: dict[str, bool] = {}

    async def select_target(self, question: str) -> str | None:
        """The head of the first presupposed phrase whose words are all concrete: "white plate", not "white balance"."""
        for phrase in find_presupposed_phrases(question):
            for word in reversed(phrase):
                if not await self._is_concrete(word):
                    break
            else:
                return phrase[-1]
        return None

    async def _is_concrete(self, word: str) -> bool:
        if word not in self._is_concrete_by_word:
            logprobs = await asyncio.gather(*(self._score_word(prefix, word) for prefix in CONCRETENESS_PREFIXES))
            if len(self._is_concrete_by_word) >= MAX_CACHED_WORDS:
                self._is_concrete_by_word.clear()
            self._is_concrete_by_word[word] = compute_concreteness(logprobs) > MIN_CONCRETENESS
        return self._is_concrete_by_word[word]


def compute_concreteness(logprobs: Sequence[float]) -> float:
    """From a word's log-probability after each of `CONCRETENESS_PREFIXES`."""
    return fmean(logprobs[: len(OBJECT_PREFIXES)]) - fmean(logprobs[len(OBJECT_PREFIXES) :])


def compute_relevance(presence_logit: float) -> float:
    """The factor on confidence, from 0 to 1. It is exactly 1 for an object that the model sees."""
    return math.exp(min(0, presence_logit - MIN_PRESENCE_LOGIT) / PENALTY_TEMPERATURE)
