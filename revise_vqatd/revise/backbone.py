"""What Algorithm 1 needs of a vision-language model, and the parts that every backbone shares."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from revise_vqatd.records import Picture, Question, Step

PAPER_PROMPT = "Answer the question by reasoning step by step. Question: {} Answer:"


@dataclass(frozen=True)
class Reply:
    """The answer of one pass, and the two ways to go on from it."""

    step: Step
    """With an empty explanation, which is written only if it is asked for."""
    explain: Callable[[], Awaitable[Step]]
    again: Callable[[Step], Awaitable[Reply]]
    """Eq. 5 to 7: the next pass, whose new look at the picture is steered by this step's explanation."""


class Backbone[Scene](Protocol):
    places: int

    async def warm_up(self) -> None: ...

    async def see(self, picture: Picture | None) -> Scene:
        """F_I = E_image(I), once for all questions and passes."""

    async def answer(self, scene: Scene, question: Question) -> Reply:
        """Eq. 4: the first pass."""

    async def propose(self, scene: Scene, number: int) -> Question: ...

    async def fit(self, scene: Scene, question: Question) -> float:
        """From 0 to 1: whether the question is about this picture at all."""


def question_text(question: Question) -> str:
    context = f"Context: {question.hint}\n" if question.hint else ""
    options = f"\nOptions: {', '.join(question.choices)}." if question.choices else ""
    return context + question.text + options
